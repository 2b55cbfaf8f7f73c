"""`quantize` on the Triton kernels. Each function returns None where torch has to do the work.

The tiles give a thread 32 or 64 values. The strips and squares are the best of a few on an H100.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.problem.formats import SCALE_BLOCK, dtype_name
from ..dispatch.runtime.steps import launch
from ..triton_kernels.epilogue.constant import Constant
from ..triton_kernels.steps.config import VECTOR

Quantized = tuple[Tensor, Tensor]  # the values and their scale
Block = tuple[int | None, int | None]  # the rows and columns under one scale. None is all of them
Outputs = Sequence[Tensor | None]  # the values and scale of a matrix, and those of its transpose

E4M3 = torch.float8_e4m3fn
LARGEST = {E4M3: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
FIND_PEAKS, QUANTIZE_TILES = "quantize.tiles:find_peaks", "quantize.tiles:quantize_tiles"
SQUARES, LINES = "quantize.layouts:quantize_squares", "quantize.layouts:quantize_lines"
STRIP, STRIP_WARPS, SQUARE_WARPS = 64, 4, 8  # a strip has so many lines of one block
NARROW_STRIP = 32  # for a gate's gradient, which has two halves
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


def fill_squares(x: Tensor, below: Tensor | None, outputs: Outputs) -> bool:
    """The tensors that `layouts` has allocated, by "128x128". `below` has further rows."""
    if x.stride(1) != 1 or (below is not None and below.stride() != x.stride()):
        x, below = x.contiguous(), None if below is None else below.contiguous()
    m, n = x.shape[0] * (1 if below is None else 2), x.shape[1]
    run = _run(SCALE_BLOCK, SQUARE_WARPS) if outputs[2] is not None else 1
    arguments = (x, below, *outputs), (n, x.stride(0), *_pitches(outputs)), (m,)
    return launch(SQUARES, _squares(m, n), SQUARE_WARPS, *arguments, RUN=run, **_format(x, E4M3))


def fill_lines(x: Tensor, grad: Tensor | None, epilogue: Constant, outputs: Outputs) -> bool:
    """The same by "1x128", of `x` or of an epilogue of its halves and of `grad`."""
    x = x if x.stride(1) == 1 else x.contiguous()
    m, n = x.shape[0], x.shape[1] // (2 if len(epilogue) > 1 else 1)
    sides = (outputs[0] is not None) + (outputs[2] is not None)
    strip = STRIP if grad is None else NARROW_STRIP
    return launch(
        LINES,
        _squares(m, n) * sides * SCALE_BLOCK // strip,
        STRIP_WARPS,
        (x, None if grad is None else grad.contiguous(), *outputs),
        (n, x.stride(0), *_pitches(outputs)),
        (m,),
        EPILOGUE=epilogue,
        STRIP=strip,
        RUN=_run(strip, STRIP_WARPS),
        **_format(x, E4M3),
    )


def _squares(m: int, n: int) -> int:
    return -(-m // SCALE_BLOCK) * -(-n // SCALE_BLOCK)


def _pitches(outputs: Outputs) -> list[int]:
    return [0 if values is None else values.stride(0) for values in outputs[::2]]


def _run(cols: int, warps: int) -> int:
    """A thread's rows of a tile that is one block tall, if it has four columns."""
    return cols // warps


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
    tiling["RUN"] = _run(cols, warps) if block[1] == 1 else 1
    peaks = None
    if block[0] is None or (block[1] is None and n > cols):
        peaks = torch.zeros_like(scale, dtype=torch.int32)
        if not launch(FIND_PEAKS, programs, warps, (x, peaks), pitches, numbers, **tiling):
            return False
    tensors, constants = (x, peaks, values, scale), tiling | _format(x, values.dtype)
    return launch(QUANTIZE_TILES, programs, warps, tensors, pitches, numbers, **constants)


def _tile(block: Block, n: int) -> tuple[int, int]:
    if block[0] != 1:
        return SCALE_BLOCK, STRIP if block[1] == 1 else SCALE_BLOCK
    longest = LONGEST_ROW if n % VECTOR == 0 else LONGEST_ROW // 4
    cols = block[1] or (1 << (n - 1).bit_length() if n <= longest else SMALL_TILE)
    cols = max(cols, SCALE_BLOCK)
    return max(SMALL_TILE // cols, 1), cols


def _format(x: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    return {"FORMAT": dtype_name(dtype), "LARGEST": LARGEST[dtype], "BY_RECIPROCAL": x.is_cuda}
