"""The mainloop of FP8 operands, which promotes its sums and applies their block scales."""

import triton
import triton.language as tl

from ..runtime import loop
from .loads import load_tiles
from .mainloop import multiply_add, no_sums
from .tiles import columns_of


# fmt: off
@triton.jit
def locate_scales(
    addresses: tl.tuple, strides: tl.tuple, rows: tl.tensor, col: int, inner: int, outer: int,
    m: int, n: int, TILE_N: tl.constexpr, A_ROWS: tl.constexpr, B_COLS: tl.constexpr,
    BLOCK: tl.constexpr, GATED: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """Pointers to the first scale of each of a tile's rows and columns, and their strides along K.

    A_ROWS rows share a scale, and so do B_COLS columns. Where that is all of the tile's, they get
    one pointer, which saves a multiplication for each element of each block.
    """
    scales: tl.tuple = ()
    if BLOCK is not None:
        a_row, a_col, a_inner, a_outer = strides[2]
        b_row, b_col, b_inner, b_outer = strides[3]
        if GATED:
            cols, _ = columns_of(col, n, TILE_N, 1, True)
        else:
            cols = col if B_COLS >= TILE_N else tl.minimum(col + tl.arange(0, TILE_N), n - 1)
        of_a = addresses[2] + inner * a_inner + outer * a_outer
        of_b = addresses[3] + inner * b_inner + outer * b_outer
        of_rows = of_a + tl.minimum(rows, m - 1) // A_ROWS * a_row
        scales = of_rows, of_b + cols // B_COLS * b_col, a_col, b_row
    return scales


# fmt: off
@triton.jit
def multiply_promoted(
    operands: tl.tuple, k_begin: int, k_end: int, scales: tl.tuple,
    TILE_K: tl.constexpr, BLOCK: tl.constexpr, MASK_LAST: tl.constexpr, INDEX: tl.constexpr,
    LOADS: tl.constexpr, FORM: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """An FP8 product whose sums restart at every step, and are added up in float32.

    FP8 tensor cores keep only about 14 bits of a sum. With BLOCK, each step's sums are also
    multiplied by the scales of its block of K.
    """
    acc = no_sums(operands)
    for step in loop(k_begin, k_end - MASK_LAST):
        factors = _factors(scales, step, TILE_K, BLOCK, INDEX)
        a, b = load_tiles(operands, step, TILE_K, False, INDEX, LOADS)
        acc = _promote(a, b, factors, acc, FORM)
    if MASK_LAST:
        last = k_end - 1
        factors = _factors(scales, last, TILE_K, BLOCK, INDEX)
        a, b = load_tiles(operands, last, TILE_K, True, INDEX, LOADS)
        acc = _promote(a, b, factors, acc, FORM)
    return acc


# fmt: off
@triton.jit
def _factors(
    scales: tl.tuple, step: int, TILE_K: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    if BLOCK is None:
        factors = tl.full((1, 1), 1.0, tl.float32)
    else:
        block = tl.cast(step // (BLOCK // TILE_K), INDEX)
        a, b = tl.load(scales[0] + block * scales[2]), tl.load(scales[1] + block * scales[3])
        factors = a[:, None] * (b[None, :] if len(b.shape) else b)
    return factors


@triton.jit
def _promote(
    a: tl.tensor, b: tl.tensor, factors: tl.tensor, acc: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    # Triton would fold a plain addition back into the tensor cores' own accumulator.
    return tl.fma(multiply_add(a, b, tl.zeros_like(acc), FORM, False), factors, acc)
