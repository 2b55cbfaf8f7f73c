"""What the CuTe backends share: the spec, the tile partition, compiling and binding."""

import functools
import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch

from ...cute_kernels.spec import (
    MAX_CLUSTER_CTAS,
    BlockScales,
    EpilogueSpec,
    GemmSpec,
    Geometry,
    KernelConfig,
    Partition,
    Sizes,
    Strides,
    Term,
    folded_grid,
)
from ..compiler import cute as compiler
from ..compiler.cache import Files
from ..problem import Fusion, Matrix, Problem, Scales, bf16x3, dtype_name, kernel_strides, two_level
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Choice, Plan, Split
from ..problem.repack import padded
from ..problem.validation import (
    Requirements,
    UnusableError,
    are_packed,
    tma_can_store,
    tma_fault,
    vector_width,
)
from ..problem.workspace import Workspace, row_sums_of
from .accuracy import promotion_run
from .base import Backend, Kernel, with_operands_swapped
from .splits import require_cuttable

# Keeps the scheduler's 32-bit products of K steps and workers in range.
MAX_EXTENT = 2**28
RAGGED_SWIZZLE = 16  # takes in most groups whole, as a thin remainder would reread their matrix


class CuteBackend(Backend):
    language = "cute"

    @abstractmethod
    def target(self, arch: Arch) -> str:
        """The compiler's name for the architecture."""

    @abstractmethod
    def make_config(self, spec: GemmSpec, tiling: Any) -> KernelConfig: ...

    @abstractmethod
    def slots(self, tiling: Any, arch: Arch) -> int:
        """How many workers run at once."""

    def ways(self, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
        if problem.fusion.gated and any(problem.b.batch_strides):
            raise UnusableError("b: its gate and up take the place of batches, so it can have none")
        return super().ways(problem, arch, options)

    def spec(self, problem: Problem, swapped: bool = False) -> GemmSpec:
        """What an unsplit kernel computes. With `swapped`, it is that of `problem.T`."""
        return _spec(problem, swapped, self.promotion_run(problem))

    def configure(self, problem: Problem, arch: Arch, choice: Choice) -> tuple[Any, Workspace]:
        _require_suited(problem, choice)
        spec = self.spec(problem, choice.swapped)
        problem = problem.T if choice.swapped else problem
        if choice.split:
            spec = spec.with_split(choice.split)
        if choice.triangle:
            spec = replace(spec, triangle=True)
        config = self.make_config(_generalised(spec) if choice.imitates else spec, choice.tiling)
        if choice.slices == 1 and choice.split != "parallel":
            return config, Workspace()
        require_cuttable(choice, k_steps=-(-problem.k // config.worker_tile[2]))
        if choice.split == "cluster":
            return config, Workspace()
        row_sums = row_sums_of(problem, choice.slices)
        if choice.split == "parallel":
            partials = _partials(problem, choice.slices)
            return config, Workspace(0, partials.batch_strides[0] * choice.slices, row_sums)
        tiles, (tile_m, tile_n, _) = _tiles(problem, choice), config.worker_tile
        return config, Workspace(tiles * config.semaphores, tiles * tile_m * tile_n, row_sums)

    def partition(self, problem: Problem, arch: Arch, choice: Choice) -> Partition:
        """Deal out the tiles of a problem that is already swapped, if the choice swaps it."""
        tiling, imitated = choice.tiling, (choice.imitates or choice).tiling
        tiles, slots = _tiles(problem, choice), self.slots(tiling, arch)
        swizzle = min(self.swizzle(tiling, tiles, slots), _grid(problem, choice)[0])
        if problem.ragged in ("m", "n"):
            swizzle = RAGGED_SWIZZLE
        if choice.slices == 1:
            return Partition(self.workers(problem, tiling, tiles, slots), swizzle)
        cut_steps = imitated.worker_tile[2] // tiling.worker_tile[2]
        return Partition(tiles * choice.slices, swizzle, choice.slices, cut_steps)

    def workers(self, problem: Problem, tiling: Any, tiles: int, slots: int) -> int:
        """Among how many the tiles are dealt, if none is cut."""
        return min(tiles, slots)

    def swizzle(self, tiling: Any, tiles: int, slots: int) -> int:
        """The tiles in flight read the least when they form a square."""
        tile_m, tile_n, _ = tiling.worker_tile
        return max(round(math.sqrt(slots * tile_n / tile_m)), 1)

    def promotion_run(self, problem: Problem) -> int | None:
        return promotion_run(problem)

    def compile(self, config: KernelConfig, arch: Arch) -> Files:
        return compiler.compiled(config, self.target(arch))

    def bind(self, plan: Plan, device: int) -> Kernel:
        from ...cute_kernels.runtime import pack

        assert plan.arch is not None
        assert plan.choice is not None
        entry = compiler.load(plan.config, self.target(plan.arch))
        problem = plan.problem.T if plan.choice.swapped else plan.problem
        partition = self.partition(problem, plan.arch, plan.choice)
        slopes = plan.problem.slopes
        slopes = slopes.T if slopes and plan.choice.swapped else slopes
        geometry = pack(_geometry(problem, slopes, partition, plan.choice.slices))
        kernel = functools.partial(entry, geometry)
        return with_operands_swapped(kernel, problem) if plan.choice.swapped else kernel


def stores_by_tma(problem: Problem) -> bool:
    """TMA starts a line only on a multiple of 16 bytes, and a group may start anywhere."""
    return tma_can_store(problem.out) and problem.ragged != "mn"[problem.out.row_major]


def half_depth(problem: Problem) -> int:
    """The K of a plain 16-bit product that takes as many steps."""
    if problem.is_bf16x3:
        return problem.k // bf16x3.PARTS * len(bf16x3.PRODUCTS)
    return problem.k * problem.a.dtype.itemsize // 2


def usable_splits(fusion: Fusion, modes: tuple[Split, ...]) -> tuple[Split, ...]:
    """A parallel split's reduction does not pair a gate with its up."""
    return tuple(mode for mode in modes if mode != "parallel") if fusion.gated else modes


def _grid(problem: Problem, choice: Choice) -> tuple[int, int]:
    """The rows and columns of tiles that the schedule numbers in one matrix."""
    tile_m, tile_n, _ = choice.tiling.worker_tile
    rows, columns = -(-problem.m // tile_m), -(-problem.n // tile_n)
    return folded_grid(rows, tile_m, tile_n) if choice.triangle else (rows, columns)


def _tiles(problem: Problem, choice: Choice) -> int:
    if choice.triangle:
        return math.prod(_grid(problem, choice)) * problem.batch_count
    return problem.most_tiles(*choice.tiling.worker_tile[:2])


def _require_suited(problem: Problem, choice: Choice) -> None:
    if problem.fusion.reduction and choice.swapped:
        raise UnusableError(f"row sums need an unswapped tiling, not {choice}")
    if choice.triangle and (choice.swapped or not problem.symmetric):
        raise UnusableError(f"a triangle needs a symmetric product and no swap, not {choice}")
    if choice.split == "cluster" and choice.slices * choice.tiling.cluster_ctas > MAX_CLUSTER_CTAS:
        raise UnusableError(f"a cluster has at most {MAX_CLUSTER_CTAS} CTAs, too few for {choice}")


def _generalised(spec: GemmSpec) -> GemmSpec:
    """Without what a kernel assumes about the output, the terms and the scales to gain speed."""
    epilogue, scales = spec.epilogue, spec.block_scales
    addend, residual = (x and Term(x.dtype) for x in (epilogue.addend, epilogue.residual))
    factors = tuple(Term(x.dtype, i == 0, i == 1) for i, x in enumerate(epilogue.factors))
    return replace(
        spec,
        tma_store=False,
        epilogue=replace(epilogue, addend=addend, residual=residual, factors=factors),
        block_scales=scales and BlockScales(*scales[:2]),
    )


@functools.lru_cache(8)  # planning asks for a spec, and then configuring does
def _spec(problem: Problem, swapped: bool, promote_every: int | None) -> GemmSpec:
    problem = problem.T if swapped else problem
    a, b, scales = problem.a, problem.b, problem.scales
    return GemmSpec(
        dtype="tfloat32" if problem.tf32 else dtype_name(a.dtype),
        other_dtype=dtype_name(b.dtype) if a.dtype != b.dtype else None,
        out_dtype=dtype_name(problem.out.dtype),
        a_k_major=a.row_major,
        b_k_major=not b.row_major,
        out_n_major=problem.out.row_major,
        tma_store=stores_by_tma(problem),
        epilogue=_epilogue(problem, swapped),
        promote_every=promote_every,
        gated=("m" if swapped else "n") if problem.fusion.gated else None,
        reduction=problem.fusion.reduction,
        products=bf16x3.PRODUCTS if problem.is_bf16x3 else (),
        block_scales=_block_scales(scales) if scales and scales.blocked else None,
        ragged=problem.ragged,
    )


def _block_scales(scales: Scales) -> BlockScales:
    packed = are_packed(scales.a, scales.a_rows), are_packed(scales.b.T, scales.b_cols)
    return BlockScales(scales.a_rows, scales.b_cols, packed)


def _epilogue(problem: Problem, swapped: bool) -> EpilogueSpec:
    def term(matrix: Matrix) -> Term:
        along = matrix.row_stride != 0, matrix.col_stride != 0
        is_even = vector_width(matrix) > 1 and problem.out.cols % 2 == 0 and problem.ragged != "n"
        by_rows = matrix.col_stride == 1
        suits_tma = by_rows and all(along) and tma_fault(matrix) is None
        return Term(
            dtype_name(matrix.dtype), *along, matrix.unit_stride, by_rows and is_even, suits_tma
        )

    scales, fusion = problem.scales, problem.fusion
    factors = (term(scales.a), term(scales.b)) if scales and not scales.blocked else ()
    return EpilogueSpec(
        problem.scaled,
        problem.addend and term(problem.addend),
        fusion.activation,
        problem.residual and term(problem.residual),
        fusion.saves_slopes,
        factors,
        b_factor_first=swapped and bool(factors),
    )


def _partials(problem: Problem, slices: int) -> Matrix:
    """The workspace of a parallel split, whose first batch dimension counts the slices."""
    inner, outer = two_level(problem.batch, 1)
    return padded(problem.out._replace(dtype=torch.float32), (slices, outer, inner))


def _strides(matrix: Matrix | None) -> Strides:
    return Strides(*kernel_strides(matrix))


def _geometry(
    problem: Problem, slopes: Matrix | None, partition: Partition, slices: int
) -> Geometry:
    sizes = Sizes(problem.m, problem.n, problem.k, *two_level(problem.batch, 1))
    a, b, out, addend = map(_strides, (problem.a, problem.b.T, problem.out, problem.addend))
    scales = (problem.scales.a, problem.scales.b.T) if problem.scales else (None, None)
    others = map(_strides, (problem.residual, slopes, *scales, _partials(problem, slices)))
    return Geometry._make([sizes, a, b, out, addend, *others, partition])
