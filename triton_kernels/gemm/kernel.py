"""The portable GEMM: any strides, alignment and batch, with both kinds of split-K."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue.tile import finish
from ..runtime import loop
from .decoded import multiply_decoded
from .float32 import multiply_float32
from .loads import locate_boxes, prefetch
from .mainloop import multiply, multiply_parts
from .row_sums import total_of
from .scales import locate_scales, multiply_promoted
from .tiles import columns_of, locate, wrap

FIRST_WAVE = tl.constexpr(256)  # about as many programs as can start early


# fmt: off
@triton.jit
def portable_gemm(
    a_map: tl.tensor_descriptor | None, b_map: tl.tensor_descriptor | None,
    partials: tl.tensor, flags: tl.tensor, addresses: tl.tuple, scalars: tl.tuple,
    m: int, n: int, k: int, inners: int, slices: int, cut_steps: int, run_steps: int | None,
    strides: tl.tuple,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, LOADS: tl.constexpr,
    VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr, MASK_LAST: tl.constexpr, INDEX: tl.constexpr,
    EPILOGUE: tl.constexpr, GATED: tl.constexpr,
    ROW_SUMS: tl.constexpr, SPLIT: tl.constexpr, PART_BLOCK: tl.constexpr,
    PROMOTED: tl.constexpr, A_ROWS: tl.constexpr, B_COLS: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    BF16X3: tl.constexpr, SYMMETRIC: tl.constexpr, TRIANGLE: tl.constexpr,
    FORM: tl.constexpr, DECODE: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
    PDL: tl.constexpr, OVERLAPS: tl.constexpr, PREFETCHES: tl.constexpr,
) -> None:
    # fmt: on
    """`n` counts the output's columns. With GATED, `b` has twice as many.

    `addresses` are A's and B's, their block scales', the epilogue's, and the row sums'. Each has a
    (row, column, inner batch, outer batch) in `strides`. With the two maps, TMA loads A and B.
    With OVERLAPS, the next kernel may start beside this one.
    """
    OUT_N: tl.constexpr = TILE_N // (1 + GATED)
    unit, k_steps = tl.program_id(0), tl.cdiv(k, TILE_K)
    tile, k_slice = unit // slices, unit % slices
    row, col, inner, outer = locate(tile, m, n, inners, TILE_M, OUT_N, INDEX)
    if TRIANGLE and col - row >= TILE_M:
        return
    rows = row + tl.arange(0, TILE_M)
    k_begin, k_end = _k_range(k_steps, k_slice, slices, cut_steps, SPLIT)

    a, b = addresses[0], addresses[1]
    a_row, a_col, a_inner, a_outer = strides[0]
    b_row, b_col, b_inner, b_outer = strides[1]
    a_rows = a + inner * a_inner + outer * a_outer + wrap(rows, m, VECTOR_M)[:, None] * a_row
    of_b, cols_inside = columns_of(col, n, TILE_N, VECTOR_N, GATED)
    b_cols = b + inner * b_inner + outer * b_outer + of_b[None, :] * b_col
    boxes = locate_boxes(a_map, b_map, strides, (row, col, inner, outer))
    operands = a_rows, b_cols, a_col, b_row, rows < m, cols_inside, k, boxes
    if PDL:
        if PREFETCHES and unit < FIRST_WAVE:
            prefetch(a_rows, b_cols, k_begin * TILE_K, k)
        _follow(OVERLAPS)

    # fmt: off
    if DECODE is not None:
        acc = multiply_decoded(
            addresses, strides, (a_rows, b_cols, rows < m, cols_inside),
            (rows, of_b, inner, outer), (m, n * (1 + GATED), k), k_begin, k_end, run_steps,
            TILE_K, MASK_LAST, DECODE, INDEX, SOFT_BFLOAT16,
        )
    elif PROMOTED:
        scales = locate_scales(
            addresses, strides, rows, col, inner, outer, m, n,
            TILE_N, A_ROWS, B_COLS, SCALE_BLOCK, GATED,
        )
        acc = multiply_promoted(
            operands, k_begin, k_end, scales, TILE_K, SCALE_BLOCK, MASK_LAST, INDEX, LOADS, FORM
        )
    elif BF16X3:
        acc = multiply_float32(
            a_rows, b_cols, a_col, b_row, k, k_begin, k_end,
            TILE_K, MASK_LAST, SYMMETRIC, INDEX, LOADS, SOFT_BFLOAT16,
        )
    elif PART_BLOCK is not None:
        acc = multiply_parts(
            a_rows, b_cols, k_begin, k_end, TILE_K, PART_BLOCK, INDEX, SOFT_BFLOAT16
        )
    elif ROW_SUMS is not None and col == 0:  # one tile of each row reduces it
        acc, lanes = multiply(
            operands, k_begin, k_end, run_steps,
            TILE_K, MASK_LAST, ROW_SUMS, INDEX, LOADS, FORM, SOFT_BFLOAT16,
        )
        places = ((outer * inners + inner).to(tl.int64) * m + rows) * slices + k_slice
        tl.store(addresses[len(addresses) - 1] + places, total_of(lanes), rows < m)
    else:
        acc, _ = multiply(
            operands, k_begin, k_end, run_steps,
            TILE_K, MASK_LAST, None, INDEX, LOADS, FORM, SOFT_BFLOAT16,
        )
    # fmt: on

    if SPLIT == "parallel":
        tl.store(_partial_tile(partials, unit, TILE_M, TILE_N), acc)
    else:
        if SPLIT == "serial":
            running = _partial_tile(partials, tile, TILE_M, TILE_N)
            acc = _chain(acc, running, flags + tile, k_slice, slices)
        if SPLIT is None or k_slice == slices - 1:
            # fmt: off
            finish(
                acc, (row, col, inner, outer), m, n, True, addresses, strides, scalars,
                EPILOGUE, GATED, SOFT_BFLOAT16,
            )
            # fmt: on


# fmt: off
@triton.jit
def reduce_slices(
    partials: tl.tensor, addresses: tl.tuple, scalars: tl.tuple,
    m: int, n: int, inners: int, slices: int, strides: tl.tuple,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, STRIP: tl.constexpr, INDEX: tl.constexpr,
    EPILOGUE: tl.constexpr, GATED: tl.constexpr, TRIANGLE: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:
    # fmt: on
    """The second kernel of a parallel split. Each program sums STRIP rows of a tile, in order."""
    if PDL:
        _follow(OVERLAPS)
    OUT_N: tl.constexpr = TILE_N // (1 + GATED)
    tile, strip = tl.program_id(0) // (TILE_M // STRIP), tl.program_id(0) % (TILE_M // STRIP)
    row, col, inner, outer = locate(tile, m, n, inners, TILE_M, OUT_N, INDEX)
    if TRIANGLE and col - row >= TILE_M:
        return
    acc = tl.zeros((STRIP, TILE_N), partials.dtype.element_ty)
    for unit in loop(tile * slices, (tile + 1) * slices, loop_unroll_factor=4):
        acc += tl.load(_partial_tile(partials, unit * (TILE_M // STRIP) + strip, STRIP, TILE_N))
    place = row + strip * STRIP, col, inner, outer
    finish(acc, place, m, n, True, addresses, strides, scalars, EPILOGUE, GATED, SOFT_BFLOAT16)


@triton.jit
def _follow(OVERLAPS: tl.constexpr) -> None:
    """Wait for the kernel before. Nothing may be loaded or stored until then."""
    gdc_wait()
    if OVERLAPS:
        gdc_launch_dependents()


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
