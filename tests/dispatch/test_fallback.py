"""A back end that cannot build gives way to the next, with one warning. A forced one raises."""

import json
import sys

import pytest
import triton

from hybrid.dispatch.families.registry import FAMILIES
from hybrid.dispatch.health import BackendWarning
from hybrid.dispatch.self_check import supervisor
from hybrid.triton_kernels import runtime
from tests.dispatch import mock_gpus
from tests.dispatch.mock_gpus import A100, B200, H100, first_call, request
from tests.support import HAS_CUTE, output_of


def remove_cute(monkeypatch, folder):
    monkeypatch.delitem(sys.modules, "hybrid.cute_kernels.build", raising=False)
    monkeypatch.setitem(sys.modules, "cutlass", None)
    mock_gpus.bind_nothing(monkeypatch, FAMILIES["triton"])


def break_cute(monkeypatch, folder):
    remove_cute(monkeypatch, folder)
    monkeypatch.delitem(sys.modules, "cutlass")
    (folder / "cutlass.py").write_text("raise OSError('libcute.so: cannot open')")
    monkeypatch.syspath_prepend(folder)


def break_triton(monkeypatch, folder):
    def fail(*_):
        raise RuntimeError("ptxas was not found\nwith more lines")

    monkeypatch.setattr(runtime, "INTERPRETING", False)
    monkeypatch.setattr(triton, "compile", fail)


@pytest.mark.parametrize(
    ("device", "damage", "broken", "cause", "successor"),
    [
        (H100, remove_cute, "cute", "cutlass", "triton"),
        (H100, break_cute, "cute", "libcute.so", "triton"),
        (B200, remove_cute, "cute", "cutlass", "triton"),
        (B200, break_cute, "cute", "libcute.so", "triton"),
        (A100, break_triton, "triton", "ptxas was not found", "torch"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_next_back_end_takes_over(
    monkeypatch, tmp_path, device, damage, broken, cause, successor
):
    monkeypatch.setattr(supervisor, "run_check", lambda *_: supervisor.Outcome())
    damage(monkeypatch, tmp_path)
    with mock_gpus.installed(monkeypatch, tmp_path, device):
        with pytest.warns(BackendWarning, match=f"its {broken} back end.*{cause}") as warned:
            plans = [first_call(m=m) for m in (4096, 1, 300)]
        assert len(warned) == 1
        assert {plan.backend for plan in plans} == {successor}
        assert cause in str(request().plan())
        with pytest.raises((ImportError, OSError, RuntimeError), match=cause):
            first_call(backend=broken)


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
