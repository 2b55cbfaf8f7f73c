"""The Hopper tilings that the planner may pick, and which of them suit a problem."""

import functools
from dataclasses import replace
from typing import NamedTuple

from ...cute_kernels.sm90.tiling import WGMMA_M, Tiling
from ..plan import Split
from ..problem import SCALE_BLOCK, Fusion, Problem, Ragged
from .accuracy import promotion_run
from .cute import MenuEntry, stores_by_tma, usable_splits
from .sm90_workload import STEP_K

NARROWEST = 8
LARGE_TILE = 128 * 128
CLUSTER: tuple[Split, ...] = ("cluster",)
WORKSPACE: tuple[Split, ...] = "parallel", "serial"
FEW_SLICES: tuple[Split, ...] = "cluster", "parallel"
ANY_SLICES: tuple[Split, ...] = "cluster", "parallel", "serial"


def _narrow(tile_n: int, stages: int | None = None) -> Tiling:
    """For few rows, where what counts is how many bytes each SM has in flight.

    With few `stages`, the next kernel's CTA fits beside this one, and prefetches while it waits.
    """
    return Tiling(64, tile_n, 128, consumers=1, stages=stages, prefetch=6)


MENU = (
    # For many waves
    MenuEntry(Tiling(128, 256, cluster_m=2, prefetch=4), splits=("stream", "parallel", "serial")),
    MenuEntry(Tiling(128, 192, pingpong=True, cluster_m=2)),
    MenuEntry(Tiling(128, 128, pingpong=True)),
    MenuEntry(Tiling(64, 128, pingpong=True, prefetch=4)),
    MenuEntry(Tiling(64, 64, pingpong=True)),
    # To fill one wave
    MenuEntry(Tiling(256, 144, cluster_n=2, prefetch=4), swapped=True),
    MenuEntry(Tiling(192, 192, consumers=3, prefetch=4), splits=CLUSTER),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=WORKSPACE),
    MenuEntry(Tiling(128, 96, cluster_m=2, prefetch=4), splits=CLUSTER),
    MenuEntry(Tiling(64, 128, consumers=1, in_order=True), splits=("parallel",)),
    MenuEntry(Tiling(64, 128, consumers=1, prefetch=4), swapped=True, splits=CLUSTER),
    MenuEntry(Tiling(64, 64, 128, consumers=1, in_order=True), splits=WORKSPACE),
    # For few columns, or few rows
    MenuEntry(_narrow(48), splits=CLUSTER),
    MenuEntry(_narrow(32), splits=CLUSTER),
    MenuEntry(_narrow(16), splits=CLUSTER),
    MenuEntry(_narrow(64), swapped=True, splits=CLUSTER),
    MenuEntry(_narrow(32), swapped=True, splits=CLUSTER),
    MenuEntry(_narrow(16), swapped=True, splits=FEW_SLICES),
    MenuEntry(_narrow(16, stages=5), swapped=True, splits=CLUSTER),
    MenuEntry(_narrow(8), swapped=True, splits=ANY_SLICES),
    MenuEntry(_narrow(8, stages=5), swapped=True, splits=ANY_SLICES),
)
# A swapped tile of a gated weight stacks a slab of gate rows on a slab of up rows.
GATED_MENU = (
    *(entry for entry in MENU if not entry.swapped and entry.tiling.tile_k == 64),
    *(
        MenuEntry(Tiling(128, tile_n, consumers=1, prefetch=6), True, ("cluster", "serial"))
        for tile_n in (64, 32, 16, 8)
    ),
)
# The consumers reduce the rows that they multiply, so these are never swapped.
REDUCING_MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2), splits=WORKSPACE),
    MenuEntry(Tiling(192, 192, consumers=3, prefetch=4), splits=CLUSTER),
    MenuEntry(Tiling(128, 192, prefetch=4), splits=FEW_SLICES),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=ANY_SLICES),
    MenuEntry(Tiling(128, 96, prefetch=4), splits=ANY_SLICES),
    # For the three parts of a narrow float32 b
    MenuEntry(Tiling(128, 72, 128, prefetch=4, streams_a=True), splits=CLUSTER),
    MenuEntry(replace(_narrow(72), streams_a=True), splits=CLUSTER),
    MenuEntry(Tiling(64, 64, consumers=1, prefetch=6), splits=ANY_SLICES),
)
# With no registers left to hold results, a whole tile of staging is worth more than a fourth stage.
_TWO_SLABS = Tiling(256, 128, stages=3, staging=4, prefetch=4)
# FP8 is promoted a slab at a time, so these fit, and they load the least for each product.
PROMOTED_FP8_MENU = (
    MenuEntry(replace(_TWO_SLABS, cluster_n=2)),
    MenuEntry(replace(_TWO_SLABS, cluster_m=2)),
    MenuEntry(Tiling(192, 128, consumers=3, cluster_n=2, prefetch=4)),
)
# For a ragged M. A cluster leaves more of each group's last tiles empty, so it needs long groups.
GROUPED_MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2)),
    MenuEntry(Tiling(128, 256)),
    MenuEntry(Tiling(64, 128, pingpong=True)),
    MenuEntry(Tiling(128, 128)),
    MenuEntry(Tiling(64, 64, consumers=1)),
    MenuEntry(Tiling(64, 32, 128, consumers=1), swapped=True),
    MenuEntry(Tiling(64, 16, 128, consumers=1), swapped=True),
)
GROUPED_FP8_MENU = (MenuEntry(_TWO_SLABS),)
RAGGED_MENUS: dict[Ragged, tuple[MenuEntry, ...]] = {
    "m": GROUPED_MENU,
    "n": tuple(entry._replace(swapped=not entry.swapped) for entry in GROUPED_MENU),
    "k": (
        MenuEntry(Tiling(128, 256, cluster_m=2)),
        MenuEntry(Tiling(128, 128)),
        MenuEntry(Tiling(64, 64, consumers=1)),
    ),
}


def menu_for(fusion: Fusion) -> tuple[MenuEntry, ...]:
    return GATED_MENU if fusion.gated else REDUCING_MENU if fusion.reduction else MENU


class Demands(NamedTuple):
    """What a problem asks of a tiling, whatever its sizes."""

    fusion: Fusion
    ragged: Ragged | None
    is_promoted: bool
    is_fp8: bool
    in_parts: bool
    has_short_steps: bool
    has_block_scales: bool
    has_terms: bool
    has_heavy_epilogue: bool
    # Of the kernel's B, as given and swapped:
    k_major: tuple[bool, bool]
    has_column_scales: tuple[bool, bool]  # for each block of K

    @staticmethod
    def of(problem: Problem) -> "Demands":
        scales = problem.scales
        is_blocked = scales is not None and scales.blocked
        are_shared = scales is not None and scales.b_cols == SCALE_BLOCK and problem.ragged != "n"
        return Demands(
            problem.fusion,
            problem.ragged,
            is_promoted=promotion_run(problem) is not None,
            is_fp8=problem.is_fp8,
            in_parts=problem.in_parts,
            has_short_steps=problem.tf32 or problem.in_parts,
            has_block_scales=is_blocked,
            has_terms=problem.addend is not None,
            has_heavy_epilogue=not _has_light_epilogue(problem),
            k_major=(not problem.b.row_major, problem.a.row_major),
            has_column_scales=(is_blocked and not are_shared, is_blocked),
        )

    @property
    def menu(self) -> tuple[MenuEntry, ...]:
        promotes_blocks = self.is_fp8 and self.is_promoted
        if self.ragged:
            # With block scales, their loaders would run out of registers.
            fits = promotes_blocks and self.ragged == "m" and not self.has_block_scales
            return RAGGED_MENUS[self.ragged] + GROUPED_FP8_MENU * fits
        return menu_for(self.fusion) + PROMOTED_FP8_MENU * promotes_blocks

    @property
    def fewest_rows(self) -> int:
        """Of a tile. Where no narrow one suits, the smallest that does has to do."""
        return WGMMA_M if self.fusion.reduction or self.has_short_steps else NARROWEST

    def are_met(self, tiling: Tiling, swapped: bool) -> bool:
        return not (
            self._registers(tiling, swapped) > (128 if tiling.consumers == 3 else 200)
            or (self.fusion.saves_slopes and tiling.tile_n > 192)  # it would spill
            or (self.is_promoted and tiling.pingpong)
            or (swapped and self.has_block_scales and tiling.tile_n > 32)  # a scale for each column
            or (self.has_short_steps and tiling.tile_k > 64)
            or (self.in_parts and tiling.tile_m + tiling.tile_n > 256)  # two blocks need six stages
            # An N-major B moves in boxes as wide as its swizzle, and many thin ones are slow.
            or (not self.k_major[swapped] and tiling.tile_n % 64 and tiling.tile_n > 32)
        )

    def _registers(self, tiling: Tiling, swapped: bool) -> int:
        """What a thread needs for its sums and for whatever meets them."""
        sums, one_slab = tiling.accumulator_registers, tiling.tile_n // 2
        run = 0 if not self.is_promoted else one_slab if self.is_fp8 else sums
        scales = (
            one_slab // 2
            if self.has_column_scales[swapped]
            else 8 * (self.has_block_scales and self.has_terms)
        )
        # An epilogue has the use of a run's registers.
        return sums + max(run + scales, (64 + 8 * self.is_promoted) * self.has_heavy_epilogue)


def _has_light_epilogue(problem: Problem) -> bool:
    """Whether it reads only vectors, and has one result, which TMA stores unless it is bare."""
    terms = (term for term in (problem.addend, problem.residual) if term is not None)
    reads_matrix = any(term.row_stride and term.col_stride for term in terms)
    is_busy = problem.fusion.saves_slopes or (problem.ragged and problem.scales)
    is_bare = not (problem.addend or problem.has_extras)
    return is_bare or (stores_by_tma(problem) and not (reads_matrix or is_busy))


def worth_costing(problem: Problem, sm_count: int) -> list[MenuEntry]:
    """Leaves out what is hopeless, and all but one of the tilings that N decides between.

    That keeps planning quick, and keeps down the kernels that one weight needs as M changes.
    """
    demands = Demands.of(problem)
    if problem.ragged:
        return _suited(demands)
    m, n = max(problem.m, demands.fewest_rows), problem.n
    fills_gpu = min(m, n) >= 256 and m * n * problem.batch_count >= 2 * sm_count * LARGE_TILE
    # Where one kernel's CTAs take most SMs, the next one's must fit beside them to start early.
    leaves_room = sm_count < 2 * -(-n // WGMMA_M) * problem.batch_count <= 2 * sm_count
    columns = 16 if n <= 16 else 32 if n <= 32 * sm_count else 48

    def is_worth_it(tiling: Tiling, swapped: bool) -> bool:
        rows = tiling.tile_n if swapped else tiling.tile_m
        # Not a tile that is half padding, nor a narrow one that would read B over and over.
        if rows >= 2 * m or (rows < WGMMA_M and m > 16 * rows):
            return False
        if (
            tiling.pingpong
            and rows > WGMMA_M
            and problem.most_tiles(rows, tiling.tile_n) <= sm_count
        ):
            return False  # its second consumer would have no tile
        if fills_gpu:
            return tiling.tile_m * tiling.tile_n >= LARGE_TILE
        if tiling.pingpong and tiling.tile_n == WGMMA_M:
            return problem.batch_count > 1 or n <= WGMMA_M
        if tiling.tile_n >= WGMMA_M or tiling.tile_k == STEP_K:
            return True
        if not swapped:
            return tiling.tile_n == columns
        return tiling.tile_n > 16 or (tiling.stages is not None) == leaves_room

    return [entry for entry in _suited(demands) if is_worth_it(entry.tiling, entry.swapped)]


@functools.cache
def _suited(demands: Demands) -> list[MenuEntry]:
    return [
        MenuEntry(tiling, swapped, usable_splits(demands.fusion, splits))
        for tiling, swapped, splits in demands.menu
        if demands.are_met(tiling, swapped)
    ]
