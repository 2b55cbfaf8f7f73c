"""A matrix and its transpose in FP8, as the three products of a layer's training need them.

Hopper's FP8 tensor cores read both operands along K, and each tensor of a layer meets two products
whose K runs along different dimensions of it.
"""

import torch
from torch import Tensor

from ..dispatch.problem import VECTOR_BYTES
from ..dispatch.problem.formats import SCALE_BLOCK
from ..dispatch.problem.symbolic import surely
from ..ops.eager import is_eager
from ..ops.library import define
from ..triton_kernels.epilogue.constant import as_constant
from . import kernels
from .kernels import Quantized
from .memory import Empty, empty_beside, empty_like
from .quantization import by_torch

Both = tuple[Quantized | None, Quantized | None]
AS_IT_IS = as_constant([("acc", 0)], (), [(0, 0)])


def quantize_both(
    x: Tensor,
    square: bool,
    plain: bool = True,
    transposed: bool = True,
    below: Tensor | None = None,
) -> Both:
    """`quantize` of `x` and of `x.T`, by "128x128" if `square` and otherwise by "1x128".

    Both are row-major with aligned rows, and come from one pass. No gradient is recorded. A matrix
    of whole squares may have another of its shape `below` it.
    """
    if not (plain or transposed):
        return None, None
    if is_eager(x, below):
        found = _compute(x, square, plain, transposed, below)
    else:
        below = None if below is None else below.detach()
        found = _quantize_both_op(x.detach(), square, plain, transposed, below)
    return without_padding(found, _shape(x, below), plain, transposed)


def allocate(
    empty: Empty, shape: tuple[int, int], square: bool, plain: bool, transposed: bool
) -> list[Tensor]:
    """The values and the scale of each layout that is asked for."""
    tensors: list[Tensor] = []
    for rows, cols in [shape] * plain + [shape[::-1]] * transposed:
        pitch = (cols + VECTOR_BYTES - 1) // VECTOR_BYTES * VECTOR_BYTES
        lines = (rows + SCALE_BLOCK - 1) // SCALE_BLOCK if square else rows
        blocks = lines, (cols + SCALE_BLOCK - 1) // SCALE_BLOCK
        values = empty((rows, pitch), (pitch, 1), kernels.E4M3)
        tensors += values, empty(blocks, (1, lines), torch.float32)
    return tensors


def in_slots(tensors: list[Tensor], plain: bool, transposed: bool) -> kernels.Outputs:
    return [None] * (2 * (not plain)) + tensors + [None] * (2 * (not transposed))


def fill_by_torch(x: Tensor, square: bool, outputs: kernels.Outputs) -> None:
    for matrix, values, scale in zip((x, x.T), outputs[::2], outputs[1::2], strict=True):
        if values is not None and scale is not None:
            found = by_torch(matrix.detach(), "128x128" if square else "1x128", values.dtype)
            values.zero_()[:, : matrix.shape[1]] = found[0]
            scale.copy_(found[1])


def without_padding(
    tensors: list[Tensor], shape: tuple[int, int], plain: bool, transposed: bool
) -> Both:
    def cut(values: Tensor, length: int) -> Tensor:
        # A view that changes nothing would still show in host time.
        return values if surely(length % VECTOR_BYTES == 0) else values[:, :length]

    first = (cut(tensors[0], shape[1]), tensors[1]) if plain else None
    return first, (cut(tensors[-2], shape[0]), tensors[-1]) if transposed else None


def _shape(x: Tensor, below: Tensor | None) -> tuple[int, int]:
    rows, cols = x.shape
    return rows if below is None else 2 * rows, cols


def _fake(
    x: Tensor, square: bool, plain: bool, transposed: bool, below: Tensor | None = None
) -> list[Tensor]:
    return allocate(empty_like(x), _shape(x, below), square, plain, transposed)


def _compute(
    x: Tensor, square: bool, plain: bool, transposed: bool, below: Tensor | None = None
) -> list[Tensor]:
    tensors = allocate(empty_beside(x), _shape(x, below), square, plain, transposed)
    outputs = in_slots(tensors, plain, transposed)
    if square:
        is_done = kernels.fill_squares(x, below, outputs)
    else:
        is_done = kernels.fill_lines(x, None, AS_IT_IS, outputs)
    if not is_done:
        fill_by_torch(x if below is None else torch.cat([x, below]), square, outputs)
    return tensors


_quantize_both_op = define(
    "quantize_both(Tensor x, bool square, bool plain, bool transposed, Tensor? below=None) "
    "-> Tensor[]",
    _compute,
    _fake,
)
