"""The adapter of the Triton kernels for vectors, short extents and batches of tiny matrices."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ....triton_kernels.config import Access
from ....triton_kernels.thin.config import FmaTiling, Geometry, MmaTiling, ThinConfig
from ...compiler.triton import load, target_of
from ...problem import Extents, Matrix, Problem, two_level
from ...problem.arch import Arch
from ...problem.options import Options
from ...problem.plan import Choice, Plan
from ...problem.validation import (
    Requirements,
    UnusableError,
    tma_can_store,
    tma_fault,
)
from ...problem.workspace import Workspace
from ..base import Binder, Kernel, with_operands_swapped
from .matrices import by_elements, epilogue_config, has_wide_offsets, slot_strides, whole_access
from .portable import TritonLanguage
from .thin_tilings import LONG_K, ONE_RESULT_EACH, ONE_TILE_EACH, SHORT, TINY, slicings, tiling_for

NARROW = 64  # the widest tile, unless K is shorter than that
ONE_STEP = 32  # of K, on the tensor cores
TALL, FEW_ROWS = 2**14, 256
FEW_WEIGHTS = 2048  # of a `b` that runs along K, whose values neighbouring threads cannot share
MANY_MATRICES = 256
FEW_BYTES = 2**20  # below this a call takes about as long as its launch, on any kernel
MOST_RESULTS = 2**31 - 2**16  # tiles are numbered in 32 bits
LONGEST = 2**30


class ThinBackend(TritonLanguage):
    name = "thin"
    requirements = (
        Requirements(frozenset({"float16", "bfloat16", "float32", "tf32"}), "any", LONGEST),
    )

    def describe(self, arch: Arch) -> str:
        return "a kernel for thin products, which are bound by memory"

    def claims(self, problem: Problem, arch: Arch, options: Options) -> bool:
        m, n, k = problem.m, problem.n, problem.k
        widest = NARROW * (2 if k < NARROW else 1)  # a second tile rereads little of a short K
        is_single, is_large = problem.b.format.kind == "single", problem.traffic_bytes >= FEW_BYTES
        is_shallow = (is_single or is_large) and _is_shallow(problem)
        if (k >= SHORT and min(m, n) > widest and not is_shallow) or _fault(problem, options):
            return False
        long, short, large = (m, n, problem.a.matrix) if m >= n else (n, m, problem.b.matrix.T)
        if is_shallow or (long <= TINY and k <= NARROW and problem.batch_count >= MANY_MATRICES):
            return True
        is_thin, is_aligned = min(short, k) < SHORT, tma_fault(large) is None
        # The other kernels stream such an operand through the tensor cores as fast as it comes.
        streams = is_aligned and min(long, k) >= NARROW
        if is_single:
            is_deep = not large.row_major and k > LONG_K and long <= FEW_ROWS
            most = 8 if is_deep or (large.row_major and not problem.tf32) else 4
            return is_thin and short <= (most if streams else SHORT)
        if streams and (options.backend or arch.backends[0]) == "triton":
            return short <= 2
        if streams:  # TMA's pipeline fills once for each matrix
            return short == 1 and bool(problem.batch)
        if short > 1 and not is_large:
            return False
        if is_aligned:
            return is_thin and short < NARROW
        return is_thin or max(long, k) >= TALL  # a repack would triple the traffic

    def ways(self, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
        if fault := _fault(problem, options):
            raise UnusableError(fault)
        return super().ways(problem, arch, options)

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        tiling, swapped = tiling_for(problem, arch)
        for estimate_us, slices in slicings(problem.T if swapped else problem, arch, tiling):
            if slices == 1:
                yield estimate_us, Choice(tiling, swapped)
            elif options.split_k is None:
                yield estimate_us, Choice(tiling, swapped, "parallel", slices)

    def configure(
        self, problem: Problem, arch: Arch, choice: Choice
    ) -> tuple[ThinConfig, Workspace]:
        tiling, split, swapped = choice.tiling, choice.slices > 1, choice.swapped
        a, b = (operand.matrix for operand in _oriented(problem, choice)[1:3])
        describe: Callable[[Matrix], Access] = by_elements if choice.imitates else whole_access
        of_a, of_b = describe(a), describe(b)
        if isinstance(tiling, FmaTiling) and not choice.imitates:
            m, n, k = tiling.vector_m, tiling.vector_n, tiling.vector_k
            of_a, of_b = _in_vectors(m, k, a), _in_vectors(k, n, b)
            describe = partial(_in_vectors, m, n)
        # With lanes, K may be the length of a sequence, and is worth no further kernel.
        has_lanes = isinstance(tiling, FmaTiling) and tiling.lanes > 1
        config = ThinConfig(
            tiling,
            of_a,
            of_b,
            epilogue_config(problem, swapped, by_elements if split else describe),
            one_step=problem.k <= tiling.tile_k and not (has_lanes or choice.imitates),
            split=split,
            promotes=isinstance(tiling, MmaTiling) and problem.k > LONG_K,
            wide_offsets=has_wide_offsets(problem),
        )
        results = problem.batch_count * problem.m * problem.n
        return config, Workspace(partials=results * choice.slices if split else 0)

    def general(self, plan: Plan) -> Choice | None:
        assert plan.choice is not None
        tiling = plan.choice.tiling
        is_fma = isinstance(tiling, FmaTiling)
        if plan.choice.slices > 1 or (tiling.lanes > 1 if is_fma else plan.config.promotes):
            return None  # it does not add in the order of K
        return Choice(ONE_RESULT_EACH if is_fma else ONE_TILE_EACH, imitates=plan.choice)

    def binder(self, plan: Plan, device: int) -> Binder:
        from ....triton_kernels.thin import launch

        assert plan.arch is not None
        assert plan.choice is not None
        strides = slot_strides(plan.problem, plan.choice.swapped)
        fixed = *two_level(plan.problem.batch, 1), plan.choice.slices, strides
        kernels = load(plan.config, target_of(plan.arch), device)

        def bind(extents: Extents) -> Kernel:
            geometry = Geometry(extents.m, extents.n, extents.k, *fixed)
            return launch.bind(plan.config, geometry, kernels)

        return with_operands_swapped(bind, plan.problem) if plan.choice.swapped else bind


def _is_shallow(problem: Problem) -> bool:
    """Such a product is nearly all stores, of which many small blocks keep the most in flight."""
    k, b = problem.k, problem.b.matrix
    if problem.b.format.kind == "single":
        if k < SHORT or (k <= ONE_STEP and b.row_major and tma_fault(b)):
            return True
        # Unaligned values cost the tensor cores' kernel most in its first and last steps.
        is_unaligned = any(tma_fault(x) for x in (problem.a.matrix, b))
        is_tall = problem.m >= TALL and problem.n >= SHORT and not problem.tf32
        is_cheap = k <= 3 * SHORT and (b.row_major or problem.n * k <= FEW_WEIGHTS)
        return is_unaligned and is_tall and is_cheap
    return k <= ONE_STEP or (k <= 3 * ONE_STEP and not tma_can_store(problem.out))


def _fault(problem: Problem, options: Options) -> str | None:
    """Why the kernels cannot run a call, whatever its shape."""
    is_of_one_float = problem.a.format.kind == problem.b.format.kind and not problem.is_quantised
    if not is_of_one_float or problem.ragged or problem.row_sums:
        return "it takes a and b of one float type, without groups or row sums"
    if problem.graph.gated or problem.graph.reduces or len(problem.graph.results) > 1:
        return "its epilogue makes one matrix, and has no gate"
    if options.batch_invariant:
        return "the order of its sums depends on M"
    if options.split_k_mode or (options.split_k or 1) > 1:
        return "it chooses its own split of K"
    if problem.batch_count * problem.m * problem.n > MOST_RESULTS:
        return f"out: it may have at most {MOST_RESULTS} elements"
    return None


def _oriented(problem: Problem, choice: Choice) -> Problem:
    return problem.T if choice.swapped else problem


def _in_vectors(along_rows: int, along_cols: int, matrix: Matrix) -> Access:
    """For a thread that holds this many neighbouring rows and columns of the matrix."""
    widest, held = whole_access(matrix), along_cols if matrix.row_major else along_rows
    if widest.vector < held:
        # Told that these neighbours are contiguous, Triton would deal them out to other threads.
        return by_elements(matrix)
    return replace(widest, vector=held, whole_vectors=held > 1)
