"""Where each group lies, from offsets that only the GPU has seen and that may be anything.

A group starts where the one before it ends. Its own end is its offset, but no less than its start
and no more than the total.
"""

import triton
import triton.language as tl

from ..runtime import loop

CHUNK = tl.constexpr(128)  # offsets that are read at a time


@triton.jit
def bounds_of(offsets: tl.tensor, groups: int, total: int, group: int) -> tuple[int, int]:
    """One group's start and end."""
    largest = tl.zeros((CHUNK,), tl.int32)
    for first in loop(0, group, CHUNK):
        earlier = first + tl.arange(0, CHUNK)
        largest = tl.maximum(largest, tl.load(offsets + earlier, earlier < group, other=0))
    start = tl.minimum(tl.max(largest), total)
    return start, _end(offsets, groups, total, group, start)


@triton.jit
def find_tile(
    offsets: tl.tensor, groups: int, total: int, tile: int, TILE: tl.constexpr
) -> tuple[int, int, int, int]:
    """With each group cut into its own tiles: a tile's group, its start and end, and which it is.

    What lies past the last end is one more group, which also gets the tiles that are left over.
    """
    first, group, start = 0, 0, 0
    while (group == first) & (first < groups):
        chunk = first + tl.arange(0, CHUNK)
        before = tl.load(offsets + chunk - 1, (chunk > 0) & (chunk < groups), other=0)
        starts = tl.minimum(tl.maximum(tl.associative_scan(before, 0, _larger), start), total)
        ends = _end(offsets, groups, total, chunk, starts)
        tiles = tl.cdiv(ends - starts, TILE)
        is_passed = (chunk < groups) & (tl.cumsum(tiles) <= tile)
        group += tl.sum(is_passed.to(tl.int32))
        start = tl.max(tl.where(is_passed, ends, start))
        tile -= tl.sum(tl.where(is_passed, tiles, 0))
        first += CHUNK
    return group, start, _end(offsets, groups, total, group, start), tile


@triton.jit
def _end(offsets: tl.tensor, groups: int, total: int, group: int, start: int) -> tl.tensor:
    offset = tl.load(offsets + group, group < groups, other=total)
    return tl.minimum(tl.maximum(offset, start), total)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)
