"""The adapter of the Hopper kernel."""

import functools
from collections.abc import Iterator

from ...cute_kernels.sm90.config import Sm90Config, Tiling
from ...cute_kernels.spec import MAX_CLUSTER_CTAS, GemmSpec
from ..arch import Arch
from ..options import Options
from ..plan import Choice
from ..problem import Problem, round_up
from ..validation import PADDED_PITCH, Requirements
from ..workspace import PARTIAL_BYTES
from .cute import MAX_EXTENT, CuteFamily, MenuEntry
from .sm90_cost import Workload, estimate_us
from .splits import split_choices

NARROWEST = 16


def _narrow(tile_n: int) -> Tiling:
    """For few rows. Half an SM each, so that the next kernel starts while this one ends."""
    return Tiling(64, tile_n, 128, consumers=1, ctas_per_sm=2, prefetch=6)


MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2, prefetch=4), splits=("stream", "parallel", "serial")),
    MenuEntry(Tiling(128, 192, pingpong=True, cluster_m=2, prefetch=4)),
    MenuEntry(Tiling(128, 192, cluster_m=2, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=("cluster", "parallel", "serial")),
    MenuEntry(Tiling(128, 96, cluster_m=2, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(128, 64, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(128, 128, pingpong=True, prefetch=4)),
    MenuEntry(Tiling(64, 64, pingpong=True, prefetch=4)),
    MenuEntry(Tiling(256, 144, cluster_n=2, prefetch=4), swapped=True),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(64), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(32), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(16), swapped=True, splits=("cluster", "parallel", "serial")),
)

_checked_config = functools.cache(Sm90Config)


class HopperFamily(CuteFamily):
    name = "sm90"
    menu: tuple[MenuEntry, ...] = MENU
    requirements = (Requirements(frozenset({"float16", "bfloat16"}), "tma", MAX_EXTENT),)

    def describe(self, arch: Arch) -> str:
        return f"{arch.name} has TMA and WGMMA"

    def target(self, arch: Arch) -> str:
        return "sm_90a"

    def make_config(self, spec: GemmSpec, tiling: Tiling) -> Sm90Config:
        return _checked_config(spec, tiling)

    def slots(self, tiling: Tiling, arch: Arch) -> int:
        return max(arch.sm_count // tiling.cluster_ctas, 1)

    def candidates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        straight, sm_count = Workload.of(problem, arch), arch.sm_count
        views = {
            False: (straight, not problem.b.row_major),
            True: (straight.T, problem.a.row_major),
        }
        gathers = problem.addend is not None and problem.addend.unit_stride is None
        for tiling, swapped, modes in self.menu:
            if not _worth_costing(tiling.tile_n if swapped else tiling.tile_m, straight.m):
                continue
            work, b_k_major = views[swapped]
            if tiling.cluster_ctas > sm_count or not _suits(tiling, b_k_major, gathers):
                continue
            tile_m, tile_n, tile_k = tiling.worker_tile
            for split, slices in split_choices(
                modes,
                options,
                tiles=-(-work.m // tile_m) * -(-work.n // tile_n) * work.batch,
                tile_elements=tile_m * round_up(tile_n, PADDED_PITCH // PARTIAL_BYTES),
                k_steps=-(-work.k // tile_k),
                slots=self.slots(tiling, arch),
                max_cluster_slices=MAX_CLUSTER_CTAS // tiling.cluster_ctas,
                ctas_per_sm=tiling.ctas_per_sm,
            ):
                cost = estimate_us(work, tiling, split, slices, sm_count)
                yield cost, Choice(tiling, swapped, split, slices)


def _worth_costing(tile_rows: int, m: int) -> bool:
    """Not if half of the tile would be padding, or if a narrow one would read B over and over."""
    return tile_rows < 2 * max(m, NARROWEST) and (tile_rows >= 64 or m <= 16 * tile_rows)


def _suits(tiling: Tiling, b_k_major: bool, gathers_addend: bool) -> bool:
    if gathers_addend and tiling.accumulator_registers >= 192:
        return False  # no registers are left for an address per value
    # An N-major B moves in boxes as wide as its swizzle, and a wide tile of thin boxes is slow.
    return b_k_major or tiling.tile_n % 64 == 0 or tiling.tile_n <= 32
