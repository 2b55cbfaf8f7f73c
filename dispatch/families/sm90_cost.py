"""How long the Hopper kernel takes: wave fill, memory traffic and a few measured rates.

`python -m bench.fit` measures the rates, and judges the picks on shapes that it did not fit.
"""

import math
from typing import NamedTuple

from ...cute_kernels.sm90.config import MAX_STAGES
from ...cute_kernels.sm90.tiling import WGMMA_M, Tiling
from ...cute_kernels.spec import MAX_CLUSTER_CTAS
from ..plan import Choice
from ..workspace import PARTIAL_BYTES
from .base import likely_tiles
from .sm90_workload import STEP_K, Workload

ELEMENT_BYTES = 2
PEAK_FLOPS_PER_SM = 4096 * 1980  # per microsecond, at the highest clock
STAGE_BYTES = 210 * 1024  # about what the output's staging leaves of shared memory
# Of FP8, by the consumers that take turns and the rows of the tile. These are not fitted.
PROMOTION_SLOWDOWN = {(1, 64): 2.6, (2, 128): 1.18, (2, 256): 1.06, (3, 192): 1.07}
STRIDED_SCALES_SLOWDOWN = 1.1
UNSHARED_ADRIFT = 0.45  # as `Rates.unshared`, where tiles fall out of step. Not fitted
SOFTNESS = 3  # the norm that stands for a maximum: things that overlap never do so perfectly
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

    launch: float = 1.4
    ordered_launch: float = 0.738  # more, for a kernel that waits for an empty GPU
    # One SM
    multiply: float = 1.12  # of the time at peak
    latency: float = 0.806  # of a load, which the stages in flight must cover
    sm_load: float = 1.64e5
    sm_line: float = 0.000782  # TMA's time for each line of a box, however short
    sm_store: float = 5.14e4
    exposed_store: float = 0.369  # the part of a store that the next tile's steps do not hide
    pingpong_tile: float = 0.952  # what each further tile costs, of its mainloop
    # L2
    l2_load: float = 8.21e6
    edge_fill: float = 6.45e6  # rows past a matrix's edge, over the whole GPU
    large_a: float = 0.273  # what reads of A cost more, times A's share of the input
    multicast_reads: float = 0.755  # clusters are dealt out over the GPCs, and so share no others
    sliced_reads: float = 0.59  # likewise under a cluster split
    shared_b: float = 1.02  # which, unsplit, still shares some of B
    # What part of their common reads a GPC's blocks make separately.
    unshared: float = 0.296
    unshared_in_order: float = 0.123
    unshared_in_waves: float = 0.242
    # Memory
    memory_share: float = 1.11  # of the GPU's sustained bandwidth, which is below its peak
    shared_miss: float = 0.172  # what a miss costs more when many SMs wait for it
    short_lines: float = 0.027  # and when a step reads only 128 bytes of each row
    few_sms: float = 0.00227  # and for each idle SM that a working one stands in for
    streamed_miss: float = 0.0135  # and under stream-K, whose tiles read shared rows at other times
    cold_share: float = 0.177  # of the memory time, lost if nothing was fetched ahead
    cold_start: float = 0.399  # the most that is lost so
    shared_sm: float = 0.0938  # of the time, lost by leaving room for the next kernel
    # Splits
    cluster: float = 0.39
    cluster_slice: float = 0.0779
    cluster_exchange: float = 8.77e4
    cluster_placement: float = 0.275  # when the previous kernel's CTAs leave no room
    reduction: float = 1.25
    reduction_slice: float = 0.0496
    reduction_traffic: float = 3.86e6
    relay: float = 1.74
    relay_traffic: float = 2.01e4


class Grid(NamedTuple):
    """How a choice covers a workload."""

    rows: int  # of workers' tiles
    columns: int
    steps: int  # along K, in one slice
    ctas: int
    usable_sms: int
    waves: float  # how many tiles the busiest SM computes
    elements: int  # of one tile


def band(tiling: Tiling, has_many_waves: bool) -> int:
    """How many rows of tiles to walk together, where there are no clusters.

    The blocks of one GPC share their reads of L2, and those of one wave their reads of memory. Each
    reads the least as a square, and a power of two keeps a GPC's blocks in whole columns.
    """
    blocks = CARD_SMS if has_many_waves else GPC_BLOCKS
    return 1 << max(int(math.log2(blocks * tiling.tile_n / tiling.tile_m) / 2 + 0.4), 0)


def estimate_us(
    work: Workload,
    choice: Choice,
    sm_count: int,
    rates: Rates = Rates(),  # noqa: B008 (immutable)
) -> float:
    """`work` is already swapped, if the choice swaps it."""
    tiling: Tiling = choice.tiling
    grid = _grid(work, choice, sm_count)
    stage_bytes = (tiling.tile_m + tiling.tile_n) * tiling.tile_k * ELEMENT_BYTES
    stages = tiling.stages or min(STAGE_BYTES // stage_bytes, MAX_STAGES)
    step_us = _step_us(work, tiling, stage_bytes, stages, rates)
    total: float = (
        _sm_us(work, choice, grid, step_us, rates) ** SOFTNESS
        + _l2_us(work, choice, grid, rates) ** SOFTNESS
        + _memory_us(work, choice, grid, rates) ** SOFTNESS
    ) ** (1 / SOFTNESS)

    # A prefetch is early only where the kernel before has left room: on other SMs, or beside it.
    is_crowded = 2 * grid.ctas > grid.usable_sms
    if 2 * stages * stage_bytes <= STAGE_BYTES:
        total *= 1 + rates.shared_sm
    elif is_crowded or not tiling.prefetch:
        total += min(work.memory_us * rates.cold_share, rates.cold_start)
    total += rates.launch + rates.ordered_launch * tiling.in_order
    if choice.slices > 1 or choice.split == "stream":
        total += _split_us(choice, grid, is_crowded, rates)
    return total


def _grid(work: Workload, choice: Choice, sm_count: int) -> Grid:
    (m, m_groups, _), (n, n_groups, _), k, batch = work[:4]
    tiling, _, split, slices = choice[:4]
    block_m, block_n, tile_k = tiling.worker_tile
    rows, columns = -(-m // block_m), -(-n // block_n)
    if m_groups or n_groups:
        rows, columns = likely_tiles(rows, m_groups), likely_tiles(columns, n_groups)
    ctas = rows * columns * batch * tiling.cluster_ctas * slices
    cluster = tiling.cluster_ctas * (slices if split == "cluster" else 1)
    usable = (sm_count * CLUSTER_REACH[cluster] // (CARD_SMS * cluster) or 1) * cluster
    waves = ctas / usable if split == "stream" else -(-ctas // usable)
    elements = min(tiling.tile_m, m) * min(tiling.tile_n, n)
    return Grid(rows, columns, -(-k // (tile_k * slices)), ctas, usable, waves, elements)


def _step_us(work: Workload, tiling: Tiling, stage_bytes: int, stages: int, rates: Rates) -> float:
    """A K step waits for the tensor cores, for the SM's port, for TMA or for its own latency."""
    tile_m, tile_n, tile_k = tiling.tile_m, tiling.tile_n, tiling.tile_k
    width = tile_n if tile_n >= WGMMA_M else (tile_n + WGMMA_M) / 2  # narrow WGMMAs wait for A
    multiply = 2 * tile_m * width * tile_k / PEAK_FLOPS_PER_SM * rates.multiply
    if work.promotes_blocks:
        multiply *= PROMOTION_SLOWDOWN[tiling.consumers, tile_m]
    if work.has_strided_scales:
        multiply *= STRIDED_SCALES_SLOWDOWN
    b_line = STEP_K if work.n.k_major else math.gcd(tile_n, STEP_K)
    lines = (tile_m / STEP_K + tile_n / b_line) * tile_k
    waiting = rates.latency / (stages - 1)
    return max(multiply, stage_bytes / rates.sm_load, lines * rates.sm_line, waiting)


def _sm_us(work: Workload, choice: Choice, grid: Grid, step_us: float, rates: Rates) -> float:
    """The busiest SM's tiles. Nothing hides the epilogue of the last."""
    tiling, mainloop = choice.tiling, grid.steps * step_us
    store = grid.elements * work.store_bytes / rates.sm_store
    finish = grid.elements * work.finish_us
    if grid.waves <= 1:
        return mainloop + finish + store
    if tiling.pingpong:
        each = max(mainloop, finish + store) * rates.pingpong_tile
    else:
        # Only consumers of one slab have registers in which to hold their results.
        holds = tiling.consumer_rows == WGMMA_M and choice.split != "cluster"
        is_buffered = (holds and not work.promotes_blocks) or tiling.staging > 2
        exposed = rates.exposed_store if is_buffered else 1
        # An activation also takes the registers of some of those results.
        each = 2 * finish + max(mainloop + store * exposed, store)
    return mainloop + finish + store + (grid.waves - 1) * each


def _l2_us(work: Workload, choice: Choice, grid: Grid, rates: Rates) -> float:
    m, n, k, batch = work.m.size, work.n.size, work.k, work.batch
    tiling, rows, columns = choice.tiling, grid.rows, grid.columns
    a_rows, b_rows = tiling.tile_m * (1 + rates.large_a * m / (m + n)), tiling.tile_n
    if tiling.cluster_ctas > 1:
        read = (a_rows / tiling.cluster_n + b_rows / tiling.cluster_m) * rates.multicast_reads
    elif choice.split == "cluster":
        b_share = rates.shared_b if rows > 1 and choice.slices == 1 else 1
        read = (a_rows + b_rows * b_share) * rates.sliced_reads
    else:
        # A GPC's blocks cover a rectangle of tiles, and L2 serves once what they read together.
        across = min(GPC_BLOCKS / min(band(tiling, grid.waves > 1), rows), columns)
        down = min(GPC_BLOCKS / across, rows)
        apart = rates.unshared_in_order if tiling.in_order else rates.unshared
        if grid.waves > 1:
            apart = UNSHARED_ADRIFT if work.drifts else rates.unshared_in_waves
        read = apart * (a_rows + b_rows) + (1 - apart) * (a_rows / across + b_rows / down)
    # TMA zero-fills rows past the edge far more slowly than it loads real ones. A tile that has a
    # neighbour moves inward instead.
    missing = max(tiling.tile_m - m, 0) * columns + max(tiling.tile_n - n, 0) * rows
    loading = read * tiling.tile_k * grid.steps * grid.ctas / rates.l2_load
    return float(ELEMENT_BYTES * (loading + missing * batch * k / rates.edge_fill))


def _memory_us(work: Workload, choice: Choice, grid: Grid, rates: Rates) -> float:
    readers = grid.rows if work.n.size > work.m.size else grid.columns  # of the larger operand
    slowdown = 1 + rates.shared_miss * work.large_share * (1 - 1 / readers)
    if choice.split == "stream":
        slowdown += rates.streamed_miss * (grid.rows + grid.columns) / grid.waves
    if choice.tiling.tile_k == STEP_K:
        slowdown += rates.short_lines
    if grid.ctas < CARD_SMS:
        slowdown += rates.few_sms * (CARD_SMS / grid.ctas - 1)
    return work.memory_us / rates.memory_share * slowdown


def _split_us(choice: Choice, grid: Grid, is_crowded: bool, rates: Rates) -> float:
    tiling, _, split, slices = choice[:4]
    partial_bytes: int = tiling.tile_m * tiling.tile_n * PARTIAL_BYTES
    if split == "cluster":
        exchange = slices * (rates.cluster_slice + partial_bytes / rates.cluster_exchange)
        # These CTAs are not persistent, so each further wave is launched anew.
        launches = (grid.waves - 1) * rates.launch + is_crowded * rates.cluster_placement
        return launches + grid.waves * (rates.cluster + exchange)
    if split == "parallel":
        traffic = 2 * grid.ctas * grid.elements * PARTIAL_BYTES / rates.reduction_traffic
        return rates.reduction + slices * rates.reduction_slice + traffic
    return max(slices - 1, 1) * (rates.relay + partial_bytes / rates.relay_traffic)
