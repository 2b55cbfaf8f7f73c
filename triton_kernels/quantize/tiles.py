"""Quantising a stack of row-major matrices, one tile to a program.

The values under one scale lie along a tile's rows (ACROSS), along its columns (DOWN), or both.
"""

import triton
import triton.language as tl

from ..numerics import widen
from .encode import divide, encode, magnitudes, scale_of

RUN, FEW_COLUMNS = tl.constexpr(16), tl.constexpr(4)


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
    matrices = x, m, n, x_batch, x_row
    batch, rows, cols, tile = _load(index, matrices, ROWS, COLS, not ACROSS, SOFT_BFLOAT16)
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
    matrices = x, m, n, x_batch, x_row
    batch, rows, cols, tile = _load(index, matrices, ROWS, COLS, not ACROSS, SOFT_BFLOAT16)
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
    With PAIRS, an even program writes a tile of the matrix and the next one that of the transpose,
    so they share it through L2. One program that made both would take all of an SM's registers.
    """
    index, side = tl.program_id(0) >> PAIRS, tl.program_id(0) & PAIRS
    matrix = x, m, n, 0, x_row
    if SQUARE:
        _, rows, cols, tile = _load(index, matrix, BLOCK, BLOCK, values is None, SOFT_BFLOAT16)
        factors = scale_of(_peaks(tile, True, True), LARGEST, BY_RECIPROCAL)
        codes = encode(divide(tile, factors, SOFT_FMA), FORMAT, SOFT_FP8)
        if values is not None:
            _store(index, values, scale, codes, factors, rows, cols, m, n, pitch, True, False)
        if values_t is not None:
            _store(index, values_t, scale_t, codes, factors, rows, cols, m, n, pitch_t, True, True)
    elif values is not None and side == 0:
        _, rows, cols, tile = _load(index, matrix, BLOCK, BLOCK, False, SOFT_BFLOAT16)
        of_rows = scale_of(_peaks(tile, False, True), LARGEST, BY_RECIPROCAL)
        codes = encode(divide(tile, of_rows, SOFT_FMA), FORMAT, SOFT_FP8)
        _store(index, values, scale, codes, of_rows, rows, cols, m, n, pitch, False, False)
    elif values_t is not None:
        _, down, across, strip = _load(index, matrix, BLOCK, BLOCK, True, SOFT_BFLOAT16)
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
    index: tl.tensor, matrices: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr,
    BY_COLUMNS: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    # fmt: on
    """A tile's matrix, rows and columns, and their float32 values with zeros outside.

    BY_COLUMNS gives a thread RUN neighbouring rows of a few columns. It then works out few scales,
    and holds whole vectors of the transpose.
    """
    x, m, n, x_batch, x_row = matrices
    batch, tile_row, tile_col = _tile_of(index, m, n, ROWS, COLS)
    rows, cols = tile_row * ROWS + tl.arange(0, ROWS), tile_col * COLS + tl.arange(0, COLS)
    if BY_COLUMNS:
        # Triton deals rows out to the warps in turn. Accesses of one shape get one vector width,
        # which a third axis keeps this one out of.
        turn = tl.arange(0, ROWS)[:, None, None]
        down = tile_row * ROWS + turn % (ROWS // RUN) * RUN + turn // (ROWS // RUN)
        across = tl.max_contiguous(tile_col * COLS + tl.arange(0, COLS), FEW_COLUMNS)[None, None, :]
    else:
        down, across = rows[:, None], cols[None, :]
    x += batch * x_batch + down.to(tl.int64) * x_row
    tile = tl.load(x + across, (down < m) & (across < n), other=0.0)
    if BY_COLUMNS:
        tile = tl.permute(tl.reshape(tile, (RUN, ROWS // RUN, COLS)), (1, 0, 2))
        tile = tl.reshape(tile, (ROWS, COLS))
    return batch, rows[:, None], cols[None, :], widen(tile, SOFT_BFLOAT16)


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
