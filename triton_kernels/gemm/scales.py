"""The float32 factors of 8-bit operands: for blocks of K in the mainloop, or else after it."""

import triton
import triton.language as tl

from ..runtime import loop
from .mainloop import load_last_step, load_step, multiply_add


# fmt: off
@triton.jit
def locate_factors(
    rows: tl.tensor, col: int, inner: int, outer: int, m: int, n: int,
    scale_a: tl.tensor, scale_a_row: int, scale_a_inner: int, scale_a_outer: int,
    scale_b: tl.tensor, scale_b_col: int, scale_b_inner: int, scale_b_outer: int,
    TILE_N: tl.constexpr, A_ROWS: tl.constexpr, B_COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    """Pointers to the first factor of each of a tile's rows, and of each of its columns.

    A_ROWS rows share a factor, and so do B_COLS columns. Where that is all of the tile's, they
    get one pointer, which saves a multiplication for each element of each block.
    """
    scale_a += inner * scale_a_inner + outer * scale_a_outer
    scale_b += inner * scale_b_inner + outer * scale_b_outer
    cols = col if B_COLS >= TILE_N else tl.minimum(col + tl.arange(0, TILE_N), n - 1)
    of_rows = scale_a + tl.minimum(rows, m - 1) // A_ROWS * scale_a_row
    return of_rows, scale_b + cols // B_COLS * scale_b_col


@triton.jit
def scale(acc: tl.tensor, of_rows: tl.tensor, of_cols: tl.tensor) -> tl.tensor:
    """Apply factors that hold for all of K."""
    return acc.to(tl.float32) * tl.load(of_rows)[:, None] * tl.load(of_cols)[None, :]


# fmt: off
@triton.jit
def multiply_promoted(
    a_rows: tl.tensor, b_cols: tl.tensor, a_col: int, b_row: int,
    rows_inside: tl.tensor, cols_inside: tl.tensor, k: int, k_begin: int, k_end: int,
    of_rows: tl.tensor, of_cols: tl.tensor, scale_a_col: int, scale_b_row: int,
    TILE_K: tl.constexpr, BLOCK: tl.constexpr, MASK_LAST: tl.constexpr,
    INDEX: tl.constexpr, FORM: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """An FP8 product whose sums restart at every step, and are added up in float32.

    FP8 tensor cores keep only about 14 bits of a sum. With BLOCK, each step's sums are also
    multiplied by the factors of its block of K.
    """
    acc = tl.zeros((a_rows.shape[0], b_cols.shape[1]), tl.float32)
    for step in loop(k_begin, k_end - MASK_LAST):
        factors = _factors(of_rows, of_cols, scale_a_col, scale_b_row, step, TILE_K, BLOCK, INDEX)
        a, b = load_step(a_rows, b_cols, a_col, b_row, step, TILE_K, INDEX)
        acc = _promote(a, b, factors, acc, FORM)
    if MASK_LAST:
        last = k_end - 1
        factors = _factors(of_rows, of_cols, scale_a_col, scale_b_row, last, TILE_K, BLOCK, INDEX)
        a, b = load_last_step(
            a_rows, b_cols, a_col, b_row, rows_inside, cols_inside, k, last, TILE_K, INDEX
        )
        acc = _promote(a, b, factors, acc, FORM)
    return acc


# fmt: off
@triton.jit
def _factors(
    of_rows: tl.tensor, of_cols: tl.tensor, scale_a_col: int, scale_b_row: int, step: int,
    TILE_K: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    if BLOCK is None:
        factors = tl.full((1, 1), 1.0, tl.float32)
    else:
        block = tl.cast(step // (BLOCK // TILE_K), INDEX)
        a, b = tl.load(of_rows + block * scale_a_col), tl.load(of_cols + block * scale_b_row)
        factors = a[:, None] * (b[None, :] if len(b.shape) else b)
    return factors


@triton.jit
def _promote(
    a: tl.tensor, b: tl.tensor, factors: tl.tensor, acc: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    # Triton would fold a plain addition back into the tensor cores' own accumulator.
    return tl.fma(multiply_add(a, b, tl.zeros_like(acc), FORM, False), factors, acc)
