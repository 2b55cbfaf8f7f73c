"""What the planner and the launcher ask of a kernel backend."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from ..compiler.cache import Files
from ..problem import Epilogue, Extents, Matrix, Problem
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Choice, Plan
from ..problem.validation import Requirements, UnusableError, unsupported
from ..problem.workspace import Workspace

# (stream, partials, flags, the addresses of the problem's `slots`, the graph's scalars)
Kernel = Callable[[int, int, int, tuple[int, ...], tuple[float, ...]], None]
Binder = Callable[[Extents], Kernel]  # for those of a plan's problem, or of another in its bucket


class Backend(ABC):
    """An adapter. Only `compile` and `binder` may import a compiler."""

    name: str
    language: str
    # Each entry is a way to feed the kernel, and the planner weighs them all. Laxest first.
    requirements: tuple[Requirements, ...]

    @abstractmethod
    def describe(self, arch: Arch) -> str:
        """What the kernel is, for `explain`."""

    def claims(self, problem: Problem, arch: Arch, options: Options) -> bool:
        """Whether the planner is to consider it at all. A specialist declines most problems."""
        return True

    def ways(self, problem: Problem, arch: Arch, options: Options) -> list[Requirements]:
        """The requirements that are worth trying. Raises `UnusableError` if none is."""
        dtype = problem.dtype
        if ways := [way for way in self.requirements if dtype in way.dtypes]:
            return ways
        raise unsupported(dtype, frozenset().union(*(way.dtypes for way in self.requirements)))

    @abstractmethod
    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        """Each tiling's choices under the options, with their estimated microseconds."""

    def candidates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        """The estimates that may be picked."""
        return with_most_slices(self.estimates(problem, arch, options), options)

    def alternatives(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        """The candidates, and any others that are worth timing but not worth planning time."""
        return self.candidates(problem, arch, options)

    def restore(self, stored: Choice, problem: Problem, arch: Arch, options: Options) -> Choice:
        """The choice that a tuning file holds. Its `tiling` is a dict of the record's fields.

        Raises ValueError for one that cannot run, unless `configure` will. A backend whose config
        checks every tiling overrides this, so that a winner outlives its being a candidate.
        """
        for _, choice in self.alternatives(problem, arch, options):
            if choice._replace(tiling=asdict(choice.tiling)) == stored:
                return choice
        raise UnusableError(f"{stored} is not among its candidates")

    @abstractmethod
    def configure(self, problem: Problem, arch: Arch, choice: Choice) -> tuple[Any, Workspace]:
        """The kernel's own frozen config, and the workspace that a launch needs."""

    def is_asymmetric(self, problem: Problem, choice: Choice) -> bool:
        """Whether the two halves of a symmetric product would be rounded differently."""
        return problem.is_bf16x3

    def general(self, plan: Plan) -> Choice | None:
        """A choice with the plan's bits, whose kernel does not depend on the problem's sizes."""
        return None

    @abstractmethod
    def compile(self, config: Any, arch: Arch) -> Files:
        """A config's compiled files, through the disk cache. Needs no GPU."""

    def admit(self, plan: Plan, device: int) -> bool:
        """Whether a plan may run. After a no, `candidates` must stop offering its kind."""
        return True

    @abstractmethod
    def binder(self, plan: Plan, device: int) -> Binder:
        """Load the plan's kernel on a device, which is current, and fix all but its sizes."""

    def bind(self, plan: Plan, device: int) -> Kernel:
        return self.binder(plan, device)(plan.problem.extents)


def with_tiling(stored: Choice, record: type) -> Choice:
    """A stored choice, with its tiling's fields made into a backend's record."""
    try:
        return stored._replace(tiling=record(**stored.tiling))
    except TypeError as error:
        raise UnusableError(f"its tiling has other fields: {error}") from None


def with_most_slices(
    estimates: Iterator[tuple[float, Choice]], options: Options
) -> Iterator[tuple[float, Choice]]:
    """Under `split_k`, only the choices that come closest to it."""
    if options.split_k is None:
        return estimates
    listed = list(estimates)
    most = max((choice.slices for _, choice in listed), default=1)
    return (pair for pair in listed if pair[1].slices == most)


def operand_swap(problem: Problem) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    """From a problem's addresses to those of `problem.T`. Block scales go with their operands."""
    order = (1, 0, 3, 2) if problem.block_scales[1:] else (1, 0)
    return operator.itemgetter(*order, *range(len(order), len(problem.slots)))


def with_operands_swapped(binder: Binder, problem: Problem) -> Binder:
    """From the binder of `problem.T`."""
    swap = operand_swap(problem)

    def bind(extents: Extents) -> Kernel:
        kernel = binder(extents.T)

        def launch(stream: int, partials: int, flags: int, addresses: Any, scalars: Any) -> None:
            kernel(stream, partials, flags, swap(addresses), scalars)

        return launch

    return bind


def oriented(problem: Problem, swapped: bool) -> tuple[Problem, Epilogue]:
    """The problem as a kernel sees it, and its epilogue, whose scales keep their order."""
    epilogue = problem.scaled_epilogue
    if not swapped:
        return problem, epilogue
    transposed = problem.T
    return transposed, transposed.epilogue if epilogue is problem.epilogue else epilogue.T


def slot_matrices(problem: Problem, swapped: bool) -> list[Matrix | None]:
    """The matrix behind each address that the kernel gets."""
    problem, epilogue = oriented(problem, swapped)
    operands = problem.a.matrix, problem.b.matrix, *(x.matrix for x in problem.block_scales)
    indices = [None] * (problem.gathered + bool(problem.ragged))
    row_sums = [None] * bool(problem.row_sums)
    return [*operands, *epilogue.inputs, *indices, *epilogue.outputs, *row_sums]


def one_half(matrix: Matrix, swapped: bool) -> Matrix:
    """The gate's part of a matrix that is as wide as a gated product."""
    return (
        matrix._replace(rows=matrix.rows // 2)
        if swapped
        else matrix._replace(cols=matrix.cols // 2)
    )


def likely_tiles(dense_tiles: int, groups: int) -> int:
    """Along a mode that is cut into groups. On average, each leaves half a tile empty."""
    return max(dense_tiles + groups // 2, groups)
