"""A problem's sizes, in the terms that the Hopper planner works in."""

from typing import NamedTuple

from ....cute_kernels.spec import folded_grid
from ...problem import Problem, round_up
from ...problem.tokens import SIGNIFICANT_BITS
from ..base import likely_tiles
from ..cute import half_depth
from .kernels import STEP_K


class Workload(NamedTuple):
    """A 16-bit product that takes as many K steps as the problem, and moves as many bytes."""

    m: int
    n: int
    k: int
    batch: int
    traffic_bytes: int
    large_share: float  # of those, the larger operand's
    m_groups: int = 0  # how many cut M, if it is ragged
    n_groups: int = 0
    triangle: bool = False

    @staticmethod
    def of(problem: Problem) -> "Workload":
        m, n, batch, ragged = problem.m, problem.n, problem.batch_count, problem.ragged
        if not problem.symmetric:  # so that a problem with no buckets shares its search too
            m = round_up(m, 1 << max(m.bit_length() - SIGNIFICANT_BITS, 0))
        k, depth = round_up(half_depth(problem) or 1, STEP_K), round_up(problem.k, STEP_K // 2)
        m_groups, n_groups = min(batch, m) * (ragged == "m"), min(batch, n) * (ragged == "n")
        # An empty group's matrix is not read.
        a_count = n_groups or problem.a.matrix.count(problem.batch)
        b_count = m_groups or problem.b.matrix.count(problem.batch)
        if ragged:  # on average, a group of K leaves half a step empty
            k, batch = (k // batch + STEP_K // 2, batch) if ragged == "k" else (k, 1)
        a = m * depth * problem.a.format.bits // 8 * a_count
        b = n * depth * problem.b.format.bits // 8 * b_count
        out = m * problem.out.cols * batch * problem.out.dtype.itemsize
        return Workload(m, n, k, batch, a + b + out, max(a, b) / (a + b + out), m_groups, n_groups)

    @property
    def T(self) -> "Workload":
        m, n, k, batch, traffic_bytes, large_share, m_groups, n_groups, triangle = self
        return Workload(n, m, k, batch, traffic_bytes, large_share, n_groups, m_groups, triangle)

    @property
    def sums(self) -> int:
        return self.m * self.n * self.batch // (1 + self.triangle)

    @property
    def group_m(self) -> int:
        """The rows that a tile has to cover: M, or those of a large group."""
        return 2 * self.m // self.m_groups if self.m_groups else self.m

    def row_length(self, tile_m: int) -> int:
        """A row of the folded triangle is a little longer than one of the matrix."""
        return (-(-self.m // tile_m) | 1) * tile_m if self.triangle else self.n

    def grid(self, tile_m: int, tile_n: int) -> tuple[int, int]:
        """The rows and columns of tiles that one matrix of the batch is likely to have."""
        rows, columns = -(-self.m // tile_m), -(-self.n // tile_n)
        if self.triangle:
            return folded_grid(rows, tile_m, tile_n)
        if self.m_groups or self.n_groups:
            return likely_tiles(rows, self.m_groups), likely_tiles(columns, self.n_groups)
        return rows, columns
