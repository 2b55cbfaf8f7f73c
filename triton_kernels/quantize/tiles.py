"""Quantising a stack of row-major matrices, one tile to a program.

The values under one scale lie along a tile's rows (ACROSS), along its columns (DOWN), or both.
"""

import triton
import triton.language as tl

from ..numerics import widen
from .encode import divide, encode, magnitudes, scale_of


# fmt: off
@triton.jit
def quantize_tiles(
    x: tl.tensor, peaks: tl.tensor | None, values: tl.tensor, scale: tl.tensor,
    n: int, x_batch: int, x_row: int,
    m: int, scale_batch: int, scale_row: int, scale_col: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    FORMAT: tl.constexpr, LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, SOFT_FMA: tl.constexpr, SOFT_FP8: tl.constexpr,
) -> None:
    # fmt: on
    """Where a scale covers more than a tile, `peaks` come from `find_peaks`, laid out as it is."""
    index = tl.program_id(0)
    batch, rows, cols, tile = _load(index, x, m, n, x_batch, x_row, ROWS, COLS, SOFT_BFLOAT16)
    places, inside = _scale_places(index, rows, cols, m, n, scale_row, scale_col, DOWN, ACROSS)
    places += batch * scale_batch
    if peaks is None:
        largest = _peaks(tile, DOWN, ACROSS)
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
    ROWS: tl.constexpr, COLS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """`peaks` start as zeros. A maximum is the same in any order, so atomics keep the bits."""
    index = tl.program_id(0)
    batch, rows, cols, tile = _load(index, x, m, n, x_batch, x_row, ROWS, COLS, SOFT_BFLOAT16)
    places, inside = _scale_places(index, rows, cols, m, n, scale_row, scale_col, DOWN, ACROSS)
    largest = _peaks(tile, DOWN, ACROSS)
    tl.atomic_max(peaks + batch * scale_batch + places, largest, inside, sem="relaxed")


# fmt: off
@triton.jit
def quantize_both(
    x: tl.tensor, values: tl.tensor | None, scale: tl.tensor | None,
    values_t: tl.tensor | None, scale_t: tl.tensor | None,
    n: int, x_row: int, pitch: int, pitch_t: int,
    m: int,
    BLOCK: tl.constexpr, SQUARE: tl.constexpr, PAIRS: tl.constexpr,
    FORMAT: tl.constexpr, LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, SOFT_FMA: tl.constexpr, SOFT_FP8: tl.constexpr,
) -> None:
    # fmt: on
    """A matrix and its transpose, each row-major with its blocks along its rows.

    The scales are column-major. Zeros pad the rows of values, so every store is a whole vector.
    With PAIRS, even programs write the matrix and odd ones the transpose. They cross each band of
    rows together, so they share it through L2. One program that made both sets of codes would take
    all of an SM's registers. A program past the last tile repeats an earlier one's stores.
    """
    index, side = tl.program_id(0) >> PAIRS, tl.program_id(0) & PAIRS
    if SQUARE:
        _, rows, cols, tile = _load(index, x, m, n, 0, x_row, BLOCK, BLOCK, SOFT_BFLOAT16)
        factors = scale_of(_peaks(tile, True, True), LARGEST, BY_RECIPROCAL)
        codes = encode(divide(tile, factors, SOFT_FMA), FORMAT, SOFT_FP8)
        if values is not None:
            _store(index, values, scale, codes, factors, rows, cols, m, n, pitch, True, False)
        if values_t is not None:
            _store(index, values_t, scale_t, codes, factors, rows, cols, m, n, pitch_t, True, True)
    elif values is not None and side == 0:
        _, rows, cols, tile = _load(index, x, m, n, 0, x_row, BLOCK // 2, BLOCK, SOFT_BFLOAT16)
        of_rows = scale_of(_peaks(tile, False, True), LARGEST, BY_RECIPROCAL)
        codes = encode(divide(tile, of_rows, SOFT_FMA), FORMAT, SOFT_FP8)
        _store(index, values, scale, codes, of_rows, rows, cols, m, n, pitch, False, False)
    elif values_t is not None:
        _, down, across, strip = _load(index, x, m, n, 0, x_row, BLOCK, BLOCK // 2, SOFT_BFLOAT16)
        of_cols = scale_of(_peaks(strip, True, False), LARGEST, BY_RECIPROCAL)
        turned = encode(divide(strip, of_cols, SOFT_FMA), FORMAT, SOFT_FP8)
        _store(index, values_t, scale_t, turned, of_cols, down, across, m, n, pitch_t, False, True)


# fmt: off
@triton.jit
def _store(
    index: tl.tensor, values: tl.tensor, scale: tl.tensor, codes: tl.tensor, factors: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, m: int, n: int, pitch: int,
    SQUARE: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:
    # fmt: on
    if TRANSPOSED:
        lines = tl.cdiv(n, cols.shape[1]) if SQUARE else n
        places, inside = _scale_places(index, rows, cols, m, n, lines, 1, True, SQUARE)
        tl.store(values + cols.to(tl.int64) * pitch + rows, codes, (cols < n) & (rows < pitch))
    else:
        lines = tl.cdiv(m, rows.shape[0]) if SQUARE else m
        places, inside = _scale_places(index, rows, cols, m, n, 1, lines, SQUARE, True)
        tl.store(values + rows.to(tl.int64) * pitch + cols, codes, (rows < m) & (cols < pitch))
    tl.store(scale + places, factors, inside)


# fmt: off
@triton.jit
def _load(
    index: tl.tensor, x: tl.tensor, m: int, n: int, x_batch: int, x_row: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    # fmt: on
    """A tile's matrix, rows and columns, and their float32 values with zeros outside."""
    batch, tile_row, tile_col = _tile_of(index, m, n, ROWS, COLS)
    rows = tile_row * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tile_col * COLS + tl.arange(0, COLS)[None, :]
    x += batch * x_batch + rows.to(tl.int64) * x_row
    tile = tl.load(x + cols, (rows < m) & (cols < n), other=0.0)
    return batch, rows, cols, widen(tile, SOFT_BFLOAT16)


@triton.jit
def _tile_of(
    index: tl.tensor, m: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLS)
    batch, tile_row, tile_col = index // across // down, index // across % down, index % across
    return batch.to(tl.int64), tile_row.to(m.dtype), tile_col.to(n.dtype)


@triton.jit
def _peaks(tile: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    peaks = magnitudes(tile)
    if ACROSS:
        peaks = tl.max(peaks, 1, keep_dims=True)
    if DOWN:
        peaks = tl.max(peaks, 0, keep_dims=True)
    return peaks


# fmt: off
@triton.jit
def _scale_places(
    index: tl.tensor, rows: tl.tensor, cols: tl.tensor, m: int, n: int,
    row_stride: int, col_stride: int,
    DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    """The offsets of a tile's scales within their matrix, and which of them exist."""
    _, tile_row, tile_col = _tile_of(index, m, n, rows.shape[0], cols.shape[1])
    if DOWN:
        rows = tl.zeros((1, 1), tl.int32) + tile_row
    if ACROSS:
        cols = tl.zeros((1, 1), tl.int32) + tile_col
    places = rows.to(tl.int64) * row_stride + cols.to(tl.int64) * col_stride
    return places, (rows < m) & (cols < n)
