"""What the Hopper planner generates, and what it learns from the device. No GPU is needed."""

import json
import math
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from bench import fit
from bench.draw import draw
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch.backends.hopper import candidates
from hybrid.dispatch.backends.hopper.cost import RATES
from hybrid.dispatch.backends.hopper.kernels import Kernel
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner, winners
from hybrid.dispatch.planning.only_faster import plan_if_faster
from hybrid.dispatch.planning.planner import make_plan, stand_in
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem import clusters
from hybrid.dispatch.problem.arch import ARCHS, arch_of_device
from hybrid.dispatch.problem.options import Options
from tests.dispatch import mock_gpus
from tests.dispatch.problems import problem

HOPPER, BACKEND = ARCHS["sm_90"], REGISTRY["sm90"]
CUTE = Options("cute")


def plan(shape, arch=HOPPER, options=CUTE):
    return make_plan(request_for(shape).problem, arch, options)


@pytest.fixture(scope="module")
def plans():
    return [plan(case.shape) for case in draw(120, seed=7)]


def test_compute_bound_tiles_fill_their_waves():
    fills = []
    for m in range(520, 6000, 136):
        chosen = plan(Shape(m, 5120, 3072, layout="nt"))
        tiling, seen = chosen.choice.tiling, chosen.problem
        ctas = (seen.T if chosen.choice.swapped else seen).most_tiles(tiling.tile_m, tiling.tile_n)
        waves = math.ceil(ctas / HOPPER.sm_count)
        fills.append(m * 5120 / (waves * HOPPER.sm_count * tiling.tile_m * tiling.tile_n))
    assert min(fills) > 0.8
    assert sum(fills) / len(fills) > 0.9


@pytest.mark.parametrize(("k", "has_room"), [(2048, True), (16384, False)])
def test_only_a_small_weights_kernel_leaves_room_for_the_next(k, has_room):
    chosen = plan(Shape(4, 8192, k, layout="nt", op="weights_int4_g128"))
    assert Kernel.of(chosen.config).leaves_room == has_room


def test_slices_that_crowd_the_gpu_are_not_small_tiles_of_a_deep_product():
    """Those would wait for the port that two SMs share."""
    for m, n in (512, 192), (256, 512), (448, 256):
        choice = plan(Shape(m, n, 16384, layout="tn")).choice
        assert choice.slices > 1
        assert choice.tiling.in_order or choice.tiling.tile_m * choice.tiling.tile_n > 64 * 64


def test_pruning_costs_little_by_the_models_own_estimates(plans):
    def best_us(found):
        return min(us for us, _ in found)

    losses = [
        best_us(BACKEND.candidates(x.problem, HOPPER, CUTE))
        / best_us(BACKEND.alternatives(x.problem, HOPPER, CUTE))
        for x in plans
    ]
    assert sum(losses) / len(losses) < 1.04


def test_a_known_weight_with_a_nearby_m_is_not_searched_again():
    plan(Shape(5001, 3584, 1280, layout="nt"))
    searches = candidates.likeliest.cache_info().misses
    for m in range(5002, 5056):
        plan(Shape(m, 3584, 1280, layout="nt"))
    assert candidates.likeliest.cache_info().misses == searches


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"bias": True},
        {"op": "gelu_residual"},
        {"op": "swiglu"},
        {"dtype": "float8_e4m3fn", "op": "scaled_row"},
        {"op": "grouped", "batch": 8},
    ],
    ids=str,
)
def test_one_general_kernel_stands_in_for_every_size(kind):
    shapes = [
        Shape(m, n, k, layout="nt", **kind)
        for m in (1, 2, 7, 64, 100, 777, 2047)
        for n, k in ((256, 7168), (4096, 4096), (1001 * 2, 14336))
    ]
    fast = [plan(shape) for shape in shapes]
    assert len({chosen.config for chosen in fast}) > 3
    assert len({stand_in(chosen).config for chosen in fast}) == 1
    assert all(stand_in(chosen).choice.slices == chosen.choice.slices for chosen in fast)


def test_a_large_symmetric_product_computes_one_triangle():
    full, half = (plan(Shape(4096, 4096, 14336, layout="nt", op=op)) for op in ("", "symmetric"))
    assert (half.choice.triangle, half.mirrors, full.mirrors) == (True, True, False)
    assert half.estimate_us < 0.7 * full.estimate_us


def test_a_small_symmetric_product_is_mirrored_only_if_its_halves_would_differ():
    assert not plan(Shape(256, 256, 256, layout="nt", op="symmetric")).mirrors
    assert plan(Shape(256, 256, 256, dtype="float32", layout="nt", op="symmetric")).mirrors


@pytest.mark.parametrize(
    ("dtype", "longest"), [("float16", 2**15), ("bfloat16", 2**18), ("tf32", 2**14)]
)
@pytest.mark.parametrize("backend", ["cute", "triton"])
def test_a_long_sum_is_promoted_whatever_its_result(backend, dtype, longest):
    options = Options(backend, batch_invariant=True)
    for k, is_promoted in (longest, False), (longest + 64, True):
        chosen = plan(Shape(512, 512, k, dtype=dtype, layout="nt"), options=options)
        assert ("promoted" in str(chosen.config)) == is_promoted


def card(name, sm_count, mhz):
    return SimpleNamespace(**vars(mock_gpus.nvidia(name, 90, sm_count, 227)), clock_rate=mhz * 1000)


def test_rates_follow_the_card(monkeypatch, tmp_path):
    cards = (
        card("NVIDIA H200", 132, 1980),
        card("NVIDIA H20", 78, 1980),
        card("H100 PCIe", 114, 1755),
    )
    with mock_gpus.installed(monkeypatch, tmp_path, *cards):
        h200, h20, pcie = map(arch_of_device, range(3))
    assert h200.tensor_flops_per_sm == HOPPER.tensor_flops_per_sm
    assert h20.tensor_flops_per_sm * 78 / (h200.tensor_flops_per_sm * 132) == pytest.approx(
        1 / 6, 0.15
    )
    assert pcie.fma_flops_per_sm / HOPPER.fma_flops_per_sm == pytest.approx(1755 / 1980)
    float32 = problem(4096, 4096, 4096, "nn", torch.float32)  # where FMA runs at its full rate
    assert make_plan(float32, h200, Options()).problem.is_bf16x3
    assert not make_plan(float32, h20, Options()).problem.is_bf16x3
    taken = [plan_if_faster(float32, arch, Options(), True).backend for arch in (h200, pcie, h20)]
    assert taken == ["cute", "cute", "torch"]


def test_cluster_capacity_is_asked_of_the_driver(monkeypatch):
    gpcs, entered, ok = (16, 16, 14, 14, 14, 14, 14, 12), [], driver.CUresult.CUDA_SUCCESS

    def active_clusters(_kernel, launch):
        assert entered
        return ok, sum(sms // launch.attrs[0].value.clusterDim.x for sms in gpcs)

    for name in (
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "cuModuleLoadData",
        "cuModuleGetFunction",
    ):
        monkeypatch.setattr(driver, name, lambda *_: (ok, 1))
    for name in "cuDevicePrimaryCtxRelease", "cuFuncSetAttribute":
        monkeypatch.setattr(driver, name, lambda *_: (ok,))
    monkeypatch.setattr(driver, "cuCtxPushCurrent", lambda x: entered.append(x) or (ok,))
    monkeypatch.setattr(driver, "cuCtxPopCurrent", entered.pop)
    monkeypatch.setattr(driver, "cuOccupancyMaxActiveClusters", active_clusters)
    arch = replace(HOPPER, sm_count=114, cluster_reach=clusters.reach_of(0, 114))
    assert [arch.sms_in_clusters(size) for size in (1, 2, 4, 8)] == [114, 114, 104, 80]

    monkeypatch.setattr(driver, "cuModuleLoadData", lambda _: (driver.CUresult(218), None))
    assert clusters.reach_of(0, 114) is None
    assert not entered


@pytest.mark.gpu
def test_the_driver_answers_for_a_hopper_gpu():
    arch = arch_of_device(0)
    if arch.capability != 90:
        pytest.skip("needs a Hopper GPU")
    reach = clusters.reach_of(0, arch.sm_count)
    assert reach == arch.cluster_reach
    assert reach[0] == 1
    assert all(0.5 < share <= 1 for share in reach)


def test_the_fit_finds_the_rates_of_a_made_up_card(tmp_path):
    shapes = [Shape(m, n, 2048, layout="nt") for m in (8, 90, 700) for n in (512, 3072)]
    problems = [fit._problem(shape) for shape in shapes]
    rows = [
        {
            "shape": asdict(shape),
            "torch_us": 1.0,
            "us": [
                (winners.describe(planner.realise(found, HOPPER)), 1.0)
                for found in planner.candidates(BACKEND, x, HOPPER, CUTE)
            ],
        }
        for shape, x in zip(shapes, problems, strict=True)
    ]
    stored = {"card": {name: getattr(HOPPER, name) for name in fit.CARD}, "rows": rows}
    (path := tmp_path / "timings.json").write_text(json.dumps(stored))
    arch, samples = fit.load(path)
    true = RATES._replace(launch=3.0, multiply=1.2)
    for sample in samples:
        times = fit.estimates(sample, arch, true)
        sample.timed[:] = (x._replace(us=us) for x, us in zip(sample.timed, times, strict=True))
    fitted = fit.fit_rates(samples, arch)
    assert (fitted.launch, fitted.multiply) == pytest.approx((3.0, 1.2), rel=0.1)
