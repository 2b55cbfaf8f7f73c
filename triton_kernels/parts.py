"""float32 as three bfloat16 parts, and a product's columns put together from those of its parts.

They raise a flag when they meet a value that the parts cannot carry.
"""

import triton
import triton.language as tl

from .repack import enter_block, leave_block


# fmt: off
@triton.jit
def split(
    source: tl.tensor, packed: tl.tensor, flag: tl.tensor, follows: int,
    m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, OWN_ROWS: tl.constexpr,
    SCALE: tl.constexpr, LIMIT: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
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
        # `join` follows, and sees any overflow. Lowering the flag here saves a launch.
        tl.store(flag, 0, tl.program_id(0) == 0)
        packed += (batch * tl.cdiv(m, ROWS) * ROWS + rows) * 3 * pitch + cols
        step, stored = pitch, None
    else:
        _raise_unless(tl.abs(values) < LIMIT, flag)
        first = tl.program_id(0).to(INDEX) % tl.cdiv(n, COLS) * (3 * COLS)
        packed += (batch * m + rows) * pitch + first + tl.arange(0, COLS)[None, :]
        step, stored = COLS, rows < m
    rest = values * SCALE
    for part in tl.static_range(3):
        # Cutting off, unlike rounding, leaves exactly eight bits for each part.
        bits = rest.to(tl.uint32, bitcast=True) >> 16
        tl.store(packed + part * step, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), stored)
        rest -= (bits << 16).to(tl.float32, bitcast=True)
    leave_block(PDL)


# fmt: off
@triton.jit
def join(
    source: tl.tensor, packed: tl.tensor, flag: tl.tensor, follows: int,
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
    _raise_unless(tl.abs(total) < float("inf"), flag)
    source += batch % inners * source_inner + batch // inners * source_outer
    tl.store(source + rows * source_row + cols * source_col, total, inside)


@triton.jit
def _raise_unless(holds: tl.tensor, flag: tl.tensor) -> None:
    tl.store(flag + tl.zeros(holds.shape, tl.int32), 1, ~holds)
