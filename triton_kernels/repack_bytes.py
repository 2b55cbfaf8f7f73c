"""The copy behind the repair of an 8-bit operand. It moves words, whatever the alignment.

A load or a store costs the same for one byte as for four, and at one byte each they cannot keep
up with the memory.
"""

import triton
import triton.language as tl

from .repack import block_origin


# fmt: off
@triton.jit
def repack_bytes(
    source: tl.tensor, packed: tl.tensor, flag: None, m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSES: tl.constexpr,
    INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """As `repack`, from contiguous rows or, with TRANSPOSES, columns. `packed` points to words."""
    batch, row, col = block_origin(m, n, ROWS, COLS, INDEX, PDL)
    source += batch % inners * source_inner + batch // inners * source_outer
    pitch //= 4
    packed += batch * m * pitch
    if TRANSPOSES:
        # Four words from neighbouring columns are a 4 x 4 block, which is turned in registers.
        across, down = col // 4 + tl.arange(0, COLS // 4), row // 4 + tl.arange(0, ROWS // 4)
        cols, words = 4 * across[:, None], down[None, :]
        at_end = _is_at_an_end(col, row, n, m, COLS, ROWS)
        w0 = _load_words(source, source_col, cols, words, n, m, at_end)
        w1 = _load_words(source, source_col, cols + 1, words, n, m, at_end)
        w2 = _load_words(source, source_col, cols + 2, words, n, m, at_end)
        w3 = _load_words(source, source_col, cols + 3, words, n, m, at_end)
        w0, w1 = _trade(w0, w1, 8, 0x00FF00FF)
        w2, w3 = _trade(w2, w3, 8, 0x00FF00FF)
        w0, w2 = _trade(w0, w2, 16, 0x0000FFFF)
        w1, w3 = _trade(w1, w3, 16, 0x0000FFFF)
        turned = w0, w1, w2, w3
        for i in tl.static_range(4):
            _store_words(packed, pitch, 4 * words + i, across[:, None], m, turned[i])
    else:
        rows, words = row + tl.arange(0, ROWS)[:, None], col // 4 + tl.arange(0, COLS // 4)[None, :]
        at_end = _is_at_an_end(row, col, m, n, ROWS, COLS)
        values = _load_words(source, source_row, rows, words, m, n, at_end)
        _store_words(packed, pitch, rows, words, m, values)


@triton.jit
def _is_at_an_end(
    line: int, byte: int, count: int, length: int, LINES: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """Whether a block's aligned words could reach outside the matrix's first and last byte."""
    return ((line == 0) & (byte == 0)) | ((line + LINES >= count) & (byte + BYTES + 4 > length))


# fmt: off
@triton.jit
def _load_words(
    source: tl.tensor, stride: int, lines: tl.tensor, words: tl.tensor,
    count: int, length: int, at_end: tl.tensor,
) -> tl.tensor:
    # fmt: on
    """Words of `count` lines of `length` bytes, counted from each line's own start."""
    starts, is_line = source + lines * stride, lines < count
    if at_end:
        values = tl.zeros((lines.shape[0], words.shape[1]), tl.uint32)
        for i in tl.static_range(4):
            byte = tl.load(starts + 4 * words + i, is_line & (4 * words + i < length), other=0)
            values |= byte.to(tl.uint32) << 8 * i
    else:
        # Each is cut out of the two aligned words that it straddles.
        skew = starts.to(tl.int64).to(tl.int32) & 3
        aligned = (starts - skew).to(tl.pointer_type(tl.uint32)) + words
        low = tl.load(aligned, is_line & (4 * words < length), other=0)
        high = tl.load(aligned + 1, is_line & (skew > 0) & (4 * words + 4 < length + skew), other=0)
        values = ((high.to(tl.uint64) << 32 | low) >> (8 * skew).to(tl.uint64)).to(tl.uint32)
    return values


@triton.jit
def _store_words(
    packed: tl.tensor, pitch: int, rows: tl.tensor, words: tl.tensor, m: int, values: tl.tensor
) -> None:
    tl.store(packed + rows * pitch + words, values, (rows < m) & (words < pitch))


@triton.jit
def _trade(
    x: tl.tensor, y: tl.tensor, BITS: tl.constexpr, EVEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Swap the odd fields of `x` with the even fields of `y`. A field has BITS bits."""
    difference = (x >> BITS ^ y) & EVEN
    return x ^ difference << BITS, y ^ difference
