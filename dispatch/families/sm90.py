"""The adapter of the Hopper kernel."""

import functools
from collections.abc import Callable, Iterator

from ...cute_kernels.sm90.config import Sm90Config, Tiling
from ...cute_kernels.spec import MAX_CLUSTER_CTAS, GemmSpec
from ..arch import Arch
from ..options import Options
from ..packing import PADDED_PITCH
from ..plan import Choice
from ..problem import Problem, round_up
from ..validation import PARTS_DTYPES, Requirements, UnusableError, tma_can_store
from ..workspace import PARTIAL_BYTES
from .accuracy import promotion_run
from .cute import MAX_EXTENT, CuteFamily, MenuEntry, usable_splits
from .sm90_cost import Workload, estimate_us
from .splits import split_choices

NARROWEST = 8


def _narrow(tile_n: int) -> Tiling:
    """For few rows, where what counts is how many bytes each SM has in flight."""
    return Tiling(64, tile_n, 128, consumers=1, prefetch=6)


MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2), splits=("stream", "parallel", "serial")),
    MenuEntry(Tiling(256, 192, cluster_n=2)),
    MenuEntry(Tiling(128, 192, pingpong=True, cluster_m=2)),
    MenuEntry(Tiling(128, 128, pingpong=True, cluster_m=2)),
    MenuEntry(Tiling(64, 64, pingpong=True)),
    MenuEntry(Tiling(128, 192, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=("cluster", "parallel", "serial")),
    MenuEntry(Tiling(128, 128, prefetch=4), splits=("cluster", "parallel")),
    MenuEntry(Tiling(128, 96, cluster_m=2, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(128, 64, prefetch=4), splits=("cluster",)),
    MenuEntry(Tiling(256, 144, cluster_n=2, prefetch=4), swapped=True),
    MenuEntry(Tiling(128, 96, cluster_m=2, prefetch=4), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(128), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(64), swapped=True, splits=("cluster", "parallel")),
    MenuEntry(_narrow(32), swapped=True, splits=("cluster",)),
    MenuEntry(_narrow(16), swapped=True, splits=("cluster", "parallel")),
    MenuEntry(_narrow(8), swapped=True, splits=("cluster", "parallel", "serial")),
)
# A swapped tile of a gated weight stacks a slab of gate rows on a slab of up rows.
GATED_MENU = (
    *(entry for entry in MENU if not entry.swapped),
    *(
        MenuEntry(Tiling(128, tile_n, consumers=1, prefetch=6), True, ("cluster", "serial"))
        for tile_n in (64, 32, 16, 8)
    ),
)
# The consumers reduce the rows that they multiply, so these are never swapped.
REDUCING_MENU = (
    MenuEntry(Tiling(128, 256, cluster_m=2), splits=("parallel", "serial")),
    MenuEntry(Tiling(128, 192, prefetch=4), splits=("cluster", "parallel")),
    MenuEntry(Tiling(128, 128, cluster_m=2, prefetch=4), splits=("cluster", "parallel", "serial")),
    MenuEntry(Tiling(128, 96, prefetch=4), splits=("cluster", "parallel", "serial")),
    MenuEntry(Tiling(64, 64, consumers=1, prefetch=6), splits=("cluster", "parallel", "serial")),
)

_checked_config = functools.cache(Sm90Config)


class HopperFamily(CuteFamily):
    name = "sm90"
    promotes = True
    menu: tuple[MenuEntry, ...] = MENU
    requirements = (
        Requirements(frozenset({"float16", "bfloat16"}), "tma", MAX_EXTENT),
        Requirements(frozenset({"tf32"}), "tma", MAX_EXTENT, "k_major"),
        Requirements(PARTS_DTYPES, "tma", MAX_EXTENT, "parts"),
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
        ways = super().ways(problem, arch, options)
        if options.backend is None and (problem.is_fused or ways[0].form is not None):
            raise UnusableError(
                "its fused and float32 kernels have only been compiled, and have never run on a "
                'GPU; backend="cute" runs them'
            )
        return ways

    def menu_for(self, problem: Problem) -> tuple[MenuEntry, ...]:
        fusion = problem.fusion
        return GATED_MENU if fusion.gated else REDUCING_MENU if fusion.reduction else self.menu

    def estimates(
        self, problem: Problem, arch: Arch, options: Options
    ) -> Iterator[tuple[float, Choice]]:
        straight, sm_count = Workload.of(problem, arch), arch.sm_count
        views, is_suited = (straight, straight.T), suits(problem)
        # Where no narrow tile suits, the smallest that does has to do.
        is_wide = problem.fusion.reduction or problem.tf32 or problem.in_parts
        rows, row_sums = max(straight.m, 64) if is_wide else straight.m, problem.row_sums
        for tiling, swapped, modes in self.menu_for(problem):
            if not (
                _worth_costing(tiling.tile_n if swapped else tiling.tile_m, rows)
                and tiling.cluster_ctas <= sm_count
                and is_suited(tiling, swapped)
            ):
                continue
            work = views[swapped]
            tile_m, tile_n, tile_k = tiling.worker_tile
            for split, slices in split_choices(
                usable_splits(problem, modes),
                options,
                tiles=-(-work.m // tile_m) * -(-work.n // tile_n) * work.batch,
                tile_elements=tile_m * round_up(tile_n, PADDED_PITCH // PARTIAL_BYTES),
                k_steps=-(-work.k // tile_k),
                slots=self.slots(tiling, arch),
                max_cluster_slices=MAX_CLUSTER_CTAS // tiling.cluster_ctas,
                row_sums=row_sums,
            ):
                cost = estimate_us(work, tiling, split, slices, sm_count)
                yield cost, Choice(tiling, swapped, split, slices)


def _worth_costing(tile_rows: int, m: int) -> bool:
    """Not if half of the tile would be padding, or if a narrow one would read B over and over."""
    return tile_rows < 2 * max(m, NARROWEST) and (tile_rows >= 64 or m <= 16 * tile_rows)


def suits(problem: Problem) -> Callable[[Tiling, bool], bool]:
    """Tells whether a tiling, swapped or not, can take this problem's layouts and epilogue."""
    most_accumulators, promoted = _most_accumulators(problem), promotion_run(problem) is not None
    b_k_major = not problem.b.row_major, problem.a.row_major
    needs_short_steps = problem.tf32 or problem.in_parts
    widest = 192 if problem.fusion.saves_slopes else 256  # beside its slopes, a wider one spills

    def is_suited(tiling: Tiling, swapped: bool) -> bool:
        if tiling.accumulator_registers > most_accumulators or (promoted and tiling.pingpong):
            return False
        if (needs_short_steps and tiling.tile_k > 64) or tiling.tile_n > widest:
            return False
        # An N-major B moves in boxes as wide as its swizzle, and a wide tile of thin ones is slow.
        return b_k_major[swapped] or tiling.tile_n % 64 == 0 or tiling.tile_n <= 32

    return is_suited


def _most_accumulators(problem: Problem) -> int:
    """The accumulator registers that leave enough for the rest of this problem's work."""
    if promotion_run(problem) is not None:
        return 96  # it needs two sets
    addend = problem.addend
    is_light = addend is None or {addend.row_stride, addend.col_stride} <= {0, 1}  # a bias
    return 192 if is_light and not problem.is_fused and tma_can_store(problem.out) else 144
