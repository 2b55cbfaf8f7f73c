"""Which tile a program computes, and which lines of the operands it reads."""

import triton
import triton.language as tl

SWIZZLE_GROUP = tl.constexpr(8)  # tile rows that are walked together, to share operands in L2


@triton.jit
def locate(
    tile: int,
    m: int,
    n: int,
    inners: int,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's first row and column, and its inner and outer batch."""
    tile_rows, tile_cols = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    batch, tile = tile // (tile_rows * tile_cols), tile % (tile_rows * tile_cols)
    tile_row, tile_col = swizzled(tile, tile_rows, tile_cols)
    row, col = tile_row.to(INDEX) * TILE_M, tile_col.to(INDEX) * TILE_N
    return row, col, (batch % inners).to(INDEX), (batch // inners).to(INDEX)


@triton.jit
def swizzled(tile: int, tile_rows: int, tile_cols: int) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column among the tiles of one matrix."""
    group, tile = tile // (SWIZZLE_GROUP * tile_cols), tile % (SWIZZLE_GROUP * tile_cols)
    group_rows = tl.minimum(tile_rows - group * SWIZZLE_GROUP, SWIZZLE_GROUP)
    return group * SWIZZLE_GROUP + tile % group_rows, tile // group_rows


@triton.jit
def wrap(indices: tl.tensor, extent: int, VECTOR: tl.constexpr) -> tl.tensor:
    """Send indices past the edge back to the start, which spares the mainloop its masks.

    Their results are never stored. Wrapping whole vectors keeps the loads wide: the rest of a
    line's last vector lies before the next line, and the last line is read under a mask. Clamping
    would take fewer instructions, but many loads of one address take up to four times as long.
    """
    wrapped = indices % (tl.cdiv(extent, VECTOR) * VECTOR)
    if VECTOR == 1:  # no load can widen, so the hint only lays a warp's lanes along the line
        wrapped = tl.max_contiguous(wrapped, indices.shape[0])
    return wrapped


@triton.jit
def columns_of(
    col: int, n: int, TILE_N: tl.constexpr, VECTOR: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The wrapped columns of B that a tile reads, and which of them it needs.

    `col` and `n` are the output's. A gated tile takes gate and up columns in turn. Neighbouring
    columns share a thread, which so holds each gate beside its up.
    """
    if GATED:
        cols, is_up = col + tl.arange(0, TILE_N) // 2, tl.arange(0, TILE_N) % 2
        wrapped = cols % n + is_up * n
    else:
        cols = col + tl.arange(0, TILE_N)
        wrapped = wrap(cols, n, VECTOR)
    return wrapped, cols < n
