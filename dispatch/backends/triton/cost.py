"""What a tiling of the portable kernel would cost.

`Rates` was fitted on an H100. `python -m bench.fit` measures and fits it anew, given `--triton`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ....triton_kernels.config import Tiling
from ...compiler.triton import target_of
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
    split_values,
)

SOFTNESS = 4  # the norm that stands for a maximum: things that overlap never do so perfectly
MOST_LOADS = 32  # of a step, that a thread has registers for
# Of the tensor cores' 16-bit rate, and not fitted. Where they read shared memory, transposing TF32
# takes a detour through registers. FP8 may be decoded to float16, and an 8-bit operand that does
# not run along K is gathered from shared memory byte by byte.
TF32_RATE, TRANSPOSING_RATE, DECODED_RATE, GATHERED_RATE = 0.5, 0.08, 0.5, 0.2
WARP_MMA_SHARE = {90: 0.6, 100: 0.3, 103: 0.3}


class Rates(NamedTuple):
    """Times are in microseconds. What one SM does is in its cycles, or in bytes for each."""

    launch: float = 1.71
    descriptors: float = 0.0551  # more, to fetch TMA's
    # Of the tensor cores' 16-bit rate
    half: float = 1.3
    warp_half: float = 1.18  # the same, under `mma.sync`
    rounding: float = 0.191  # TF32 that takes a detour through registers
    byte: float = 1.76  # 8-bit values
    # What a smaller tile costs more for each product, at 64 x 64, as it reads more shared memory
    small_tile: float = 0.0251
    small_warp_tile: float = 0.793
    # A step
    sm_load: float = 145
    narrow_load: float = 75  # of narrow 16-bit loads, for each share of a whole vector
    addressing: float = 333  # the bytes of loads through pointers that delay it by a cycle
    adrift: float = 0.278  # of the loads' time, lost once CTAs start at different times
    spill: float = 0.951  # what each further MOST_LOADS cost, of the loads' time
    single: float = 8.47  # float32 values in a cycle, if each is loaded alone
    decoding: float = 23.5  # a weight's values in a cycle
    # When a CTA waits, and another could use its SM
    latency: float = 0.394  # of a load, which the stages in flight must cover
    step_stall: float = 68.2
    warp_stall: float = 0.262  # of a step under `mma.sync`, whose warps load their own fragments
    decoding_stall: float = 0.45  # the same for a weight, whose MMAs also wait for their decoding
    promotion_wait: float = 256  # for 8-bit sums, where each step's move to float32
    tile_stall: float = 0.54
    persistent_step: float = 19.3  # carrying the coordinates of several tiles
    persistent_stall: float = 0.152
    sm_store: float = 17.8
    # L2, for each SM
    l2_load: float = 53.3
    edge_fill: float = 15.6  # rows of a TMA box that lie past the matrix's edge
    memory_share: float = 0.918  # of the GPU's sustained bandwidth
    # Splits
    reduction: float = 1.19
    reduction_slice: float = 0.0343
    reduction_traffic: float = 2.96e6  # bytes in a microsecond
    # The same two on a GPU that launches the second kernel only once the first has ended
    late_reduction: float = 2.29
    late_traffic: float = 1.97e6
    # bf16x3: for each value that a thread splits, after each WGMMA, and besides `tile_stall`
    split_value: float = 17.6
    wgmma_wait: float = 129
    split_stall: float = 0.34


RATES = Rates()


class Peaks(NamedTuple):
    """FLOP per microsecond on one SM, by the instruction that multiplies."""

    from_smem: float
    from_registers: float


class Step(NamedTuple):
    """One K step of one CTA."""

    tiling: Tiling
    bytes: int
    busy_us: float  # for which it keeps the SM from other CTAs
    stall_us: float  # for which it waits besides
    adrift_us: float  # more, once it is out of step with the CTAs that read the same lines
    latency_us: float  # the least that it takes, as only so many loads are in flight
    set_up_us: float  # before a tile's first step
    resident: int  # how many such CTAs an SM holds


class Estimator:
    """One problem's costs. `vector_share` is the width of its narrower loads, over 16 bytes."""

    def __init__(
        self,
        problem: Problem,
        arch: Arch,
        demands: Demands,
        vector_share: float,
        rates: Rates = RATES,
    ) -> None:
        peaks = _peaks(problem, arch, demands, rates)
        self.step_of = _steps(demands, peaks, vector_share, arch, rates)
        self._k = -(-depth(problem) // (problem.batch_count if problem.ragged == "k" else 1))
        self._memory_us = problem.traffic_bytes / (arch.memory_bandwidth * rates.memory_share)
        self._m, self._n, self._result_bytes = problem.m, problem.n, problem.out.dtype.itemsize
        self._arch, self._rates = arch, rates
        self._has_dependent_launch = target_of(arch).has_dependent_launch

    def estimate_us(self, step: Step, tiles: int, split: Split | None, slices: int) -> float:
        tiling, size, busy_us, stall_us, adrift_us, latency_us, set_up_us, resident = step
        rates, sm_count, mhz = self._rates, self._arch.sm_count, self._arch.clock_mhz
        area, units = tiling.area, tiles * slices
        steps, ctas = -(-self._k // (tiling.tile_k * slices)), -(-units // sm_count)
        together = min(ctas, resident)
        busy_us += stall_us / together + adrift_us * (1 - together / ctas)
        step_us = busy_us**SOFTNESS + (latency_us / together) ** SOFTNESS
        store_us = area * (PARTIAL_BYTES if split else self._result_bytes) / (rates.sm_store * mhz)
        stalls_us = rates.persistent_stall if tiling.persistent else rates.tile_stall
        stalls_us += tiling.bf16x3 * rates.split_stall
        once_us = store_us + stalls_us / together + set_up_us
        sm_us = ctas * (steps * step_us ** (1 / SOFTNESS) + once_us)

        cycles = 1 / rates.l2_load
        if tiling.tma:
            cycles += self._edge_share(tiling) / rates.edge_fill
        l2_us = units * steps * size * cycles / (sm_count * mhz)
        overlapping = sm_us**SOFTNESS + l2_us**SOFTNESS + self._memory_us**SOFTNESS
        total: float = rates.launch + rates.descriptors * tiling.tma + overlapping ** (1 / SOFTNESS)
        if split is None:
            return total
        if split == "serial":
            return total + rates.reduction + slices * (2 * store_us + rates.tile_stall)
        start_us, rate = rates.late_reduction, rates.late_traffic
        if self._has_dependent_launch:
            start_us, rate = rates.reduction, rates.reduction_traffic
        traffic_us = units * area * PARTIAL_BYTES / rate
        return total + start_us + slices * rates.reduction_slice + traffic_us

    def _edge_share(self, tiling: Tiling) -> float:
        """How much of what the tiles load lies outside the operands."""
        rows, cols = tiling.tile_m, tiling.tile_n
        outside = -self._m % rows / -(-self._m // rows) + -self._n % cols / -(-self._n // cols)
        return outside / (rows + cols)


def warp_mma_share(arch: Arch) -> float:
    """What `mma.sync` reaches of the tensor cores' rate, beside a newer instruction."""
    return WARP_MMA_SHARE.get(arch.capability, 1.0)


@functools.lru_cache(1024)
def _steps(
    demands: Demands, peaks: Peaks, vector_share: float, arch: Arch, rates: Rates
) -> Callable[[Tiling], Step]:
    """Each tiling's step, worked out once."""
    # Narrow loads take more instructions, and below 4 bytes they cannot be asynchronous.
    is_narrow = vector_share < 1 and demands.element_bytes < 4
    load_rate = rates.narrow_load * vector_share if is_narrow else rates.sm_load * vector_share**0.5
    mhz = arch.clock_mhz

    @functools.cache
    def step_of(tiling: Tiling) -> Step:
        from_smem, size = reads_smem(tiling, arch), demands.stage_bytes(tiling)
        peak = peaks.from_smem if from_smem else peaks.from_registers
        multiply_us = 2 * tiling.area * tiling.tile_k / peak
        load_us = size / (load_rate * mhz)
        loads = size / (VECTOR_BYTES * vector_share * tiling.warps * WARP_THREADS)
        spilling = 1 + rates.spill * max(loads / MOST_LOADS - 1, 0)
        load_us *= spilling
        if tiling.bf16x3:
            cycles = split_values(tiling, arch) * rates.split_value
            split_us = cycles / mhz * tiling.warps / SCHEDULERS
            busy_us = math.hypot(multiply_us, split_us, load_us)
            if from_smem:  # a warpgroup splits and multiplies in turn
                alone_us = split_us + multiply_us + len(bf16x3.PRODUCTS) * rates.wgmma_wait / mhz
            else:  # fewer warps than schedulers leave part of the SM to others
                alone_us = busy_us * max(SCHEDULERS / tiling.warps, 1)
            stall_us = max(alone_us - busy_us, 0)
        else:
            values = tiling.tile_n * tiling.tile_k * bool(demands.weight_bits)
            # Parts read half as much for each product, so their fragments are loaded in time.
            is_fed = demands.method == "parts"
            multiply_us *= 1 if is_fed else _pace(tiling, from_smem, rates)
            limits_us = multiply_us, load_us, values / (rates.decoding * mhz)
            busy_us = sum(us**SOFTNESS for us in limits_us) ** (1 / SOFTNESS)
            busy_us += 0 if tiling.tma else size / (rates.addressing * mhz)
            stall = rates.decoding_stall if values else rates.warp_stall
            stall_us = 0 if from_smem or is_fed else stall * busy_us
            if demands.element_bytes == 1 and demands.is_doubled:
                stall_us += rates.promotion_wait / mhz
        # Working out the addresses of single values costs a tile as much as one more step of them.
        set_up_us = demands.singles(tiling) * spilling / (rates.single * mhz)
        busy_us += set_up_us
        stall_us += (rates.step_stall + rates.persistent_step * tiling.persistent) / mhz
        latency_us = rates.latency / max(tiling.stages - 1 - from_smem, 1)
        resident = resident_ctas(tiling, demands, arch)
        drifts = from_smem and not (tiling.bf16x3 or tiling.persistent)
        adrift_us = rates.adrift * load_us * drifts
        return Step(tiling, size, busy_us, stall_us, adrift_us, latency_us, set_up_us, resident)

    return step_of


def _peaks(problem: Problem, arch: Arch, demands: Demands, rates: Rates) -> Peaks:
    if demands.method == "fma":
        return Peaks(*[fma_rate(problem, arch)] * 2)
    if problem.is_quantised:
        share = _byte_share(problem, arch, rates)
    elif demands.method in ("parts", "bf16x3"):
        share = rates.half / len(bf16x3.PRODUCTS)
    else:
        share = TF32_RATE if problem.tf32 else rates.half
    from_registers = share * warp_mma_share(arch) * rates.warp_half / rates.half
    if problem.tf32 and not problem.rounded:
        share = TRANSPOSING_RATE if problem.b.matrix.row_major else rates.rounding
    return Peaks(arch.tensor_flops_per_sm * share, arch.tensor_flops_per_sm * from_registers)


def _byte_share(problem: Problem, arch: Arch, rates: Rates) -> float:
    if problem.layout != "nt":
        return GATHERED_RATE
    if decodes(problem, arch) or problem.is_microscaled:
        return DECODED_RATE
    return rates.byte


def _pace(tiling: Tiling, from_smem: bool, rates: Rates) -> float:
    """It is 1 at 128 x 256."""
    large, small = 1 / 128 + 1 / 256, 2 / 64
    reads = 1 / tiling.tile_m + 1 / tiling.tile_n
    if not from_smem:  # each warp reads for itself, so its own share of the tile decides
        reads *= math.sqrt(tiling.warps / 8)
    more = rates.small_tile if from_smem else rates.small_warp_tile
    return 1 + more * (reads - large) / (small - large)
