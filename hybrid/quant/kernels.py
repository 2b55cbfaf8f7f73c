"""`quantize` on the Triton kernels. Each function returns None where torch has to do the work.

The tiles give a thread 32 or 64 values. They were not fitted on a GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..dispatch.problem.formats import SCALE_BLOCK, dtype_name
from ..dispatch.runtime.steps import launch
from ..triton_kernels.steps.config import VECTOR

Quantized = tuple[Tensor, Tensor]  # the values and their scale
Block = tuple[int | None, int | None]  # the rows and columns under one scale. None is all of them

LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
FIND_PEAKS, QUANTIZE_TILES = "quantize.tiles:find_peaks", "quantize.tiles:quantize_tiles"
SMALL_TILE, LONGEST_ROW = 4096, 32768  # values. A tile stays in registers


def quantize(x: Tensor, block: Block, dtype: torch.dtype) -> Quantized | None:
    values = torch.empty_like(x, dtype=dtype)
    is_transposed = not values.is_contiguous()
    if not x.numel() or (is_transposed and not values.mT.is_contiguous()):
        return None
    scale = _empty_scale(x, block)
    if is_transposed:
        is_done = _fill(x.mT, block[::-1], values.mT, scale.mT if scale.ndim else scale)
    else:
        is_done = _fill(x, block, values, scale)
    return (values, scale) if is_done else None


def fill_both(
    x: Tensor, square: bool, plain: Quantized | None, transposed: Quantized | None
) -> bool:
    """Write the tensors that `quantize_both` has allocated, in one pass over a matrix."""
    m, n = x.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    tensors = x, *(plain or (None, None)), *(transposed or (None, None))
    written = plain[0].stride(0) if plain else 0, transposed[0].stride(0) if transposed else 0
    pitches, in_pairs = (n, x.stride(0), *written), int(bool(plain and transposed) and not square)
    programs = -(-m // SCALE_BLOCK) * -(-n // SCALE_BLOCK) << in_pairs
    constants = {"BLOCK": SCALE_BLOCK, "SQUARE": square, "PAIRS": in_pairs}
    constants |= _format(x, torch.float8_e4m3fn)
    return launch("quantize.tiles:quantize_both", programs, 8, tensors, pitches, (m,), **constants)


def _empty_scale(x: Tensor, block: Block) -> Tensor:
    if block == (None, None):
        return x.new_empty((), dtype=torch.float32)
    rows, cols = (-(-size // (run or size)) for size, run in zip(x.shape[-2:], block, strict=True))
    if block == (1, SCALE_BLOCK):
        return x.new_empty(*x.shape[:-2], cols, rows, dtype=torch.float32).mT
    return x.new_empty(*x.shape[:-2], rows, cols, dtype=torch.float32)


def _fill(x: Tensor, block: Block, values: Tensor, scale: Tensor) -> bool:
    """`values` are contiguous."""
    count, (m, n) = math.prod(x.shape[:-2]), x.shape[-2:]
    x = x.reshape(count, m, n)
    x = x if x.stride(2) == 1 else x.contiguous()
    scale = scale.view(count, *scale.shape[-2:]) if scale.ndim else scale.view(1, 1, 1)
    rows, cols = _tile(block, n)
    programs, warps = count * -(-m // rows) * -(-n // cols), max(4, rows * cols // 2048)
    pitches = n, x.stride(0) if count > 1 else 0, x.stride(1)
    strides = (step * (size > 1) for size, step in zip(scale.shape, scale.stride(), strict=True))
    numbers = m, *strides
    tiling = {"ROWS": rows, "COLS": cols, "DOWN": block[0] != 1, "ACROSS": block[1] != 1}
    peaks = None
    if block[0] is None or (block[1] is None and n > cols):
        peaks = torch.zeros_like(scale, dtype=torch.int32)
        if not launch(FIND_PEAKS, programs, warps, (x, peaks), pitches, numbers, **tiling):
            return False
    tensors, constants = (x, peaks, values, scale), tiling | _format(x, values.dtype)
    return launch(QUANTIZE_TILES, programs, warps, tensors, pitches, numbers, **constants)


def _tile(block: Block, n: int) -> tuple[int, int]:
    if block[0] != 1:
        return SCALE_BLOCK, SCALE_BLOCK
    longest = LONGEST_ROW if n % VECTOR == 0 else LONGEST_ROW // 4
    cols = block[1] or (1 << (n - 1).bit_length() if n <= longest else SMALL_TILE)
    cols = max(cols, SCALE_BLOCK)
    return max(SMALL_TILE // cols, 1), cols


def _format(x: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    return {"FORMAT": dtype_name(dtype), "LARGEST": LARGEST[dtype], "BY_RECIPROCAL": x.is_cuda}
