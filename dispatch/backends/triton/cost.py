"""What a tiling of the portable kernel would cost.

Most constants were fitted to 463 timings of this kernel on an H200. A step's stall, the cycles of
bf16x3 and the rates of other GPUs' instructions were not.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ....triton_kernels.config import Tiling
from ...problem import VECTOR_BYTES, Problem, bf16x3
from ...problem.arch import Arch
from ...problem.plan import Split
from ...problem.workspace import PARTIAL_BYTES
from .tilings import (
    SCHEDULERS,
    WARP_THREADS,
    Demands,
    decodes,
    depth,
    fma_rate,
    reads_smem,
    resident_ctas,
    run_on,
    split_values,
)

LAUNCH_US = 0.7
TILE_STALL_US, STEP_STALL_US = 1.57, 0.17  # when a CTA waits, and another could use its SM
REDUCTION_US, SLICE_US, PARTIAL_BYTES_PER_US = 1.5, 0.045, 3.2e6
SM_BYTES_PER_US, SM_STORE_BYTES_PER_US = 143e3, 34e3
# A thread has registers for so many loads of a step. Each as many again costs this much more.
MOST_LOADS, SPILL_SHARE = 32, 0.95
# Of the tensor cores' 16-bit rate. Where they read shared memory, rounding takes a detour through
# registers, and so does transposing.
HALF_RATE, TF32_RATE, ROUNDING_RATE, TRANSPOSING_RATE = 1.19, 0.5, 0.25, 0.08
# 8-bit values: as they are, with each step promoted, and as FP8 decoded to float16. An operand that
# does not run along K is gathered from shared memory byte by byte.
BYTE_RATE, PROMOTED_RATE, DECODED_RATE, GATHERED_RATE = 1.55, 1.4, 0.5, 0.2
WARP_MMA_SHARE = {90: 0.6, 100: 0.3, 103: 0.3}  # what `mma.sync` reaches beside a newer instruction
# A smaller tile reads more shared memory for each product. This is the pace at 64 x 64, where that
# of 128 x 256 is 1.
SMALL_TILE_PACE = 1.38

DECODED_PER_CYCLE = 22  # of a weight's values, on one SM

# In a bf16x3 step: the cycles for each value that a thread splits, for the rest of the loop, and
# for the wait that follows each product under WGMMA.
SPLIT_CYCLES, LOOP_CYCLES, WGMMA_WAIT_CYCLES = 10, 100, 100


class Rates(NamedTuple):
    """FLOP per microsecond on one SM, by the instruction that multiplies."""

    from_smem: float
    from_registers: float


class Step(NamedTuple):
    """One K step of one CTA."""

    tile_k: int
    area: int
    busy_us: float  # for which it keeps the SM from other CTAs
    stall_us: float  # for which it waits besides
    resident: int  # how many such CTAs an SM holds


class Estimator:
    """One problem's costs. `vector_share` is the width of its narrower loads, over 16 bytes."""

    def __init__(self, problem: Problem, arch: Arch, demands: Demands, vector_share: float) -> None:
        self.step_of = _steps(demands, _rates(problem, arch, demands), vector_share, arch)
        self._k = -(-depth(problem) // (problem.batch_count if problem.ragged == "k" else 1))
        self._memory_us = problem.traffic_bytes / arch.memory_bandwidth
        self._sm_count, self._result_bytes = arch.sm_count, problem.out.dtype.itemsize

    def estimate_us(self, step: Step, tiles: int, split: Split | None, slices: int) -> float:
        tile_k, area, busy_us, stall_us, resident = step
        steps, ctas = -(-self._k // (tile_k * slices)), -(-tiles * slices // self._sm_count)
        store_us = area * (PARTIAL_BYTES if split else self._result_bytes) / SM_STORE_BYTES_PER_US
        stalls_us = (steps * stall_us + TILE_STALL_US) / min(ctas, resident)
        sm_us = ctas * (steps * busy_us + store_us + stalls_us)
        total: float = LAUNCH_US + (sm_us**4 + self._memory_us**4) ** 0.25
        if split is None:
            return total
        if split == "serial":
            return total + REDUCTION_US + slices * (2 * store_us + TILE_STALL_US)
        traffic_us = tiles * slices * area * PARTIAL_BYTES / PARTIAL_BYTES_PER_US
        return total + REDUCTION_US + slices * SLICE_US + traffic_us


@functools.cache
def _steps(
    demands: Demands, rates: Rates, vector_share: float, arch: Arch
) -> Callable[[Tiling], Step]:
    """Each tiling's step, worked out once."""
    # Narrow loads take more instructions, and below 4 bytes they cannot be asynchronous.
    load_share = vector_share if demands.element_bytes < 4 else vector_share**0.5

    @functools.cache
    def step_of(tiling: Tiling) -> Step:
        from_smem = reads_smem(tiling, arch)
        rate = rates.from_smem if from_smem else rates.from_registers
        multiply_us = 2 * tiling.area * tiling.tile_k / rate
        load_us = demands.stage_bytes(tiling) / (SM_BYTES_PER_US * load_share)
        resident = resident_ctas(tiling, demands, arch)
        threads = tiling.warps * WARP_THREADS
        loads = demands.stage_bytes(tiling) / (VECTOR_BYTES * vector_share * threads)
        load_us *= 1 + SPILL_SHARE * max(loads / MOST_LOADS - 1, 0)
        if not tiling.bf16x3:
            values = tiling.tile_n * tiling.tile_k * bool(demands.weight_bits)
            decode_us = values / DECODED_PER_CYCLE / arch.clock_mhz
            multiply_us *= _pace(tiling, from_smem)
            busy_us = (multiply_us**4 + load_us**4 + decode_us**4) ** 0.25
            return Step(tiling.tile_k, tiling.area, busy_us, STEP_STALL_US, resident)
        warp_us = (split_values(tiling, arch) * SPLIT_CYCLES + LOOP_CYCLES) / arch.clock_mhz
        split_us = warp_us * tiling.warps / SCHEDULERS
        busy_us = (multiply_us**2 + split_us**2 + load_us**2) ** 0.5
        if from_smem:  # a warpgroup splits and multiplies in turn
            waits_us = len(bf16x3.PRODUCTS) * WGMMA_WAIT_CYCLES / arch.clock_mhz
            alone_us = split_us + multiply_us + waits_us
        else:  # fewer warps than schedulers leave part of the SM to others
            alone_us = busy_us * max(SCHEDULERS / tiling.warps, 1)
        return Step(
            tiling.tile_k,
            tiling.area,
            busy_us,
            max(alone_us - busy_us, 0) + STEP_STALL_US,
            resident,
        )

    return step_of


def _rates(problem: Problem, arch: Arch, demands: Demands) -> Rates:
    if demands.method == "fma":
        return Rates(*[fma_rate(problem, arch)] * 2)
    if problem.is_quantised:
        share = _byte_share(problem, arch)
    elif demands.method in ("parts", "bf16x3"):
        share = HALF_RATE / len(bf16x3.PRODUCTS)
    else:
        share = TF32_RATE if problem.tf32 else HALF_RATE
    from_registers = share * WARP_MMA_SHARE.get(arch.capability, 1.0)
    if problem.tf32 and not problem.rounded:
        share = TRANSPOSING_RATE if problem.b.matrix.row_major else ROUNDING_RATE
    return Rates(arch.tensor_flops_per_sm * share, arch.tensor_flops_per_sm * from_registers)


def _byte_share(problem: Problem, arch: Arch) -> float:
    if problem.layout != "nt":
        return GATHERED_RATE
    if decodes(problem, arch) or problem.is_microscaled:
        return DECODED_RATE
    return PROMOTED_RATE if run_on(problem, arch) else BYTE_RATE


def _pace(tiling: Tiling, from_smem: bool) -> float:
    large, small = 1 / 128 + 1 / 256, 2 / 64
    reads = 1 / tiling.tile_m + 1 / tiling.tile_n
    if not from_smem:  # each warp reads for itself, so its own share of the tile decides
        reads *= math.sqrt(tiling.warps / 8)
    return 1 + (SMALL_TILE_PACE - 1) * (reads - large) / (small - large)
