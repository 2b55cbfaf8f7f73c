"""float32 as three bfloat16 parts, and a product's columns put together from those of its parts.

Splitting both operands flags the rows of A and the columns of B that hold a value too large for the
parts. The flags of the two operands alternate. Each one's first says whether any other is raised.
"""

import triton
import triton.language as tl

from ..config import FLAG_LINES, PART_SCALE
from ..numerics import split_in_three
from .copy import enter_block, leave_block

SCALE, LINES = tl.constexpr(PART_SCALE), tl.constexpr(FLAG_LINES)


# fmt: off
@triton.jit
def split(
    source: tl.tensor, packed: tl.tensor, flags: tl.tensor | None, follows: int,
    m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, OWN_ROWS: tl.constexpr,
    LIMIT: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """Each block of COLS values becomes COLS high parts, then the middle and the low ones.

    With OWN_ROWS, each row becomes three rows instead, and zeros fill up the last block of ROWS.
    """
    batch, rows, cols = enter_block(follows, m, n, ROWS, COLS, INDEX, PDL)
    source += batch % inners * source_inner + batch // inners * source_outer
    inside = (rows < m) & (cols < n)
    values = tl.load(source + rows * source_row + cols * source_col, inside, other=0.0)

    if OWN_ROWS:
        # This needs no flags, as the product has no epilogue that could hide an overflow.
        packed += (batch * tl.cdiv(m, ROWS) * ROWS + rows) * 3 * pitch + cols
        step, stored = pitch, None
    else:
        everywhere, is_unfit = tl.zeros(values.shape, tl.int32), ~(tl.abs(values) < LIMIT)
        tl.store(flags + everywhere, 1, is_unfit)
        tl.store(flag_of(flags, batch, rows, m) + everywhere, 1, is_unfit)
        first = tl.program_id(0).to(INDEX) % tl.cdiv(n, COLS) * (3 * COLS)
        packed += (batch * m + rows) * pitch + first + tl.arange(0, COLS)[None, :]
        step, stored = COLS, rows < m
    high, middle, low = split_in_three(values * SCALE)
    tl.store(packed, high, stored)
    tl.store(packed + step, middle, stored)
    tl.store(packed + 2 * step, low, stored)
    leave_block(PDL)


# fmt: off
@triton.jit
def join(
    source: tl.tensor, packed: tl.tensor, flags: None, follows: int,
    m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """The other way: each element of `source` becomes the sum of three neighbours in `packed`."""
    batch, rows, cols = enter_block(follows, m, n, ROWS, COLS, INDEX, PDL)
    inside, high = (rows < m) & (cols < n), packed + (batch * m + rows) * pitch + 3 * cols
    total = tl.load(high + 2, inside, other=0.0) + tl.load(high + 1, inside, other=0.0)
    total += tl.load(high, inside, other=0.0)
    source += batch % inners * source_inner + batch // inners * source_outer
    tl.store(source + rows * source_row + cols * source_col, total, inside)


@triton.jit
def flag_of(flags: tl.tensor, matrix: int, lines: tl.tensor, count: int) -> tl.tensor:
    """From an operand's first flag to those of some of the `count` lines of one of its matrices."""
    return flags + 2 * (1 + matrix * tl.cdiv(count, LINES) + lines // LINES)
