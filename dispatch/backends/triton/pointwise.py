"""The adapter of the Triton kernel that runs an epilogue without a product."""

from collections.abc import Iterator

from ....triton_kernels.config import (
    QUANTIZED_BLOCK,
    REDUCED_RUN,
    Geometry,
    PointwiseConfig,
    Tiling,
)
from ...compiler.triton import load, target_of
from ...problem import Extents, Problem, two_level
from ...problem.arch import Arch
from ...problem.options import Options
from ...problem.plan import Choice, Plan
from ...problem.validation import Requirements
from ...problem.workspace import Workspace
from ..base import Binder, Kernel
from .matrices import epilogue_config, has_wide_offsets, slot_strides
from .portable import DTYPES, TritonLanguage

# One warp holds whole runs each way, so its reductions need no shared memory.
TILING = Tiling(REDUCED_RUN, 64, tile_k=16, warps=1, stages=1)
QUANTIZING = Tiling(32, QUANTIZED_BLOCK, tile_k=16, warps=4, stages=1)


class PointwiseBackend(TritonLanguage):
    name = "pointwise"
    requirements = (Requirements(DTYPES, "any", quantizes=True),)

    def describe(self, arch: Arch) -> str:
        return "there is only an epilogue"

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        read = sum(x.span(problem.batch) * x.dtype.itemsize for x in problem.epilogue.inputs)
        tiling = QUANTIZING if problem.graph.quantizes else TILING
        yield (read + problem.traffic_bytes) / arch.memory_bandwidth, Choice(tiling)

    def configure(
        self, problem: Problem, arch: Arch, choice: Choice
    ) -> tuple[PointwiseConfig, Workspace]:
        config = PointwiseConfig(choice.tiling, epilogue_config(problem), has_wide_offsets(problem))
        return config, Workspace()

    def binder(self, plan: Plan, device: int) -> Binder:
        from ....triton_kernels.launch import bind_pointwise

        assert plan.arch is not None
        tiling, halves = plan.config.tiling, plan.problem.graph.halves
        kernels = load(plan.config, target_of(plan.arch), device)
        strides = slot_strides(plan.problem)

        def bind(extents: Extents) -> Kernel:
            tiles = extents.most_tiles(tiling.tile_m, tiling.tile_n * halves)
            sizes = extents.m, extents.n // halves, 0, two_level(extents.batch, 1)[0]
            return bind_pointwise(Geometry(*sizes, 1, 1, 1, tiles, strides), *kernels)

        return bind
