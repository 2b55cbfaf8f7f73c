"""How long the Hopper kernel takes: wave fill, memory traffic and a few measured rates.

`python -m bench.fit` measures the rates, and judges the picks on shapes that it did not fit.
"""

import math
from typing import NamedTuple

from ....cute_kernels.sm90.tiling import WGMMA_M, Tiling
from ...problem.arch import Arch
from ...problem.workspace import PARTIAL_BYTES
from .kernels import STEP_K, Kernel
from .workload import Workload

ELEMENT_BYTES = 2
INSTRUCTIONS_PER_CYCLE = 64  # of an SM, in an epilogue
SOFTNESS = 3  # the norm that stands for a maximum: things that overlap never do so perfectly
PORT_SOFTNESS = 6
GPC_BLOCKS = 16
STRADDLING_SHARE = 0.8  # of the SMs. A fuller grid leaves too few for the next kernel to matter


class Rates(NamedTuple):
    """Times are in microseconds, and rates in bytes per microsecond."""

    launch: float = 1.28
    ordered_launch: float = 0.705  # more, for a kernel that waits for an empty GPU
    paired_launch: float = 0.494  # more, for CTAs that share their loads
    # One SM
    first_stage: float = 1.07e5  # nothing hides its load
    multiply: float = 0.879  # of the time at the card's sustained rate
    transposing: float = 0.156  # a lone consumer's wait for each step's fragments of A
    latency: float = 0.842  # of a load, which the stages in flight must cover
    sm_load: float = 1.64e5
    sm_line: float = 0.000909  # TMA's time for each line of a box, however short
    edge_line: float = 0.003  # and more for one that lies past the matrix's edge
    late_load: float = 9.12e-05  # of one value, by a thread of the epilogue
    sm_store: float = 3.43e4
    subtile: float = 0.0745  # the least that one takes to leave
    exposed_store: float = 0.57  # the part of a store that the next tile's steps do not hide
    pingpong_tile: float = 1.02  # what each further tile costs, of its mainloop
    # Decoding a weight
    decoding: float = 1.62  # of the cycles that its instructions take to issue
    lone_step: float = 0.0655  # a lone consumer's wait for a step's first codes
    # L2
    l2_load: float = 1.29e7
    paired_load: float = 8.09e6  # the most that pairs of CTAs ever get
    sliced_port: float = 8.01e4  # what a slice gets of the port that the two SMs of a TPC share
    edge_fill: float = 5.02e6  # rows past a matrix's edge, over the whole GPU
    large_a: float = 0.432  # what reads of A cost more, times A's share of the input
    multicast_reads: float = 0.99  # clusters are dealt out over the GPCs, and so share no others
    sliced_reads: float = 0.884  # likewise under a cluster split
    # What part of their common reads a GPC's blocks make separately.
    unshared: float = 0.503
    unshared_in_order: float = 0.0589
    unshared_in_waves: float = 0.537
    unshared_in_groups: float = 0.277
    drift: float = 0.005  # more, with each wave
    unshared_adrift: float = 1.09  # where tiles fall out of step
    # Memory
    memory_share: float = 1.0  # of the GPU's sustained bandwidth, which is below its peak
    shared_miss: float = 0.108  # what a miss costs more when many SMs wait for it
    short_lines: float = 0.0121  # and when a tile reads only 128 bytes of each line of A
    short_steps: float = 0.0134  # or a step does, of the larger operand
    few_sms: float = 0.00153  # and for each idle SM that a working one stands in for
    cold_share: float = 0.262  # of the memory time, lost if nothing was fetched ahead
    cold_start: float = 0.447  # the most that is lost so
    straddling: float = 0.0345  # of the memory time, lost if the next kernel starts only in part
    # Splits
    cluster: float = 0.553
    cluster_slice: float = 0.0233
    cluster_exchange: float = 8.1e4
    cluster_placement: float = 0.218  # when the previous kernel's CTAs leave no room
    reduction: float = 2.7
    reduction_traffic: float = 3.2e6
    serial: float = 1.74
    serial_traffic: float = 2.01e4


RATES = Rates()


def swizzle(tiling: Tiling, sm_count: int, has_many_waves: bool) -> int:
    """How many rows of tiles to walk together, where there are no clusters.

    The blocks of one GPC share their reads of L2, and those of one wave their reads of memory. Each
    reads the least as a square, and a power of two keeps a GPC's blocks in whole columns.
    """
    blocks = sm_count if has_many_waves else GPC_BLOCKS
    return 1 << max(int(math.log2(blocks * tiling.tile_n / tiling.tile_m) / 2 + 0.4), 0)


def least_split_us(work: Workload, arch: Arch) -> float:
    """About the least estimate that a plan can have if it splits K."""
    sums = 2 * work.sums / arch.sm_count  # of the smallest tile that leaves room for two slices
    multiply_us = sums * work.k / arch.tensor_flops_per_sm * RATES.multiply
    load_us = math.sqrt(sums) * work.k * ELEMENT_BYTES / RATES.sm_load  # if it is square
    sm_us = max(multiply_us, load_us) + sums * ELEMENT_BYTES / RATES.sm_store
    memory_us = work.traffic_bytes / arch.memory_bandwidth / RATES.memory_share
    busy_us: float = (sm_us**SOFTNESS + memory_us**SOFTNESS) ** (1 / SOFTNESS)
    exchange_us = 2 * (RATES.cluster_slice + sums * PARTIAL_BYTES / RATES.cluster_exchange)
    return RATES.launch + busy_us + RATES.cluster + exchange_us


def estimate_us(
    work: Workload, kernel: Kernel, slices: int, arch: Arch, rates: Rates = RATES
) -> float:
    """`work` is already swapped, if the kernel's operands are."""
    tiling, split = kernel.tiling, kernel.split
    block_m, block_n, tile_k = tiling.worker_tile
    rows, columns = work.grid(block_m, block_n)
    ctas = rows * columns * work.batch * tiling.cluster_ctas * slices
    usable_sms = arch.sms_in_clusters(tiling.cluster_ctas * (slices if split == "cluster" else 1))
    waves, steps = -(-ctas // usable_sms), -(-work.k // (tile_k * slices))
    sums = min(tiling.tile_m, work.m) * min(tiling.tile_n, work.n)

    step_us = _step_us(kernel, arch, rates)
    sm_us = _sm_us(kernel, steps * step_us, waves, sums, arch, rates)
    if any(kernel.overhangs):
        sm_us += steps * max(_edge_step_us(work, kernel, rates) - step_us, 0)
    read_rows = _rows_read(work, kernel, rows, columns, waves, arch, rates) * ctas
    l2_us = ELEMENT_BYTES * read_rows * tile_k * steps * kernel.loads / rates.l2_load
    # TMA zero-fills rows past the edge far more slowly than it loads real ones. A tile that has a
    # neighbour moves inward instead.
    missing = max(tiling.tile_m - work.m, 0) * columns + max(tiling.tile_n - work.n, 0) * rows
    l2_us += ELEMENT_BYTES * missing * work.batch * work.k / rates.edge_fill

    traffic_us = work.traffic_bytes / arch.memory_bandwidth
    readers = rows if work.n > work.m else columns  # of the larger operand
    slowdown = _memory_slowdown(work, kernel, readers, arch.sm_count / ctas, rates)
    memory_us = traffic_us / rates.memory_share * slowdown
    total: float = (sm_us**SOFTNESS + l2_us**SOFTNESS + memory_us**SOFTNESS) ** (1 / SOFTNESS)

    is_crowded, loaded = 2 * ctas > usable_sms, steps * kernel.stage_bytes * kernel.loads
    if tiling.cluster_ctas > 1:
        unshared = tiling.tile_m / tiling.cluster_n + tiling.tile_n / tiling.cluster_m
        share = unshared / (tiling.tile_m + tiling.tile_n)
        total = max(total, ctas * loaded * share / rates.paired_load)
    elif is_crowded and slices > 1 and not tiling.in_order:  # so neighbours read other lines
        inside = min(tiling.tile_m, work.m) + min(tiling.tile_n, work.n)
        port_us = waves * loaded * inside / (tiling.tile_m + tiling.tile_n) / rates.sliced_port
        total = (total**PORT_SOFTNESS + port_us**PORT_SOFTNESS) ** (1 / PORT_SOFTNESS)

    # A prefetch is early only where the kernel before has left room: on other SMs, or beside it.
    if not kernel.leaves_room and (is_crowded or not tiling.prefetch):
        total += min(traffic_us * rates.cold_share, rates.cold_start)
        if is_crowded and ctas < STRADDLING_SHARE * arch.sm_count and not tiling.in_order:
            total += traffic_us * rates.straddling
    total += rates.launch + rates.ordered_launch * tiling.in_order
    total += rates.paired_launch * (tiling.cluster_ctas > 1)
    total += kernel.stage_bytes / rates.first_stage
    if slices == 1:
        return total

    partial_bytes = tiling.tile_m * tiling.tile_n * PARTIAL_BYTES
    if split == "cluster":
        exchange = slices * (rates.cluster_slice + partial_bytes / rates.cluster_exchange)
        # These CTAs are not persistent, so each further wave is launched anew.
        launches = (waves - 1) * rates.launch + is_crowded * rates.cluster_placement
        return total + launches + waves * (rates.cluster + exchange)
    if split == "parallel":
        traffic = 2 * ctas * sums * PARTIAL_BYTES / rates.reduction_traffic
        return total + rates.reduction + traffic
    return total + (slices - 1) * (rates.serial + partial_bytes / rates.serial_traffic)


def _memory_slowdown(
    work: Workload, kernel: Kernel, readers: int, sms_each: float, rates: Rates
) -> float:
    """`readers` read each line of the larger operand, and the GPU has `sms_each` SMs for a CTA."""
    spec, tiling, is_a = kernel.config.spec, kernel.tiling, work.m > work.n
    more = rates.shared_miss * (1 - 1 / readers)
    if is_a and not spec.a_k_major:
        more += rates.short_lines * WGMMA_M / tiling.tile_m
    elif (is_a or spec.b_k_major) and tiling.tile_k == STEP_K:
        more += rates.short_steps * min(max(sms_each, 1), 2) / readers
    return 1 + more * work.large_share + rates.few_sms * max(sms_each - 1, 0)


def _step_us(kernel: Kernel, arch: Arch, rates: Rates) -> float:
    """A K step waits for the tensor cores, for the SM's port, for TMA or for its own latency."""
    tile_m, tile_n = kernel.tiling.tile_m, kernel.tiling.tile_n
    width = tile_n if tile_n >= WGMMA_M else (tile_n + WGMMA_M) / 2  # narrow WGMMAs wait for A
    multiply = 2 * tile_m * width * kernel.tiling.tile_k / arch.tensor_flops_per_sm * rates.multiply
    multiply *= kernel.slowdown
    is_lone = kernel.tiling.consumers_per_tile == 1
    if kernel.decoding_cycles:
        decode = kernel.decoding_cycles / arch.clock_mhz * rates.decoding
        multiply = math.hypot(multiply, decode + is_lone * rates.lone_step)
    elif is_lone and kernel.config.has_a_in_registers:
        multiply = math.hypot(multiply, rates.transposing)
    elif is_lone and kernel.config.spec.row_sums:  # which reads the same fragments
        multiply = math.hypot(multiply, rates.transposing * kernel.tiling.tile_k / STEP_K)
    loading = max(kernel.stage_bytes / rates.sm_load, kernel.load_lines * rates.sm_line)
    return max(multiply, kernel.loads * max(loading, rates.latency / (kernel.stages - 1)))


def _edge_step_us(work: Workload, kernel: Kernel, rates: Rates) -> float:
    """TMA's time for a step of the tile in the corner."""
    tiling, (down, across) = kernel.tiling, kernel.overhangs
    missing = -work.m % tiling.tile_m * down + -work.n % tiling.tile_n * across
    share = missing / (tiling.tile_m + tiling.tile_n)
    return kernel.loads * kernel.load_lines * (rates.sm_line + share * rates.edge_line)


def _sm_us(
    kernel: Kernel, mainloop: float, waves: int, sums: int, arch: Arch, rates: Rates
) -> float:
    """The busiest SM's tiles. Nothing hides the epilogue of the last."""
    each_store = max(kernel.store_bytes / rates.sm_store, kernel.store_lines * rates.sm_line)
    store = max(sums * each_store, kernel.subtiles * rates.subtile)
    finish = sums * kernel.instructions / (INSTRUCTIONS_PER_CYCLE * arch.clock_mhz)
    if kernel.tiling.pingpong:
        each = max(mainloop, finish + store) * rates.pingpong_tile
    else:
        # An activation also takes the registers of some of the results that would be held.
        exposed = rates.exposed_store if kernel.buffers_results else 1
        each = 2 * finish + max(mainloop + store * exposed, store)
    # A thread's own loads hold up the WGMMAs, so nothing hides these.
    loads = sums * kernel.late_loads * rates.late_load
    return mainloop + finish + store + (waves - 1) * each + waves * loads


def _rows_read(
    work: Workload, kernel: Kernel, rows: int, columns: int, waves: int, arch: Arch, rates: Rates
) -> float:
    """How many rows of the operands L2 serves for each CTA."""
    tiling = kernel.tiling
    a_rows, b_rows = tiling.tile_m * (1 + rates.large_a * work.m / (work.m + work.n)), tiling.tile_n
    a_rows *= kernel.a_share
    if tiling.cluster_ctas > 1:
        return (a_rows / tiling.cluster_n + b_rows / tiling.cluster_m) * rates.multicast_reads
    if kernel.split == "cluster":
        return (a_rows + b_rows) * rates.sliced_reads
    # A GPC's blocks cover a rectangle of tiles, and L2 serves once what they read together.
    across = min(GPC_BLOCKS / min(swizzle(tiling, arch.sm_count, waves > 1), rows), columns)
    down = min(GPC_BLOCKS / across, rows)
    apart = rates.unshared_in_order if tiling.in_order else rates.unshared
    if waves > 1:
        in_step = rates.unshared_in_groups if kernel.config.spec.ragged else rates.unshared_in_waves
        apart = rates.unshared_adrift
        if not kernel.drifts:
            apart = min(in_step + waves * rates.drift, apart)
    return apart * (a_rows + b_rows) + (1 - apart) * (a_rows / across + b_rows / down)
