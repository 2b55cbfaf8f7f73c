"""The grouped GEMM: one launch over groups of M or of K. Groups of N are its transpose."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue.tile import finish
from .decoded import multiply_decoded
from .float32 import multiply_float32
from .groups import bounds_of, find_tile
from .loads import POINTERS, locate_boxes
from .mainloop import multiply
from .scales import locate_scales, multiply_promoted
from .tiles import columns_of, locate, swizzled, wrap

HEAD_K = tl.constexpr(32)  # the shortest step that 8-bit tensor cores take


# fmt: off
@triton.jit
def grouped_gemm(
    a_map: tl.tensor_descriptor | None, b_map: tl.tensor_descriptor | None,
    addresses: tl.tuple, scalars: tl.tuple,
    m: int, n: int, k: int, groups: int, run_steps: int | None, strides: tl.tuple,
    OFFSETS: tl.constexpr, GATHERS: tl.constexpr, EPILOGUE: tl.constexpr, GATED: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, LOADS: tl.constexpr,
    VECTOR_M: tl.constexpr, VECTOR_N: tl.constexpr, VECTOR_K: tl.constexpr,
    MASK_LAST: tl.constexpr, INDEX: tl.constexpr, RAGGED: tl.constexpr, PROMOTED: tl.constexpr,
    A_ROWS: tl.constexpr, B_COLS: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    BF16X3: tl.constexpr, FORM: tl.constexpr, DECODE: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """`m` and `k` are totals, and the inner batch counts the groups. OFFSETS is their slot.

    With GATHERS, the slot before it holds the row of A for each place along M.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    OUT_N: tl.constexpr = TILE_N // (1 + GATED)
    a, b, offsets = addresses[0], addresses[1], addresses[OFFSETS]
    a_row, a_col, a_inner, _ = strides[0]
    b_row, b_col, b_inner, _ = strides[1]
    if RAGGED == "m":
        tile_cols = tl.cdiv(n, OUT_N)
        tile_row, tile_col = swizzled(tl.program_id(0), tl.num_programs(0) // tile_cols, tile_cols)
        group, start, row_end, tile_row = find_tile(offsets, groups, m, tile_row, TILE_M)
        if tile_row >= tl.cdiv(row_end - start, TILE_M):  # the grid suits the worst offsets
            return
        row, col = (start + tile_row * TILE_M).to(INDEX), tile_col.to(INDEX) * OUT_N
        group = group.to(INDEX)
    else:
        row, col, group, _outer = locate(tl.program_id(0), m, n, groups, TILE_M, OUT_N, INDEX)
        row_end = m
    rows, has_scales = row + tl.arange(0, TILE_M), True
    if group == groups:  # the rows past the last group
        zeros = tl.zeros((TILE_M, TILE_N), tl.float32)
        # fmt: off
        finish(
            zeros, (row, col, 0, 0), m, n, False, addresses, strides, scalars,
            EPILOGUE, GATED, SOFT_BFLOAT16,
        )
        # fmt: on
        return

    # A tile reads on into the next group's rows. Each has a result of its own, which is dropped.
    of_a = wrap(rows, m, VECTOR_M)
    if GATHERS:
        of_a = tl.load(addresses[OFFSETS - 1] + of_a).to(INDEX)
    a_rows = a + group * a_inner + of_a[:, None] * a_row
    of_b, cols_inside = columns_of(col, n, TILE_N, VECTOR_N, GATED)
    b_cols = b + group * b_inner + of_b[None, :] * b_col
    if RAGGED == "k":
        # Wide loads along K can start only on a whole vector. What comes before is the head.
        start, end = bounds_of(offsets, groups, k, group.to(tl.int32))
        body = tl.cdiv(start, VECTOR_K) * VECTOR_K
        a_head, b_head = a_rows + start.to(INDEX) * a_col, b_cols + start.to(INDEX) * b_row
        a_rows, b_cols = a_rows + body.to(INDEX) * a_col, b_cols + body.to(INDEX) * b_row
        k, has_scales = end - body, start < end  # an empty group's scales may be 0 / 0
    k_steps = tl.maximum(tl.cdiv(k, TILE_K), 1)  # an empty group's one step is all masked
    boxes = locate_boxes(a_map, b_map, strides, (row, col, group, 0))
    operands = a_rows, b_cols, a_col, b_row, rows < m, cols_inside, k, boxes

    # fmt: off
    if DECODE is not None:
        acc = multiply_decoded(
            addresses, strides, (a_rows, b_cols, rows < m, cols_inside),
            (rows, of_b, group, 0), (m, n * (1 + GATED), k), 0, k_steps, run_steps,
            TILE_K, MASK_LAST, DECODE, INDEX, SOFT_BFLOAT16,
        )
    elif PROMOTED:
        scales = locate_scales(
            addresses, strides, rows, col, group, 0, m, n,
            TILE_N, A_ROWS, B_COLS, SCALE_BLOCK, GATED,
        )
        acc = multiply_promoted(
            operands, 0, k_steps, scales, TILE_K, SCALE_BLOCK, MASK_LAST, INDEX, LOADS, FORM
        )
    elif BF16X3:
        acc = multiply_float32(
            a_rows, b_cols, a_col, b_row, k, 0, k_steps,
            TILE_K, MASK_LAST, False, INDEX, LOADS, SOFT_BFLOAT16,
        )
    else:
        acc, _lanes = multiply(
            operands, 0, k_steps, run_steps,
            TILE_K, MASK_LAST, None, INDEX, LOADS, FORM, SOFT_BFLOAT16,
        )
    if VECTOR_K > 1:  # noqa: SIM102 (decided when compiling)
        if start < body:
            length = tl.minimum(body, end) - start
            head, _head_lanes = multiply(
                (a_head, b_head, a_col, b_row, rows < m, cols_inside, length, ()),
                0, 1, None, HEAD_K, 1, None, INDEX, POINTERS, FORM, SOFT_BFLOAT16,
            )
            acc += head
    finish(
        acc, (row, col, group, 0), row_end, n, has_scales, addresses, strides, scalars,
        EPILOGUE, GATED, SOFT_BFLOAT16,
    )
    # fmt: on
