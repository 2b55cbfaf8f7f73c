"""`scaled_mm` and int8 products as PyTorch sees them. The kernels have their own tests."""

import pytest
import torch
from torch.autograd import forward_ad

import hybrid
from tests.hybrid.eight_bit import (
    BF16,
    E4M3,
    E5M2,
    F32,
    K_BLOCKS,
    N_BLOCKS,
    K,
    M,
    N,
    made_by,
    operands,
    ours_and_torchs,
    powers,
    restored,
)
from tests.hybrid.pytorch import assert_all_exact, doubled, small, with_gradients
from tests.support import DEVICE, assert_exact, expect_calls, runs_triton

pytestmark = runs_triton
SCALINGS = {
    "tensor": ((), (1,)),
    "rows": ((M, 1), (1, N)),
    "rows by tensor": ((M, 1), ()),
    "1x128 by 128x128": ((M, K_BLOCKS), (K_BLOCKS, N_BLOCKS)),
    "1x128 by 1x128": ((M, K_BLOCKS), (K_BLOCKS, N)),
}


def arguments(scaling="rows", dtype=E4M3):
    return *operands(dtype=dtype), *(powers(*shape) for shape in SCALINGS[scaling])


def reference(a, b, scale_a, scale_b):
    return restored(a, scale_a) @ restored(b, scale_b)


@ours_and_torchs
@pytest.mark.parametrize(
    ("scaling", "dtype"), [*((name, E4M3) for name in SCALINGS), ("rows", torch.int8)], ids=str
)
def test_each_scaling(by, scaling, dtype):
    inputs = arguments(scaling, dtype)
    with made_by(by):
        result = hybrid.scaled_mm(*inputs)
    assert (result.dtype, result.is_contiguous()) == (BF16, True)
    assert_exact(result, reference(*inputs))


@pytest.mark.parametrize(("m", "k", "n"), [(7, 131, 259), (0, 16, 16), (3, 0, 5), (1, 1, 1)])
def test_the_fallback_takes_any_size_and_stride_and_ignores_autocast(m, k, n):
    a, b = small(k, 2 * m, dtype=E5M2).T[::2], small(k, n, dtype=E4M3)
    blocks = -(-k // 128)
    scale_a, scale_b, bias = (
        powers(blocks, m).T * (1 + 2**-10),
        powers(blocks, -(-n // 128)),
        small(n),
    )
    with made_by("torch"), torch.autocast(DEVICE, BF16):
        result = hybrid.scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=F32)
    assert_exact(result, reference(a, b, scale_a, scale_b) + bias)


@ours_and_torchs
def test_out_is_written_and_then_added_to(by):
    inputs, out = arguments(), torch.full((M, N), torch.nan, device=DEVICE)
    with made_by(by, 2):
        assert hybrid.scaled_mm(*inputs, out=out) is out
        version = out._version
        assert hybrid.scaled_mm(*inputs, out=out, accumulate=True) is out
    assert out._version > version
    assert_exact(out, 2 * reference(*inputs))


def test_meta_tensors_give_a_shape_and_a_plan():
    a, b, scale_a, scale_b = (x.to("meta") for x in arguments("1x128 by 128x128"))
    with expect_calls("torch", 0):
        result = hybrid.scaled_mm(a, b, scale_a, scale_b, out_dtype=F32)
    assert (result.shape, result.dtype, result.is_meta) == ((M, N), F32, True)
    scales = {"scale_a": scale_a, "scale_b": scale_b}
    plan = hybrid.explain(a, b, **scales, out=result, accumulate=True, arch="sm_80")
    assert (plan.backend, bool(plan.problem.block_scales)) == ("triton", True)
    assert plan.problem.epilogue.inputs == (plan.problem.out,)


MISTAKES = {
    "scale_b must be a Tensor": (TypeError, {"scale_b": 2.0}),
    "scale_a must be a Tensor": (TypeError, {"scale_a": None}),
    rf"fit no scaling.*\({M}, 1\).*\({M}, {K_BLOCKS}\)": (
        RuntimeError,
        {"scale_a": lambda: powers(M, 7)},
    ),
    "needs a float32 out": (RuntimeError, {"accumulate": True}),
    "float8_e4m3fn or float8_e5m2": (RuntimeError, {"a": lambda: small(M, K)}),
    "backend must be one of": (ValueError, {"backend": "cublas"}),
    "gradients are recorded": (
        RuntimeError,
        {"out": lambda: small(M, N), "bias": lambda: small(N, grad=True)},
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    error, changes = MISTAKES[message]
    keywords = dict(zip(("a", "b", "scale_a", "scale_b"), arguments(), strict=True))
    keywords |= {name: x() if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        hybrid.scaled_mm(**keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"accumulate": True}, "need scale_a and scale_b"),
        ({"scale_a": 1, "activation": "relu"}, "take no scales"),
        ({"offs": 1, "bias": 1}, "offs cannot be combined"),
    ],
)
def test_explain_refuses_what_no_function_does(keywords, message):
    with pytest.raises(ValueError, match=message):
        hybrid.explain(*operands(), **keywords)


@pytest.mark.parametrize("scaling", ["tensor", "rows", "1x128 by 128x128"])
def test_scales_and_bias_have_their_exact_gradients(scaling):
    a, b, *scales = arguments(scaling)
    inputs = [x.requires_grad_() for x in (*scales, small(N, dtype=F32))]
    with made_by("torch", 3):
        results = with_gradients(
            lambda s, t, bias: hybrid.scaled_mm(a, b, s, t, bias=bias, out_dtype=F32), *inputs
        )
    expected = with_gradients(lambda s, t, bias: reference(a, b, s, t) + bias, *doubled(inputs))
    assert_all_exact(results, expected)


def test_a_gradient_that_is_rounded_to_fp8_comes_with_a_warning():
    a, *others = arguments()
    with made_by("torch", 2), pytest.warns(UserWarning, match="rounds to torch.float8_e4m3fn"):
        results = with_gradients(lambda a: hybrid.scaled_mm(a, *others), a.requires_grad_())
    expected = with_gradients(lambda a: reference(a, *others), *doubled([a]))
    assert results[1].dtype == E4M3
    assert_exact(results[1].float(), expected[1].to(E4M3).float())


def test_a_tangent_is_refused_and_not_dropped():
    a, b, scale_a, scale_b = arguments()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(scale_a, scale_a)
        with pytest.raises(NotImplementedError, match="jvp"):
            hybrid.scaled_mm(a, b, dual, scale_b, backend="torch")
        with pytest.raises(RuntimeError, match="out cannot be used"):
            hybrid.scaled_mm(a, b, dual, scale_b, out=small(M, N))
    with pytest.raises(NotImplementedError, match=r"torch\.func cannot"):
        torch.func.grad(lambda scale: hybrid.scaled_mm(a, b, scale, scale_b).sum())(scale_a)


INTEGER_CALLS = {
    "mm": (hybrid.mm, (M, K), (K, N)),
    "bmm": (hybrid.bmm, (3, M, K), (3, K, N)),
    "one row": (hybrid.matmul, (K,), (K, N)),
}


@ours_and_torchs
@pytest.mark.parametrize("call", INTEGER_CALLS)
def test_int8_gives_exact_int32(by, call):
    function, *shapes = INTEGER_CALLS[call]
    a, b = (x.random_(-128, 128) for x in operands(*shapes, dtype=torch.int8))
    out = torch.empty(0, dtype=torch.int32, device=DEVICE)
    with made_by(by, 2):
        result = function(a, b, out_dtype=torch.int32)
        assert function(a, b, out_dtype=torch.int32, out=out) is out
    assert result.dtype == torch.int32
    assert_all_exact([result, out], [a.double() @ b.double()] * 2)


def test_the_int8_fallback_keeps_sums_that_float32_would_round():
    a = torch.full((1, 4097), 127, dtype=torch.int8, device=DEVICE)
    assert hybrid.mm(a, a.T, torch.int32, backend="torch").item() == 4097 * 127**2
