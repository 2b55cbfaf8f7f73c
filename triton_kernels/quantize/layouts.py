"""Quantising a matrix and its transpose, each row-major with its blocks along its rows.

The scales are column-major. Zeros pad the rows of values, so every store is a whole vector.
"""

import triton
import triton.language as tl

from ..epilogue.evaluator import BLOCK, primitive
from .encode import divide, encode, scale_of
from .tiles import load_tile, peaks_of, tile_of

# Triton's own take four instructions each, for the sake of subnormals.
EXP2, RCP = (tl.constexpr(f"{op}.approx.ftz.f32 $0, $1;") for op in ("ex2", "rcp"))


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
    STEPS: tl.constexpr, RESULTS: tl.constexpr, STRIP: tl.constexpr, RUN: tl.constexpr,
    FORMAT: tl.constexpr, LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, SOFT_FMA: tl.constexpr, SOFT_FP8: tl.constexpr,
) -> None:
    # fmt: on
    """With a scale for each block of a line. The matrix is `x`, or what STEPS make of its halves.

    Then `n` is the width of a half, and of `grad`, and the matrix has the RESULTS side by side.

    A program takes one strip of a square, for one layout. Its neighbours take the others, and share
    the square through L2. Few whole squares would fit in an SM's registers, and it would then idle
    while they load.
    """
    SIDES: tl.constexpr = (values is not None) + (values_t is not None)
    STRIPS: tl.constexpr = BLOCK // STRIP
    index = tl.program_id(0)
    _, down, across = tile_of(index // (SIDES * STRIPS), m, n, BLOCK, BLOCK)
    source, strip = (x, x_row, m, n), index % STRIPS
    PTX: tl.constexpr = not SOFT_FP8
    if values is not None and index // STRIPS % SIDES == 0:
        place = down * STRIPS + strip, across
        rows, cols, tiles = _make(source, grad, place, STRIP, BLOCK, 1, STEPS, SOFT_BFLOAT16, PTX)
        for i in tl.static_range(len(RESULTS)):
            of_rows = scale_of(peaks_of(tiles[RESULTS[i]], False, True), LARGEST, BY_RECIPROCAL)
            codes = encode(_ratios(tiles[RESULTS[i]], of_rows, STEPS, SOFT_FMA), FORMAT, SOFT_FP8)
            _store(values, codes, rows, i * n + cols, m, pitch)
            tl.store(scale + (i * n // BLOCK + across).to(tl.int64) * m + rows, of_rows, rows < m)
    elif values_t is not None:
        place, width = (down, across * STRIPS + strip), len(RESULTS) * n
        ks, lines, strips = _make(source, grad, place, BLOCK, STRIP, RUN, STEPS, SOFT_BFLOAT16, PTX)
        for i in tl.static_range(len(RESULTS)):
            of_cols = scale_of(peaks_of(strips[RESULTS[i]], True, False), LARGEST, BY_RECIPROCAL)
            turned = encode(_ratios(strips[RESULTS[i]], of_cols, STEPS, SOFT_FMA), FORMAT, SOFT_FP8)
            _store(values_t, turned, i * n + lines, ks, width, pitch_t)
            tl.store(scale_t + down.to(tl.int64) * width + i * n + lines, of_cols, lines < n)


# fmt: off
@triton.jit
def _make(
    source: tl.tuple, grad: tl.tensor | None, place: tl.tuple,
    ROWS: tl.constexpr, COLS: tl.constexpr, RUN: tl.constexpr, STEPS: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, HAS_PTX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    # fmt: on
    """A strip's rows and columns, and its values: what was loaded, and then each step's."""
    x, x_row, m, n = source
    down, across = place
    rows, cols, first = load_tile(x, down, across, m, n, x_row, ROWS, COLS, RUN, SOFT_BFLOAT16)
    tiles: tl.tuple = (first,)
    if len(STEPS) > 0:
        tiles += (load_tile(x + n, down, across, m, n, x_row, ROWS, COLS, RUN, SOFT_BFLOAT16)[2],)
    if grad is not None:
        tiles += (load_tile(grad, down, across, m, n, n, ROWS, COLS, RUN, SOFT_BFLOAT16)[2],)
    for i in tl.static_range(len(STEPS)):
        if STEPS[i][0] == "constant":
            tiles += (tl.full((), STEPS[i][1], tl.uint32).to(tl.float32, bitcast=True),)
        elif HAS_PTX and STEPS[i][0] == "exp2":
            tiles += (_instruction(EXP2, tiles[STEPS[i][1]]),)
        elif HAS_PTX and STEPS[i][0] == "rcp":
            tiles += (_instruction(RCP, tiles[STEPS[i][1]]),)
        else:
            a, b, c = tiles[STEPS[i][1]], tiles[STEPS[i][2]], tiles[STEPS[i][3]]
            tiles += (primitive(a, b, c, STEPS[i][0], SOFT_BFLOAT16),)
    return rows, cols, tiles


@triton.jit
def _instruction(PTX: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _ratios(
    values: tl.tensor, scale: tl.tensor, STEPS: tl.constexpr, SOFT_FMA: tl.constexpr
) -> tl.tensor:
    """Computed values are not exact themselves, so they can do without an exact division."""
    return values * (1 / scale) if len(STEPS) > 0 else divide(values, scale, SOFT_FMA)


@triton.jit
def _store(
    values: tl.tensor, codes: tl.tensor, lines: tl.tensor, ks: tl.tensor, count: int, pitch: int
) -> None:
    tl.store(values + lines.to(tl.int64) * pitch + ks, codes, (lines < count) & (ks < pitch))
