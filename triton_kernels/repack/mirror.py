"""The copy of a square matrix's lower triangle onto its upper one, in place."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


# fmt: off
@triton.jit
def mirror(
    out: tl.tensor, n: int, inners: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    TILE: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """Each program moves one tile. It reads only below the diagonal, and writes only above it."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    batch, tile_row, tile_col = _lower_tile(tl.program_id(0), tl.cdiv(n, TILE))
    out += (batch % inners).to(INDEX) * out_inner + (batch // inners).to(INDEX) * out_outer
    rows = tile_row.to(INDEX) * TILE + tl.arange(0, TILE)[:, None]
    cols = tile_col.to(INDEX) * TILE + tl.arange(0, TILE)[None, :]
    lower, upper = out + rows * out_row + cols * out_col, out + cols * out_row + rows * out_col
    # The diagonal's mask changes within a vector, so the other tiles do without it.
    if tile_row == tile_col:
        below = (rows < n) & (cols < rows)
        tl.store(upper, tl.load(lower, below), below)
    else:
        tl.store(upper, tl.load(lower, rows < n), rows < n)


@triton.jit
def _lower_tile(index: int, side: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The matrix, row and column of a tile, counting only those of the lower triangles.

    The r-th row from the top and the r-th from the bottom hold `side + 1` tiles between them.
    """
    count = (side + 1) // 2 * (side | 1)  # side * (side + 1) / 2, which cannot overflow this way
    pair, place = index % count // (side + 1), index % count % (side + 1)
    is_top = place <= pair
    row, col = tl.where(is_top, pair, side - 1 - pair), tl.where(is_top, place, place - pair - 1)
    return index // count, row, col
