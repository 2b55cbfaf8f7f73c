"""The size that changes from call to call, and the buckets of it that share a plan.

A layer's tokens are the rows of `a`, except in its weight's gradient, which sums over them.
"""

from typing import Literal, NamedTuple

from . import Epilogue, Matrix, Operand, Problem, bf16x3
from .arch import Arch
from .microscaling import TILE_LINES

Mode = Literal["m", "k"]

BUCKETED = range(17, 2**20)  # any other count has a plan of its own
SIGNIFICANT_BITS = 7
NARROWEST_BUCKET = 8  # no tensor-core instruction has fewer rows or columns
NEGLIGIBLE_US = 0.05  # of the GPU's time. A bucket is widened until its tokens take as long


class Buckets(NamedTuple):
    """How a problem's counts of tokens are grouped.

    A bucket lies strictly between two multiples of a power of two, so its largest count is odd. A
    kernel that is configured for that count assumes no divisor, and so it suits all the others.
    """

    mode: Mode
    narrowest: int

    @staticmethod
    def of(problem: Problem, arch: Arch) -> "Buckets | None":
        """None where another count would change more of a normalised problem than its sizes."""
        mode, graph = mode_of(problem), problem.graph
        if problem.symmetric or problem.gathered or problem.row_sums or problem.is_pointwise:
            return None
        if problem.batch and problem.ragged != mode:
            return None
        if graph.reduces or graph.quantizes or (problem.a.scales and problem.a.scales.block):
            return None
        # Each token has to be a whole line, or else the strides would follow the count.
        a, b = problem.a.matrix, problem.b.matrix
        lines = (a, *problem.epilogue.outputs) if mode == "m" else (a.T, b)
        if not all(matrix.row_major for matrix in lines):
            return None
        side, n, size = a.cols if mode == "m" else a.rows, b.cols, a.dtype.itemsize
        products = len(bf16x3.PRODUCTS) if size == 4 else 1
        multiply_us = 2 * side * n * products / (arch.tensor_flops_per_sm * arch.sm_count)
        token_us = max(multiply_us, (side + n) * size / arch.memory_bandwidth)
        return Buckets(mode, _power_below(max(int(NEGLIGIBLE_US / token_us), NARROWEST_BUCKET)))

    def around(self, count: int) -> range:
        if count not in BUCKETED:
            return range(count, count + 1)
        octave = _power_below(count)
        width = min(max(2 * octave >> SIGNIFICANT_BITS, self.narrowest), octave)
        start = count - count % width
        return range(start + 1, start + width) if count > start else range(count, count + 1)

    def extremes(self, problem: Problem) -> tuple[Problem, Problem]:
        """Of the problem's bucket: the member to choose a kernel for, and the largest.

        Tiles have to cover the most rows, and slices have to cut the shortest K.
        """
        bucket = self.around(problem.m if self.mode == "m" else problem.k)
        if len(bucket) == 1:
            return problem, problem
        largest = with_tokens(problem, self.mode, bucket[-1])
        return largest if self.mode == "m" else with_tokens(problem, "k", bucket[0]), largest


def mode_of(problem: Problem) -> Mode:
    is_gradient = problem.b.matrix.row_major and not problem.a.matrix.row_major
    return "k" if is_gradient or problem.ragged == "k" else "m"


def with_tokens(problem: Problem, mode: Mode, count: int) -> Problem:
    """With the same strides. Scales that change along K cannot follow it."""
    batch, (a, a_format, scales), b, (graph, inputs, outputs) = problem[:4]
    if mode == "k":
        a, b = Matrix._make((*a[:2], count, *a[3:])), Operand(_with_rows(b.matrix, count), *b[1:])
        return Problem._make((batch, Operand(a, a_format, scales), b, *problem[3:]))
    if scales:
        lines = TILE_LINES if scales.swizzled else scales.lines
        scales = scales._replace(matrix=_with_rows(scales.matrix, -(-count // lines)))
    inputs = tuple([_with_rows(x, count) for x in inputs])
    epilogue = Epilogue(graph, inputs, tuple([_with_rows(x, count) for x in outputs]))
    left = Operand(_with_rows(a, count), a_format, scales)
    return Problem._make((batch, left, b, epilogue, *problem[4:]))


def _with_rows(matrix: Matrix, rows: int) -> Matrix:
    return Matrix._make((matrix.dtype, rows, *matrix[2:]))


def _power_below(value: int) -> int:
    """The largest power of two that is at most `value`."""
    return 1 << value.bit_length() - 1
