"""The rules of MXFP8, MXFP4 and NVFP4, whose 8-bit scales each hold for 32 or 16 values along K.

Scales are plain or swizzled. Plain ones are a matrix that is laid out as their operand is. Swizzled
ones are a vector, in the order that cuBLAS and tcgen05 read: tiles of 128 lines by 4 blocks follow
one another along K, and then along the lines. Within a tile, the scale of line `i` and block `j` is
at `i % 32 * 16 + i // 32 * 4 + j`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import OUTER_SCALES, Matrix, Operand, Problem, Scales
from .epilogue.presets import SCALES
from .formats import MICROSCALED, Format, dtype_name
from .lowering import Layout
from .scaling import Side

TILE_LINES, TILE_BLOCKS = 128, 4
_SCALE_DTYPES = frozenset(scale for _, scale in MICROSCALED)


def are_microscales(scales: Sequence[Tensor]) -> bool:
    return any(scale.dtype in _SCALE_DTYPES for scale in scales)


def swizzled_shape(lines: int, blocks: int) -> tuple[int, int]:
    """The rows of tiles, and the scales in each."""
    tiles = (blocks + TILE_BLOCKS - 1) // TILE_BLOCKS
    return (lines + TILE_LINES - 1) // TILE_LINES, tiles * TILE_BLOCKS * TILE_LINES


def with_microscales(problem: Problem, a: Tensor, b: Tensor, scales: Sequence[Tensor]) -> Problem:
    """`scales` are those of the blocks, and then any of the two tensors."""
    of_a, of_b = _format("a", a, scales[0]), _format("b", b, scales[1])
    if (of_a.bits, of_a.scale_dtype) != (of_b.bits, of_b.scale_dtype):
        raise RuntimeError(f"a and b must have one format, not {of_a.name} and {of_b.name}")
    if problem.ragged == "k":
        raise RuntimeError(f"offs cannot cut K for {of_a.name}, whose blocks run along it")
    if (scales[0].ndim == 1) != (scales[1].ndim == 1):
        raise RuntimeError("scale_a and scale_b must both be swizzled vectors, or both be plain")
    k = a.shape[-1] * of_a.packing
    sides = Side.of(a, scales[0], False), Side.of(b, scales[1], True)
    left, right = (_block_scales(side, of_a, k, problem.batch) for side in sides)
    if scales[2:]:
        outer = [_tensor_scale(side, scales[2 + side.is_b], problem.batch) for side in sides]
        left, right = left._replace(outer=outer[0]), right._replace(outer=outer[1])
    return problem._replace(
        a=Operand(problem.a.matrix, of_a, left), b=Operand(problem.b.matrix, of_b, right)
    )


def _format(name: str, values: Tensor, scale: Tensor) -> Format:
    if found := MICROSCALED.get((values.dtype, scale.dtype)):
        return found
    pairs = (
        f"{dtype_name(x)} with {dtype_name(y)} ({z.name})" for (x, y), z in MICROSCALED.items()
    )
    raise RuntimeError(
        f"{name} and scale_{name} are {dtype_name(values.dtype)} and {dtype_name(scale.dtype)}. "
        f"Beside 8-bit scales they must be one of: {'; '.join(pairs)}"
    )


def _block_scales(side: Side, own: Format, k: int, batch: tuple[int, ...]) -> Scales:
    assert own.scale_block is not None
    if plain := side.blocks(batch, k, 1, own.scale_block):
        return Scales(plain, own.scale_block)
    scale, blocks = side.scale, -(-k // own.scale_block)
    rows, cols = swizzled_shape(side.lines, blocks)
    if not batch and scale.shape == (rows * cols,) and scale.is_contiguous():
        tiles = Matrix(scale.dtype, rows, cols, cols, 1, (), Layout.of(scale).alignment)
        return Scales(tiles.T if side.is_b else tiles, own.scale_block, swizzled=True)
    swizzled = "" if batch else f", or be {rows * cols} contiguous swizzled scales"
    raise RuntimeError(
        f"{SCALES[side.is_b]} of {own.name} must have shape {side.shape(side.lines, blocks)}"
        f"{swizzled}, not {tuple(scale.shape)} with strides {scale.stride()}"
    )


def _tensor_scale(side: Side, scale: Tensor, batch: tuple[int, ...]) -> Matrix:
    is_one = scale.numel() == 1 or (side.groups and scale.shape in (side.groups, side.shape(1, 1)))
    matrix = side._replace(scale=scale).whole_lines(batch, None)
    if scale.dtype == torch.float32 and is_one and matrix:
        return matrix
    raise RuntimeError(
        f"{OUTER_SCALES[side.is_b]} must be one float32 value for each matrix, not "
        f"{dtype_name(scale.dtype)} of shape {tuple(scale.shape)}"
    )
