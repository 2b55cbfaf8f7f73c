"""The thin GEMM on the tensor cores, for 16-bit products that FMA could not keep up with."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..numerics import awaited, widen
from ..runtime import loop
from .epilogue import finish
from .grid import locate, offset


# fmt: off
@triton.jit
def thin_mma(
    addresses: tl.tuple, scalars: tl.tuple,
    m: int, n: int, k: int, slices: int, steps: int, tiles: int,
    tiles_n: int, by_tiles_n: int, tiles_m: int, by_tiles_m: int,
    inners: int, by_inners: int, outers: int, by_outers: int, strides: tl.tuple,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, TILES: tl.constexpr,
    PROMOTES: tl.constexpr, SPLIT: tl.constexpr, EPILOGUE: tl.constexpr, INDEX: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """A block sums TILES tiles. Of several, Triton gives each warp whole ones."""
    grid = tiles, tiles_n, by_tiles_n, tiles_m, by_tiles_m, inners, by_inners, outers, by_outers
    if TILES == 1:
        tile, sums = tl.program_id(0), tl.zeros((TILE_M, TILE_N), tl.float32)
    else:
        tile = tl.program_id(0) * TILES + tl.arange(0, TILES)[:, None, None]
        sums = tl.zeros((TILES, TILE_M, TILE_N), tl.float32)
    row, col, inner, outer, k_slice = locate(tile, grid, SPLIT)
    rows = row * TILE_M + tl.arange(0, TILE_M)[:, None]
    cols = col * TILE_N + tl.arange(0, TILE_N)[None, :]

    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    for step in loop(0, steps):
        # Slices take the steps in turn. Addresses kept between steps would take most registers.
        first = (step * slices + k_slice) * TILE_K
        a_ks, b_ks = first + tl.arange(0, TILE_K)[None, :], first + tl.arange(0, TILE_K)[:, None]
        a_places = addresses[0] + offset((rows, a_ks, inner, outer), strides[0], INDEX)
        b_places = addresses[1] + offset((b_ks, cols, inner, outer), strides[1], INDEX)
        a_tile = tl.load(a_places, (rows < m) & (a_ks < k), other=0.0)
        b_tile = tl.load(b_places, (b_ks < k) & (cols < n), other=0.0)
        if SOFT_BFLOAT16 and a_tile.dtype == tl.bfloat16:
            a_tile, b_tile = widen(a_tile, True), widen(b_tile, True)
        if PROMOTES:
            # Tensor cores truncate their sums. Triton would fold a plain addition into the dot.
            sums = tl.fma(tl.dot(a_tile, b_tile, input_precision="ieee"), 1.0, sums)
        else:
            sums = tl.dot(a_tile, b_tile, sums, input_precision="ieee")
    sums = awaited(sums)  # a loop of one step would leave its dot next to the bias

    place = rows, cols, inner, k_slice * outers + outer
    inside = (rows < m) & (cols < n)
    if TILES > 1:
        inside &= tile < tiles
    finish(sums, place, inside, addresses, strides, scalars, EPILOGUE, INDEX, SOFT_BFLOAT16)
