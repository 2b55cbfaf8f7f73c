"""The adapter of the Hopper kernel."""

import functools
import math
from collections.abc import Iterator

from ...cute_kernels.sm90.config import Sm90Config
from ...cute_kernels.sm90.tiling import Tiling
from ...cute_kernels.spec import MAX_CLUSTER_CTAS, GemmSpec
from .. import parts
from ..arch import Arch
from ..options import Options
from ..packing import PADDED_PITCH
from ..plan import Choice
from ..problem import Fusion, Problem, round_up
from ..validation import FP8_DTYPES, PARTS_DTYPES, Requirements, UnusableError, unpacked_scales
from ..workspace import PARTIAL_BYTES
from .accuracy import promotion_run
from .cute import MAX_EXTENT, CuteFamily, MenuEntry
from .sm90_cost import band, estimate_us
from .sm90_menu import MENU, menu_for, worth_costing
from .sm90_workload import Workload
from .splits import split_choices

PARTIALS_PER_LINE = PADDED_PITCH // PARTIAL_BYTES

_checked_config = functools.cache(Sm90Config)


class HopperFamily(CuteFamily):
    name = "sm90"
    menu: tuple[MenuEntry, ...] = MENU
    requirements = (
        Requirements(frozenset({"float16", "bfloat16"}), "tma", MAX_EXTENT),
        Requirements(frozenset({"tf32", "int8", *FP8_DTYPES}), "tma", MAX_EXTENT, "k_major"),
        Requirements(PARTS_DTYPES, "tma", MAX_EXTENT, "parts"),
    )

    def describe(self, arch: Arch) -> str:
        return f"{arch.name} has TMA and WGMMA"

    def target(self, arch: Arch) -> str:
        return "sm_90a"

    def make_config(self, spec: GemmSpec, tiling: Tiling) -> Sm90Config:
        return _checked_config(spec, tiling)

    def slots(self, tiling: Tiling, arch: Arch) -> int:
        return max(arch.sm_count // tiling.cluster_ctas, 1)

    def ways(self, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
        if problem.dtype == "int8" and promotion_run(problem):
            raise UnusableError(f"K: int32 sums could overflow over {problem.k} products")
        ways = super().ways(problem, arch, options)
        if unpacked_scales(problem):
            ways += [way._replace(packed_scales=True) for way in ways]
        return ways

    def workers(self, problem: Problem, tiling: Tiling, tiles: int, slots: int) -> int:
        """Clusters run slightly faster in even waves than in full ones."""
        if tiling.cluster_ctas == 1 or problem.ragged:  # only the GPU can count the groups' tiles
            return super().workers(problem, tiling, tiles, slots)
        return math.ceil(tiles / math.ceil(tiles / slots))

    def band(self, tiling: Tiling, tiles: int, slots: int) -> int:
        return (
            super().band(tiling, tiles, slots)
            if tiling.cluster_ctas > 1
            else band(tiling, tiles > slots)
        )

    def menu_for(self, fusion: Fusion) -> tuple[MenuEntry, ...]:
        return menu_for(fusion)

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        straight, sm_count, row_sums = Workload.of(problem, arch), arch.sm_count, problem.row_sums
        products = len(parts.PRODUCTS) if problem.in_parts else 1  # K is cut between their blocks
        views = straight, straight.T
        for tiling, swapped, modes in worth_costing(problem, sm_count):
            if (ctas := tiling.cluster_ctas) > sm_count:
                continue
            work = views[swapped]
            tile_m, tile_n, tile_k = tiling.worker_tile
            for split, slices in split_choices(
                modes,
                options,
                tiles=-(-work.m.size // tile_m) * -(-work.n.size // tile_n) * work.batch,
                tile_elements=tile_m * round_up(tile_n, PARTIALS_PER_LINE),
                k_steps=-(-work.k // (tile_k * products)),
                slots=sm_count // ctas,
                max_cluster_slices=MAX_CLUSTER_CTAS // ctas,
                row_sums=row_sums,
            ):
                choice = Choice(tiling, swapped, split, slices)
                yield estimate_us(work, choice, sm_count), choice
