"""Each GPU gets its own kernel backend, sized to what it reports."""

from types import SimpleNamespace

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.compiler.triton import target_of
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.problem.arch import ARCHS, arch_named
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.runtime import executor, gemm
from tests.dispatch import mock_gpus
from tests.dispatch.mock_gpus import A100, B200, H100, L4, first_call, nvidia, request
from tests.support import allowing_tf32

SHAPES = [(4096, 4096, 4096), (1, 4096, 4096), (48, 8192, 1024), (256, 256, 65536), (7, 8, 8)]
MI300 = SimpleNamespace(
    name="Mock MI300X",
    gcnArchName="gfx942:sramecc+:xnack-",
    major=9,
    minor=4,
    warp_size=64,
    multi_processor_count=304,
    shared_memory_per_block=64 * 1024,
)


def explain(arch, m=4096, n=4096, k=4096, dtype=torch.bfloat16, **choices):
    a, b = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (k, n)))
    return hybrid.explain(a, b, arch=arch, **choices)


@pytest.mark.parametrize(
    ("arch", "backend", "reason"),
    [
        ("sm_70", "torch", "no tensor-core code"),
        ("sm_75", "torch", "no tensor-core code"),
        ("sm_80", "triton", "163 KiB"),
        ("sm_86", "triton", "99 KiB"),
        ("sm_87", "triton", "163 KiB"),
        ("sm_89", "triton", "99 KiB"),
        ("sm_90", "cute", "WGMMA"),
        ("sm_100", "cute", "self-check"),
        ("sm_103", "cute", "self-check"),
        ("sm_120", "triton", "99 KiB"),
        ("sm_121", "triton", "99 KiB"),
    ],
)
def test_first_choice(arch, backend, reason):
    plan = explain(arch)
    assert plan.backend == backend
    assert reason in plan.reason


def test_triton_can_be_forced_where_it_is_not_chosen():
    assert {explain(arch, backend="triton").backend for arch in ARCHS} == {"triton"}


@pytest.mark.parametrize("name", ["sm_100", "sm100", "SM_100a", "sm_100f"])
def test_spellings(name):
    assert arch_named(name) is ARCHS["sm_100"]


def test_an_unlisted_name_is_refused():
    with pytest.raises(ValueError, match=r"sm_80.*not 'sm_99'"):
        arch_named("sm_99")


@pytest.mark.parametrize(
    ("shape", "tile", "swapped", "is_split"),
    [
        ((8192, 8192, 8192), (256, 256), False, False),
        ((1, 16384, 4096), (128, 32), True, False),
        ((1, 1024, 16384), (128, 32), True, True),
    ],
)
def test_blackwell_fills_its_sms(shape, tile, swapped, is_split):
    choice = explain("sm_100", *shape).choice
    assert (choice.tiling.worker_tile[:2], choice.swapped) == (tile, swapped)
    assert (choice.slices > 1) == is_split


def test_blackwell_is_batch_invariant_on_request():
    choices = {explain("sm_100", m, batch_invariant=True).choice for m in (1, 100, 8192)}
    assert len(choices) == 1


@pytest.mark.parametrize("tf32", [True, False])
def test_blackwell_takes_float32_as_tf32_or_in_parts(tf32):
    with allowing_tf32(tf32):
        problem = request(dtype=torch.float32).problem
    plan = make_plan(problem, ARCHS["sm_100"], Options())
    assert (plan.backend, plan.problem.is_bf16x3) == ("cute", not tf32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("device", "hip", "target"),
    [
        (nvidia("Mock future", 130, 200, 64), None, ("cuda", 130, 32)),
        (nvidia("Mock future", 110, 20, 227), None, ("cuda", 110, 32)),
        (MI300, "7.0", ("hip", "gfx942", 64)),
    ],
    ids=["small unknown", "large unknown", "rocm"],
)
def test_an_unknown_gpu_is_planned_from_its_limits(
    monkeypatch, tmp_path, device, hip, target, dtype
):
    monkeypatch.setattr(torch.version, "hip", hip)
    limit = getattr(device, "shared_memory_per_block_optin", device.shared_memory_per_block)
    with mock_gpus.installed(monkeypatch, tmp_path, device):
        plans = [request(0, *shape, dtype).plan() for shape in SHAPES]
    for plan in plans:
        assert plan.backend == "triton"
        assert plan.arch.sm_count == device.multi_processor_count
        if plan.kernel != "thin":  # whose tiles fit any GPU, as test_thin_plans.py checks
            assert "conservatively" in plan.reason
            assert plan.choice.tiling.smem_bytes(dtype.itemsize) <= limit
        built_for = target_of(plan.arch)
        assert (built_for.platform, built_for.instructions, built_for.warp_size) == target


def test_a_gpu_older_than_volta_is_left_to_torch(monkeypatch, tmp_path):
    with mock_gpus.installed(monkeypatch, tmp_path, nvidia("Mock P100", 60, 56, 48)):
        assert request().plan().backend == "torch"


def test_each_gpu_of_a_process_gets_its_own_plan(monkeypatch, tmp_path):
    with mock_gpus.installed(monkeypatch, tmp_path, H100, L4, B200, A100):
        plans = [request(device).plan() for device in range(4)]
    assert [(plan.kernel, plan.arch.name, plan.arch.sm_count) for plan in plans] == [
        ("sm90", "sm_90", 132),
        ("triton", "sm_89", 58),
        ("sm100", "sm_100", 148),
        ("triton", "sm_80", 108),
    ]


def test_warm_calls_on_two_gpus_do_not_share_a_plan(monkeypatch, tmp_path):
    class OnDevice(torch.Tensor):
        device = None

    def tensor(index):
        mock = torch.empty(512, 512, dtype=torch.bfloat16).as_subclass(OnDevice)
        mock.device = torch.device("cuda", index)
        return mock

    monkeypatch.setattr(gemm, "_runs", type(gemm._runs)())
    monkeypatch.setattr(executor, "bind", lambda plan, *_: lambda *_: [plan.arch.name])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with mock_gpus.installed(monkeypatch, tmp_path, H100, L4):
        ran = [gemm.gemm(tensor(index), tensor(index)) for index in (0, 1, 0, 1)]
    assert ran == ["sm_90", "sm_89", "sm_90", "sm_89"]


@pytest.mark.parametrize(("arch", "runs"), [("sm_80", True), ("sm_89", True), ("sm_100", False)])
def test_hopper_runs_the_code_of_older_gpus_only(monkeypatch, tmp_path, arch, runs):
    mock_gpus.bind_nothing(monkeypatch, REGISTRY["triton"])
    with mock_gpus.installed(monkeypatch, tmp_path, H100), hybrid.options(arch=arch):
        if runs:
            target = target_of(first_call().arch)
            assert (target.device, target.instructions) == (90, ARCHS[arch].capability)
        else:
            with pytest.raises(ValueError, match=f"code for {arch} cannot run on Mock H100"):
                first_call()
