"""The arithmetic between accumulator and output: all in float32, rounded to the output once.

Its kernels are compiled without contraction, so each operation rounds exactly as it is written.
"""

import triton
import triton.language as tl

from .activations import activate
from .numerics import narrow, widen


# fmt: off
@triton.jit
def finish(
    acc: tl.tensor, rows: tl.tensor, cols: tl.tensor, inner: int, outer: int, m: int, n: int,
    out: tl.tensor, out_row: int, out_col: int, out_inner: int, out_outer: int,
    addend: tl.tensor, addend_row: int, addend_col: int, addend_inner: int, addend_outer: int,
    residual: tl.tensor | None,
    residual_row: int, residual_col: int, residual_inner: int, residual_outer: int,
    slopes: tl.tensor | None, alpha: float, beta: float,
    SCALED: tl.constexpr, ADDEND: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """Store activation(alpha * acc + beta * addend) + residual, and the slopes if they are wanted.

    With GATED, the columns of `acc` alternate between gate and up, and `cols` are the output's.
    """
    out = out + inner * out_inner + outer * out_outer
    addend = addend + inner * addend_inner + outer * addend_outer
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    if SCALED:
        acc *= alpha
    if GATED:
        acc, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
    if ADDEND is not None:
        values = _read(addend, addend_row, addend_col, rows, cols, m, n, ADDEND, SOFT_BFLOAT16)
        acc = tl.fma(values, beta, acc)
        if GATED:
            addend += n * addend_col
            values = _read(addend, addend_row, addend_col, rows, cols, m, n, ADDEND, SOFT_BFLOAT16)
            up = tl.fma(values, beta, up)

    if ACTIVATION is not None:
        acc, slope = activate(acc, ACTIVATION)
        if slopes is not None:
            # They lie as the output does, with a gated row's two halves side by side.
            lines = inner * out_inner + outer * out_outer + rows[:, None] * out_row
            slopes += lines * (1 + GATED) + cols[None, :]
            if GATED:
                slope *= up
                write(slopes + n, acc, inside, SOFT_BFLOAT16)
            write(slopes, slope, inside, SOFT_BFLOAT16)
    if GATED:
        acc *= up
    if residual is not None:
        residual += inner * residual_inner + outer * residual_outer
        acc += _read(
            residual, residual_row, residual_col, rows, cols, m, n, "matrix", SOFT_BFLOAT16
        )
    write(out + rows[:, None] * out_row + cols[None, :] * out_col, acc, inside, SOFT_BFLOAT16)


# fmt: off
@triton.jit
def _read(
    matrix: tl.tensor, row_stride: int, col_stride: int, rows: tl.tensor, cols: tl.tensor,
    m: int, n: int, KIND: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    if KIND == "row":
        values = widen(tl.load(matrix + cols * col_stride, cols < n), SOFT_BFLOAT16)[None, :]
    else:
        places = matrix + rows[:, None] * row_stride + cols[None, :] * col_stride
        values = widen(tl.load(places, (rows < m)[:, None] & (cols < n)[None, :]), SOFT_BFLOAT16)
    return values


@triton.jit
def write(
    places: tl.tensor, values: tl.tensor, inside: tl.tensor, SOFT_BFLOAT16: tl.constexpr
) -> None:
    tl.store(places, narrow(values, places.dtype.element_ty, SOFT_BFLOAT16), inside)
