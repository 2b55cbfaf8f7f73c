"""Where a CTA's tile lies in the matrices."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32

from ..schedule.groups import group_origin
from ..schedule.scheduler import Work, select
from .config import Sm90Config
from .pipeline import ClusterCoord


@dataclass(frozen=True)
class Placement:
    config: cutlass.Constexpr[Sm90Config]
    coord: ClusterCoord
    sizes: tuple[Int32, Int32]  # M and N

    def shift(self, work: Work) -> list[Int32 | int]:
        """How many elements along M, N and K the tile lies from its place in the regular grid."""
        m, n, k = group_origin(self.config.spec, work)
        return [m + self._inward(work, 0), n + self._inward(work, 1), k]

    def first(self, work: Work, mode: int) -> Int32:
        """The tile's first row of A, for mode 0, or of B."""
        return self._regular(work, mode) + self.shift(work)[mode]

    def row(self, work: Work, mode: int, offset: Int32) -> Int32:
        """The row of A or B at this offset in the tile. A gated tile has the gate's rows first."""
        first, half = self.first(work, mode), self._extent(mode) // 2
        if self.config.spec.gated != "mn"[mode]:
            return first + offset
        return first // 2 + offset + select(offset < half, 0, self.sizes[mode] // 2 - half)

    def _regular(self, work: Work, mode: int) -> Int32:
        return self.coord.tile(work)[mode] * self._extent(mode)

    def _extent(self, mode: int) -> int:
        extent: int = self.config.tiling.tile_n if mode else self.config.tiling.tile_m
        return extent

    def _inward(self, work: Work, mode: int) -> Int32 | int:
        """TMA fills zeros past an edge far more slowly than it loads, so a last tile moves inward.

        It then repeats some results of its neighbour, and both store the same bits.
        """
        if not (multiple := self.config.inward_multiple("mn"[mode])):
            return 0
        first, size = self._regular(work, mode), self.sizes[mode]
        overhang = cutlass.max(first + self._extent(mode) - size, 0) & -multiple
        may_move = (first > 0) & (first < size)
        if not all(term.is_scale for term in self.config.spec.epilogue.terms):
            may_move &= self.sizes[1 - mode] > 1  # or else even a vector may be the output itself
        return select(may_move, -overhang, 0)
