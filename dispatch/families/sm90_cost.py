"""How long the Hopper kernel takes: wave fill, memory traffic and a few measured rates.

`python -m bench.fit` measures the rates, and judges the picks on shapes that it did not fit.
"""

import functools
import math
from collections import defaultdict
from typing import NamedTuple

from ...cute_kernels.sm90.config import WGMMA_M, Tiling
from ...cute_kernels.spec import MAX_CLUSTER_CTAS
from ..arch import Arch
from ..plan import Split
from ..problem import Problem
from ..validation import tma_can_store
from ..workspace import PARTIAL_BYTES
from .cute import half_depth

ELEMENT_BYTES = 2
PEAK_FLOPS_PER_SM = 4096 * 1980  # per microsecond, at the highest clock
DIRECT_STORE_SLOWDOWN = 2.0
# These are counted for each result, and are not measured.
INSTRUCTIONS_PER_SM = 128 * 1980
ACTIVATION_INSTRUCTIONS = defaultdict(lambda: 8, {None: 0, "relu": 2, "gelu": 16})
SLOPE_INSTRUCTIONS = 5
RESIDUAL_INSTRUCTIONS = 8
# How many SMs of a full card clusters of each size can use. Pairs fit anywhere, but larger ones
# must fit a GPC. These GPCs reproduce the CTA counts at which an H200 needs a second wave.
CARD_SMS = 132
GPC_SMS = 18, 18, 16, 16, 16, 16, 16, 8
GPC_BLOCKS = 16
CLUSTER_REACH = {
    size: CARD_SMS if size <= 2 else sum(sms - sms % size for sms in GPC_SMS)
    for size in range(1, MAX_CLUSTER_CTAS + 1)
}


class Rates(NamedTuple):
    """Times are in microseconds, and rates in bytes per microsecond."""

    launch: float = 1.24
    multiply: float = 1.11  # of the time at peak
    sm_load: float = 1.52e5
    sm_store: float = 4.14e4
    exposed_store: float = 0.424  # the part of a store that the next tile's steps do not hide
    memory_share: float = 1.07  # of the GPU's sustained bandwidth, which is below its peak
    l2_load: float = 1.36e7
    edge_fill: float = 3.92e6  # rows past a matrix's edge, over the whole GPU
    large_a: float = 0.399  # what reads of A cost more, times A's share of the input
    shared_b: float = 0.771  # what a read of B costs when the neighbouring SMs make it too
    pingpong_load: float = 0.825  # what reads cost under a ping-pong schedule
    prefetch_load: float = 4.2e7
    prefetch_fill: float = 4.84e6
    cold_share: float = 0.395  # of the memory time, lost if nothing was fetched ahead
    cold_start: float = 0.694  # the most that is lost so
    cluster: float = 0.203
    cluster_slice: float = 0.0669
    cluster_exchange: float = 9.21e4
    cluster_placement: float = 0.338  # when the previous kernel's CTAs leave no room
    reduction: float = 0.892
    reduction_slice: float = 0.0852
    reduction_traffic: float = 5.77e6
    relay: float = 1.33
    relay_traffic: float = 2.33e4


class Workload(NamedTuple):
    """A problem in the terms that every tiling's estimate shares."""

    m: int
    n: int
    k: int
    batch: int
    memory_us: float
    store_bytes: float  # what storing one element costs, as so many bytes through TMA
    finish_us: float  # for each element, before it can be stored or held

    @staticmethod
    def of(problem: Problem, arch: Arch) -> "Workload":
        slowdown = 1 if tma_can_store(problem.out) else DIRECT_STORE_SLOWDOWN
        sizes = problem.m, problem.n, half_depth(problem), problem.batch_count
        memory_us = problem.traffic_bytes / arch.memory_bandwidth
        store_bytes = problem.out.dtype.itemsize * slowdown
        if not problem.is_fused:
            return Workload(*sizes, memory_us, store_bytes, 0.0)
        outputs = 1 / (1 + problem.fusion.gated) + problem.fusion.saves_slopes
        return Workload(*sizes, memory_us, store_bytes * outputs, _finish_us(problem))

    @property
    def T(self) -> "Workload":
        return Workload(self.n, self.m, *self[2:])


def _finish_us(problem: Problem) -> float:
    """What a fused epilogue adds for each accumulator, from its count of instructions."""
    fusion = problem.fusion
    each = ACTIVATION_INSTRUCTIONS[fusion.activation] + SLOPE_INSTRUCTIONS * fusion.saves_slopes
    each += RESIDUAL_INSTRUCTIONS * (problem.residual is not None)
    return each / (1 + fusion.gated) / INSTRUCTIONS_PER_SM


@functools.cache
def band(tiling: Tiling, has_many_waves: bool) -> int:
    """How many rows of tiles to walk together, where there are no clusters.

    The blocks of one GPC share their reads of L2, and those of one wave their reads of memory. Each
    reads the least as a square, and a power of two keeps a GPC's blocks in whole columns.
    """
    blocks = CARD_SMS if has_many_waves else GPC_BLOCKS
    return 1 << max(round(math.log2(blocks * tiling.tile_n / tiling.tile_m) / 2 - 0.1), 0)


def estimate_us(
    work: Workload,
    tiling: Tiling,
    split: Split | None,
    slices: int,
    sm_count: int,
    rates: Rates = Rates(),  # noqa: B008 (immutable)
) -> float:
    m, n, k, batch, memory_us, store_bytes, finish_us = work
    tile_m, tile_n = tiling.tile_m, tiling.tile_n
    block_m, block_n, tile_k = tiling.worker_tile
    rows, columns, steps = -(-m // block_m), -(-n // block_n), -(-k // (tile_k * slices))
    elements = (tile_m if tile_m < m else m) * (tile_n if tile_n < n else n)  # faster than min()
    row_bytes = tile_k * ELEMENT_BYTES
    stage_bytes = (tile_m + tile_n) * row_bytes

    # Wave fill: how many tiles the busiest SM computes.
    ctas = rows * columns * batch * tiling.cluster_ctas * slices
    cluster = tiling.cluster_ctas * (slices if split == "cluster" else 1)
    usable = (sm_count * CLUSTER_REACH[cluster] // (CARD_SMS * cluster) or 1) * cluster
    waves = ctas / usable if split == "stream" else -(-ctas // usable)

    # That SM: a K step waits for the tensor cores or for the SM's port.
    width = tile_n if tile_n >= WGMMA_M else (tile_n + WGMMA_M) / 2  # narrow WGMMAs wait for A
    multiply = 2 * tile_m * width * tile_k / PEAK_FLOPS_PER_SM * rates.multiply
    mainloop = steps * max(multiply, stage_bytes / rates.sm_load)
    store, finish = elements * store_bytes / rates.sm_store, elements * finish_us
    sm_us = mainloop + finish + store
    if waves > 1:
        # A cooperative consumer of two slabs has no registers in which to hold its results.
        stalls = not tiling.pingpong and tile_m > WGMMA_M * tiling.consumers
        exposed = store if stalls else store * rates.exposed_store
        exposed += 0 if tiling.pingpong else finish
        sm_us += (waves - 1) * max(mainloop + exposed, finish + store)

    # L2. Tiles run down a column, so neighbouring SMs read the same B, but not the same A.
    a_rows = tile_m / tiling.cluster_n * (1 + rates.large_a * m / (m + n))
    b_rows = tile_n / tiling.cluster_m
    if tiling.cluster_ctas == slices == 1 and rows > 1:
        b_rows *= rates.shared_b
    l2_us = (a_rows + b_rows) * row_bytes * steps * ctas / rates.l2_load
    if tiling.pingpong:
        l2_us *= rates.pingpong_load
    # TMA zero-fills rows past the edge far more slowly than it loads real ones.
    missing_bytes = (-m % tile_m * columns + -n % tile_n * rows) * batch * k * ELEMENT_BYTES
    l2_us += missing_bytes / rates.edge_fill

    # A soft maximum: things that overlap never do so perfectly.
    cubes = sm_us**3 + l2_us**3 + (memory_us / rates.memory_share) ** 3
    total: float = rates.launch + cubes ** (1 / 3)

    # A prefetch asks for its steps twice, and is early only on SMs that the last kernel left free.
    ahead = min(tiling.prefetch, steps) / waves
    total += ahead * ctas * stage_bytes / rates.prefetch_load
    total += ahead / steps * missing_bytes / rates.prefetch_fill
    crowded = 2 * ctas > usable
    if crowded or not ahead:
        total += min(memory_us * rates.cold_share, rates.cold_start)

    if slices == 1 and split != "stream":
        return total
    partial_bytes = tile_m * tile_n * PARTIAL_BYTES
    if split == "cluster":
        exchange = slices * (rates.cluster_slice + partial_bytes / rates.cluster_exchange)
        # These CTAs are not persistent, so each further wave is launched anew.
        launches = (waves - 1) * rates.launch + crowded * rates.cluster_placement
        return total + launches + waves * (rates.cluster + exchange)
    if split == "parallel":
        traffic = 2 * ctas * elements * PARTIAL_BYTES / rates.reduction_traffic
        return total + rates.reduction + slices * rates.reduction_slice + traffic
    return total + max(slices - 1, 1) * (rates.relay + partial_bytes / rates.relay_traffic)
