"""The kernels of `quantize` give the bits of its torch code."""

import re

import pytest
import torch

import hybrid
from hybrid.dispatch.problem.epilogue.activations import ACTIVATIONS
from hybrid.quant.gated import quantize_gated
from hybrid.quant.layouts import quantize_both
from hybrid.quant.quantization import LARGEST, SCALINGS, by_torch
from tests.cute_kernels.binaries import local_memory_bytes
from tests.support import DEVICE, HAS_GPU, embedded, on_gpu_but, reading_only, runs_triton
from tests.triton_kernels.steps import assert_same_bits, compiled, launched, names_of

pytestmark = runs_triton
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
each_dtype = pytest.mark.parametrize("dtype", LARGEST, ids=str)


def spread_widely(shape, dtype, *layout):
    x = embedded(shape, dtype, *layout)
    return x.copy_(torch.randn(shape) * (2 * torch.randn(shape)).exp().clamp(max=1e3))


def check(x, scaling, dtype=E4M3):
    """Returns the names of the kernels that ran."""
    with launched() as configs:
        values, scale = hybrid.quantize(x, scaling, dtype)
    expected_values, expected_scale = by_torch(x, scaling, dtype)
    assert_same_bits(values, expected_values)
    assert_same_bits(scale, expected_scale)
    assert values.stride() == expected_values.stride()
    if scaling in ("1x128", "128x1"):
        assert (scale.mT if scaling == "1x128" else scale).is_contiguous()
    return names_of(configs)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(
    ("source", "dtype", "layout"),
    [
        pytest.param(BF16, E4M3, ("n", 0, 0), marks=pytest.mark.gpu),
        (torch.float16, torch.float8_e5m2, ("t", 3, 1)),
        pytest.param(torch.float32, torch.int8, ("n", 5, 3), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_every_scaling_of_ragged_stacks(scaling, source, dtype, layout):
    strided = "row" if layout[0] == "t" else "column"
    first = ["find_peaks"] * (scaling in ("tensor", strided))
    x = spread_widely((2, 130, 259 if HAS_GPU else 131), source, *layout)
    assert check(x, scaling, dtype) == [*first, "quantize_tiles"]


@pytest.mark.gpu
def test_a_row_longer_than_any_tile():
    assert check(spread_widely((2, 33000), BF16), "row") == ["find_peaks", "quantize_tiles"]


def test_nothing_outside_the_input_is_read():
    x = spread_widely((130, 131), BF16)
    with reading_only(x):
        assert check(x, "128x1") == ["quantize_tiles"]


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, ::2, ::3], lambda x: x.permute(2, 0, 1), lambda x: x[:1].expand(3, -1, -1)],
    ids=["stepped", "permuted", "repeated"],
)
def test_any_strides(view):
    check(view(spread_widely((3, 10, 21), BF16)), "row")


@pytest.mark.parametrize("dtype", on_gpu_but(list(LARGEST), 0), ids=str)
def test_every_ratio_of_two_bfloat16_values(dtype):
    """These hold the ties, which a quotient that is wrong in its last place rounds wrongly."""
    peaks = 1 + torch.arange(128, device=DEVICE) / 128
    values = (peaks * 2.0 ** -torch.arange(1, 33, device=DEVICE)[:, None]).flatten()
    x = torch.cat([peaks[:, None], values[:-1].expand(128, -1)], 1).to(BF16)
    x = x if HAS_GPU else x[::16]  # the interpreter takes a program for each row
    x[:, ::2] *= -1
    assert check(x, "row", dtype) == ["quantize_tiles"]


@each_dtype
def test_extremes_zeros_and_what_is_not_finite(dtype):
    info = torch.finfo(torch.float32)
    peaks = torch.tensor([0, 1e-44, info.tiny, 1e-36, 1e-30, info.max, torch.inf, torch.nan])
    x = torch.cat([peaks[:, None] * torch.linspace(-1, 1, 61), torch.zeros(8, 3)], 1)
    x[:, -1], x[5:, -2] = -0.0, -1.0
    assert check(x.to(DEVICE), "row", dtype) == ["quantize_tiles"]


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize(
    "wanted", on_gpu_but([(True, True), (True, False), (False, True)], 0), ids=str
)
def test_both_layouts_come_from_one_kernel(square, wanted):
    x = spread_widely((130, 259), BF16, "n", 2)
    with launched() as configs:
        ours = quantize_both(x, square, *wanted)
    with hybrid.options(backend="torch"):
        torchs = quantize_both(x, square, *wanted)
    assert names_of(configs) == ["quantize_squares" if square else "quantize_lines"]
    for pair, matrix, is_wanted in zip(ours + torchs, (x, x.T) * 2, wanted * 2, strict=True):
        assert (pair is not None) == is_wanted
        if pair is not None:
            values, scale = by_torch(matrix, "128x128" if square else "1x128", E4M3)
            assert_same_bits(pair[0], values)
            assert_same_bits(pair[1], scale)
            assert (pair[0].stride(0) % 16, pair[0].stride(1)) == (0, 1)


def assert_same_pairs(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert_same_bits(result[0], other[0])
        assert_same_bits(result[1], other[1])


def test_two_matrices_are_quantised_as_their_stack():
    x, below = spread_widely((128, 40), BF16), spread_widely((128, 40), BF16, "n", 8)
    with launched() as configs:
        ours = quantize_both(x, True, below=below)
    assert names_of(configs) == ["quantize_squares"]
    stack = torch.cat([x, below])
    assert_same_pairs(ours, [by_torch(matrix, "128x128", E4M3) for matrix in (stack, stack.T)])


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("activation", on_gpu_but(list(ACTIVATIONS), 3))
def test_a_gate_runs_in_the_kernel_that_quantises(activation, is_backward):
    rows, inner = (300, 384) if HAS_GPU else (20, 128)
    product = torch.randn(rows, 2 * inner, dtype=BF16, device=DEVICE)
    grad = torch.randn_like(product[:, :inner]) if is_backward else None
    with launched() as configs:
        ours = quantize_gated(product, grad, activation, True)
    with hybrid.options(backend="torch"):
        torchs = quantize_gated(product, grad, activation, True)
    assert names_of(configs) == ["quantize_lines"]
    gate, up = (wide := product.float().requires_grad_()).chunk(2, -1)
    exact = ACTIVATIONS[activation].by_torch(gate) * up
    exact = torch.autograd.grad(exact, wide, grad.float())[0] if is_backward else exact.detach()
    for pair, matrix in zip(ours + torchs, (exact, exact.T) * 2, strict=True):
        values, scale = by_torch(matrix, "1x128", E4M3)
        torch.testing.assert_close(pair[1], scale)
        assert (pair[0].float() != values.float()).float().mean() < 0.01  # those near a tie


@pytest.mark.parametrize(
    ("call", "arch"),
    [
        (lambda x: hybrid.quantize(x, "row"), "sm_80"),
        (lambda x: hybrid.quantize(x, "1x128"), "sm_90"),
        (lambda x: quantize_both(x, square=False), "sm_90"),
        (lambda x: quantize_gated(x, x[:, :128], "silu", True), "sm_90"),
    ],
    ids=["rows", "blocks", "both", "gated"],
)
def test_aligned_tensors_move_in_vectors_and_nothing_spills(call, arch):
    with launched() as configs:
        call(torch.ones(16, 256, dtype=BF16, device=DEVICE))
    ptx, cubin = compiled(*configs, arch)
    assert local_memory_bytes(cubin) == 0
    assert not re.search(r"(ld|st)\.global\.b(8|16)", ptx)
    assert ("cvt.rn.satfinite" in ptx) == (arch == "sm_90")
