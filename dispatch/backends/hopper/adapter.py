"""The adapter of the Hopper kernel."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....cute_kernels.sm90.config import Sm90Config
from ....cute_kernels.sm90.tiling import Tiling
from ....cute_kernels.spec import SCALE_BLOCK, GemmSpec
from ...problem import VECTOR_BYTES, Extents, Problem
from ...problem.arch import Arch
from ...problem.options import Options
from ...problem.plan import Choice, Plan, Split
from ...problem.validation import (
    BF16X3_DTYPES,
    FP8_DTYPES,
    WEIGHT_DTYPES,
    Requirements,
    UnusableError,
    unpacked_scales,
)
from ..accuracy import promotion_run
from ..base import with_most_slices, with_tiling
from ..cute import MAX_EXTENT, CuteBackend, may_swap
from . import candidates
from .candidates import View
from .cost import swizzle
from .kernels import complete, kernels_of, unsplit_mode
from .workload import Workload

GENERAL = Tiling(128, 128)  # has the shortest K step, and room for every kind of call
GENERAL_GATED_WEIGHT = Tiling(128, 64, consumers=1)
GENERAL_GATED_BLOCKS = Tiling(128, 2 * SCALE_BLOCK)

_checked_config = functools.cache(Sm90Config)
_workload = functools.lru_cache(1)(Workload.of)  # a problem's views come one after another


class HopperBackend(CuteBackend):
    name = "sm90"
    requirements = (
        Requirements(
            frozenset({"float16", "bfloat16"}), "tma", MAX_EXTENT, gathers=True, quantizes=True
        ),
        Requirements(frozenset({"tf32"}), "tma", MAX_EXTENT, "k_major"),
        Requirements(FP8_DTYPES | {"int8"}, "tma", MAX_EXTENT, "k_major", quantizes=True),
        Requirements(BF16X3_DTYPES, "tma", MAX_EXTENT, "bf16x3"),
        Requirements(WEIGHT_DTYPES, "tma", MAX_EXTENT, "k_major"),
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
        if problem.weight:
            _require_decodable(problem)
        if problem.graph.quantizes and problem.out.cols % SCALE_BLOCK:
            raise UnusableError("out: what lies past the edge would count in the last scale")
        ways = super().ways(problem, arch, options)
        if problem.dtype == "tf32" and not problem.ragged:
            # Whichever operand becomes the kernel's A may run either way.
            across_k = {"a": not problem.a.matrix.row_major, "b": problem.b.matrix.row_major}
            names: list[Any] = [name for name, is_across in across_k.items() if is_across]
            ways = [*(ways[0]._replace(transposes=name) for name in names), *ways]
        if unpacked_scales(problem):
            ways += [way._replace(packed_scales=True) for way in ways]
        return ways

    def workers(self, extents: Extents, tiling: Tiling, tiles: int, slots: int) -> int:
        """Clusters run slightly faster in even waves than in full ones."""
        if tiling.cluster_ctas == 1 or extents.ragged:  # only the GPU can count the groups' tiles
            return super().workers(extents, tiling, tiles, slots)
        return math.ceil(tiles / math.ceil(tiles / slots))

    def swizzle(self, tiling: Tiling, tiles: int, slots: int) -> int:
        if tiling.cluster_ctas > 1:
            return super().swizzle(tiling, tiles, slots)
        return swizzle(tiling, slots, tiles > slots)

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        if problem.weight:  # the pruning rests on dense rates, and a weight has few tilings anyway
            return iter(candidates.listed(self.views(problem), arch, options))
        return iter(candidates.likeliest(self.views(problem), arch, options))

    def alternatives(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        return with_most_slices(candidates.every(self.views(problem), arch, options), options)

    def restore(self, stored: Choice, problem: Problem, arch: Arch, options: Options) -> Choice:
        """The settings that were not stored are those that the planner would add."""
        tiling, spec = with_tiling(stored, Tiling).tiling, self.spec(problem, stored.swapped)
        split = stored.split or unsplit_mode(spec, tiling.tile_n, tiling.pingpong, tiling.in_order)
        tiling = replace(complete(spec.with_split(split), tiling), **stored.tiling)
        return stored._replace(tiling=tiling, split=split)

    def general(self, plan: Plan) -> Choice | None:
        """The serial split takes any number of slices, one included, and adds them in order."""
        assert plan.choice is not None
        problem, choice = plan.problem, plan.choice
        split: Split | None = None if problem.ragged else "serial"
        if problem.row_sums and choice.split == "cluster" and choice.slices > 1:
            split = "cluster"  # which adds up row sums in an order of its own
        if problem.weight:
            tiling = GENERAL_GATED_WEIGHT if problem.graph.gated else GENERAL
            return Choice(tiling, True, split, choice.slices, imitates=choice)
        swapped = problem.tf32 and problem.b.matrix.row_major
        if problem.is_bf16x3:  # a swap changes the order in which the products of parts are added
            swapped = choice.swapped
        tiling = (
            GENERAL_GATED_BLOCKS if problem.graph.quantizes and problem.graph.gated else GENERAL
        )
        return Choice(tiling, swapped, split, choice.slices, imitates=choice)

    def views(self, problem: Problem) -> tuple[View, ...]:
        views = [] if problem.weight else [self.view(problem)]  # only A can come from registers
        if problem.symmetric:
            views.append(self.view(problem, triangle=True))
        elif may_swap(problem):
            views.append(self.view(problem, swapped=True))
        return tuple(view for view in views if view.kernels.crews)

    def view(self, problem: Problem, swapped: bool = False, triangle: bool = False) -> View:
        work, spec = _workload(problem), self.spec(problem, swapped)
        if triangle:
            work, spec = work._replace(triangle=True), replace(spec, triangle=True)
        return View(work.T if swapped else work, kernels_of(spec), swapped)


def _require_decodable(problem: Problem) -> None:
    if not may_swap(problem):
        raise UnusableError("b: a weight needs a swapped tiling, and a reduction an unswapped one")
    if problem.graph.gated and problem.n // 2 % VECTOR_BYTES:
        raise UnusableError(
            f"b: TMA finds the scales of up only at a multiple of 16 rows, not at {problem.n // 2}"
        )
