"""The grouped GEMM: one launch over groups of M or of K. Groups of N are its transpose."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue import write
from .float32 import multiply_float32
from .groups import bounds_of, find_tile
from .mainloop import multiply
from .scales import locate_factors, multiply_promoted, scale
from .tiles import locate, swizzled, wrap

HEAD_K = tl.constexpr(32)  # the shortest step that 8-bit tensor cores take


# fmt: off
@triton.jit
def grouped_gemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor,
    scale_a: tl.tensor | None, scale_b: tl.tensor | None, offsets: tl.tensor,
    m: int, n: int, k: int, groups: int, run_steps: int | None,
    a_row: int, a_col: int, a_inner: int, a_outer: int,
    b_row: int, b_col: int, b_inner: int, b_outer: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    scale_a_row: int, scale_a_col: int, scale_a_inner: int, scale_a_outer: int,
    scale_b_row: int, scale_b_col: int, scale_b_inner: int, scale_b_outer: int,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr, VECTOR_K: tl.constexpr,
    MASK_LAST: tl.constexpr, INDEX: tl.constexpr, RAGGED: tl.constexpr, PROMOTED: tl.constexpr,
    A_ROWS: tl.constexpr, B_COLS: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    BF16X3: tl.constexpr, FORM: tl.constexpr, SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """`m` and `k` are totals, and the inner batch counts the groups."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    if RAGGED == "m":
        tile_cols = tl.cdiv(n, TILE_N)
        tile_row, tile_col = swizzled(tl.program_id(0), tl.num_programs(0) // tile_cols, tile_cols)
        group, start, row_end, tile_row = find_tile(offsets, groups, m, tile_row, TILE_M)
        if tile_row >= tl.cdiv(row_end - start, TILE_M):  # the grid suits the worst offsets
            return
        row, col = (start + tile_row * TILE_M).to(INDEX), tile_col.to(INDEX) * TILE_N
        group = group.to(INDEX)
    else:
        row, col, group, _ = locate(tl.program_id(0), m, n, groups, TILE_M, TILE_N, INDEX)
        row_end = m
    rows, cols = row + tl.arange(0, TILE_M), col + tl.arange(0, TILE_N)
    if group == groups:  # the rows past the last group
        zeros = tl.zeros((TILE_M, TILE_N), tl.float32)
        _store(zeros, rows, cols, m, n, out, out_row, out_col, SOFT_BFLOAT16)
        return

    # A tile reads on into the next group's rows. Each has a result of its own, which is dropped.
    a_rows = a + group * a_inner + wrap(rows, m, VECTOR_M)[:, None] * a_row
    b_cols = b + group * b_inner + wrap(cols, n, VECTOR_N)[None, :] * b_col
    if RAGGED == "k":
        # Wide loads along K can start only on a whole vector. What comes before is the head.
        start, end = bounds_of(offsets, groups, k, group.to(tl.int32))
        body = tl.cdiv(start, VECTOR_K) * VECTOR_K
        a_head, b_head = a_rows + start.to(INDEX) * a_col, b_cols + start.to(INDEX) * b_row
        a_rows, b_cols = a_rows + body.to(INDEX) * a_col, b_cols + body.to(INDEX) * b_row
        k = end - body
    k_steps = tl.maximum(tl.cdiv(k, TILE_K), 1)  # an empty group's one step is all masked

    # fmt: off
    if scale_a is not None:
        of_rows, of_cols = locate_factors(
            rows, col, group, 0, m, n, scale_a, scale_a_row, scale_a_inner, scale_a_outer,
            scale_b, scale_b_col, scale_b_inner, scale_b_outer, TILE_N, A_ROWS, B_COLS,
        )
    if PROMOTED:
        acc = multiply_promoted(
            a_rows, b_cols, a_col, b_row, rows < m, cols < n, k, 0, k_steps,
            of_rows, of_cols, scale_a_col, scale_b_row, TILE_K, SCALE_BLOCK, MASK_LAST, INDEX, FORM,
        )
    elif BF16X3:
        acc = multiply_float32(
            a_rows, b_cols, a_col, b_row, k, 0, k_steps,
            TILE_K, MASK_LAST, False, INDEX, SOFT_BFLOAT16,
        )
    else:
        acc, _lanes = multiply(
            a_rows, b_cols, a_col, b_row, rows < m, cols < n, k, 0, k_steps,
            run_steps, TILE_K, MASK_LAST, None, INDEX, FORM, SOFT_BFLOAT16,
        )
    if VECTOR_K > 1:  # noqa: SIM102 (decided when compiling)
        if start < body:
            head, _head_lanes = multiply(
                a_head, b_head, a_col, b_row, rows < m, cols < n, tl.minimum(body, end) - start,
                0, 1, None, HEAD_K, 1, None, INDEX, FORM, SOFT_BFLOAT16,
            )
            acc += head
    # fmt: on

    if scale_a is not None and SCALE_BLOCK is None:
        acc = scale(acc, of_rows, of_cols)
        if RAGGED == "k":  # an empty group's factors may be 0 / 0
            acc = tl.where(start < end, acc, 0.0)
    _store(acc, rows, cols, row_end, n, out + group * out_inner, out_row, out_col, SOFT_BFLOAT16)


# fmt: off
@triton.jit
def _store(
    acc: tl.tensor, rows: tl.tensor, cols: tl.tensor, m: int, n: int,
    out: tl.tensor, out_row: int, out_col: int, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    places = out + rows[:, None] * out_row + cols[None, :] * out_col
    write(places, acc, (rows < m)[:, None] & (cols < n)[None, :], SOFT_BFLOAT16)
