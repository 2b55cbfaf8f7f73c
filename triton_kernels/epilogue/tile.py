"""The epilogue of one rectangular tile: reading its inputs, and storing or reducing its results."""

import triton
import triton.language as tl

from ..config import REDUCED_RUN
from ..quantize.encode import encode
from .evaluator import BLOCK, evaluate, store
from .reduce import identity, largest

RUN = tl.constexpr(REDUCED_RUN)


# fmt: off
@triton.jit
def finish(
    acc: tl.tensor, place: tl.tuple, m: int, n: int, has_scales: tl.tensor,
    addresses: tl.tuple, strides: tl.tuple, scalars: tl.tuple,
    EPILOGUE: tl.constexpr, GATED: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """`place` is the results' first row and column, and their inner and outer batch.

    With GATED, the columns of `acc` alternate between gate and up, and `n` counts the gate's.
    Without `has_scales`, as in an empty group, the scales are zeros.
    """
    sums = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2))) if GATED else (acc,)
    rows = place[0] + tl.arange(0, sums[0].shape[0])
    cols = place[1] + tl.arange(0, sums[0].shape[1])
    tile = addresses, strides, place, rows, cols, m, n, has_scales
    evaluate(sums, scalars, tile, _read, _write, EPILOGUE, SOFT_BFLOAT16, (cols < n)[None, :])


@triton.jit
def _read(tile: tl.tuple, LOAD: tl.constexpr) -> tl.tensor:
    """LOAD is (slot, half, whether it is a scale, the modes along which it varies)."""
    _, strides, _, rows, cols, m, n, has_scales = tile
    first, row, col = _first(tile, LOAD[0], LOAD[1]), strides[LOAD[0]][0], strides[LOAD[0]][1]
    if LOAD[3] == "m":
        values = tl.load(first + rows * row, rows < m)[:, None]
    elif LOAD[3] == "n":
        values = tl.load(first + cols * col, cols < n)[None, :]
    else:
        places = first + rows[:, None] * row + cols[None, :] * col
        values = tl.load(places, (rows < m)[:, None] & (cols < n)[None, :])
    if LOAD[2]:
        values = tl.where(has_scales, values, 0.0)
    return values


@triton.jit
def _write(
    tile: tl.tuple, values: tl.tensor, STORE: tl.constexpr, SOFT_BFLOAT16: tl.constexpr
) -> None:
    """STORE is (slot, half, the reduction, its axis, a format of FP8, whether integers encode it).

    A name that does not apply is empty.
    """
    _, strides, place, rows, cols, m, n, _ = tile
    first, row, col = _first(tile, STORE[0], STORE[1]), strides[STORE[0]][0], strides[STORE[0]][1]
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    if STORE[4] != "":
        codes = encode(values, STORE[4], STORE[5])
        tl.store(first + rows[:, None] * row + cols[None, :] * col, codes, inside)
    elif STORE[2] == "block":
        by_blocks = tl.reshape(values, (values.shape[0], values.shape[1] // BLOCK, BLOCK))
        scales = tl.max(by_blocks.to(tl.int32, bitcast=True), 2).to(tl.float32, bitcast=True)
        blocks = place[1] // BLOCK + tl.arange(0, scales.shape[1])
        inside = (rows < m)[:, None] & (blocks * BLOCK < n)[None, :]
        tl.store(first + rows[:, None] * row + blocks[None, :] * col, scales, inside)
    elif STORE[3] == "":
        store(first + rows[:, None] * row + cols[None, :] * col, values, inside, SOFT_BFLOAT16)
    else:
        values = tl.where(inside, values, identity(STORE[2]))
        if STORE[3] == "m":
            _write_runs(first, values, place[0], m, row, cols, n, col, STORE[2])
        else:
            _write_runs(first, tl.trans(values), place[1], n, col, rows, m, row, STORE[2])


# fmt: off
@triton.jit
def _write_runs(
    partials: tl.tensor, values: tl.tensor, start: int, extent: int, run_stride: int,
    lines: tl.tensor, line_count: int, line_stride: int, REDUCTION: tl.constexpr,
) -> None:
    # fmt: on
    """Reduce each RUN rows of `values`, the first of which is number `start` of `extent`."""
    by_runs = tl.reshape(values, (values.shape[0] // RUN, RUN, values.shape[1]))
    totals = _sum_by_halves(by_runs) if REDUCTION == "sum" else largest(by_runs, 1)
    runs = start // RUN + tl.arange(0, totals.shape[0])
    inside = (runs * RUN < extent)[:, None] & (lines < line_count)[None, :]
    tl.store(partials + runs[:, None] * run_stride + lines[None, :] * line_stride, totals, inside)


@triton.jit
def _sum_by_halves(values: tl.tensor) -> tl.tensor:
    """Over the middle axis. One `tl.sum` would add in an order that follows the tile's layout."""
    if values.shape[1] > 2:
        halves = tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2, values.shape[2]))
        totals = _sum_by_halves(tl.sum(halves, 1))
    else:
        totals = tl.sum(values, 1)
    return totals


@triton.jit
def _first(tile: tl.tuple, SLOT: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """The address of element (0, 0) of this batch's matrix, or of its second half."""
    addresses, strides, place, _, cols, _, n, _ = tile
    first = addresses[SLOT] + place[2] * strides[SLOT][2] + place[3] * strides[SLOT][3]
    if HALF:
        first += tl.cast(n, cols.dtype) * strides[SLOT][1]
    return first
