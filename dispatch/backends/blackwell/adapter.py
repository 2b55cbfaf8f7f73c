"""The adapter of the Blackwell kernel.

Nothing here was measured. The estimate is wave fill and traffic, at data-sheet rates.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ....cute_kernels.sm100.config import TMEM_LANES, Sm100Config, Tiling, widest_tile
from ....cute_kernels.spec import GemmSpec
from ... import self_check
from ...problem import Fusion, Problem
from ...problem.arch import Arch
from ...problem.options import Options
from ...problem.plan import Choice, Plan, Split
from ...problem.validation import (
    BF16X3_DTYPES,
    FP8_DTYPES,
    Requirements,
    UnusableError,
    tma_can_store,
)
from ...problem.workspace import PARTIAL_BYTES
from ..accuracy import tcgen05_run
from ..base import with_tiling
from ..cute import MAX_EXTENT, CuteBackend, half_depth, usable_splits
from ..splits import split_choices

SPLITS: tuple[Split, ...] = "parallel", "serial"


class MenuEntry(NamedTuple):
    """A tiling that the planner may pick. The self-check tries every one."""

    tiling: Tiling
    swapped: bool = False
    splits: tuple[Split, ...] = ()


MENU = (
    MenuEntry(Tiling(256, 256)),
    MenuEntry(Tiling(256, 128), splits=SPLITS),
    MenuEntry(Tiling(128, 256)),
    MenuEntry(Tiling(128, 128), splits=SPLITS),
    MenuEntry(Tiling(128, 64), splits=SPLITS),
    MenuEntry(Tiling(128, 64), swapped=True, splits=SPLITS),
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

SM_BYTES_PER_US = 100e3  # between L2 and one SM: 64 bytes a cycle
LATENCY_US = 2.0  # of starting a kernel, or of passing a sum to another SM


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
        if problem.scales and problem.scales.blocked:
            raise UnusableError("scale_a and scale_b: it takes tensor and row scales, not blocks")
        return super().ways(problem, arch, options)

    def menu_for(self, fusion: Fusion) -> tuple[MenuEntry, ...]:
        """The entries that have the layout of tiles that a fusion needs."""
        return GATED_MENU if fusion.gated else REDUCING_MENU if fusion.reduction else self.menu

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
                usable_splits(problem.fusion, modes),
                options,
                tiles,
                tiling.tile_m * tiling.tile_n,
                k_steps,
                slots,
                row_sums=problem.row_sums,
            ):
                choice = Choice(tiling, swapped, split, slices)
                steps = -(-tiles * slices // slots) * -(-k_steps // slices)
                yield _estimate_us(problem, arch, choice, steps), choice

    def _offered(self, problem: Problem, options: Options) -> list[MenuEntry]:
        is_promoted, fusion = self.promotion_run(problem) is not None, problem.fusion
        widest = widest_tile(is_promoted, bool(fusion.reduction))
        if options.batch_invariant:
            return [MenuEntry(Tiling(TMEM_LANES, min(widest, BATCH_INVARIANT_TILE_N)))]
        is_fullest = fusion.saves_slopes and problem.residual and not tma_can_store(problem.out)
        if is_promoted and is_fullest:
            widest //= 2  # this epilogue would spill beside the sums
        return [entry for entry in self.menu_for(fusion) if entry.tiling.tile_n <= widest]


def _estimate_us(problem: Problem, arch: Arch, choice: Choice, steps: int) -> float:
    """`steps` counts the K steps of the busiest SM."""
    tiling: Tiling = choice.tiling
    cta_elements = TMEM_LANES * tiling.tile_n
    # A step takes as long in any type: TF32 halves both its K and the rate, and FP8 doubles them.
    multiply_us = 2 * cta_elements * tiling.worker_tile[2] / arch.tensor_flops_per_sm
    sm_us = steps * max(multiply_us, tiling.cta_stage_bytes / SM_BYTES_PER_US)
    # The longer of the two dominates, and the other still breaks ties.
    main_us = math.hypot(sm_us, problem.traffic_bytes / arch.memory_bandwidth)

    # Only the last tile's epilogue has no MMAs to hide under.
    store_us = cta_elements * problem.out.dtype.itemsize / SM_BYTES_PER_US
    handover_us = LATENCY_US + 2 * cta_elements * PARTIAL_BYTES / SM_BYTES_PER_US
    handovers = choice.slices - 1 if choice.split == "serial" else choice.split is not None
    return LATENCY_US + main_us + store_us + handovers * handover_us
