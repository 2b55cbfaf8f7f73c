"""The adapter of the portable Triton kernels."""

from collections.abc import Iterator
from typing import Literal, cast

from ...triton_kernels.config import (
    ELEMENT_BYTES,
    Access,
    GemmConfig,
    Geometry,
    Scaling,
    Strides,
    Tiling,
)
from ...triton_kernels.target import KernelConfig
from .. import parts
from ..arch import Arch
from ..compiler.cache import Files
from ..compiler.triton import compiled, load, target_of
from ..options import Options
from ..plan import Choice, Plan, Split
from ..problem import (
    SCALE_BLOCK,
    VECTOR_BYTES,
    Matrix,
    Problem,
    dtype_name,
    kernel_strides,
    two_level,
)
from ..validation import FP8_DTYPES, PARTS_DTYPES, Requirements, needs_wide_offsets, vector_width
from ..workspace import Workspace, row_sums_of
from .base import Family, Kernel, likely_tiles, with_operands_swapped
from .splits import require_cuttable, split_choices
from .triton_general import general_tiling, generalised
from .triton_tilings import decodes, depth, estimator, run_on, tilings_for

MIXED = "bfloat16 by float32", "float16 by float32"
BYTE_DTYPES = FP8_DTYPES | {"int8"}
DTYPES = frozenset({"float16", "bfloat16", "float32", "tf32", *MIXED, *BYTE_DTYPES})
SPLITS: tuple[Split, ...] = "parallel", "serial"


class TritonFamily(Family):
    name = "triton"
    backend = "triton"
    requirements = (
        Requirements(DTYPES, "any"),
        Requirements(DTYPES, "vector"),
        Requirements(BYTE_DTYPES, "vector", form="k_major"),
        Requirements(frozenset({"tf32"}), "vector", form="rounded"),
        Requirements(PARTS_DTYPES, "vector", form="parts"),
    )

    def describe(self, arch: Arch) -> str:
        size = "sized" if arch.known else "conservatively sized"
        return f"the portable kernel, {size} to {arch.smem_bytes // 1024} KiB of shared memory"

    def ways(self, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
        ways = super().ways(problem, arch, options)
        if options.batch_invariant and problem.is_fp8:
            # The order of a step's sums may follow the layout, which M must not sway.
            return ways[-1:]
        # What float32's forms gain depends on the GPU's rates, which only the table has.
        is_rated = arch.known and arch.has_tensor_core_code
        return [way for way in ways if way.form in (None, "k_major") or is_rated]

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        problem, modes = _oriented(problem), () if problem.ragged else SPLITS
        narrowest = min(x.vector * ELEMENT_BYTES[x.dtype] for x in _operands(problem))
        estimate_us, row_sums = estimator(problem, arch, narrowest / VECTOR_BYTES), problem.row_sums
        for tiling in tilings_for(problem, arch, options.batch_invariant):
            tiles, k_steps = _likely_tiles(problem, tiling), -(-depth(problem) // tiling.tile_k)
            elements = tiling.tile_m * tiling.tile_n
            for split, slices in split_choices(
                modes, options, tiles, elements, k_steps, arch.sm_count, row_sums=row_sums
            ):
                choice = Choice(tiling, False, split, slices)
                yield estimate_us(choice, tiles), choice
            # The workspace has room for every tile, which a forced split's limit must allow for.
            if problem.symmetric and (lower := _lower_tiles(problem, tiling)) < tiles:
                counted = tiles if options.split_k else lower
                for split, slices in split_choices(
                    modes, options, counted, elements, k_steps, arch.sm_count
                ):
                    choice = Choice(tiling, False, split, slices, triangle=True)
                    yield estimate_us(choice, lower), choice

    def configure(
        self, problem: Problem, arch: Arch, choice: Choice
    ) -> tuple[GemmConfig, Workspace]:
        problem = _oriented(problem)
        tiling, addend, fusion = choice.tiling, problem.addend, problem.fusion
        require_cuttable(choice, k_steps=-(-depth(problem) // tiling.tile_k))
        (a, b), run = _operands(problem), run_on(problem, arch)
        has_tf32 = problem.tf32 and arch.platform != "hip" and arch.has_tensor_core_code
        matrices = filter(None, (*problem.matrices.values(), problem.slopes, *_factors(problem)))
        config = GemmConfig(
            tiling,
            a,
            b,
            access(problem.out),
            addend and _addend(addend, problem),
            addend_is_row=addend is not None and addend.row_stride == 0,
            scaled=problem.scaled,
            residual=problem.residual and access(problem.residual),
            **fusion._asdict(),
            tf32=("rounded" if problem.rounded else "round") if has_tf32 else None,
            part_block=parts.BLOCK if problem.in_parts else None,
            masks_last_step=problem.k % tiling.tile_k != 0
            or problem.ragged == "k"
            or any(x.vector > 1 and not x.whole_vectors for x in (a, b)),
            wide_offsets=needs_wide_offsets(problem.batch, *matrices),
            split=cast("Literal['serial', 'parallel'] | None", choice.split),
            promote_every=run,
            scaling=_scaling(problem),
            decodes=decodes(problem, arch),
            ragged=cast("Literal['m', 'k'] | None", problem.ragged),
            triangle=choice.triangle,
        )
        if choice.imitates:
            config = generalised(config)
        return config, _workspace(problem, choice)

    def general(self, plan: Plan) -> Choice:
        assert plan.arch is not None
        assert plan.choice is not None
        own = plan.choice
        tiling = general_tiling(plan.config, plan.arch)
        choice = Choice(
            tiling, False, "serial" if own.slices > 1 else None, own.slices, imitates=own
        )
        # Only a forced split of a few rows by very many columns outgrows the workspace.
        fits = _workspace(plan.problem, choice).fits
        return choice if fits else choice._replace(tiling=own.tiling)

    def compile(self, config: KernelConfig, arch: Arch) -> Files:
        kernels = compiled(config, target_of(arch))
        return {name: data for files in kernels for name, data in files.items()}

    def bind(self, plan: Plan, device: int) -> Kernel:
        from ...triton_kernels.launch import bind_gemm

        assert plan.arch is not None
        assert plan.choice is not None
        problem, tiling = _oriented(plan.problem), plan.choice.tiling
        cut = (plan.choice.imitates or plan.choice).tiling.tile_k
        geometry = Geometry(
            problem.m,
            problem.out.cols,
            depth(problem),
            two_level(problem.batch, 1)[0],
            plan.choice.slices,
            cut // tiling.tile_k,
            -(-(run_on(problem, plan.arch) or problem.k) // tiling.tile_k),
            problem.most_tiles(tiling.tile_m, tiling.tile_n),
            *map(strides, (problem.a, problem.b, problem.out, problem.addend, problem.residual)),
            *map(strides, _factors(problem)),
        )
        kernel = bind_gemm(plan.config, geometry, load(plan.config, target_of(plan.arch), device))
        return with_operands_swapped(kernel, problem) if plan.problem.ragged == "n" else kernel


def access(matrix: Matrix) -> Access:
    """What a kernel may assume about a matrix."""
    vector, line = vector_width(matrix), matrix.cols if matrix.row_major else matrix.rows
    whole_vectors = vector > 1 and line % vector == 0
    return Access(dtype_name(matrix.dtype), matrix.unit_stride, vector, whole_vectors)


def _workspace(problem: Problem, choice: Choice) -> Workspace:
    tiling, row_sums = choice.tiling, row_sums_of(problem, choice.slices)
    tiles = problem.most_tiles(tiling.tile_m, tiling.tile_n)
    elements = tiles * tiling.tile_m * tiling.tile_n
    if choice.split == "serial":
        return Workspace(tiles, elements, row_sums)
    return Workspace(0, elements * choice.slices if choice.split else 0, row_sums)


def _oriented(problem: Problem) -> Problem:
    """The kernel has groups of M, and computes groups of N as their transpose."""
    return problem.T if problem.ragged == "n" else problem


def _scaling(problem: Problem) -> Scaling | None:
    if (scales := problem.scales) is None:
        return None
    return Scaling(SCALE_BLOCK if scales.blocked else None, scales.a_rows, scales.b_cols)


def _factors(problem: Problem) -> tuple[Matrix | None, Matrix | None]:
    return (problem.scales.a, problem.scales.b) if problem.scales else (None, None)


def _operands(problem: Problem) -> tuple[Access, Access]:
    a, b = access(problem.a), problem.b
    if problem.ragged == "m" and a.unit_stride == "row":  # a group may start inside a vector
        a = Access(a.dtype, "row")
    # Gate and up columns are loaded in turn, so no vector can run along them.
    is_interleaved = problem.fusion.gated and b.row_major
    return a, Access(dtype_name(b.dtype)) if is_interleaved else access(b)


def _addend(addend: Matrix, problem: Problem) -> Access:
    """The kernel counts a gated addend's columns by halves."""
    return access(addend._replace(cols=problem.out.cols))


def strides(matrix: Matrix | None) -> Strides:
    return Strides(*kernel_strides(matrix))


def _lower_tiles(problem: Problem, tiling: Tiling) -> int:
    """How many tiles of a square output touch its lower triangle."""
    rows, cols = -(-problem.m // tiling.tile_m), -(-problem.n // tiling.tile_n)
    # Each line of tiles along the longer side leaves out `ratio` more than the line before it.
    lines, ratio = (
        min(rows, cols),
        max(tiling.tile_m // tiling.tile_n, tiling.tile_n // tiling.tile_m),
    )
    above = ratio * lines * (lines - 1) // 2
    if tiling.tile_m > tiling.tile_n:  # the last line is the one that may be cut short
        above -= (lines - 1) * (ratio * lines - cols)
    return (rows * cols - above) * problem.batch_count


def _likely_tiles(problem: Problem, tiling: Tiling) -> int:
    """Only the GPU knows the groups of M."""
    if problem.ragged != "m":
        return problem.most_tiles(tiling.tile_m, tiling.tile_n)
    groups = min(problem.batch_count, problem.m)
    tile_rows = likely_tiles(-(-problem.m // tiling.tile_m), groups)
    return tile_rows * -(-problem.n // tiling.tile_n)
