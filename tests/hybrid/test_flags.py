"""Torch's flags, and the places where torch itself sets them aside."""

from contextlib import contextmanager

import pytest
import torch

import hybrid
from hybrid.dispatch.problem import flags
from hybrid.ops.plain import bias_gradient
from tests.dispatch.problems import meta
from tests.hybrid.pytorch import both_ways, planned, small, through
from tests.support import DEVICE, allowing_tf32, runs_triton

pytestmark = runs_triton
MATMUL = torch.backends.cuda.matmul
F32 = torch.float32
SPLIT_FLAGS = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}


def test_every_flag_has_been_considered():
    """A flag that a new torch adds is to be honoured, or listed in docs/reference/pytorch.md."""
    constants = type(MATMUL).__getattr__.__code__.co_consts
    names = {x for x in constants if isinstance(x, str) and x.isidentifier() and hasattr(MATMUL, x)}
    assert names - {"prefer_cublaslt_grouped_gemm"} == {
        "allow_tf32",
        "fp32_precision",
        "allow_fp16_accumulation",
        *SPLIT_FLAGS.values(),
        *(f"{name}_split_k" for name in SPLIT_FLAGS.values()),
    }


@both_ways
@pytest.mark.parametrize(
    ("a", "b", "is_tf32"),
    [
        ((16, 32), (32, 16), True),
        ((4, 1, 32), (32, 16), True),  # one matrix of four rows
        ((16, 32), (32,), False),
        ((32,), (32, 16), False),
        ((1, 32), (32, 16), False),
        ((16, 32), (32, 1), False),
        ((16, 1), (1, 16), False),
        ((4, 1, 32), (4, 32, 16), False),
        ((4, 16, 32), (32,), False),
    ],
    ids=str,
)
def test_vector_products_keep_float32(way, a, b, is_tf32):
    with allowing_tf32(), through(way) as functions, planned() as requests:
        functions.matmul(small(*a, dtype=F32), small(*b, dtype=F32))
    # Newer torch multiplies an outer product element by element.
    assert [r.problem.tf32 for r in requests] in ([is_tf32], *[[]] * (a[-1] == 1))


def test_a_lone_row_follows_its_batch_in_batch_invariant_mode():
    with allowing_tf32():
        plan = hybrid.explain(meta(1, 256), meta(256, 256), arch="sm_90", batch_invariant=True)
    assert plan.problem.tf32


def gradient_of(function):
    def differentiate(x):
        x = x.clone().requires_grad_()
        result = function(x)
        return torch.autograd.grad(result, x, torch.cos(result.detach()))[0]

    return differentiate


GUARDED = {
    "matrix_exp": torch.linalg.matrix_exp,
    "matrix_power": lambda x: torch.linalg.matrix_power(x, 3),
    "pinv": torch.linalg.pinv,
    "cholesky backward": gradient_of(torch.linalg.cholesky),
    "qr backward": gradient_of(lambda x: torch.linalg.qr(x).R),
}


@pytest.mark.parametrize("name", GUARDED)
def test_linear_algebra_keeps_float32(name):
    x = torch.randn(24, 24, dtype=torch.float64, device=DEVICE) / 24
    x = x + x.T + torch.eye(24, device=DEVICE)
    expected, x = GUARDED[name](x), x.float()
    with allowing_tf32(), through("enabled"), planned() as requests:
        x @ x.clone()  # a plan that must not be taken for theirs
        result = GUARDED[name](x)
    first, *others = (request.problem.tf32 for request in requests)
    assert (first, set(others)) == (True, {False})
    assert (result - expected).norm() / expected.norm() < 2e-6


@pytest.mark.parametrize(("value", "is_tf32"), [("0", False), ("1", True), ("", True)])
def test_nvidias_override(monkeypatch, value, is_tf32):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    monkeypatch.setattr(flags, "_overridden", flags._overridden.__wrapped__)
    a, stack, offs = meta(256, 256), meta(2, 256, 256), meta(1, 2, dtype=torch.int32)[0]
    with allowing_tf32():
        plans = (
            hybrid.explain(a, a, arch="sm_90"),
            hybrid.explain(a, stack, offs=offs, arch="sm_90"),
        )
    assert [plan.problem.tf32 for plan in plans] == [is_tf32] * 2


@contextmanager
def reducing(dtype, value):
    setattr(MATMUL, SPLIT_FLAGS[dtype], value)
    try:
        yield
    finally:
        setattr(MATMUL, SPLIT_FLAGS[dtype], True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("dtype", SPLIT_FLAGS, ids=str)
@pytest.mark.parametrize("work", [{}, {"activation": "relu"}, {"reduce": "sum"}], ids=str)
@pytest.mark.parametrize(("m", "n"), [(64, 64), (1, 128), (128, 1)])
def test_k_is_split_only_if_the_flag_of_its_dtype_allows(arch, dtype, work, m, n):
    def slices(**options):
        a, b = meta(m, 2**16, dtype=dtype), meta(2**16, n, dtype=dtype, layout="t")
        return hybrid.explain(a, b, arch=arch, **work, **options).choice.slices

    (other,) = set(SPLIT_FLAGS) - {dtype}
    with reducing(dtype, False), reducing(other, (False, False)):
        assert slices() > 1  # partial sums are float32
    with reducing(dtype, (False, False)):
        assert (slices(), slices(split_k=2)) == (1, 2)


CALLS = {
    "plain": lambda x, w: hybrid.linear(x, w),
    "fused": lambda x, w: hybrid.linear(x, w, activation="relu"),
    "bias gradient": lambda x, w: bias_gradient._compute(x.T, w.T, False, None),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_cached_plan_does_not_outlive_a_flag(call):
    x, weight = small(16, 64), small(16, 64)
    with through("direct"), planned() as requests:
        for value in True, (False, False), True:
            with reducing(torch.bfloat16, value):
                CALLS[call](x, weight)
    assert [request.may_split for request in requests] == [True, False]
