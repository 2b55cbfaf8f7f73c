"""What the CuTe backends share: the spec, the tile partition, compiling and binding."""

import functools
import math
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

import torch

from ...cute_kernels.spec import (
    MAX_CLUSTER_CTAS,
    BlockScales,
    EpilogueSpec,
    GemmSpec,
    Geometry,
    KernelConfig,
    Microscales,
    Partition,
    Sizes,
    Store,
    Strides,
    Term,
    Weight,
    folded_grid,
)
from ..compiler import cute as compiler
from ..compiler.cache import Files
from ..problem import Epilogue, Extents, Matrix, Problem, Scales, bf16x3, kernel_strides, two_level
from ..problem.arch import Arch
from ..problem.epilogue.presets import label_of
from ..problem.epilogue.program import Load, program_of
from ..problem.formats import Format, dtype_name
from ..problem.options import Options
from ..problem.plan import Choice, Plan
from ..problem.repack import by_rows, transposed
from ..problem.validation import (
    Requirements,
    UnusableError,
    are_packed,
    tma_can_store,
    tma_fault,
    vector_width,
)
from ..problem.weights import weight_fields
from ..problem.workspace import Workspace, row_sums_of
from .accuracy import promotion_run
from .base import Backend, Binder, Kernel, one_half, operand_swap, oriented, slot_matrices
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
        if problem.graph.gated and any(problem.b.matrix.batch_strides[:-1]):
            raise UnusableError("b: its gate and up take the place of one batch dimension of two")
        return super().ways(problem, arch, options)

    def spec(self, problem: Problem, swapped: bool = False) -> GemmSpec:
        """What an unsplit kernel computes. With `swapped`, it is that of `problem.T`."""
        return _spec(problem, swapped, self.promotion_run(problem))

    def configure(self, problem: Problem, arch: Arch, choice: Choice) -> tuple[Any, Workspace]:
        _require_suited(problem, choice)
        spec = self.spec(problem, choice.swapped)
        extents = problem.extents.T if choice.swapped else problem.extents
        if choice.split:
            spec = spec.with_split(choice.split)
        if choice.triangle:
            spec = replace(spec, triangle=True)
        config = self.make_config(
            _generalised(spec, choice.swapped) if choice.imitates else spec, choice.tiling
        )
        if choice.slices == 1 and choice.split != "parallel":
            return config, Workspace()
        require_cuttable(choice, k_steps=-(-problem.k // config.worker_tile[2]))
        if choice.split == "cluster":
            return config, Workspace()
        row_sums = row_sums_of(problem, choice.slices)
        if choice.split == "parallel":
            partials = _partials(extents, spec, choice.slices)
            return config, Workspace(0, partials.batch_strides[0] * choice.slices, row_sums)
        tiles, (tile_m, tile_n, _) = _tiles(extents, choice), config.worker_tile
        return config, Workspace(tiles * config.semaphores, tiles * tile_m * tile_n, row_sums)

    def partition(self, extents: Extents, arch: Arch, choice: Choice) -> Partition:
        """Deal out the tiles. The extents are already swapped, if the choice swaps them."""
        tiling, imitated = choice.tiling, (choice.imitates or choice).tiling
        tiles, slots = _tiles(extents, choice), self.slots(tiling, arch)
        swizzle = min(self.swizzle(tiling, tiles, slots), _grid(extents, choice)[0])
        if extents.ragged in ("m", "n"):
            swizzle = RAGGED_SWIZZLE
        if choice.slices == 1:
            return Partition(self.workers(extents, tiling, tiles, slots), swizzle)
        cut_steps = imitated.worker_tile[2] // tiling.worker_tile[2]
        return Partition(tiles * choice.slices, swizzle, choice.slices, cut_steps)

    def workers(self, extents: Extents, tiling: Any, tiles: int, slots: int) -> int:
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

    def binder(self, plan: Plan, device: int) -> Binder:
        from ...cute_kernels.runtime import pack

        arch, choice = plan.arch, plan.choice
        assert arch is not None
        assert choice is not None
        entry = compiler.load(plan.config, self.target(arch))
        strides = _strides(plan.problem, choice.swapped)
        ordered: Any = operand_swap(plan.problem) if choice.swapped else tuple

        def bind(extents: Extents) -> Kernel:
            extents = extents.T if choice.swapped else extents
            sizes = Sizes(extents.m, extents.n, extents.k, *two_level(extents.batch, 1))
            is_parallel = choice.split == "parallel"
            partials = _partials(extents, plan.config.spec, choice.slices) if is_parallel else None
            partition = self.partition(extents, arch, choice)
            geometry = pack(Geometry(sizes, partition, Strides(*kernel_strides(partials)), strides))

            def launch(stream: int, buffer: int, flags: int, addresses: Any, scalars: Any) -> None:
                entry(geometry, stream, buffer, flags, *ordered(addresses), *scalars)

            return launch

        return bind


def stores_by_tma(problem: Problem) -> bool:
    return _suit_tma(_staged(problem.epilogue, swapped=False), problem)


def _suit_tma(staged: dict[int, Matrix], problem: Problem) -> bool:
    """TMA starts a line only on a multiple of 16 bytes, and a group may start anywhere."""
    return all(tma_can_store(x) and problem.ragged != "mn"[x.row_major] for x in staged.values())


def may_swap(problem: Problem) -> bool:
    """Row sums are of the kernel's own A, and a reduction's order follows a thread's values."""
    return not (problem.row_sums or problem.graph.reduces or problem.graph.quantizes)


def half_depth(problem: Problem) -> int:
    """The K of a plain 16-bit product that takes as many steps."""
    if problem.is_bf16x3:
        return problem.k // bf16x3.PARTS * len(bf16x3.PRODUCTS)
    return problem.k * problem.a.format.bits // 16


def _grid(extents: Extents, choice: Choice) -> tuple[int, int]:
    """The rows and columns of tiles that the schedule numbers in one matrix."""
    tile_m, tile_n, _ = choice.tiling.worker_tile
    rows, columns = -(-extents.m // tile_m), -(-extents.n // tile_n)
    return folded_grid(rows, tile_m, tile_n) if choice.triangle else (rows, columns)


def _tiles(extents: Extents, choice: Choice) -> int:
    if choice.triangle:
        return math.prod(_grid(extents, choice)) * math.prod(extents.batch)
    return extents.most_tiles(*choice.tiling.worker_tile[:2])


def _require_suited(problem: Problem, choice: Choice) -> None:
    if choice.swapped and not may_swap(problem):
        raise UnusableError(f"row sums and reductions need an unswapped tiling, not {choice}")
    if problem.weight and not choice.swapped:
        raise UnusableError(f"a weight is decoded as the kernel's A, and {choice} is not swapped")
    if choice.triangle and (choice.swapped or not problem.symmetric):
        raise UnusableError(f"a triangle needs a symmetric product and no swap, not {choice}")
    if choice.split == "cluster" and choice.slices * choice.tiling.cluster_ctas > MAX_CLUSTER_CTAS:
        raise UnusableError(f"a cluster has at most {MAX_CLUSTER_CTAS} CTAs, too few for {choice}")


def _generalised(spec: GemmSpec, swapped: bool) -> GemmSpec:
    """Without what a kernel assumes about the outputs, the terms and the scales to gain speed."""

    def general(term: Term) -> Term:
        is_of_b = term.input != swapped
        along = (not is_of_b, is_of_b) if term.is_scale else (True, True)
        return Term(term.dtype, term.input, term.half, term.is_scale, *along)

    epilogue, scales = spec.epilogue, spec.block_scales
    return replace(
        spec,
        tma_store=False,
        epilogue=replace(epilogue, terms=tuple(map(general, epilogue.terms))),
        block_scales=scales and BlockScales(*scales[:2]),
    )


@functools.lru_cache(8)  # planning asks for a spec, and then configuring does
def _spec(problem: Problem, swapped: bool, promote_every: int | None) -> GemmSpec:
    problem, epilogue = oriented(problem, swapped)
    a, b, staged = problem.a, problem.b, _staged(epilogue, swapped)
    out, blocks = next(iter(staged.values()), None), problem.block_scales
    return GemmSpec(
        dtype=(b if problem.weight else a).format.mma,
        other_dtype=b.format.mma if a.format != b.format and not problem.weight else None,
        out_dtype=dtype_name(out.dtype) if out else "float32",
        a_k_major=a.matrix.row_major,
        b_k_major=not b.matrix.row_major,
        out_n_major=out is None or out.row_major,
        tma_store=_suit_tma(staged, problem),
        epilogue=_epilogue(problem, epilogue, swapped, staged),
        promote_every=promote_every,
        gated=("m" if swapped else "n") if problem.graph.gated else None,
        row_sums=problem.row_sums,
        products=bf16x3.PRODUCTS if problem.is_bf16x3 else (),
        block_scales=_block_scales(*blocks) if blocks and problem.is_fp8 else None,
        ragged=problem.ragged,
        gathers=problem.gathered,
        microscales=_microscales(a.format) if problem.is_microscaled else None,
        weight=problem.weight and Weight(*weight_fields(problem.weight)),
    )


def _block_scales(of_a: Scales, of_b: Scales) -> BlockScales:
    packed = are_packed(of_a.matrix, of_a.lines), are_packed(of_b.matrix.T, of_b.lines)
    return BlockScales(of_a.lines, of_b.lines, packed)


def _microscales(own: Format) -> Microscales:
    assert own.scale_block is not None
    return Microscales(dtype_name(own.scale_dtype), own.scale_block)


def _staged(epilogue: Epilogue, swapped: bool) -> dict[int, Matrix]:
    """The outputs that go through shared memory: the first matrix of numbers, and those like it."""
    graph, _, outputs = epilogue
    matrices = {
        index: one_half(matrix, swapped) if len(result.nodes) > 1 else matrix
        for index, (matrix, result) in enumerate(zip(outputs, graph.results, strict=True))
        if not result.reduction and matrix.dtype != torch.bool
    }
    kinds = [(x.dtype, x.row_major) for x in matrices.values()]
    return {i: x for i, x in matrices.items() if (x.dtype, x.row_major) == kinds[0]}


def _epilogue(
    problem: Problem, epilogue: Epilogue, swapped: bool, staged: Collection[int]
) -> EpilogueSpec:
    graph, inputs, outputs = epilogue
    program, cols = program_of(graph), problem.n if swapped else problem.n // graph.halves

    def term(load: Load) -> Term:
        matrix = inputs[load.input]
        along = matrix.row_stride != 0, matrix.col_stride != 0
        is_even = vector_width(matrix) > 1 and cols % 2 == 0 and problem.ragged != "n"
        by_rows = matrix.col_stride == 1 and matrix.dtype != torch.bool
        suits_tma = by_rows and all(along) and tma_fault(matrix) is None
        return Term(
            dtype_name(matrix.dtype),
            *load,
            along_m=along[0],
            along_n=along[1],
            unit_stride=matrix.unit_stride,
            in_pairs=by_rows and is_even,
            suits_tma=suits_tma,
        )

    def store(output: int, half: int, step: int) -> Store:
        result, dtype = graph.results[output], dtype_name(outputs[output].dtype)
        own = None if output in staged else dtype
        return Store(output, half, step, own, result.reduction, result.axis)

    return EpilogueSpec(
        program.steps,
        tuple(map(term, program.loads)),
        tuple(store(*x) for x in program.stores),
        len(inputs),
        graph.scalars,
        program.instructions,
        label_of(graph),
    )


def _partials(extents: Extents, spec: GemmSpec, slices: int) -> Matrix:
    """The workspace of a parallel split, whose first batch dimension counts the slices."""
    inner, outer = two_level(extents.batch, 1)
    packing = by_rows if spec.out_n_major else transposed(by_rows)
    return packing(Matrix(torch.float32, extents.m, extents.n, 0, 0), (slices, outer, inner))


def _strides(problem: Problem, swapped: bool) -> tuple[Strides, ...]:
    matrices = slot_matrices(problem, swapped)
    for slot in (1, 3) if problem.block_scales[1:] else (1,):  # a kernel sees B as (N, K)
        matrices[slot] = cast(Matrix, matrices[slot]).T
    return tuple(Strides(*kernel_strides(matrix)) for matrix in matrices)
