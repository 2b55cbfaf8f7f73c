"""float32 on tensor cores, in parts and as TF32, on every back end."""

import math

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.problem import bf16x3
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.runtime.gemm import forget_plans
from tests import support
from tests.dispatch.problems import problem
from tests.support import DEVICE, assert_accurate, assert_exact, integers, normal

BF16, FP32 = torch.bfloat16, torch.float32
LARGEST, SMALLEST = torch.finfo(FP32).max, 2.0**-149


@pytest.fixture(params=support.BACKENDS)
def on_tensor_cores(request, monkeypatch):
    """However small a product is, its repacks are worth making."""
    monkeypatch.setattr(planner, "_repack_us", lambda v, _: -1e6 * _is_prepared(v.problem))
    forget_plans()
    with hybrid.options(backend=request.param):
        yield
    forget_plans()


def _is_prepared(prepared):
    return prepared.whole is not None or prepared.rounded


def is_bf16x3(a, b):
    assert hybrid.explain(a, b).fallback is not None
    return hybrid.matmul(a, b)


def skip_kernels(monkeypatch, fallback):
    """Either the fallback kernel does nothing, or it alone does anything."""
    for backend in REGISTRY.values():

        def bind(plan, device, bind=backend.bind):
            is_skipped = getattr(plan.config, "fallback", False) == fallback
            return (lambda *_: None) if is_skipped else bind(plan, device)

        monkeypatch.setattr(backend, "bind", bind)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_parts_are_no_less_accurate_than_torch(on_tensor_cores, monkeypatch, layout):
    skip_kernels(monkeypatch, fallback=True)
    m, n, k = (1000, 1001, 4099) if support.HAS_GPU else (21, 35, 1027)
    a, b = normal((m, k), FP32, layout[0]), normal((k, n), FP32, layout[1])
    result, reference = is_bf16x3(a, b), a.double() @ b.double()
    assert_accurate(result, a, b, a @ b)
    assert (result - reference).norm() <= (a @ b - reference).norm()


def test_parts_carry_every_bit_of_every_magnitude(on_tensor_cores, monkeypatch):
    skip_kernels(monkeypatch, fallback=True)
    a = normal((2, 44, 64), FP32) * 2.0 ** torch.arange(-152, 24, 2, device=DEVICE).view(2, 44, 1)
    a[0, 0, 0], eye = SMALLEST, torch.eye(64, device=DEVICE)
    assert torch.equal(is_bf16x3(a, eye), a)
    assert torch.equal(is_bf16x3(eye, a.mT), a.mT)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, LARGEST, -(2.0**30)], ids=str)
@pytest.mark.parametrize("operand", [0, 1])
def test_values_that_parts_cannot_carry_come_out_as_in_torch(on_tensor_cores, operand, value):
    a, b = integers((24, 40), FP32).sign(), integers((40, 32), FP32).sign()
    a[3], b[:, 5] = 0, 0
    a[3, 7], b[7, 5] = (value, 1) if operand == 0 else (1, value)
    assert_exact(is_bf16x3(a, b), a.double() @ b.double())


def test_a_large_value_needs_no_fallback(on_tensor_cores, monkeypatch):
    skip_kernels(monkeypatch, fallback=True)
    a, b = normal((24, 40), FP32), normal((40, 32), FP32)
    a[3, 7] = b[7, 5] = 1e8
    assert_accurate(is_bf16x3(a, b), a, b, a @ b)
    assert bf16x3.limit(40) > 1e8


@pytest.mark.parametrize("a_batch", [(2, 2), (2, 1), (1, 2)], ids=str)
def test_the_fallback_redoes_only_the_tiles_that_a_value_touches(
    on_tensor_cores, monkeypatch, a_batch
):
    a, b = integers((*a_batch, 40, 16), FP32), integers((2, 2, 16, 72), FP32)
    a[-1, -1, 35, 0], b[0, 1, 3, 70] = math.inf, 2.0**100
    skip_kernels(monkeypatch, fallback=False)
    out = hybrid.matmul(a, b, out=torch.full((2, 2, 40, 72), 0.5, device=DEVICE))
    is_touched = torch.zeros_like(out, dtype=torch.bool)
    is_touched[..., 32:, :] = a.isinf().any(-1).any(-1)[..., None, None]
    is_touched[0, 1, :, 64:] = True
    assert_exact(out, torch.where(is_touched, a.double() @ b.double(), 0.5))


def test_the_fallback_applies_the_whole_epilogue(on_tensor_cores):
    """An activation may hide the Inf that its gate or up overflowed to."""
    x, weight = integers((8, 16), FP32).abs(), integers((80, 16), FP32)
    weight[75], x[:, 2] = 0, 1
    weight[75, 2] = 2.0**110
    gate, up = (x.double() @ weight.double().T).chunk(2, -1)
    assert_exact(hybrid.gated_linear(x, weight, activation="relu"), gate.relu() * up)


@pytest.mark.parametrize(("alpha", "first"), [(0.5, 1), (0.5, math.inf), (3 * 2.0**-120, 1)])
def test_parts_with_alpha_and_an_addend_in_place(on_tensor_cores, alpha, first):
    a, b, c = integers((24, 40), FP32), integers((40, 32), FP32), integers((24, 32), FP32)
    a[0, 0] = first
    c *= alpha
    reference = alpha * a.double() @ b.double() - 2 * c.double()
    assert_exact(hybrid.addmm(c, a, b, alpha=alpha, beta=-2, out=c), reference)


@pytest.mark.parametrize("value", [1.0, math.inf, torch.finfo(BF16).max])
def test_bfloat16_by_float32(on_tensor_cores, value):
    a, b = normal((20, 520), BF16), normal((520, 24), FP32).clamp(-1, 1)
    a[0, 0] = value
    result, sums = hybrid.matmul_reduce(a, b, "sum")
    assert_accurate(result[1:], a[1:], b, a[1:].float() @ b)
    torch.testing.assert_close(result[0], (a.double() @ b.double())[0].float())
    torch.testing.assert_close(sums, a.double().sum(1).float())


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_tf32_rounds_to_nearest_in_every_layout(on_tensor_cores, layout):
    a, b = normal((2, 72, 200), FP32, layout[0]), normal((200, 40), FP32, layout[1])
    rounded = [((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(FP32).double() for x in (a, b)]
    with support.allowing_tf32():
        assert_accurate(hybrid.matmul(a, b), a, b, rounded[0] @ rounded[1], tf32=True)


@pytest.mark.parametrize(
    ("arch", "sizes", "options", "is_bf16x3"),
    [
        ("sm_90", (4096, 4096, 4096), {}, True),
        ("sm_80", (4096, 4096, 4096), {}, True),
        ("sm_90", (128, 128, 128), {}, False),
        ("sm_90", (4, 4096, 4096), {}, False),  # bound by memory
        ("sm_90", (500_000, 32, 96), {}, False),  # the copies would outweigh the product
        ("sm_120", (4096, 4096, 4096, "nn"), {}, False),  # its FMA units are over a sixth as fast
        ("sm_80", (8192, 8192, 8), {}, False),  # too few products to hide those left out
        ("sm_90", (4096, 4096, 4096), {"batch_invariant": True}, False),
    ],
)
def test_parts_are_used_where_they_gain(arch, sizes, options, is_bf16x3):
    plan = make_plan(problem(*sizes, dtype=FP32), ARCHS[arch], Options(**options))
    assert ("split a, split b" in plan.label) == is_bf16x3


@pytest.mark.parametrize(("arch", "repacks"), [("sm_90", 2), ("sm_80", 0)])
def test_triton_rounds_beforehand_where_its_tensor_cores_read_shared_memory(arch, repacks):
    large = problem(4096, 4096, 4096, "nn", FP32, tf32=True)
    plan = make_plan(large, ARCHS[arch], Options("triton"))
    assert [repack.word for repack in plan.repacks] == ["rounded"] * repacks
