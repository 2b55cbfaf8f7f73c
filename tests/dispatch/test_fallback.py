"""A back end that cannot build gives way to the next, with one warning. A forced one raises."""

import json
import os
import sys

import pytest
import torch

from hybrid.dispatch import health
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.compiler import cute
from hybrid.dispatch.health import BackendWarning, BuildError
from hybrid.dispatch.runtime import binding, loading
from hybrid.dispatch.self_check import supervisor
from tests.dispatch import mock_gpus
from tests.dispatch.mock_gpus import A100, B200, H100, first_call, request
from tests.support import HAS_CUTE, HAS_GPU, output_of


def load_only(backend, monkeypatch):
    def load(kernels, device):
        loading.load([kernel for kernel in kernels if kernel.backend == backend], device)

    monkeypatch.setattr(binding, "load", load)


def remove_cute(monkeypatch, folder):
    monkeypatch.setitem(sys.modules, "cutlass", None)
    cute._toolchain.cache_clear()
    mock_gpus.bind_nothing(monkeypatch, REGISTRY["triton"])


def break_package(name, monkeypatch, folder):
    """For the workers that start from now on."""
    cute._toolchain()
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(f"raise OSError('lib{name}.so: cannot open')")
    monkeypatch.syspath_prepend(folder)
    mock_gpus.dismiss_workers()


def break_cute(monkeypatch, folder):
    break_package("cutlass", monkeypatch, folder)
    mock_gpus.bind_nothing(monkeypatch, REGISTRY["triton"])


def break_triton(monkeypatch, folder):
    import triton  # noqa: F401 (this process keeps the real one)

    break_package("triton", monkeypatch, folder)


@pytest.mark.parametrize(
    ("device", "damage", "broken", "cause", "successor"),
    [
        (H100, remove_cute, "cute", "cutlass", "triton"),
        (B200, remove_cute, "cute", "cutlass", "triton"),
        (B200, break_cute, "cute", "libcutlass.so", "triton"),
        (A100, break_triton, "triton", "libtriton.so", "torch"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_next_back_end_takes_over(
    monkeypatch, tmp_path, device, damage, broken, cause, successor
):
    monkeypatch.setattr(supervisor, "run_check", lambda *_: supervisor.Outcome())
    damage(monkeypatch, tmp_path)
    with mock_gpus.installed(monkeypatch, tmp_path, device):
        load_only(broken, monkeypatch)
        with pytest.warns(BackendWarning, match=f"its {broken} back end.*{cause}") as warned:
            plans = [first_call(m=m) for m in (4096, 1, 300)]
        assert len(warned) == 1
        assert {plan.backend for plan in plans} == {successor}
        assert cause in str(request().plan())
        with pytest.raises(BuildError, match=cause):
            first_call(backend=broken)


@pytest.mark.skipif(HAS_GPU, reason="it takes a machine with no driver")
@pytest.mark.parametrize("is_linked", [True, False])
def test_a_cubin_that_the_driver_refuses_gives_triton(monkeypatch, is_linked):
    """The real kernel and the DSL's real runtime, which finds the driver too old."""

    def refuse(*_):
        raise RuntimeError("failed to map segment from shared object")  # as a noexec folder does

    if not is_linked:
        monkeypatch.setattr("hybrid.cute_kernels.runtime.open_library", refuse)
    mock_gpus.bind_nothing(monkeypatch, REGISTRY["triton"])
    with mock_gpus.installed(monkeypatch, os.environ["HYBRID_CACHE_DIR"], H100):
        load_only("cute", monkeypatch)
        with pytest.warns(BackendWarning, match="its cute back end.*driver") as warned:
            plans = [first_call(m=m) for m in (4096, 300)]
        assert len(warned) == 1
        assert {plan.backend for plan in plans} == {"triton"}


@pytest.mark.parametrize(("forced", "successor"), [(None, "torch"), ("cute", None)])
def test_a_plan_that_cannot_do_without_a_dropped_back_end_fails_too(
    monkeypatch, tmp_path, forced, successor
):
    def fail(*_):
        raise BuildError("triton", "no C compiler")

    monkeypatch.setattr(binding.executor, "bind", fail)
    with mock_gpus.installed(monkeypatch, tmp_path, H100), pytest.warns(BackendWarning):  # noqa: PT031
        if successor:
            assert first_call().backend == successor
        else:
            with pytest.raises(BuildError, match="no C compiler"):
                first_call(backend=forced)


def test_a_full_gpu_drops_no_back_end(monkeypatch, tmp_path):
    def fail(_files):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(cute, "compiled", lambda *_: {})
    monkeypatch.setattr(cute, "_open", fail)
    monkeypatch.setattr(cute, "load", cute.load.__wrapped__)
    with mock_gpus.installed(monkeypatch, tmp_path, H100):
        with pytest.raises(torch.OutOfMemoryError):
            first_call()
        assert not health.failure("cute")


REAL_CALLS = """
    import json, sys, warnings
    import torch

    if sys.argv[1] == "cute":
        sys.modules["cutlass"] = None
    import hybrid

    # float32 goes to Triton on every GPU.
    dtype = torch.bfloat16 if sys.argv[1] == "cute" else torch.float32
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for m in 256, 248:
            a, b = (torch.randint(-1, 2, (n, 128), device="cuda").to(dtype) for n in (m, 192))
            assert torch.equal(hybrid.matmul(a, b.t()).double(), a.double() @ b.t().double())
        try:
            hybrid.matmul(a, b.t(), backend=sys.argv[1])
            forced_raises = False
        except Exception:
            forced_raises = True
    ours = [w for w in warned if w.category.__name__ == "BackendWarning"]
    print(json.dumps([hybrid.stats().calls, len(ours), forced_raises]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("broken", "successor"), [("cute", "triton"), ("triton", "torch")])
def test_real_calls_without_the_dsl_or_a_c_compiler(tmp_path, broken, successor):
    if broken == "cute" and not HAS_CUTE:
        pytest.skip("no CuTe kernel here")
    no_compiler = {"CC": tmp_path / "missing-cc", "TRITON_CACHE_DIR": tmp_path}
    printed = output_of(REAL_CALLS, broken, **(no_compiler if broken == "triton" else {}))
    calls, warnings, forced_raises = json.loads(printed.splitlines()[-1])
    assert {name: count for name, count in calls.items() if count} == {successor: 2}
    assert warnings == 1
    assert forced_raises
