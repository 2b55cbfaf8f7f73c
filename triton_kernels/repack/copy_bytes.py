"""The copy behind the repack of an 8-bit operand. It moves words, whatever the alignment.

An access and its address cost the same for one byte as for many, and at one byte each the
instructions cannot keep up with the memory.
"""

import triton
import triton.language as tl

from .copy import block_origin, leave_block


# fmt: off
@triton.jit
def repack_bytes(
    source: tl.tensor, packed: tl.tensor, flags: None, follows: int,
    m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSES: tl.constexpr,
    INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """As `repack`, from contiguous rows or, with TRANSPOSES, columns. `packed` points to words."""
    batch, row, col = block_origin(follows, m, n, ROWS, COLS, INDEX, PDL)
    source += batch % inners * source_inner + batch // inners * source_outer
    if TRANSPOSES:
        # Four words from neighbouring columns are a 4 x 4 block, which is turned in registers.
        at_end = _is_at_an_end(col, row, n, m, COLS, ROWS)
        w0 = _load_words(source, source_col, col, row, n, m, at_end, COLS // 4, 4, ROWS)
        w1 = _load_words(source, source_col, col + 1, row, n, m, at_end, COLS // 4, 4, ROWS)
        w2 = _load_words(source, source_col, col + 2, row, n, m, at_end, COLS // 4, 4, ROWS)
        w3 = _load_words(source, source_col, col + 3, row, n, m, at_end, COLS // 4, 4, ROWS)
        w0, w1 = _trade(w0, w1, 8, 0x00FF00FF)
        w2, w3 = _trade(w2, w3, 8, 0x00FF00FF)
        w0, w2 = _trade(w0, w2, 16, 0x0000FFFF)
        w1, w3 = _trade(w1, w3, 16, 0x0000FFFF)
        values = tl.trans(tl.reshape(_in_turn(w0, w1, w2, w3), (COLS // 4, ROWS)))
    else:
        at_end = _is_at_an_end(row, col, m, n, ROWS, COLS)
        values = _load_words(source, source_row, row, col, m, n, at_end, ROWS, 1, COLS)
        values = tl.reshape(values, (ROWS, COLS // 4))
    rows, words = row + tl.arange(0, ROWS), col // 16 * 4 + tl.arange(0, COLS // 4)
    pitch = pitch // 16 * 4  # in words, and still known to be whole vectors
    places = packed + (batch * m + rows)[:, None] * pitch + words[None, :]
    tl.store(places, values, (rows < m)[:, None] & (words < pitch)[None, :])
    leave_block(PDL)


@triton.jit
def _is_at_an_end(
    line: int, byte: int, count: int, length: int, LINES: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """Whether a block's aligned words could reach outside the matrix's first and last byte."""
    return ((line == 0) & (byte == 0)) | ((line + LINES >= count) & (byte + BYTES + 4 > length))


# fmt: off
@triton.jit
def _load_words(
    source: tl.tensor, stride: int, line: int, byte: int, count: int, length: int,
    at_end: tl.tensor, LINES: tl.constexpr, STEP: tl.constexpr, BYTES: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """BYTES from `byte` on, of LINES lines that are STEP apart from `line` on, one after another.

    The matrix has `count` lines of `length` bytes, and what lies outside it is undefined.
    The loads have one dimension because, given two, Triton 3.6 deals a warp across the lines.
    """
    vectors = tl.arange(0, LINES * BYTES // 16)
    lines, along = line + vectors // (BYTES // 16) * STEP, byte + vectors % (BYTES // 16) * 16
    places, inside = source + lines * stride + along, (lines < count) & (along < length)
    if at_end:
        left = tl.where(inside, length - along, 0)
        w0, w1 = _word_by_bytes(places, left), _word_by_bytes(places + 4, left - 4)
        w2, w3 = _word_by_bytes(places + 8, left - 8), _word_by_bytes(places + 12, left - 12)
    else:
        # A thread cuts its 16 bytes out of the five aligned words that they straddle.
        skew = places.to(tl.int64).to(tl.int32) & 3
        aligned = (places - skew).to(tl.pointer_type(tl.uint32))
        w0, w1 = tl.load(aligned, inside), tl.load(aligned + 1, inside)
        w2, w3 = tl.load(aligned + 2, inside), tl.load(aligned + 3, inside)
        w4 = tl.load(aligned + 4, inside)
        w0, w1 = _funnel(w0, w1, skew), _funnel(w1, w2, skew)
        w2, w3 = _funnel(w2, w3, skew), _funnel(w3, w4, skew)
    return _in_turn(w0, w1, w2, w3)


@triton.jit
def _word_by_bytes(places: tl.tensor, left: tl.tensor) -> tl.tensor:
    word = tl.zeros(places.shape, tl.uint32)
    for i in tl.static_range(4):
        word |= tl.load(places + i, left > i).to(tl.uint32) << 8 * i
    return word


@triton.jit
def _funnel(low: tl.tensor, high: tl.tensor, skew: tl.tensor) -> tl.tensor:
    """The word that starts `skew` bytes into `low`."""
    return ((high.to(tl.uint64) << 32 | low) >> (8 * skew).to(tl.uint64)).to(tl.uint32)


@triton.jit
def _in_turn(w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor) -> tl.tensor:
    """The first of each, then the second of each, and so on."""
    return tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))


@triton.jit
def _trade(
    x: tl.tensor, y: tl.tensor, BITS: tl.constexpr, EVEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Swap the odd fields of `x` with the even fields of `y`. A field has BITS bits."""
    difference = (x >> BITS ^ y) & EVEN
    return x ^ difference << BITS, y ^ difference
