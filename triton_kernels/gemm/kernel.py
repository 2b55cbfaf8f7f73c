"""The portable GEMM: any strides, alignment and batch, with both kinds of split-K."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue import finish
from ..runtime import loop
from .float32 import multiply_float32
from .mainloop import multiply, multiply_parts
from .row_sums import total_of
from .scales import locate_factors, multiply_promoted, scale
from .tiles import columns_of, locate, wrap


# fmt: off
@triton.jit
def portable_gemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, addend: tl.tensor,
    partials: tl.tensor, flags: tl.tensor, alpha: float, beta: float,
    residual: tl.tensor | None, slopes: tl.tensor | None, row_sums: tl.tensor | None,
    scale_a: tl.tensor | None, scale_b: tl.tensor | None, offsets: None,
    m: int, n: int, k: int, inners: int, slices: int, cut_steps: int, run_steps: int | None,
    a_row: int, a_col: int, a_inner: int, a_outer: int,
    b_row: int, b_col: int, b_inner: int, b_outer: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    addend_row: int, addend_col: int, addend_inner: int, addend_outer: int,
    residual_row: int, residual_col: int, residual_inner: int, residual_outer: int,
    scale_a_row: int, scale_a_col: int, scale_a_inner: int, scale_a_outer: int,
    scale_b_row: int, scale_b_col: int, scale_b_inner: int, scale_b_outer: int,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr, MASK_LAST: tl.constexpr, INDEX: tl.constexpr,
    SCALED: tl.constexpr, ADDEND: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    REDUCTION: tl.constexpr, SPLIT: tl.constexpr, PART_BLOCK: tl.constexpr,
    PROMOTED: tl.constexpr, A_ROWS: tl.constexpr, B_COLS: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    BF16X3: tl.constexpr, SYMMETRIC: tl.constexpr, TRIANGLE: tl.constexpr,
    FORM: tl.constexpr, SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """`n` counts the output's columns. With GATED, `b` has twice as many."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    OUT_N: tl.constexpr = TILE_N // (1 + GATED)
    unit, k_steps = tl.program_id(0), tl.cdiv(k, TILE_K)
    tile, k_slice = unit // slices, unit % slices
    row, col, inner, outer = locate(tile, m, n, inners, TILE_M, OUT_N, INDEX)
    if TRIANGLE and col - row >= TILE_M:
        return
    rows, cols = row + tl.arange(0, TILE_M), col + tl.arange(0, OUT_N)
    k_begin, k_end = _k_range(k_steps, k_slice, slices, cut_steps, SPLIT)

    a_rows = a + inner * a_inner + outer * a_outer + wrap(rows, m, VECTOR_M)[:, None] * a_row
    of_b, cols_inside = columns_of(col, n, TILE_N, VECTOR_N, GATED)
    b_cols = b + inner * b_inner + outer * b_outer + of_b[None, :] * b_col

    # fmt: off
    if scale_a is not None:
        of_rows, of_cols = locate_factors(
            rows, col, inner, outer, m, n, scale_a, scale_a_row, scale_a_inner, scale_a_outer,
            scale_b, scale_b_col, scale_b_inner, scale_b_outer, TILE_N, A_ROWS, B_COLS,
        )
    if PROMOTED:
        acc = multiply_promoted(
            a_rows, b_cols, a_col, b_row, rows < m, cols_inside, k, k_begin, k_end,
            of_rows, of_cols, scale_a_col, scale_b_row, TILE_K, SCALE_BLOCK, MASK_LAST, INDEX, FORM,
        )
    elif BF16X3:
        acc = multiply_float32(
            a_rows, b_cols, a_col, b_row, k, k_begin, k_end,
            TILE_K, MASK_LAST, SYMMETRIC, INDEX, SOFT_BFLOAT16,
        )
    elif PART_BLOCK is not None:
        acc = multiply_parts(
            a_rows, b_cols, k_begin, k_end, TILE_K, PART_BLOCK, INDEX, SOFT_BFLOAT16
        )
    elif REDUCTION is not None and col == 0:  # one tile of each row reduces it
        acc, lanes = multiply(
            a_rows, b_cols, a_col, b_row, rows < m, cols_inside, k, k_begin, k_end,
            run_steps, TILE_K, MASK_LAST, REDUCTION, INDEX, FORM, SOFT_BFLOAT16,
        )
        places = ((outer * inners + inner).to(tl.int64) * m + rows) * slices + k_slice
        tl.store(row_sums + places, total_of(lanes), rows < m)
    else:
        acc, _ = multiply(
            a_rows, b_cols, a_col, b_row, rows < m, cols_inside, k, k_begin, k_end,
            run_steps, TILE_K, MASK_LAST, None, INDEX, FORM, SOFT_BFLOAT16,
        )
    # fmt: on

    if SPLIT == "parallel":
        tl.store(_partial_tile(partials, unit, TILE_M, TILE_N), acc)
    else:
        if SPLIT == "serial":
            running = _partial_tile(partials, tile, TILE_M, TILE_N)
            acc = _chain(acc, running, flags + tile, k_slice, slices)
        if SPLIT is None or k_slice == slices - 1:
            result = acc
            if scale_a is not None and SCALE_BLOCK is None:
                result = scale(acc, of_rows, of_cols)
            # fmt: off
            finish(
                result, rows, cols, inner, outer, m, n,
                out, out_row, out_col, out_inner, out_outer,
                addend, addend_row, addend_col, addend_inner, addend_outer,
                residual, residual_row, residual_col, residual_inner, residual_outer,
                slopes, alpha, beta, SCALED, ADDEND, ACTIVATION, GATED, SOFT_BFLOAT16,
            )
            # fmt: on


# fmt: off
@triton.jit
def reduce_slices(
    out: tl.tensor, addend: tl.tensor, partials: tl.tensor, alpha: float, beta: float,
    residual: tl.tensor | None, slopes: tl.tensor | None, row_sums: None,
    scale_a: tl.tensor | None, scale_b: tl.tensor | None, offsets: None,
    m: int, n: int, inners: int, slices: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    addend_row: int, addend_col: int, addend_inner: int, addend_outer: int,
    residual_row: int, residual_col: int, residual_inner: int, residual_outer: int,
    scale_a_row: int, scale_a_col: int, scale_a_inner: int, scale_a_outer: int,
    scale_b_row: int, scale_b_col: int, scale_b_inner: int, scale_b_outer: int,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, STRIP: tl.constexpr, INDEX: tl.constexpr,
    SCALED: tl.constexpr, ADDEND: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    SCALE_BLOCK: tl.constexpr, TRIANGLE: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """The second kernel of a parallel split. Each program sums STRIP rows of a tile, in order."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    OUT_N: tl.constexpr = TILE_N // (1 + GATED)
    tile, strip = tl.program_id(0) // (TILE_M // STRIP), tl.program_id(0) % (TILE_M // STRIP)
    row, col, inner, outer = locate(tile, m, n, inners, TILE_M, OUT_N, INDEX)
    if TRIANGLE and col - row >= TILE_M:
        return
    acc = tl.zeros((STRIP, TILE_N), partials.dtype.element_ty)
    for unit in loop(tile * slices, (tile + 1) * slices, loop_unroll_factor=4):
        acc += tl.load(_partial_tile(partials, unit * (TILE_M // STRIP) + strip, STRIP, TILE_N))
    rows, cols = row + strip * STRIP + tl.arange(0, STRIP), col + tl.arange(0, OUT_N)
    # fmt: off
    if scale_a is not None and SCALE_BLOCK is None:
        of_rows, of_cols = locate_factors(
            rows, col, inner, outer, m, n, scale_a, scale_a_row, scale_a_inner, scale_a_outer,
            scale_b, scale_b_col, scale_b_inner, scale_b_outer, TILE_N, 1, 1,
        )
        acc = scale(acc, of_rows, of_cols)
    finish(
        acc, rows, cols, inner, outer, m, n,
        out, out_row, out_col, out_inner, out_outer,
        addend, addend_row, addend_col, addend_inner, addend_outer,
        residual, residual_row, residual_col, residual_inner, residual_outer,
        slopes, alpha, beta, SCALED, ADDEND, ACTIVATION, GATED, SOFT_BFLOAT16,
    )
    # fmt: on


@triton.jit
def _k_range(
    k_steps: int, k_slice: int, slices: int, cut_steps: int, SPLIT: tl.constexpr
) -> tuple[int, int]:
    """Slices start on multiples of `cut_steps`, and the longer ones come first."""
    if SPLIT is None:
        k_begin, k_end = 0, k_steps
    else:
        pieces = tl.cdiv(k_steps, cut_steps)
        each, longer = pieces // slices, pieces % slices
        k_begin = (k_slice * each + tl.minimum(k_slice, longer)) * cut_steps
        k_end = tl.minimum(k_begin + (each + (k_slice < longer)) * cut_steps, k_steps)
    return k_begin, k_end


@triton.jit
def _partial_tile(
    partials: tl.tensor, index: int, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]
    return partials + index * (ROWS * COLS) + within


@triton.jit
def _chain(
    acc: tl.tensor, running: tl.tensor, flag: tl.tensor, k_slice: int, slices: int
) -> tl.tensor:
    """The serial split: add the running sum of the slices before, and pass it on.

    A slice waits only on the program before it. That rests on GPUs starting blocks in order.
    """
    if k_slice > 0:
        while tl.atomic_add(flag, 0, sem="acquire") != k_slice:
            pass
        acc += tl.load(running, cache_modifier=".cg")
    if k_slice < slices - 1:
        tl.debug_barrier()  # the load and the store may give an element to different threads
        tl.store(running, acc)
        tl.debug_barrier()  # every thread's sums are written before one thread releases them
        tl.atomic_xchg(flag, k_slice + 1, sem="release")
    return acc
