"""The adapter of the Hopper kernel."""

from collections.abc import Iterator

from ...cute_kernels.sm90.config import Sm90Config, Tiling
from ...cute_kernels.spec import MAX_CLUSTER_CTAS, GemmSpec
from ..arch import Arch
from ..options import Options
from ..plan import Choice, Split
from ..problem import Problem
from ..validation import Requirements
from .cute import MAX_EXTENT, CuteFamily, MenuEntry, count_tiles
from .splits import split_choices

ALL_SPLITS: tuple[Split, ...] = ("cluster", "parallel", "serial")

# (tiling, swapped, splits)
MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2), False, ALL_SPLITS),
    MenuEntry(Tiling(128, 192, pingpong=True, cluster_m=2), False, ()),
    MenuEntry(Tiling(128, 128), False, ALL_SPLITS),
    MenuEntry(Tiling(64, 64, pingpong=True), False, ()),
    MenuEntry(Tiling(64, 16, 128, consumers=1, ctas_per_sm=2), True, ALL_SPLITS),
)


class HopperFamily(CuteFamily):
    name = "sm90"
    menu = MENU
    requirements = (Requirements(frozenset({"float16", "bfloat16"}), "tma", MAX_EXTENT),)

    def describe(self, arch: Arch) -> str:
        return f"{arch.name} has TMA and WGMMA"

    def target(self, arch: Arch) -> str:
        return "sm_90a"

    def make_config(self, spec: GemmSpec, tiling: Tiling) -> Sm90Config:
        return Sm90Config(spec, tiling)

    def slots(self, tiling: Tiling, arch: Arch) -> int:
        return max(arch.sm_count // tiling.cluster_ctas, 1)

    def candidates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        for tiling, swapped, modes in MENU:
            tile = tiling.worker_tile
            tiles, slots = (
                count_tiles(problem.T if swapped else problem, tile),
                self.slots(tiling, arch),
            )
            k_steps = -(-problem.k // tile[2])
            most = MAX_CLUSTER_CTAS // tiling.cluster_ctas
            for split, slices in split_choices(
                modes, options, tiles, tile[0] * tile[1], k_steps, slots, most
            ):
                step = (tiling.tile_m + 64) * (tiling.tile_n + 64) * tiling.tile_k / 7e6
                cost = (
                    -(-tiles * slices // slots) * k_steps / slices * step
                    + 2 * (split is not None)
                    + (split != "cluster")
                )
                yield cost, Choice(tiling, swapped, split, slices)
