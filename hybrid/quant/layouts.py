"""A matrix and its transpose in FP8, as the three products of a layer's training need them.

Hopper's FP8 tensor cores read both operands along K, and each tensor of a layer meets two products
whose K runs along different dimensions of it.
"""

import torch
from torch import Tensor

from ..dispatch.problem import VECTOR_BYTES
from ..dispatch.problem.formats import SCALE_BLOCK
from ..ops.eager import is_eager
from ..ops.library import define
from . import kernels
from .kernels import Quantized
from .quantization import by_torch


def quantize_both(
    x: Tensor, square: bool, plain: bool = True, transposed: bool = True
) -> tuple[Quantized | None, Quantized | None]:
    """`quantize` of `x` and of `x.T`, by "128x128" if `square` and otherwise by "1x128".

    Both are row-major with aligned rows, and come from one pass. No gradient is recorded.
    """
    if not (plain or transposed):
        return None, None
    is_direct, (rows, cols) = is_eager(x), x.shape
    # A view that changes nothing would still show in host time.
    if is_direct and not (rows % VECTOR_BYTES or cols % VECTOR_BYTES or torch.is_grad_enabled()):
        found = _compute(x, square, plain, transposed)
        first, last = found[0], found[-2]
    else:
        compute = _compute if is_direct else _quantize_both_op
        found = compute(x.detach(), square, plain, transposed)
        first = found[0][:, :cols] if plain else found[0]
        last = found[-2][:, :rows] if transposed else found[-2]
    return (first, found[1]) if plain else None, (last, found[-1]) if transposed else None


def _allocate(x: Tensor, square: bool, plain: bool, transposed: bool) -> list[Tensor]:
    tensors: list[Tensor] = []
    for rows, cols in [x.shape] * plain + [x.shape[::-1]] * transposed:
        pitch = (cols + VECTOR_BYTES - 1) // VECTOR_BYTES * VECTOR_BYTES
        lines = (rows + SCALE_BLOCK - 1) // SCALE_BLOCK if square else rows
        shape = lines, (cols + SCALE_BLOCK - 1) // SCALE_BLOCK
        values = x.new_empty((rows, pitch), dtype=torch.float8_e4m3fn)
        tensors += values, x.new_empty_strided(shape, (1, lines), dtype=torch.float32)
    return tensors


def _compute(x: Tensor, square: bool, plain: bool, transposed: bool) -> list[Tensor]:
    tensors = _allocate(x, square, plain, transposed)
    first = (tensors[0], tensors[1]) if plain else None
    second = (tensors[-2], tensors[-1]) if transposed else None
    if not kernels.fill_both(x, square, first, second):
        for matrix, pair in (x, first), (x.T, second):
            if pair is not None:
                values, scale = by_torch(matrix, "128x128" if square else "1x128", pair[0].dtype)
                pair[0].zero_()[:, : matrix.shape[1]] = values
                pair[1].copy_(scale)
    return tensors


_quantize_both_op = define(
    "quantize_both(Tensor x, bool square, bool plain, bool transposed) -> Tensor[]",
    _compute,
    _allocate,
)
