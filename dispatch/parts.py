"""Full float32 on tensor cores: each value as the exact sum of three bfloat16 parts.

A repair scales the values, so that even a subnormal's parts are normal numbers, and cuts them up.
Values that could then overflow, and Inf and NaN, raise a flag on the GPU instead. A plain FMA
kernel stands by for that flag, and otherwise returns at once.
"""

import torch

from .lowering import contiguous_strides
from .problem import Matrix, Problem, round_up

PARTS = 3
BLOCK = 64  # along K, each part has this many values in a row: one K step of the CuTe kernels
# (a's part, b's part), the smallest product first. The other three lie below float32's last place.
PRODUCTS = (2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)
COLUMN_MULTIPLE = 8  # of a WGMMA. TMA loads zeros far faster than it fills them in past an edge

SCALE = 2.0**23
LIMIT = 2.0**26  # 2^28 scaled products of values below this cannot overflow
SMALLEST_ALPHA = 2.0**-80  # dividing the scale out of a smaller one would leave a subnormal


def descaling(problem: Problem) -> float:
    """What alpha is multiplied by, to undo the scaling of a problem's parts."""
    return SCALE ** (-2 if problem.in_parts else -1)


def new_flag(problem: Problem, alpha: float, device: torch.device) -> torch.Tensor:
    if not problem.in_parts:  # it has no alpha, and its one split lowers the flag
        return torch.empty(1, dtype=torch.int32, device=device)
    return torch.full((1,), abs(alpha) < SMALLEST_ALPHA, dtype=torch.int32, device=device)


def along_k(matrix: Matrix, batch: tuple[int, ...]) -> Matrix:
    """The layout of (rows, K) matrices in which each block of K is followed by its lesser parts."""
    return _contiguous(torch.bfloat16, batch, matrix.rows, PARTS * round_up(matrix.cols, BLOCK))


def in_own_rows(matrix: Matrix, batch: tuple[int, ...]) -> Matrix:
    """The layout in which each row is followed by its lesser parts.

    When only `b` has parts, they become columns of their own, so that `a` is read just once.
    """
    rows, pitch = PARTS * round_up(matrix.rows, COLUMN_MULTIPLE), round_up(matrix.cols, BLOCK)
    return _contiguous(torch.bfloat16, batch, rows, pitch)._replace(cols=matrix.cols)


def unjoined(out: Matrix, batch: tuple[int, ...]) -> Matrix:
    """The layout of the product with such a `b`."""
    return _contiguous(torch.float32, batch, out.rows, PARTS * round_up(out.cols, COLUMN_MULTIPLE))


def _contiguous(dtype: torch.dtype, batch: tuple[int, ...], rows: int, cols: int) -> Matrix:
    return Matrix(dtype, rows, cols, cols, 1, contiguous_strides(batch, rows * cols))
