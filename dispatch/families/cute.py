"""What the CuTe families share: the spec, the tile partition, compiling and binding."""

import functools
import math
from abc import abstractmethod
from typing import Any, NamedTuple

import torch

from ...cute_kernels.spec import (
    BlockScales,
    EpilogueSpec,
    GemmSpec,
    Geometry,
    KernelConfig,
    Partition,
    Sizes,
    Strides,
    Term,
)
from .. import parts
from ..arch import Arch
from ..compiler import cute as compiler
from ..compiler.cache import Files
from ..options import Options
from ..packing import padded
from ..plan import Choice, Plan, Split
from ..problem import Fusion, Matrix, Problem, Scales, dtype_name, kernel_strides, two_level
from ..validation import (
    Requirements,
    UnusableError,
    are_packed,
    tma_can_store,
    tma_fault,
    vector_width,
)
from ..workspace import Workspace, row_sums_of
from .accuracy import promotion_run
from .base import Family, Kernel, with_operands_swapped
from .splits import require_cuttable

# Keeps the scheduler's 32-bit products of K steps and workers in range.
MAX_EXTENT = 2**28
GROUP_BAND = 16  # takes in most groups whole, as a thin last band would read their matrix again


class MenuEntry(NamedTuple):
    """A tiling that the planner may pick. Each entry, and each split of it, is one more compile."""

    tiling: Any
    swapped: bool = False
    splits: tuple[Split, ...] = ()


class CuteFamily(Family):
    backend = "cute"
    menu: tuple[MenuEntry, ...]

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

    def menu_for(self, fusion: Fusion) -> tuple[MenuEntry, ...]:
        """The entries that have the layout of tiles that a fusion needs."""
        return self.menu

    def configure(self, problem: Problem, arch: Arch, choice: Choice) -> tuple[Any, Workspace]:
        _require_suited(problem, choice)
        problem = problem.T if choice.swapped else problem
        config = self.make_config(
            _spec(problem, choice, self.promotion_run(problem)), choice.tiling
        )
        require_cuttable(choice, k_steps=-(-problem.k // config.worker_tile[2]))
        row_sums = row_sums_of(problem, 1 if choice.split == "cluster" else choice.slices)
        if config.spec.split == "parallel":
            partials = _partials(problem, choice.slices)
            return config, Workspace(0, partials.batch_strides[0] * choice.slices, row_sums)
        if config.spec.split == "serial":
            tiles = problem.most_tiles(*config.worker_tile[:2])
            shared = tiles - self.partition(problem, arch, choice).whole_tiles
            tile_m, tile_n, _ = config.worker_tile
            return config, Workspace(
                shared * config.relay_warps, shared * tile_m * tile_n, row_sums
            )
        return config, Workspace(row_sums=row_sums)

    def partition(self, problem: Problem, arch: Arch, choice: Choice) -> Partition:
        """Deal out the tiles of a problem that is already swapped, if the choice swaps it."""
        tile_m, tile_n, _ = choice.tiling.worker_tile
        tiles, slots = problem.most_tiles(tile_m, tile_n), self.slots(choice.tiling, arch)
        band = min(self.band(choice.tiling, tiles, slots), -(-problem.m // tile_m))
        if problem.ragged in ("m", "n"):
            band = GROUP_BAND
        if choice.split == "stream":
            # Sharing one full wave as well means that no tile is cut more than once.
            if tiles < slots:
                raise UnusableError(f"stream-K needs a full wave of {slots} tiles, not {tiles}")
            whole = (tiles // slots - 1) * slots
            return Partition(slots, band, whole, tiles - whole, slots)
        if choice.slices == 1:
            return Partition(self.workers(problem, choice.tiling, tiles, slots), band, tiles)
        return Partition(tiles * choice.slices, band, 0, 1, choice.slices)

    def workers(self, problem: Problem, tiling: Any, tiles: int, slots: int) -> int:
        """Among how many the tiles are dealt, if none is cut."""
        return min(tiles, slots)

    def band(self, tiling: Any, tiles: int, slots: int) -> int:
        """The tiles in flight read the least when they form a square."""
        tile_m, tile_n, _ = tiling.worker_tile
        return max(round(math.sqrt(slots * tile_n / tile_m)), 1)

    def promotion_run(self, problem: Problem) -> int | None:
        return promotion_run(problem)

    def compile(self, config: KernelConfig, arch: Arch) -> Files:
        return compiler.compiled(config, self.target(arch))

    def bind(self, plan: Plan, device: int) -> Kernel:
        from ...cute_kernels.build import pack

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
    if problem.in_parts:
        return problem.k // parts.PARTS * len(parts.PRODUCTS)
    return problem.k * problem.a.dtype.itemsize // 2


def usable_splits(fusion: Fusion, modes: tuple[Split, ...]) -> tuple[Split, ...]:
    """A parallel split's reduction does not pair a gate with its up."""
    return tuple(mode for mode in modes if mode != "parallel") if fusion.gated else modes


def _require_suited(problem: Problem, choice: Choice) -> None:
    if problem.fusion.reduction and (choice.swapped or choice.split == "stream"):
        raise UnusableError(f"row sums need an unswapped tiling and equal slices, not {choice}")


def _spec(problem: Problem, choice: Choice, promote_every: int | None) -> GemmSpec:
    a, b, scales = problem.a, problem.b, problem.scales
    return GemmSpec(
        dtype="tfloat32" if problem.tf32 else dtype_name(a.dtype),
        other_dtype=dtype_name(b.dtype) if a.dtype != b.dtype else None,
        out_dtype=dtype_name(problem.out.dtype),
        a_k_major=a.row_major,
        b_k_major=not b.row_major,
        out_n_major=problem.out.row_major,
        # A parallel split's reduction stores thread by thread.
        tma_store=choice.split != "parallel" and stores_by_tma(problem),
        epilogue=_epilogue(problem),
        split="serial" if choice.split == "stream" else choice.split,
        promote_every=promote_every,
        gated=("m" if choice.swapped else "n") if problem.fusion.gated else None,
        reduction=problem.fusion.reduction,
        products=parts.PRODUCTS if problem.in_parts else (),
        block_scales=_block_scales(scales) if scales and scales.blocked else None,
        ragged=problem.ragged,
    )


def _block_scales(scales: Scales) -> BlockScales:
    packed = are_packed(scales.a, scales.a_rows), are_packed(scales.b.T, scales.b_cols)
    return BlockScales(scales.a_rows, scales.b_cols, packed)


def _epilogue(problem: Problem) -> EpilogueSpec:
    def term(matrix: Matrix) -> Term:
        along = matrix.row_stride != 0, matrix.col_stride != 0
        is_even = vector_width(matrix) > 1 and problem.out.cols % 2 == 0 and problem.ragged != "n"
        by_rows = matrix.col_stride == 1
        suits_tma = by_rows and all(along) and tma_fault(matrix) is None
        return Term(
            dtype_name(matrix.dtype), *along, matrix.unit_stride, by_rows and is_even, suits_tma
        )

    scales, fusion = problem.scales, problem.fusion
    return EpilogueSpec(
        problem.scaled,
        problem.addend and term(problem.addend),
        fusion.activation,
        problem.residual and term(problem.residual),
        fusion.saves_slopes,
        factors=(term(scales.a), term(scales.b)) if scales and not scales.blocked else (),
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
