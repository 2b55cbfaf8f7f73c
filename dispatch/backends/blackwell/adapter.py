"""The adapter of the Blackwell kernel."""

from collections.abc import Iterator

import torch

from ....cute_kernels.sm100.config import TMEM_LANES, Sm100Config, Tiling, widest_tile
from ....cute_kernels.spec import ConfigError, GemmSpec
from ... import self_check
from ...problem import Problem
from ...problem.arch import Arch
from ...problem.options import Options
from ...problem.plan import Choice, Plan
from ...problem.validation import (
    BF16X3_DTYPES,
    FP8_DTYPES,
    MICROSCALED_DTYPES,
    Requirements,
    UnusableError,
)
from ..accuracy import LONGEST_INT8_K, tcgen05_run
from ..base import with_tiling
from ..cute import MAX_EXTENT, CuteBackend, may_swap
from ..splits import split_choices, usable_splits
from .candidates import Candidate, estimate_us, extent_of, has_int8, steps_of, tiles_of, tilings

BATCH_INVARIANT_TILE_N = 128
DTYPES = frozenset({"float16", "bfloat16", "tf32", "int8", *FP8_DTYPES})
FP4_DTYPES = frozenset({"mxfp4", "nvfp4"})


class BlackwellBackend(CuteBackend):
    name = "sm100"
    requirements = (
        Requirements(DTYPES, "tma", MAX_EXTENT),
        Requirements(BF16X3_DTYPES, "tma", MAX_EXTENT, "bf16x3"),
        Requirements(MICROSCALED_DTYPES - FP4_DTYPES, "tma", MAX_EXTENT, swizzled_scales=True),
        Requirements(FP4_DTYPES, "tma", MAX_EXTENT, "k_major", swizzled_scales=True),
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
        if problem.dtype == "int8" and not has_int8(arch):
            raise UnusableError(f"a and b: tcgen05 has no int8 on {arch.name}")
        if problem.out.dtype == torch.int32 and problem.k > LONGEST_INT8_K:
            raise UnusableError(f"K: int32 sums could saturate over {problem.k} products")
        if problem.is_microscaled and problem.graph.gated and self.promotion_run(problem):
            raise UnusableError("b: a gate's microscales need a tile too wide for promoted sums")
        return super().ways(problem, arch, options)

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
            tiles = tiles_of(problem.T if swapped else problem, tiling)
            k_steps = steps_of(problem, tiling)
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

    def _offered(self, problem: Problem, options: Options) -> list[Candidate]:
        is_promoted = self.promotion_run(problem) is not None
        widest = widest_tile(is_promoted, bool(problem.row_sums))
        if options.batch_invariant:
            is_wide = problem.is_microscaled and problem.graph.gated  # it has no other tiling
            only = Tiling(TMEM_LANES, widest if is_wide else min(widest, BATCH_INVARIANT_TILE_N))
            runs = only in self._tilings(problem, False, only.tile_n, widest)
            return [Candidate(only)] if runs else []
        m, n = (extent_of(problem, mode) for mode in "mn")
        # Rows come only in 128s, so a few of them fit better along a tile's columns.
        swaps = m <= widest and may_swap(problem) and not problem.graph.gated
        return [
            Candidate.of(tiling, swapped, may_split=not problem.ragged)
            for swapped, columns in [(False, n), (True, m)][: 1 + swaps]
            for tiling in self._tilings(problem, swapped, columns, widest)
        ]

    def _tilings(self, problem: Problem, swapped: bool, columns: int, widest: int) -> list[Tiling]:
        """There are none if no kernel computes the problem, as for row sums of TF32."""
        try:
            spec = self.spec(problem, swapped)
        except ConfigError:
            return []
        return list(tilings(spec, columns, widest))
