"""`quantize`, and the gradients that pass straight through it."""

import pytest
import torch
from torch.autograd import forward_ad

import hybrid
from tests.hybrid.eight_bit import (
    BF16,
    E4M3,
    E5M2,
    F32,
    K,
    M,
    N,
    grouped_reference,
    lossless,
    made_by,
    offsets,
    restored,
)
from tests.hybrid.pytorch import assert_all_exact, doubled, small, with_gradients
from tests.support import DEVICE, runs_triton

pytestmark = runs_triton
SCALE_SHAPES = {
    "tensor": (),
    "row": (2, 130, 1),
    "column": (2, 1, 259),
    "1x128": (2, 130, 3),
    "128x1": (2, 2, 259),
    "128x128": (2, 2, 3),
}
# The largest value, and half a step: relative, and among the smallest values.
FORMATS = {E4M3: (448, 2**-4, 2**-10), E5M2: (57344, 2**-3, 2**-17), torch.int8: (127, 0, 0.5)}
each_scaling = pytest.mark.parametrize("scaling", SCALE_SHAPES)
each_dtype = pytest.mark.parametrize("dtype", FORMATS, ids=str)


@each_scaling
@each_dtype
def test_each_factor_fills_the_range_and_values_are_the_nearest(scaling, dtype):
    x = (torch.randn(2, 259, 130, device=DEVICE) * torch.randn(259, 1, device=DEVICE).exp()).mT
    values, scale = hybrid.quantize(x, scaling, dtype)
    assert (values.dtype, values.shape, values.stride()) == (dtype, x.shape, x.stride())
    assert (scale.dtype, scale.shape) == (F32, SCALE_SHAPES[scaling])

    largest, relative, absolute = FORMATS[dtype]
    factors = restored(torch.ones_like(x), scale)
    bound = (x.abs() * relative).maximum(factors * absolute) + x.abs() * 2**-22
    assert ((restored(values, scale) - x).abs() <= bound).all()
    numbers = torch.arange(scale.numel(), device=DEVICE).view(scale.shape)
    owners = restored(torch.ones_like(x), numbers)
    assert owners[values.double().abs() == largest].unique().numel() == scale.numel()


@each_dtype
@pytest.mark.parametrize("source", [BF16, torch.float16, F32], ids=str)
def test_zeros_and_extremes_stay_finite(dtype, source):
    info = torch.finfo(source)
    x = torch.tensor([[0, 0], [info.max, -1], [info.tiny, 0]], dtype=source, device=DEVICE)
    values, scale = hybrid.quantize(x, "row", dtype)
    assert (scale > 0).all()
    torch.testing.assert_close(restored(values, scale)[:, 0], x.double()[:, 0], rtol=1e-6, atol=0)


@each_dtype
def test_what_is_not_finite_shows_in_its_own_row_of_a_product(dtype):
    x = torch.tensor([[torch.nan, 1], [torch.inf, 1], [2, 1]], device=DEVICE)
    values, scale = hybrid.quantize(x, "row", dtype)
    result = hybrid.scaled_mm(values, values[2:].T, scale, scale[2:], backend="torch")
    assert result.isfinite().flatten().tolist() == [False, False, True]


@each_scaling
@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_tensors(scaling, shape):
    values, scale = hybrid.quantize(small(*shape), scaling)
    assert values.shape == shape
    assert (scale == 1).all()


@each_scaling
def test_no_value_is_read_on_the_host(scaling):
    _, scale = hybrid.quantize(torch.empty(2, 130, 259, device="meta"), scaling)
    assert scale.shape == SCALE_SHAPES[scaling]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([[1.0]], TypeError, "x must be a Tensor"),
        ([torch.ones(2, 2), "rows"], ValueError, "scaling must be one of 'tensor', 'row'"),
        ([torch.ones(2, 2), "row", BF16], ValueError, "dtype must be"),
        ([torch.ones(2)], RuntimeError, "at least 2 dimensions"),
        ([torch.ones(2, 2).int()], RuntimeError, "x must be bfloat16"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        hybrid.quantize(*arguments)


def linear(x, weight, scalings=("row", "row"), dtype=E4M3):
    x8, x_scale = hybrid.quantize(x, scalings[0], dtype)
    weight8, weight_scale = hybrid.quantize(weight, scalings[1], dtype)
    return hybrid.scaled_mm(x8, weight8.T, x_scale, weight_scale.t())


@pytest.mark.parametrize("scalings", [("tensor",) * 2, ("row",) * 2, ("1x128", "128x128")], ids=str)
def test_gradients_pass_straight_through_unrounded(scalings):
    inputs = lossless(M, K), lossless(N, K)
    # Gradients this small would be zeros in FP8.
    with made_by("ours", 3):
        results = with_gradients(lambda *x: linear(*x, scalings) * 2**-30, *inputs)
    assert_all_exact(results, with_gradients(lambda x, w: x @ w.T * 2**-30, *doubled(inputs)))


def test_gradients_pass_through_int8_and_only_8_bits_are_saved():
    inputs, saved = (small(M, K, grad=True), small(N, K, grad=True)), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with made_by("torch", 3), hooks:
        results = with_gradients(lambda *x: linear(*x, dtype=torch.int8), *inputs)
    assert_all_exact(results[1:], with_gradients(lambda x, w: x @ w.T, *doubled(inputs))[1:])
    assert sum(x.untyped_storage().nbytes() for x in saved) < 1.1 * (M + N) * K


def test_a_layer_of_experts_trains():
    def experts(x, weights):
        x8, x_scale = hybrid.quantize(x, "row")
        weights8, scales = hybrid.quantize(weights, "row")
        return hybrid.grouped_mm(x8, weights8.mT, offsets(), scale_a=x_scale, scale_b=scales.mT)

    inputs = lossless(M, K), lossless(3, N, K)
    with made_by("ours", 3):
        results = with_gradients(experts, *inputs)
    expected = with_gradients(lambda x, w: grouped_reference(x, w.mT), *doubled(inputs))
    assert_all_exact(results, expected)


def test_double_backward():
    def second_derivative(function, x, weight, cotangent):
        (first,) = torch.autograd.grad(function(x, weight), x, cotangent, create_graph=True)
        return torch.autograd.grad(first, (weight, cotangent), x.detach())

    inputs = lossless(M, K), lossless(N, K), small(M, N, grad=True)
    with made_by("torch", 5):
        results = second_derivative(linear, *inputs)
    assert_all_exact(results, second_derivative(lambda x, w: x @ w.T, *doubled(inputs)))


CHANGES = {
    "a slice": lambda x8, scale: (x8[1:], scale[1:]),
    "a copy of the values": lambda x8, scale: (x8.clone(), scale),
    "another scale": lambda x8, scale: (x8, 2 * scale),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_gradient_that_cannot_arrive_is_an_error(change):
    x8, scale = CHANGES[change](*hybrid.quantize(lossless(8, 16), "row"))
    result = hybrid.scaled_mm(x8, x8.T, scale, scale.T, backend="torch")
    with pytest.raises(RuntimeError, match=r"quantize x.detach\(\)"):
        result.sum().backward()


def test_a_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        hybrid.quantize(forward_ad.make_dual(small(8, 16), small(8, 16)))
