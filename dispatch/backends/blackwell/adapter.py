"""The adapter of the Blackwell kernel."""

from collections.abc import Iterator
from typing import NamedTuple

from ....cute_kernels.sm100.config import TMEM_LANES, Sm100Config, Tiling, widest_tile
from ....cute_kernels.spec import GemmSpec
from ... import self_check
from ...problem import Problem
from ...problem.arch import Arch
from ...problem.options import Options
from ...problem.plan import Choice, Plan, Split
from ...problem.validation import (
    BF16X3_DTYPES,
    FP8_DTYPES,
    Requirements,
    UnusableError,
)
from ..accuracy import tcgen05_run
from ..base import with_tiling
from ..cute import MAX_EXTENT, CuteBackend, half_depth
from ..splits import split_choices, usable_splits
from .candidates import estimate_us, tilings

SPLITS: tuple[Split, ...] = "parallel", "serial"


class MenuEntry(NamedTuple):
    """A tiling, which way round it takes the operands, and the splits that it may take."""

    tiling: Tiling
    swapped: bool = False
    splits: tuple[Split, ...] = ()


# What the self-check tries: a sample with each trait of the tilings that the planner generates.
MENU = (
    MenuEntry(Tiling(256, 256)),
    MenuEntry(Tiling(256, 192)),
    MenuEntry(Tiling(256, 128), splits=SPLITS),
    MenuEntry(Tiling(128, 256)),
    MenuEntry(Tiling(128, 128), splits=SPLITS),
    MenuEntry(Tiling(128, 64), splits=SPLITS),
    MenuEntry(Tiling(128, 96), swapped=True, splits=SPLITS),
    MenuEntry(Tiling(128, 32), swapped=True, splits=SPLITS),
)
GATED_MENU = tuple(entry for entry in MENU if not entry.swapped)
REDUCING_MENU = (
    MenuEntry(Tiling(128, 256)),
    MenuEntry(Tiling(128, 128), splits=SPLITS),
    MenuEntry(Tiling(128, 96), splits=SPLITS),  # the three parts of a narrow float32 b
    MenuEntry(Tiling(128, 64), splits=SPLITS),
)
BATCH_INVARIANT_TILE_N = 128
WIDEST_SPLIT = 128  # a narrower tile fills the GPU as well, with fewer partial sums


class BlackwellBackend(CuteBackend):
    name = "sm100"
    menu = MENU
    requirements = (
        Requirements(frozenset({"float16", "bfloat16", "tf32", *FP8_DTYPES}), "tma", MAX_EXTENT),
        Requirements(BF16X3_DTYPES, "tma", MAX_EXTENT, "bf16x3"),
    )

    def describe(self, arch: Arch) -> str:
        return f"{arch.name} has TMA, tcgen05 and TMEM; the kernel runs once its self-check passes"

    def target(self, arch: Arch) -> str:
        return f"{arch.name}a"

    def make_config(self, spec: GemmSpec, tiling: Tiling) -> Sm100Config:
        return Sm100Config(spec, tiling)

    def slots(self, tiling: Tiling, arch: Arch) -> int:
        return max(arch.sm_count // tiling.cluster_ctas, 1)

    def ways(self, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
        if problem.ragged:
            raise UnusableError("offs: it has no schedule for groups")
        if problem.block_scales:
            raise UnusableError("scale_a and scale_b: it takes tensor and row scales, not blocks")
        return super().ways(problem, arch, options)

    def menu_for(self, gated: bool, row_sums: bool, reduces: bool) -> tuple[MenuEntry, ...]:
        """The entries that have the layout of tiles that a fusion needs."""
        return REDUCING_MENU if row_sums else GATED_MENU if gated or reduces else self.menu

    def promotion_run(self, problem: Problem) -> int | None:
        return tcgen05_run(problem)

    def candidates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        costed = super().candidates(problem, arch, options)
        return costed if options.backend else iter(self_check.screen(costed, problem, arch))

    def restore(self, stored: Choice, problem: Problem, arch: Arch, options: Options) -> Choice:
        choice = with_tiling(stored, Tiling)
        if choice.triangle:
            raise UnusableError("it has no schedule for a triangle")
        if not options.backend:
            self_check.screen([(0.0, choice)], problem, arch)
        return choice

    def admit(self, plan: Plan, device: int) -> bool:
        return self_check.admit(plan, device)

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        for tiling, swapped, modes in self._offered(problem, options):
            tiles = (problem.T if swapped else problem).most_tiles(*tiling.worker_tile[:2])
            k_steps = -(-half_depth(problem) // tiling.worker_tile[2])
            slots = self.slots(tiling, arch)
            for split, slices in split_choices(
                usable_splits(problem.graph, modes),
                options,
                tiles,
                tiling.tile_m * tiling.tile_n,
                k_steps,
                slots,
                row_sums=problem.row_sum_count,
            ):
                choice = Choice(tiling, swapped, split, slices)
                steps = -(-tiles * slices // slots) * -(-k_steps // slices)
                yield estimate_us(problem, arch, choice, steps), choice

    def _offered(self, problem: Problem, options: Options) -> list[MenuEntry]:
        is_promoted, graph = self.promotion_run(problem) is not None, problem.graph
        widest = widest_tile(is_promoted, bool(problem.row_sums))
        if options.batch_invariant:
            return [MenuEntry(Tiling(TMEM_LANES, min(widest, BATCH_INVARIANT_TILE_N)))]
        # Rows come only in 128s, so a few of them fit better along a tile's columns.
        may_swap = problem.m <= widest and not (graph.gated or graph.reduces or problem.row_sums)
        return [
            MenuEntry(tiling, swapped, SPLITS if tiling.tile_n <= WIDEST_SPLIT else ())
            for swapped, columns in [(False, problem.n), (True, problem.m)][: 1 + may_swap]
            for tiling in tilings(self.spec(problem, swapped), columns, widest)
        ]
