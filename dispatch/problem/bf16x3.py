"""Full float32 on tensor cores: each value as the exact sum of three bfloat16 parts.

A repack scales the values, so that even a subnormal's parts are normal numbers, and cuts them up.
Values that could then overflow, and Inf and NaN, raise flags on the GPU instead. A fallback kernel
follows the product, and computes the tiles that those values touch from the operands themselves.
"""

import torch

from ...triton_kernels.config import FLAG_LINES, PART_SCALE
from . import Matrix, Problem, round_up
from .arch import Arch
from .lowering import contiguous_strides

PARTS = 3
BLOCK = 64  # along K, each part has this many values in a row: one K step of the CuTe kernels
# (a's part, b's part), the smallest product first. The other three lie below float32's last place.
PRODUCTS = (2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)
COLUMN_MULTIPLE = 8  # of a WGMMA. TMA loads zeros far faster than it fills them in past an edge

SHORTEST_K = 16  # below it, the products that are left out outweigh float32's own roundings
# The copies need each value to be used this often, and their launches this long a product.
LEAST_REUSE, LEAST_MULTIPLY_US = 64, 4.0


def may_gain(problem: Problem, arch: Arch) -> bool:
    """Whether splitting in memory is worth costing, beside splitting in registers."""
    if problem.k < SHORTEST_K:
        return False
    if problem.is_mixed:
        return True
    results, batch = problem.batch_count * problem.m * problem.n, problem.batch
    lines = problem.a.matrix.count(batch) * problem.m + problem.b.matrix.count(batch) * problem.n
    flops = 2 * results * problem.k * len(PRODUCTS)
    multiply_us = flops / (arch.tensor_flops_per_sm * arch.sm_count)
    return results >= LEAST_REUSE * lines and multiply_us >= LEAST_MULTIPLY_US


def descaling(whole: Problem) -> float:
    """What the sums are multiplied by, to undo the scaling of a problem's parts."""
    return PART_SCALE ** (-1 if whole.is_mixed else -2)


def limit(k: int) -> float:
    """K scaled products of magnitudes below this cannot overflow. Two values spare compiles."""
    return 2.0**30 if k <= 2**21 else 2.0**25


def flag_count(whole: Problem) -> int:
    """How many flags the split of both operands has, laid out as its kernel says."""
    operands = (whole.a.matrix, whole.m), (whole.b.matrix, whole.n)
    return 2 + 2 * max(x.count(whole.batch) * -(-lines // FLAG_LINES) for x, lines in operands)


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
