"""The kernel that follows a product of float32 in parts, and redoes what the parts cannot carry."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue.tile import finish
from ..repack.bf16x3 import flag_of
from ..runtime import loop
from .float32 import INF, multiply_float32
from .loads import POINTERS
from .tiles import columns_of, locate, wrap


# fmt: off
@triton.jit
def fallback_gemm(
    flags: tl.tensor | None, addresses: tl.tuple, scalars: tl.tuple,
    m: int, n: int, k: int, inners: int, tiles: int, strides: tl.tuple,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, INDEX: tl.constexpr,
    EPILOGUE: tl.constexpr, GATED: tl.constexpr, SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """One wave of programs walks the tiles, so a call that needs none of them ends at once.

    A tile is redone if `bf16x3.split` flagged one of its rows or columns. Without flags the product
    has no epilogue, and a tile is redone if one of its results is not finite.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    if flags is not None:  # noqa: SIM102 (decided when compiling)
        if tl.load(flags) + tl.load(flags + 1) == 0:
            return
    OUT_N: tl.constexpr = TILE_N // (1 + GATED)
    a, b = addresses[0], addresses[1]
    a_row, a_col, a_inner, a_outer = strides[0]
    b_row, b_col, b_inner, b_outer = strides[1]
    for tile in loop(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        row, col, inner, outer = locate(tile, m, n, inners, TILE_M, OUT_N, INDEX)
        rows, cols = row + tl.arange(0, TILE_M), col + tl.arange(0, OUT_N)
        of_a, (of_b, b_inside) = wrap(rows, m, 1), columns_of(col, n, TILE_N, 1, GATED)
        if flags is None:
            out_row, out_col, out_inner, out_outer = strides[2]
            places = addresses[2] + inner * out_inner + outer * out_outer
            places += rows[:, None] * out_row + cols[None, :] * out_col
            results = tl.load(places, (rows < m)[:, None] & (cols < n)[None, :], other=0.0)
            faults = tl.sum(tl.where(tl.abs(results) < INF, 0, 1))
        else:
            a_copy = _copy_of(inner, outer, inners, a_inner, a_outer)
            b_copy = _copy_of(inner, outer, inners, b_inner, b_outer)
            a_flags = flag_of(flags, a_copy, of_a, m)
            b_flags = flag_of(flags + 1, b_copy, of_b, n * (1 + GATED))
            faults = tl.sum(tl.load(a_flags, rows < m, other=0))
            faults += tl.sum(tl.load(b_flags, b_inside, other=0))
        if faults > 0:
            a_rows = a + inner * a_inner + outer * a_outer + of_a[:, None] * a_row
            b_cols = b + inner * b_inner + outer * b_outer + of_b[None, :] * b_col
            # fmt: off
            acc = multiply_float32(
                a_rows, b_cols, a_col, b_row, k, 0, tl.cdiv(k, TILE_K),
                TILE_K, True, False, INDEX, POINTERS, SOFT_BFLOAT16,
            )
            finish(
                acc, (row, col, inner, outer), m, n, True, addresses, strides, scalars,
                EPILOGUE, GATED, SOFT_BFLOAT16,
            )
            # fmt: on


@triton.jit
def _copy_of(inner: int, outer: int, inners: int, of_inner: int, of_outer: int) -> tl.tensor:
    """From an operand's batch strides, which of its split matrices an index reads."""
    outer = tl.where(of_outer == 0, 0, outer)
    return tl.where(of_inner == 0, outer, outer * inners + inner)
