"""The adapter of the portable Triton kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, cast

from ....triton_kernels.config import (
    ELEMENT_BYTES,
    Access,
    BlockScales,
    GemmConfig,
    Geometry,
    Microscales,
    Tiling,
    Weight,
    holds_blocks,
    holds_runs,
)
from ....triton_kernels.target import KernelConfig
from ...compiler.cache import Files
from ...compiler.triton import compiled, load, target_of
from ...problem import VECTOR_BYTES, Extents, Problem, bf16x3, two_level
from ...problem.arch import Arch
from ...problem.formats import FLOAT32, dtype_name
from ...problem.options import Options
from ...problem.plan import Choice, Plan, Split
from ...problem.validation import (
    BF16X3_DTYPES,
    FP8_DTYPES,
    MICROSCALED_DTYPES,
    WEIGHT_DTYPES,
    Requirements,
    UnusableError,
)
from ...problem.weights import weight_fields
from ...problem.workspace import Workspace, row_sums_of
from ..base import Backend, Binder, Kernel, likely_tiles, with_operands_swapped, with_tiling
from ..splits import require_cuttable, split_choices, usable_splits
from .cost import RATES, Estimator, Rates, Step
from .general import SPLIT_TILING, general_tiling, generalised
from .matrices import (
    access,
    by_elements,
    epilogue_config,
    has_wide_offsets,
    slot_strides,
    whole_access,
)
from .tilings import (
    SQUARE_AREA,
    WARPGROUP_ROWS,
    Demands,
    Method,
    decodes,
    deepened,
    demands_of,
    depth,
    is_decoded,
    longest_step,
    methods_for,
    run_on,
    split_registers,
    tilings_for,
)
from .tma import (
    can_describe,
    can_persist,
    described,
    is_worth_describing,
    persistent_warps,
    suits,
    with_context,
)

MIXED = "bfloat16 by float32", "float16 by float32"
BYTE_DTYPES = FP8_DTYPES | MICROSCALED_DTYPES | {"int8"}
DTYPES = frozenset({"float16", "bfloat16", "float32", "tf32", *MIXED, *BYTE_DTYPES, *WEIGHT_DTYPES})
SPLITS: tuple[Split, ...] = "parallel", "serial"
WARPS = 1, 2, 4, 8
MANY_WAVES, PLAIN_WAVES, TIGHT_COVER = 4, 2, 1.1
FALLBACK_CTAS_PER_SM = 2
# L1 keeps only copies of under 16 bytes. Beside the stages, it has room for so many float32 values.
CACHED_VECTOR, CACHED_VALUES, MANY_ROWS = 2, 2**14, 2**13
DECODING_CTAS = 4  # to an SM, beyond which more slices only add partial sums


class TritonLanguage(Backend):
    """What the backends that are written in Triton share."""

    language = "triton"

    def compile(self, config: KernelConfig, arch: Arch) -> Files:
        kernels = compiled(config, target_of(arch))
        return {name: data for files in kernels for name, data in files.items()}


class TritonBackend(TritonLanguage):
    name = "triton"
    requirements = (
        Requirements(DTYPES, "any", quantizes=True),
        Requirements(DTYPES, "vector", gathers=True, quantizes=True),
        Requirements(BYTE_DTYPES, "vector", form="k_major", quantizes=True),
        Requirements(frozenset({"tf32"}), "vector", form="rounded"),
        Requirements(BF16X3_DTYPES, "vector", form="bf16x3"),
    )

    def describe(self, arch: Arch) -> str:
        size = "sized" if arch.known else "conservatively sized"
        return f"the portable kernel, {size} to {arch.smem_bytes // 1024} KiB of shared memory"

    def ways(self, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
        ways = super().ways(problem, arch, options)
        if options.batch_invariant and (problem.is_fp8 or is_decoded(problem)):
            # The order of a step's sums may follow the layout, which M must not sway.
            return ways[-1:]
        # What float32's forms gain depends on the GPU's rates, which only the table has.
        is_rated = arch.known and arch.has_tensor_core_code
        ways = [way for way in ways if way.form in (None, "k_major") or is_rated]
        return [way for way in ways if way.form != "bf16x3" or problem.k >= bf16x3.SHORTEST_K]

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        return _estimates(_oriented(problem), arch, options, methods_for(problem, arch)[0])

    def alternatives(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        if options.batch_invariant or options.split_k:
            yield from self.candidates(problem, arch, options)
            return
        for method in methods_for(problem, arch):
            yield from _estimates(_oriented(problem), arch, options, method, is_thorough=True)

    def restore(self, stored: Choice, problem: Problem, arch: Arch, options: Options) -> Choice:
        choice = with_tiling(stored, Tiling)
        tiling = choice.tiling
        methods = _methods_of(tiling, problem, arch)
        is_misfit = choice.triangle and not problem.symmetric
        if not methods or is_misfit or choice.swapped or choice.split not in (None, *SPLITS):
            raise UnusableError(f"it cannot compute this product as {choice}")
        demands = demands_of(problem, arch, methods[0])
        size = demands.element_bytes
        if tiling.warps not in WARPS or not 0 < tiling.smem_bytes(size) <= arch.smem_bytes:
            raise UnusableError(f"{tiling} does not fit an SM of {arch.name}")
        has_tma = can_describe(_oriented(problem), arch, methods[0]) and suits(tiling, size, arch)
        if tiling.tma and not has_tma:
            raise UnusableError(f"TMA cannot load this product's tiles of {tiling}")
        if tiling.persistent and not can_persist(problem, arch, demands):
            raise UnusableError("this product has no persistent kernel")
        return choice

    def is_asymmetric(self, problem: Problem, choice: Choice) -> bool:
        return problem.is_bf16x3 or (choice.tiling.bf16x3 and not choice.tiling.symmetric)

    def configure(
        self, problem: Problem, arch: Arch, choice: Choice
    ) -> tuple[GemmConfig, Workspace]:
        epilogue = epilogue_config(problem, swapped=problem.ragged == "n")
        problem, tiling = _oriented(problem), choice.tiling
        require_cuttable(choice, k_steps=-(-depth(problem) // tiling.tile_k))
        (a, b), run = _operands(problem, tiling.bf16x3), run_on(problem, arch)
        has_tf32 = problem.tf32 and arch.platform != "hip" and arch.has_tensor_core_code
        if tiling.bf16x3 and _is_b_hot(problem):
            b = replace(b, vector=min(b.vector, CACHED_VECTOR))
        is_ragged = problem.k % tiling.tile_k != 0 or problem.ragged == "k"
        is_ragged |= any(x.vector > 1 and not x.whole_vectors for x in (a, b))
        if tiling.tma:  # which fills with zeros, so one kernel serves every size
            is_ragged, (a, b) = False, (replace(x, whole_vectors=False) for x in (a, b))
        config = GemmConfig(
            tiling,
            a,
            b,
            epilogue,
            problem.row_sums,
            tf32=("rounded" if problem.rounded else "round") if has_tf32 else None,
            part_block=bf16x3.BLOCK if problem.is_bf16x3 else None,
            masks_last_step=is_ragged,
            wide_offsets=has_wide_offsets(problem),
            split=cast("Literal['serial', 'parallel'] | None", choice.split),
            promote_every=run,
            block_scales=_block_scales(problem),
            decodes=decodes(problem, arch),
            ragged=cast("Literal['m', 'k'] | None", problem.ragged),
            gathers=problem.gathered,
            triangle=choice.triangle,
            registers=_registers(problem, arch, tiling),
            microscales=_microscales(problem),
            weight=problem.weight and Weight(*weight_fields(problem.weight)),
        )
        if choice.imitates:
            config = generalised(config)
        return config, _workspace(problem, choice)

    def general(self, plan: Plan) -> Choice | None:
        assert plan.arch is not None
        assert plan.choice is not None
        if is_decoded(plan.problem):  # the order of a step's sums may follow the tile's layout
            return None
        own = plan.choice
        tiling = general_tiling(plan.config, plan.arch)
        choice = Choice(
            tiling, False, "serial" if own.slices > 1 else None, own.slices, imitates=own
        )
        # Only a forced split of a few rows by very many columns outgrows the workspace.
        fits = _workspace(plan.problem, choice).fits
        return choice if fits else choice._replace(tiling=own.tiling)

    def binder(self, plan: Plan, device: int) -> Binder:
        from ....triton_kernels.launch import bind_fallback, bind_gemm

        arch, choice, swapped = plan.arch, plan.choice, plan.problem.ragged == "n"
        assert arch is not None
        assert choice is not None
        tiling, cut = choice.tiling, (choice.imitates or choice).tiling.tile_k
        strides = slot_strides(plan.problem, swapped)
        inner, outer = two_level(plan.problem.batch, 1)
        run, halves = run_on(plan.problem, arch), plan.problem.graph.halves
        parts = bf16x3.PARTS if plan.problem.is_bf16x3 else 1
        kernels = load(plan.config, target_of(arch), device)

        def bind(extents: Extents) -> Kernel:
            geometry = Geometry(
                extents.m,
                extents.n // halves,
                extents.k // parts,
                inner,
                choice.slices,
                cut // tiling.tile_k,
                -(-(run or extents.k) // tiling.tile_k),
                extents.most_tiles(tiling.tile_m, tiling.tile_n),
                strides,
                outer,
                arch.sm_count,
            )
            if plan.config.fallback:
                wave = min(geometry.tiles, FALLBACK_CTAS_PER_SM * arch.sm_count)
                return bind_fallback(geometry, wave, *kernels)
            kernel = bind_gemm(plan.config, geometry, kernels)
            return with_context(kernel, device) if tiling.tma and arch.device_name else kernel

        return with_operands_swapped(bind, plan.problem) if swapped else bind


def fallback_plan(whole: Problem, arch: Arch) -> Plan:
    """What follows a product in parts. It is a general kernel, since it so seldom has work."""
    backend, choice = TritonBackend(), Choice(SPLIT_TILING)
    whole = whole._replace(row_sums=None)
    config = replace(
        generalised(backend.configure(whole.with_format(FLOAT32), arch, choice)[0]),
        split=None,
        fallback=True,
    )
    return Plan(backend.language, backend.name, backend.describe(arch), whole, arch, choice, config)


def estimate_of(plan: Plan) -> Callable[[Rates], float]:
    """The time of a plan's own kernel under any rates, for fitting them."""
    problem, arch, choice = _oriented(plan.problem), plan.arch, plan.choice
    assert arch is not None
    assert choice is not None
    tiling = choice.tiling
    demands = demands_of(problem, arch, _methods_of(tiling, problem, arch)[0], tiling.symmetric)
    tiles = (_lower_tiles if choice.triangle else _likely_tiles)(problem, tiling)
    share = _vector_share(problem)

    def estimate_us(rates: Rates) -> float:
        costs = Estimator(problem, arch, demands, share, rates)
        return costs.estimate_us(costs.step_of(tiling), tiles, choice.split, choice.slices)

    return estimate_us


def _methods_of(tiling: Tiling, problem: Problem, arch: Arch) -> list[Method]:
    return [x for x in methods_for(problem, arch) if (x == "bf16x3") == tiling.bf16x3]


def _estimates(
    problem: Problem, arch: Arch, options: Options, method: Method, is_thorough: bool = False
) -> Iterator[tuple[float, Choice]]:
    # A triangle is mirrored, so its sums may have any order. A row of a batch-invariant product
    # has the same bits whether or not the rows around it make the product symmetric.
    for triangle in (False, True)[: 1 + problem.symmetric]:
        is_symmetric = options.batch_invariant or (problem.symmetric and not triangle)
        demands = demands_of(problem, arch, method, is_symmetric)
        yield from _choices(problem, arch, options, demands, triangle, is_thorough)


def _choices(
    problem: Problem,
    arch: Arch,
    options: Options,
    demands: Demands,
    triangle: bool,
    is_thorough: bool,
) -> Iterator[tuple[float, Choice]]:
    """Each tiling, largest first, with the splits, the stages and the loads that suit it."""
    share, is_free = _vector_share(problem), not options.batch_invariant
    costs = Estimator(problem, arch, demands, share, RATES)
    graph, k, row_sums = problem.graph, depth(problem), problem.row_sum_count
    modes = () if problem.ragged else usable_splits(graph, SPLITS, pairs=True)
    elements, sm_count = problem.m * problem.n * problem.batch_count, arch.sm_count
    longest = longest_step(problem, arch, demands) if is_free and share == 1 else 0
    has_tma = is_free and can_describe(problem, arch, demands.method)
    waves = PLAIN_WAVES if demands.method == "plain" else MANY_WAVES
    for tiling in tilings_for(problem, arch, demands, options.batch_invariant):
        every, step = _likely_tiles(problem, tiling), costs.step_of(tiling)
        tiles = _lower_tiles(problem, tiling) if triangle else every
        if (triangle and tiles == every) or (graph.reduces and not holds_runs(tiling, graph.gated)):
            continue
        if graph.quantizes and not holds_blocks(tiling, graph.gated):
            continue
        is_alone = longest and (tiles <= sm_count or step.resident == 1)
        if is_alone and (options.split_k or 1) == 1:
            step = costs.step_of(tiling := deepened(tiling, demands, longest, arch))
        # The workspace has room for every tile, which a forced split's limit must allow for.
        counted, area = every if options.split_k else tiles, tiling.area
        cuts = modes, options, counted, area, -(-k // tiling.tile_k)
        splits = [*split_choices(*cuts, sm_count, row_sums=row_sums)]
        if (sharing := _sharing(step, demands, arch)) > 1:
            splits += (x for x in split_choices(*cuts, sm_count * sharing) if x not in splits)
        for split, slices in splits:
            us = costs.estimate_us(step, tiles, split, slices)
            yield us, Choice(tiling, False, split, slices, triangle)
            if has_tma and (is_thorough or is_worth_describing(tiling, us)):
                has_rounds = tiles > sm_count * step.resident and not (split or triangle)
                persists = has_rounds and can_persist(problem, arch, demands)
                warps = persistent_warps(problem, tiling) if persists else None
                variants = described(tiling, demands.element_bytes, arch, warps)
                for own in variants if is_thorough else variants[:1]:
                    us = costs.estimate_us(costs.step_of(own), tiles, split, slices)
                    yield us, Choice(own, False, split, slices, triangle)
        # Smaller tiles can gain only by filling more SMs, or by leaving less of a tile empty.
        is_tight = not problem.ragged and every * area < TIGHT_COVER * elements
        if is_tight and tiles > waves * sm_count and area <= SQUARE_AREA:
            return


def _is_b_hot(problem: Problem) -> bool:
    """Whether many CTAs read one small B, whose few lines L2 would serve to them in turn."""
    is_small = problem.n <= WARPGROUP_ROWS and problem.n * problem.k <= CACHED_VALUES
    return is_small and problem.m >= MANY_ROWS


def _registers(problem: Problem, arch: Arch, tiling: Tiling) -> int | None:
    if not tiling.bf16x3:
        return None
    return split_registers(tiling, demands_of(problem, arch, "bf16x3"), arch)


def _sharing(step: Step, demands: Demands, arch: Arch) -> int:
    """How many CTAs it takes to keep an SM busy, as far as they fit."""
    if step.tiling.bf16x3:
        return step.resident
    if demands.weight_bits:
        return min(step.resident, DECODING_CTAS)
    return 1 if arch.multiplies_from_smem else min(step.resident, 2)


def _vector_share(problem: Problem) -> float:
    """The width of the narrower operand's loads, over 16 bytes."""
    return min(x.vector * ELEMENT_BYTES[x.dtype] for x in _operands(problem)) / VECTOR_BYTES


def _workspace(problem: Problem, choice: Choice) -> Workspace:
    tiling, row_sums = choice.tiling, row_sums_of(problem, choice.slices)
    tiles = problem.most_tiles(tiling.tile_m, tiling.tile_n)
    elements = tiles * tiling.area
    if choice.split == "serial":
        return Workspace(tiles, elements, row_sums)
    return Workspace(0, elements * choice.slices if choice.split else 0, row_sums)


def _oriented(problem: Problem) -> Problem:
    """The kernel has groups of M, and computes groups of N as their transpose."""
    return problem.T if problem.ragged == "n" else problem


def _block_scales(problem: Problem) -> BlockScales | None:
    if not (problem.is_fp8 and problem.block_scales):
        return None
    of_a, of_b = problem.block_scales
    assert of_a.block is not None
    return BlockScales(of_a.block, of_a.lines, of_b.lines)


def _microscales(problem: Problem) -> Microscales | None:
    if not problem.is_microscaled:
        return None
    scales = problem.block_scales[0]
    assert scales.block is not None
    return Microscales(scales.block, dtype_name(scales.matrix.dtype), scales.swizzled)


def _operands(problem: Problem, whole_vectors: bool = False) -> tuple[Access, Access]:
    """With `whole_vectors`, no vector reaches past a line's end, and only K needs a mask."""
    describe = whole_access if whole_vectors else access
    a, b = describe(problem.a.matrix), problem.b.matrix
    if problem.ragged == "m" and a.unit_stride == "row":  # a group may start inside a vector
        a = Access(a.dtype, "row")
    # Gate and up columns are loaded in turn, so no vector can run along them.
    return a, by_elements(b) if problem.graph.gated and b.row_major else describe(b)


def _lower_tiles(problem: Problem, tiling: Tiling) -> int:
    """How many tiles of a square output touch its lower triangle."""
    rows, cols = -(-problem.m // tiling.tile_m), -(-problem.n // tiling.tile_n)
    # Each line of tiles along the longer side leaves out `ratio` more than the line before it.
    lines = min(rows, cols)
    ratio = max(tiling.tile_m // tiling.tile_n, tiling.tile_n // tiling.tile_m)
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
