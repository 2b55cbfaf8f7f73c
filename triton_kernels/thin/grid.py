"""Which tile a number stands for.

Tiles are numbered without gaps: along N, then M, the inner batch, the outer batch and the slices of
K. A block takes the next few, whichever matrices they belong to.
"""

import triton
import triton.language as tl


def reciprocal(divisor: int) -> int:
    """What `divide` takes: a 32-bit multiplier, and above it a shift."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // divisor)


@triton.jit
def divide(number: tl.tensor, divisor: int, inverse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder, exact below 2^31, in 3 instructions where a division takes 20."""
    product = number.to(tl.uint32).to(tl.uint64) * inverse.to(tl.uint32).to(tl.uint64)
    quotient = (product >> (inverse >> 32).to(tl.uint64)).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def locate(tile: tl.tensor, grid: tl.tuple, SPLIT: tl.constexpr) -> tl.tuple:
    """A tile's place along M and N, its inner and outer batch, and its slice of K.

    A number past the last stands for the last tile, so that its loads need no mask.
    """
    tiles, tiles_n, by_tiles_n, tiles_m, by_tiles_m, inners, by_inners, outers, by_outers = grid
    rest, col = divide(tl.minimum(tile, tiles - 1), tiles_n, by_tiles_n)
    rest, row = divide(rest, tiles_m, by_tiles_m)
    outer, inner = divide(rest, inners, by_inners)
    if SPLIT:
        k_slice, outer = divide(outer, outers, by_outers)
    else:
        k_slice = 0
    return row, col, inner, outer, k_slice


@triton.jit
def offset(place: tl.tuple, strides: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """Of the element at (row, column, inner batch, outer batch)."""
    row, col, inner, outer = place
    matrix = outer.to(INDEX) * strides[3] + inner.to(INDEX) * strides[2]
    return matrix + row.to(INDEX) * strides[0] + col.to(INDEX) * strides[1]
