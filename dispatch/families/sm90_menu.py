"""The Hopper tilings that the planner may pick, and which of them suit a problem."""

import functools
from typing import NamedTuple

from ...cute_kernels.sm90.config import WGMMA_M, Tiling
from ..problem import Fusion, Problem
from ..validation import tma_can_store
from .accuracy import promotion_run
from .cute import MenuEntry, usable_splits

NARROWEST = 8


def _narrow(tile_n: int) -> Tiling:
    """For few rows, where what counts is how many bytes each SM has in flight."""
    return Tiling(64, tile_n, 128, consumers=1, prefetch=6)


MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2), splits=("stream", "parallel", "serial")),
    MenuEntry(Tiling(256, 192, cluster_n=2)),
    MenuEntry(Tiling(128, 192, pingpong=True, cluster_m=2)),
    MenuEntry(Tiling(128, 128, pingpong=True, cluster_m=2)),
    MenuEntry(Tiling(64, 64, pingpong=True)),
    MenuEntry(Tiling(128, 192, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=("cluster", "parallel", "serial")),
    MenuEntry(Tiling(128, 128, prefetch=4), splits=("cluster", "parallel")),
    MenuEntry(Tiling(128, 96, cluster_m=2, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(128, 64, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(256, 144, cluster_n=2, prefetch=4), swapped=True),
    MenuEntry(Tiling(128, 96, cluster_m=2, prefetch=4), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(128), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(64), swapped=True, splits=("cluster", "parallel")),
    MenuEntry(_narrow(32), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(16), swapped=True, splits=("cluster", "parallel")),
    MenuEntry(_narrow(8), swapped=True, splits=("cluster", "parallel", "serial")),
)
# A swapped tile of a gated weight stacks a slab of gate rows on a slab of up rows.
GATED_MENU = (
    *(entry for entry in MENU if not entry.swapped),
    *(
        MenuEntry(Tiling(128, tile_n, consumers=1, prefetch=6), True, ("cluster", "serial"))
        for tile_n in (64, 32, 16, 8)
    ),
)
# The consumers reduce the rows that they multiply, so these are never swapped.
REDUCING_MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2), splits=("parallel", "serial")),
    MenuEntry(Tiling(128, 192, prefetch=4), splits=("cluster", "parallel")),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=("cluster", "parallel", "serial")),
    MenuEntry(Tiling(128, 96, prefetch=4), splits=("cluster", "parallel", "serial")),
    MenuEntry(Tiling(64, 64, consumers=1, prefetch=6), splits=("cluster", "parallel", "serial")),
)


def menu_for(fusion: Fusion) -> tuple[MenuEntry, ...]:
    return GATED_MENU if fusion.gated else REDUCING_MENU if fusion.reduction else MENU


class Demands(NamedTuple):
    """What a problem asks of a tiling, whatever its sizes."""

    fusion: Fusion
    most_accumulators: int
    is_promoted: bool
    has_short_steps: bool
    k_major: tuple[bool, bool]  # of the kernel's B: as given, and swapped

    @staticmethod
    def of(problem: Problem) -> "Demands":
        is_promoted, addend = promotion_run(problem) is not None, problem.addend
        is_light = addend is None or {addend.row_stride, addend.col_stride} <= {0, 1}  # a bias
        is_light = is_light and not problem.is_fused and tma_can_store(problem.out)
        # The accumulators must leave registers for the rest, which may be a second set of them.
        most = 96 if is_promoted else 192 if is_light else 144
        k_major = not problem.b.row_major, problem.a.row_major
        return Demands(problem.fusion, most, is_promoted, problem.tf32 or problem.in_parts, k_major)

    @property
    def fewest_rows(self) -> int:
        """Of a tile. Where no narrow one suits, the smallest that does has to do."""
        return WGMMA_M if self.fusion.reduction or self.has_short_steps else NARROWEST

    def are_met(self, tiling: Tiling, swapped: bool) -> bool:
        return not (
            tiling.accumulator_registers > self.most_accumulators
            or (self.fusion.saves_slopes and tiling.tile_n > 192)  # it would spill
            or (self.is_promoted and tiling.pingpong)
            or (self.has_short_steps and tiling.tile_k > 64)
            # An N-major B moves in boxes as wide as its swizzle, and many thin ones are slow.
            or (not self.k_major[swapped] and tiling.tile_n % 64 and tiling.tile_n > 32)
        )


def worth_costing(problem: Problem) -> list[MenuEntry]:
    """Not a tile that is half padding, nor a narrow one that would read B over and over."""
    demands = Demands.of(problem)
    m = max(problem.m, demands.fewest_rows)
    return [
        entry
        for rows, entry in _suited(demands)
        if rows < 2 * m and (rows >= WGMMA_M or m <= 16 * rows)
    ]


@functools.cache
def _suited(demands: Demands) -> list[tuple[int, MenuEntry]]:
    """Each with the rows of the output that its tile has."""
    return [
        (
            tiling.tile_n if swapped else tiling.tile_m,
            MenuEntry(tiling, swapped, usable_splits(demands.fusion, splits)),
        )
        for tiling, swapped, splits in menu_for(demands.fusion)
        if demands.are_met(tiling, swapped)
    ]
