"""A problem in the terms that the Hopper cost model works in."""

from collections import defaultdict
from typing import NamedTuple

from ..arch import Arch
from ..problem import Problem
from ..validation import unpacked_scales
from .accuracy import promotion_run
from .cute import half_depth, stores_by_tma

STEP_K = 64  # of 16-bit values: one line of the widest swizzle
DIRECT_STORE_SLOWDOWN = 2.0
# A fused epilogue's instructions for each result. These are counted, and not fitted.
INSTRUCTIONS_PER_SM = 64 * 1980
ACTIVATION_INSTRUCTIONS = defaultdict(lambda: 8, {None: 0, "relu": 2, "gelu": 16})
SLOPE_INSTRUCTIONS = 5
RESIDUAL_INSTRUCTIONS = 2


class Side(NamedTuple):
    """M or N."""

    size: int
    groups: int  # how many cut it, if it is ragged
    k_major: bool  # its operand


class Workload(NamedTuple):
    """What every tiling's estimate shares."""

    m: Side
    n: Side
    k: int
    batch: int
    memory_us: float
    large_share: float  # of that, the larger operand's
    store_bytes: float  # what storing one element costs, as so many bytes through TMA
    finish_us: float  # for each element, before it can be stored or held
    promotes_blocks: bool
    has_strided_scales: bool
    drifts: bool  # tiles take unequal times, so neighbours fall out of step

    @staticmethod
    def of(problem: Problem, arch: Arch) -> "Workload":
        k, batch, ragged = half_depth(problem), problem.batch_count, problem.ragged
        m = Side(problem.m, min(batch, problem.m) * (ragged == "m"), problem.a.row_major)
        n = Side(problem.n, min(batch, problem.n) * (ragged == "n"), not problem.b.row_major)
        if ragged:  # on average, a group of K leaves half a step empty
            k, batch = (k // batch + STEP_K // 2, batch) if ragged == "k" else (k, 1)
        slowdown = 1 if stores_by_tma(problem) else DIRECT_STORE_SLOWDOWN
        outputs = 1 / (1 + problem.fusion.gated) + problem.fusion.saves_slopes
        a_bytes, b_bytes = (
            2 * k * side.size * max(other.groups, 1) for side, other in ((m, n), (n, m))
        )
        out_bytes = m.size * n.size * problem.out.dtype.itemsize
        return Workload(
            m,
            n,
            k,
            batch,
            memory_us=problem.traffic_bytes / arch.memory_bandwidth,
            large_share=max(a_bytes, b_bytes) / (a_bytes + b_bytes + out_bytes),
            store_bytes=problem.out.dtype.itemsize * slowdown * outputs,
            finish_us=_finish_us(problem) if problem.is_fused else 0.0,
            promotes_blocks=problem.is_fp8 and promotion_run(problem) is not None,
            has_strided_scales=bool(unpacked_scales(problem)),
            drifts=bool(ragged) or slowdown > 1,
        )

    @property
    def T(self) -> "Workload":
        return Workload(self.n, self.m, *self[2:])


def _finish_us(problem: Problem) -> float:
    fusion = problem.fusion
    each = ACTIVATION_INSTRUCTIONS[fusion.activation] + SLOPE_INSTRUCTIONS * fusion.saves_slopes
    each += RESIDUAL_INSTRUCTIONS * (problem.residual is not None)
    return each / (1 + fusion.gated) / INSTRUCTIONS_PER_SM
