"""The repack of microscales into the tiles of 128 lines by 4 blocks that tcgen05 reads."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..runtime import loop

LINES, BLOCKS = tl.constexpr(128), tl.constexpr(4)  # of a tile
LANES = tl.constexpr(32)  # lines this far apart have neighbouring words
CHUNK = tl.constexpr(128)  # offsets that are read at a time


# fmt: off
@triton.jit
def swizzle_scales(
    source: tl.tensor, packed: tl.tensor, offsets: tl.tensor, groups: int,
    lines: int, blocks: int, halves: int, rows: int, batch_stride: int, row: int, col: int,
    TILES: tl.constexpr, IS_SWIZZLED: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """Each program fills `TILES` tiles of one of the `rows` rows of them. Padding gets zeros."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    tiles = tl.cdiv(blocks, BLOCKS)
    pieces = tl.cdiv(tiles, TILES)
    own_row, first_tile = tl.program_id(0) // pieces, tl.program_id(0) % pieces * TILES
    batch, tile_row = (own_row // rows).to(tl.int64), own_row % rows
    if offsets is None:
        half = tile_row // (rows // halves)
        first, end = half * lines + tile_row % (rows // halves) * LINES, (half + 1) * lines
    else:
        first, end = _first_line(offsets, groups, lines, tile_row), lines

    line = (first + tl.arange(0, LINES)).to(tl.int64)[:, None]
    block = (first_tile * BLOCKS + tl.arange(0, TILES * BLOCKS)).to(tl.int64)[None, :]
    if IS_SWIZZLED:
        within = (line % LANES * (LINES // LANES) + line % LINES // LANES) * BLOCKS + block % BLOCKS
        places = line // LINES * row + block // BLOCKS * (LINES * BLOCKS) + within
    else:
        places = line * row + block * col
    inside = (line < end) & (block < blocks)
    scales = tl.load(source + batch * batch_stride + places, inside, other=0)

    scales = scales.reshape(LINES // LANES, LANES, TILES, BLOCKS).permute(2, 1, 0, 3)
    tile = first_tile + tl.arange(0, TILES)[:, None]
    starts = packed + (own_row.to(tl.int64) * tiles + tile) * (LINES * BLOCKS)
    targets = starts + tl.arange(0, LINES * BLOCKS)[None, :]
    tl.store(targets, scales.reshape(TILES, LINES * BLOCKS), tile < tiles)


@triton.jit
def _first_line(offsets: tl.tensor, groups: int, total: int, tile_row: int) -> tl.tensor:
    """Of a row of tiles. It belongs to the last group that starts on it or before it."""
    largest, start, first_row = 0, 0, 0
    for first in loop(0, groups, CHUNK):
        group = first + tl.arange(0, CHUNK)
        before = tl.load(offsets + group - 1, (group > 0) & (group < groups), other=0)
        starts = tl.minimum(tl.maximum(tl.associative_scan(before, 0, _larger), largest), total)
        first_rows = starts // LINES + group
        has_begun = (group < groups) & (first_rows <= tile_row)
        largest = tl.max(starts)
        start = tl.max(tl.where(has_begun, starts, start))
        first_row = tl.max(tl.where(has_begun, first_rows, first_row))
    return start + (tile_row - first_row) * LINES


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)
