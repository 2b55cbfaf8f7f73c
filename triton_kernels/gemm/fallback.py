"""The kernel that follows a product of float32 in parts, and redoes what the parts cannot carry."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue import finish
from ..repack.bf16x3 import flag_of
from ..runtime import loop
from .float32 import INF, multiply_float32
from .tiles import columns_of, locate, wrap


# fmt: off
@triton.jit
def fallback_gemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, addend: tl.tensor, flags: tl.tensor | None,
    alpha: float, beta: float, residual: tl.tensor | None, slopes: tl.tensor | None,
    m: int, n: int, k: int, inners: int, tiles: int,
    a_row: int, a_col: int, a_inner: int, a_outer: int,
    b_row: int, b_col: int, b_inner: int, b_outer: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    addend_row: int, addend_col: int, addend_inner: int, addend_outer: int,
    residual_row: int, residual_col: int, residual_inner: int, residual_outer: int,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, INDEX: tl.constexpr,
    SCALED: tl.constexpr, ADDEND: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """One wave of programs walks the tiles, so a call that needs none of them ends at once.

    A tile is redone if `parts.split` flagged one of its rows or columns. Without flags the product
    has no epilogue, and a tile is redone if one of its results is not finite.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    if flags is not None:  # noqa: SIM102 (decided when compiling)
        if tl.load(flags) + tl.load(flags + 1) == 0:
            return
    OUT_N: tl.constexpr = TILE_N // (1 + GATED)
    for tile in loop(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        row, col, inner, outer = locate(tile, m, n, inners, TILE_M, OUT_N, INDEX)
        rows, cols = row + tl.arange(0, TILE_M), col + tl.arange(0, OUT_N)
        of_a, (of_b, b_inside) = wrap(rows, m, 1), columns_of(col, n, TILE_N, 1, GATED)
        if flags is None:
            places = out + inner * out_inner + outer * out_outer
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
                TILE_K, True, False, INDEX, SOFT_BFLOAT16,
            )
            finish(
                acc, rows, cols, inner, outer, m, n,
                out, out_row, out_col, out_inner, out_outer,
                addend, addend_row, addend_col, addend_inner, addend_outer,
                residual, residual_row, residual_col, residual_inner, residual_outer,
                slopes, alpha, beta, SCALED, ADDEND, ACTIVATION, GATED, SOFT_BFLOAT16,
            )
            # fmt: on


@triton.jit
def _copy_of(inner: int, outer: int, inners: int, of_inner: int, of_outer: int) -> tl.tensor:
    """From an operand's batch strides, which of its split matrices an index reads."""
    outer = tl.where(of_outer == 0, 0, outer)
    return tl.where(of_inner == 0, outer, outer * inners + inner)
