"""Quantising a stack of row-major matrices, one tile to a program.

The values under one scale lie along a tile's rows (ACROSS), along its columns (DOWN), or both.
"""

import triton
import triton.language as tl

from ..numerics import widen
from .encode import divide, encode, magnitudes, scale_of

FEW_COLUMNS = tl.constexpr(4)


# fmt: off
@triton.jit
def quantize_tiles(
    x: tl.tensor, peaks: tl.tensor | None, values: tl.tensor, scale: tl.tensor,
    n: int, x_batch: int, x_row: int,
    m: int, scale_batch: int, scale_row: int, scale_col: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, RUN: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr,
    FORMAT: tl.constexpr, LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, SOFT_FMA: tl.constexpr, SOFT_FP8: tl.constexpr,
) -> None:
    # fmt: on
    """Where a scale covers more than a tile, `peaks` come from `find_peaks`, laid out as it is."""
    batch, down, across = tile_of(tl.program_id(0), m, n, ROWS, COLS)
    x += batch * x_batch
    rows, cols, tile = load_tile(x, down, across, m, n, x_row, ROWS, COLS, RUN, SOFT_BFLOAT16)
    places, inside = _scale_places(rows, cols, m, n, scale_row, scale_col, DOWN, ACROSS)
    places += batch * scale_batch
    if peaks is None:
        largest = peaks_of(tile, DOWN, ACROSS)
    else:
        largest = tl.load(peaks + places, inside, other=0)
    factors = scale_of(largest, LARGEST, BY_RECIPROCAL)
    tl.store(scale + places, factors, inside)
    codes = encode(divide(tile, factors, SOFT_FMA), FORMAT, SOFT_FP8)
    tl.store(values + (batch * m + rows) * n + cols, codes, (rows < m) & (cols < n))


# fmt: off
@triton.jit
def find_peaks(
    x: tl.tensor, peaks: tl.tensor,
    n: int, x_batch: int, x_row: int,
    m: int, scale_batch: int, scale_row: int, scale_col: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, RUN: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """`peaks` start as zeros. A maximum is the same in any order, so atomics keep the bits."""
    batch, down, across = tile_of(tl.program_id(0), m, n, ROWS, COLS)
    x += batch * x_batch
    rows, cols, tile = load_tile(x, down, across, m, n, x_row, ROWS, COLS, RUN, SOFT_BFLOAT16)
    places, inside = _scale_places(rows, cols, m, n, scale_row, scale_col, DOWN, ACROSS)
    largest = peaks_of(tile, DOWN, ACROSS)
    tl.atomic_max(peaks + batch * scale_batch + places, largest, inside, sem="relaxed")


# fmt: off
@triton.jit
def load_tile(
    x: tl.tensor, tile_row: tl.tensor, tile_col: tl.tensor, m: int, n: int, x_row: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, RUN: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # fmt: on
    """A tile's rows and columns, and their float32 values with zeros outside.

    A RUN above 1 gives a thread so many neighbouring rows of a few columns. It then works out few
    scales of columns, and holds whole vectors of the transpose.
    """
    rows, cols = tile_row * ROWS + tl.arange(0, ROWS), tile_col * COLS + tl.arange(0, COLS)
    if RUN > 1:
        # Triton deals rows out to the warps in turn. Accesses of one shape get one vector width,
        # which a third axis keeps this one out of.
        turn = tl.arange(0, ROWS)[:, None, None]
        down = tile_row * ROWS + turn % (ROWS // RUN) * RUN + turn // (ROWS // RUN)
        across = tl.max_contiguous(tile_col * COLS + tl.arange(0, COLS), FEW_COLUMNS)[None, None, :]
    else:
        down, across = rows[:, None], cols[None, :]
    tile = tl.load(x + down.to(tl.int64) * x_row + across, (down < m) & (across < n), other=0.0)
    if RUN > 1:
        tile = tl.permute(tl.reshape(tile, (RUN, ROWS // RUN, COLS)), (1, 0, 2))
        tile = tl.reshape(tile, (ROWS, COLS))
    return rows[:, None], cols[None, :], widen(tile, SOFT_BFLOAT16)


@triton.jit
def tile_of(
    index: tl.tensor, m: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLS)
    batch, tile_row, tile_col = index // across // down, index // across % down, index % across
    return batch.to(tl.int64), tile_row.to(m.dtype), tile_col.to(n.dtype)


@triton.jit
def peaks_of(tile: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    peaks = magnitudes(tile)
    if ACROSS:
        peaks = tl.max(peaks, 1, keep_dims=True)
    if DOWN:
        peaks = tl.max(peaks, 0, keep_dims=True)
    return peaks


# fmt: off
@triton.jit
def _scale_places(
    rows: tl.tensor, cols: tl.tensor, m: int, n: int, row_stride: int, col_stride: int,
    DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    """The offsets of a tile's scales within their matrix, and which of them exist."""
    _, tile_row, tile_col = tile_of(tl.program_id(0), m, n, rows.shape[0], cols.shape[1])
    if DOWN:
        rows = tl.zeros((1, 1), tl.int32) + tile_row
    if ACROSS:
        cols = tl.zeros((1, 1), tl.int32) + tile_col
    places = rows.to(tl.int64) * row_stride + cols.to(tl.int64) * col_stride
    return places, (rows < m) & (cols < n)
