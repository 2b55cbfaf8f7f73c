"""The portable GEMM: any strides, alignment and batch, with both kinds of split-K."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .numerics import narrow, round_to_tf32, widen
from .runtime import loop

BAND = tl.constexpr(8)  # tile rows that are walked together, to share operands in L2


# fmt: off
@triton.jit
def portable_gemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, addend: tl.tensor,
    partials: tl.tensor, flags: tl.tensor, alpha: float, beta: float,
    m: int, n: int, k: int, inners: int, slices: int,
    a_row: int, a_col: int, a_inner: int, a_outer: int,
    b_row: int, b_col: int, b_inner: int, b_outer: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    addend_row: int, addend_col: int, addend_inner: int, addend_outer: int,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, RUN: tl.constexpr,
    VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr, MASK_LAST: tl.constexpr, INDEX: tl.constexpr,
    SCALED: tl.constexpr, ADDEND: tl.constexpr, SPLIT: tl.constexpr,
    TF32: tl.constexpr, SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    unit, k_steps = tl.program_id(0), tl.cdiv(k, TILE_K)
    tile, k_slice = unit // slices, unit % slices
    row, col, inner, outer = _locate(tile, m, n, inners, TILE_M, TILE_N, INDEX)
    rows, cols = row + tl.arange(0, TILE_M), col + tl.arange(0, TILE_N)
    k_begin, k_end = _k_range(k_steps, k_slice, slices, SPLIT)

    a_rows = a + inner * a_inner + outer * a_outer + _wrap(rows, m, VECTOR_M)[:, None] * a_row
    b_cols = b + inner * b_inner + outer * b_outer + _wrap(cols, n, VECTOR_N)[None, :] * b_col
    k_stop = k_end - MASK_LAST
    if RUN is None:
        acc = _mainloop(
            a_rows, b_cols, a_col, b_row, k_begin, k_stop, TILE_K, INDEX, TF32, SOFT_BFLOAT16
        )
    else:
        # Tensor cores truncate their sums, so they restart every RUN steps.
        acc = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in loop(k_begin, k_stop, RUN):
            stop = tl.minimum(start + RUN, k_stop)
            acc += _mainloop(
                a_rows, b_cols, a_col, b_row, start, stop, TILE_K, INDEX, TF32, SOFT_BFLOAT16
            )
    if MASK_LAST:
        ks = ((k_end - 1) * TILE_K + tl.arange(0, TILE_K)).to(INDEX)
        a_inside = (rows < m)[:, None] & (ks < k)[None, :]
        b_inside = (ks < k)[:, None] & (cols < n)[None, :]
        a_tile = tl.load(a_rows + ks[None, :] * a_col, a_inside, other=0.0)
        b_tile = tl.load(b_cols + ks[:, None] * b_row, b_inside, other=0.0)
        acc = _multiply_add(a_tile, b_tile, acc, TF32, SOFT_BFLOAT16)

    if SPLIT == "parallel":
        tl.store(_partial_tile(partials, unit, TILE_M, TILE_N), acc)
    else:
        if SPLIT == "serial":
            running = _partial_tile(partials, tile, TILE_M, TILE_N)
            acc = _relay(acc, running, flags + tile, k_slice, slices)
        if SPLIT is None or k_slice == slices - 1:
            # fmt: off
            _finish(
                acc, rows, cols, m, n, alpha, beta,
                out + inner * out_inner + outer * out_outer, out_row, out_col,
                addend + inner * addend_inner + outer * addend_outer, addend_row, addend_col,
                SCALED, ADDEND, SOFT_BFLOAT16,
            )
            # fmt: on


# fmt: off
@triton.jit
def reduce_slices(
    out: tl.tensor, addend: tl.tensor, partials: tl.tensor, alpha: float, beta: float,
    m: int, n: int, inners: int, slices: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    addend_row: int, addend_col: int, addend_inner: int, addend_outer: int,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, STRIP: tl.constexpr, INDEX: tl.constexpr,
    SCALED: tl.constexpr, ADDEND: tl.constexpr, SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """The second kernel of a parallel split. Each program sums STRIP rows of a tile, in order."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    tile, strip = tl.program_id(0) // (TILE_M // STRIP), tl.program_id(0) % (TILE_M // STRIP)
    row, col, inner, outer = _locate(tile, m, n, inners, TILE_M, TILE_N, INDEX)
    acc = tl.zeros((STRIP, TILE_N), tl.float32)
    for unit in loop(tile * slices, (tile + 1) * slices, loop_unroll_factor=4):
        acc += tl.load(_partial_tile(partials, unit * (TILE_M // STRIP) + strip, STRIP, TILE_N))
    rows, cols = row + strip * STRIP + tl.arange(0, STRIP), col + tl.arange(0, TILE_N)
    # fmt: off
    _finish(
        acc, rows, cols, m, n, alpha, beta,
        out + inner * out_inner + outer * out_outer, out_row, out_col,
        addend + inner * addend_inner + outer * addend_outer, addend_row, addend_col,
        SCALED, ADDEND, SOFT_BFLOAT16,
    )
    # fmt: on


@triton.jit
def _locate(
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
    band, tile = tile // (BAND * tile_cols), tile % (BAND * tile_cols)
    band_rows = tl.minimum(tile_rows - band * BAND, BAND)
    row, col = (band * BAND + tile % band_rows).to(INDEX), (tile // band_rows).to(INDEX)
    return row * TILE_M, col * TILE_N, (batch % inners).to(INDEX), (batch // inners).to(INDEX)


@triton.jit
def _wrap(indices: tl.tensor, extent: int, VECTOR: tl.constexpr) -> tl.tensor:
    """Send indices past the edge back to the start, which spares the mainloop its masks.

    Their results are never stored. Wrapping whole vectors keeps the loads wide: the rest of a
    line's last vector lies before the next line, and the last line is read under a mask.
    """
    return indices % (tl.cdiv(extent, VECTOR) * VECTOR)


@triton.jit
def _k_range(k_steps: int, k_slice: int, slices: int, SPLIT: tl.constexpr) -> tuple[int, int]:
    if SPLIT is None:
        k_begin, k_end = 0, k_steps
    else:
        each, longer = k_steps // slices, k_steps % slices
        k_begin = k_slice * each + tl.minimum(k_slice, longer)
        k_end = k_begin + each + (k_slice < longer)
    return k_begin, k_end


# fmt: off
@triton.jit
def _mainloop(
    a_rows: tl.tensor, b_cols: tl.tensor, a_col: int, b_row: int, k_begin: int, k_end: int,
    TILE_K: tl.constexpr, INDEX: tl.constexpr, TF32: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    acc = tl.zeros((a_rows.shape[0], b_cols.shape[1]), tl.float32)
    # Without this test, an empty loop's zeros join the accumulator before the wait for the last
    # WGMMA. ptxas then waits after every one of them, which costs an eighth of the speed.
    if k_begin < k_end:
        for step in loop(k_begin, k_end):
            ks = (step * TILE_K + tl.arange(0, TILE_K)).to(INDEX)
            a_tile = tl.load(a_rows + ks[None, :] * a_col)
            b_tile = tl.load(b_cols + ks[:, None] * b_row)
            acc = _multiply_add(a_tile, b_tile, acc, TF32, SOFT_BFLOAT16)
    return acc


@triton.jit
def _multiply_add(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr, SOFT_BFLOAT16: tl.constexpr
) -> tl.tensor:
    if TF32:
        acc = tl.dot(round_to_tf32(a), round_to_tf32(b), acc, input_precision="tf32")
    elif SOFT_BFLOAT16 and a.dtype == tl.bfloat16:
        acc = tl.dot(widen(a, True), widen(b, True), acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _partial_tile(
    partials: tl.tensor, index: int, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]
    return partials + index * (ROWS * COLS) + within


@triton.jit
def _relay(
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


# fmt: off
@triton.jit
def _finish(
    acc: tl.tensor, rows: tl.tensor, cols: tl.tensor, m: int, n: int, alpha: float, beta: float,
    out: tl.tensor, out_row: int, out_col: int,
    addend: tl.tensor, addend_row: int, addend_col: int,
    SCALED: tl.constexpr, ADDEND: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """The epilogue: alpha * acc + beta * addend in float32, rounded once and stored."""
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    if SCALED:
        acc *= alpha
    if ADDEND == "row":
        bias = tl.load(addend + cols * addend_col, cols < n)
        acc += beta * widen(bias, SOFT_BFLOAT16)[None, :]
    elif ADDEND == "matrix":
        tile = tl.load(addend + rows[:, None] * addend_row + cols[None, :] * addend_col, inside)
        acc += beta * widen(tile, SOFT_BFLOAT16)
    result = narrow(acc, out.dtype.element_ty, SOFT_BFLOAT16)
    tl.store(out + rows[:, None] * out_row + cols[None, :] * out_col, result, inside)
