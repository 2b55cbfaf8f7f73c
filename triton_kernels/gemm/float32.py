"""Full float32 on the tensor cores, with each value split into three bfloat16 parts in registers.

The parts are those that `bf16x3.split` writes to memory. Values are scaled up first, so that even a
subnormal's parts are normal numbers. A sum that this makes overflow, or that meets an Inf or a
NaN, is computed again by the program that found it. So no element depends on any other.
"""

import triton
import triton.language as tl

from ..config import PART_SCALE
from ..numerics import leading_bits, split_in_three, widen
from ..runtime import loop
from .loads import POINTERS, load_tiles
from .mainloop import multiply_add, six_products

UP, DOWN = tl.constexpr(PART_SCALE), tl.constexpr(1 / PART_SCALE)
LARGE = tl.constexpr(2.0**25)  # 2^31 products of smaller values, scaled up, cannot overflow
OVERFLOWED = tl.constexpr(2.0**81)  # scaled up twice, this is within a factor of 2 of Inf
SHORT_K = tl.constexpr(16)  # a step of the rare paths, which so need few registers
INF = tl.constexpr(float("inf"))


# fmt: off
@triton.jit
def multiply_float32(
    a_rows: tl.tensor, b_cols: tl.tensor, a_col: int, b_row: int,
    k: int, k_begin: int, k_end: int,
    TILE_K: tl.constexpr, MASKED: tl.constexpr, SYMMETRIC: tl.constexpr,
    INDEX: tl.constexpr, LOADS: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """The sums over a range of K steps. Every one of the rows and columns must be readable.

    With MASKED every step is masked along K, which keeps the last one inside the pipeline.
    """
    acc = tl.zeros((a_rows.shape[0], b_cols.shape[1]), tl.float32)
    every = tl.full((1,), True, tl.int1)
    operands = a_rows, b_cols, a_col, b_row, every, every, k, ()
    for step in loop(k_begin, k_end):
        a, b = load_tiles(operands, step, TILE_K, MASKED, INDEX, LOADS)
        acc += _product(a, b, UP, UP, SYMMETRIC, SOFT_BFLOAT16)
    acc *= DOWN * DOWN
    if not tl.sum(tl.abs(acc)) < OVERFLOWED:
        # fmt: off
        acc = _recover(
            acc, a_rows, b_cols, a_col, b_row, k_begin * TILE_K, tl.minimum(k_end * TILE_K, k),
            SYMMETRIC, INDEX, SOFT_BFLOAT16,
        )
        # fmt: on
    return acc


# fmt: off
@triton.jit
def _recover(
    acc: tl.tensor, a_rows: tl.tensor, b_cols: tl.tensor, a_col: int, b_row: int,
    k_begin: int, k_end: int, SYMMETRIC: tl.constexpr,
    INDEX: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Replace the sums that overflowed or are not finite, and leave the others as they are.

    Here the range of K is in elements. A sum with an Inf or a NaN among its values depends only
    on the other values' signs. Any other is made again, with the rows and columns that hold a large
    value scaled down instead of up.
    """
    every = tl.full((1,), True, tl.int1)
    operands = a_rows, b_cols, a_col, b_row, every, every, k_end, ()
    first, last = k_begin // SHORT_K, tl.cdiv(k_end, SHORT_K)
    a_peaks = tl.zeros((a_rows.shape[0], SHORT_K), tl.float32)
    b_peaks = tl.zeros((SHORT_K, b_cols.shape[1]), tl.float32)
    signs = tl.zeros_like(acc)
    for step in loop(first, last):
        a, b = load_tiles(operands, step, SHORT_K, True, INDEX, POINTERS)
        a = widen(a, SOFT_BFLOAT16)
        a_peaks, b_peaks = tl.maximum(a_peaks, tl.abs(a)), tl.maximum(b_peaks, tl.abs(b))
        signs = multiply_add(_sign(a), _sign(b), signs, None, SOFT_BFLOAT16)
    acc = tl.where(tl.abs(signs) < INF, tl.where(tl.abs(acc) < OVERFLOWED, acc, OVERFLOWED), signs)

    if tl.sum((acc == OVERFLOWED).to(tl.int32)) > 0:
        is_large_row = tl.max(a_peaks, 1)[:, None] >= LARGE
        is_large_col = tl.max(b_peaks, 0)[None, :] >= LARGE
        a_scale, b_scale = tl.where(is_large_row, DOWN, UP), tl.where(is_large_col, DOWN, UP)
        again = tl.zeros_like(acc)
        for step in loop(first, last):
            a, b = load_tiles(operands, step, SHORT_K, True, INDEX, POINTERS)
            again += _product(a, b, a_scale, b_scale, SYMMETRIC, SOFT_BFLOAT16)
        again *= tl.where(is_large_row, UP, DOWN) * tl.where(is_large_col, UP, DOWN)
        acc = tl.where(acc == OVERFLOWED, again, acc)
    return acc


# fmt: off
@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor,
    SYMMETRIC: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    a_high, a_middle, a_low = split_in_three(widen(a, SOFT_BFLOAT16) * a_scale)
    b_high, b_middle, b_low = split_in_three(b * b_scale)
    return six_products(a_high, a_middle, a_low, b_high, b_middle, b_low, SYMMETRIC, SOFT_BFLOAT16)


@triton.jit
def _sign(values: tl.tensor) -> tl.tensor:
    """As bfloat16, with Inf and NaN kept. Doubling a NaN moves its mark into the leading bits."""
    signs = tl.where(values > 0, 1.0, tl.where(values < 0, -1.0, 0.0))
    return leading_bits(tl.where(tl.abs(values) < INF, signs, values * 2))
