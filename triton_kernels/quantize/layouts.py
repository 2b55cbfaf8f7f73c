"""Quantising a matrix and its transpose, each row-major with its blocks along its rows.

The scales are column-major. Zeros pad the rows of values, so every store is a whole vector.
"""

import triton
import triton.language as tl

from ..epilogue.evaluator import BLOCK, evaluate
from .encode import divide, encode, scale_of
from .tiles import load_tile, peaks_of, tile_of


# fmt: off
@triton.jit
def quantize_squares(
    x: tl.tensor, below: tl.tensor | None, values: tl.tensor | None, scale: tl.tensor | None,
    values_t: tl.tensor | None, scale_t: tl.tensor | None,
    n: int, x_row: int, pitch: int, pitch_t: int,
    m: int,
    RUN: tl.constexpr, FORMAT: tl.constexpr, LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, SOFT_FMA: tl.constexpr, SOFT_FP8: tl.constexpr,
) -> None:
    # fmt: on
    """With a scale for each square. If there is a `below`, it has the second half of the rows."""
    _, down, across = tile_of(tl.program_id(0), m, n, BLOCK, BLOCK)
    if below is not None:  # noqa: SIM102 (decided when compiling)
        if down * BLOCK >= m // 2:
            x = below - tl.cast(m // 2, tl.int64) * x_row
    rows, cols, tile = load_tile(x, down, across, m, n, x_row, BLOCK, BLOCK, RUN, SOFT_BFLOAT16)
    factor = scale_of(peaks_of(tile, True, True), LARGEST, BY_RECIPROCAL)
    codes = encode(divide(tile, factor, SOFT_FMA), FORMAT, SOFT_FP8)
    if values is not None:
        _store(values, codes, rows, cols, m, pitch)
        tl.store(scale + across * tl.cdiv(m, BLOCK) + down, tl.reshape(factor, ()))
    if values_t is not None:
        _store(values_t, codes, cols, rows, n, pitch_t)
        tl.store(scale_t + down * tl.cdiv(n, BLOCK) + across, tl.reshape(factor, ()))


# fmt: off
@triton.jit
def quantize_lines(
    x: tl.tensor, grad: tl.tensor | None, values: tl.tensor | None, scale: tl.tensor | None,
    values_t: tl.tensor | None, scale_t: tl.tensor | None,
    n: int, x_row: int, pitch: int, pitch_t: int,
    m: int,
    EPILOGUE: tl.constexpr, STRIP: tl.constexpr, RUN: tl.constexpr,
    FORMAT: tl.constexpr, LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, SOFT_FMA: tl.constexpr, SOFT_FP8: tl.constexpr,
) -> None:
    # fmt: on
    """With a scale for each block of a line. The matrix is `x`, or an EPILOGUE of its halves.

    Then `n` is the width of a half, and of `grad`, with which the matrix has two halves too.

    A program takes one strip of a square, for one layout. Its neighbours take the others, and share
    the square through L2. Few whole squares would fit in an SM's registers, and it would then idle
    while they load.
    """
    SIDES: tl.constexpr = (values is not None) + (values_t is not None)
    STRIPS: tl.constexpr = BLOCK // STRIP
    IS_GATED: tl.constexpr = len(EPILOGUE) > 1
    CODING: tl.constexpr = FORMAT, LARGEST, BY_RECIPROCAL, IS_GATED, SOFT_FMA, SOFT_FP8
    index = tl.program_id(0)
    _, down, across = tile_of(index // (SIDES * STRIPS), m, n, BLOCK, BLOCK)
    source, strip = (x, x_row, m, n), index % STRIPS
    # fmt: off
    if values is not None and index // STRIPS % SIDES == 0:
        place = down * STRIPS + strip, across
        rows, cols, tiles = _load(source, grad, place, STRIP, BLOCK, 1, IS_GATED, SOFT_BFLOAT16)
        evaluate(
            tiles, (), (tiles, values, scale, pitch, rows, cols, across, m, n, CODING),
            _read, _write_rows, EPILOGUE, SOFT_BFLOAT16, FLUSHES=not SOFT_FP8,
        )
    elif values_t is not None:
        place, width = (down, across * STRIPS + strip), n if grad is None else 2 * n
        ks, lines, strips = _load(source, grad, place, BLOCK, STRIP, RUN, IS_GATED, SOFT_BFLOAT16)
        evaluate(
            strips, (), (strips, values_t, scale_t, pitch_t, lines, ks, down, width, n, CODING),
            _read, _write_columns, EPILOGUE, SOFT_BFLOAT16, FLUSHES=not SOFT_FP8,
        )
    # fmt: on


# fmt: off
@triton.jit
def _load(
    source: tl.tuple, grad: tl.tensor | None, place: tl.tuple,
    ROWS: tl.constexpr, COLS: tl.constexpr, RUN: tl.constexpr, IS_GATED: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    # fmt: on
    """A strip's rows and columns, and its values in each half of `x` and in `grad`."""
    x, x_row, m, n = source
    down, across = place
    rows, cols, first = load_tile(x, down, across, m, n, x_row, ROWS, COLS, RUN, SOFT_BFLOAT16)
    tiles: tl.tuple = (first,)
    if IS_GATED:
        tiles += (load_tile(x + n, down, across, m, n, x_row, ROWS, COLS, RUN, SOFT_BFLOAT16)[2],)
    if grad is not None:
        tiles += (load_tile(grad, down, across, m, n, n, ROWS, COLS, RUN, SOFT_BFLOAT16)[2],)
    return rows, cols, tiles


@triton.jit
def _read(strip: tl.tuple, LOAD: tl.constexpr) -> tl.tensor:
    return strip[0][LOAD]


@triton.jit
def _write_rows(strip: tl.tuple, tile: tl.tensor, HALF: tl.constexpr, _: tl.constexpr) -> None:
    values, scale, pitch, rows, cols, block, m, n = strip[1:9]
    codes, factors = _quantized(tile, peaks_of(tile, False, True), strip[9])
    _store(values, codes, rows, HALF * n + cols, m, pitch)
    tl.store(scale + (HALF * n // BLOCK + block).to(tl.int64) * m + rows, factors, rows < m)


@triton.jit
def _write_columns(strip: tl.tuple, tile: tl.tensor, HALF: tl.constexpr, _: tl.constexpr) -> None:
    values, scale, pitch, lines, ks, block, width, n = strip[1:9]
    codes, factors = _quantized(tile, peaks_of(tile, True, False), strip[9])
    _store(values, codes, HALF * n + lines, ks, width, pitch)
    tl.store(scale + block.to(tl.int64) * width + HALF * n + lines, factors, lines < n)


@triton.jit
def _quantized(
    tile: tl.tensor, peaks: tl.tensor, CODING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A gate's values are not exact themselves, so they can do without an exact division."""
    factors = scale_of(peaks, CODING[1], CODING[2])
    ratios = tile * (1 / factors) if CODING[3] else divide(tile, factors, CODING[4])
    return encode(ratios, CODING[0], CODING[5]), factors


@triton.jit
def _store(
    values: tl.tensor, codes: tl.tensor, lines: tl.tensor, ks: tl.tensor, count: int, pitch: int
) -> None:
    tl.store(values + lines.to(tl.int64) * pitch + ks, codes, (lines < count) & (ks < pitch))
