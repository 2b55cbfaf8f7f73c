"""How long the Hopper kernel takes: wave fill, memory traffic and a few measured rates.

`python -m bench.fit` measures the rates, and judges the picks on shapes that it did not fit.
"""

from typing import NamedTuple

from ...cute_kernels.sm90.config import WGMMA_M, Tiling
from ..arch import Arch
from ..plan import Split
from ..problem import Problem
from ..validation import tma_can_store
from ..workspace import PARTIAL_BYTES

ELEMENT_BYTES = 2
PEAK_FLOPS_PER_SM = 4096 * 1980  # per microsecond, at the highest clock
DIRECT_STORE_SLOWDOWN = 2.0
# A cluster must fit one GPC. Pairs always do; larger ones leave each GPC's odd SMs out.
GPC_SMS = 16
LARGE_CLUSTER_REACH = 120 / 132


class Rates(NamedTuple):
    """Times are in microseconds, and rates in bytes per microsecond."""

    launch: float = 1.46
    multicast_launch: float = 0.273
    multiply: float = 1.1  # of the time at peak
    throttle: float = 0.0615  # what a fully busy GPU adds to it, by lowering the clock
    smem_energy: float = 0.256  # what narrow WGMMAs add to that, by reading A more often
    lone_consumer: float = 0.13  # what it adds to have no second warpgroup to fill the gaps
    sm_load: float = 2.93e5
    l2_load: float = 1.05e7
    edge_fill: float = 1.52e6  # rows past a matrix's edge, over the whole GPU
    memory_share: float = 0.939  # of the GPU's bandwidth
    sm_store: float = 4.32e4
    exposed_store: float = 0.569  # the part of a cooperative tile's store that nothing hides
    cluster: float = 0.14
    cluster_placement: float = 0.41  # per slice, when clusters fill the GPU
    cluster_exchange: float = 2.4e4
    reduction: float = 1.78
    reduction_traffic: float = 5.72e6
    relay: float = 2.9
    relay_traffic: float = 2.68e4


class Workload(NamedTuple):
    """A problem in the terms that every tiling's estimate shares."""

    m: int
    n: int
    k: int
    batch: int
    memory_us: float
    store_bytes: float  # what storing one element costs, as so many bytes through TMA

    @staticmethod
    def of(problem: Problem, arch: Arch) -> "Workload":
        slowdown = 1 if tma_can_store(problem.out) else DIRECT_STORE_SLOWDOWN
        sizes = problem.m, problem.n, problem.k, problem.batch_count
        memory_us = problem.traffic_bytes / arch.memory_bandwidth
        return Workload(*sizes, memory_us, problem.out.dtype.itemsize * slowdown)

    @property
    def T(self) -> "Workload":
        return Workload(self.n, self.m, *self[2:])


def estimate_us(
    work: Workload,
    tiling: Tiling,
    split: Split | None,
    slices: int,
    sm_count: int,
    rates: Rates = Rates(),  # noqa: B008 (immutable)
) -> float:
    m, n, k, batch, memory_us, store_bytes = work
    tile_m, tile_n = tiling.tile_m, tiling.tile_n
    block_m, block_n, tile_k = tiling.worker_tile
    rows, columns = -(-m // block_m), -(-n // block_n)

    # Wave fill: how many tiles the busiest SM computes, and how busy the GPU is meanwhile.
    ctas = rows * columns * batch * tiling.cluster_ctas * slices
    usable = _usable_sms(tiling.cluster_ctas * (slices if split == "cluster" else 1), sm_count)
    waves = ctas / usable if split == "stream" else -(-ctas // usable)
    busy_sms = ctas / waves

    mainloop = -(-k // (tile_k * slices)) * _step_us(tiling, busy_sms, sm_count, rates)
    elements = min(tile_m, m) * min(tile_n, n)
    store = elements * store_bytes / rates.sm_store
    hidden = store if tiling.pingpong else store * (1 - rates.exposed_store)
    sm_us = mainloop + store + (waves - 1) * (max(mainloop, hidden) + store - hidden)

    # TMA zero-fills rows past the edge far more slowly than it loads real ones.
    missing_rows = -m % tile_m * columns + -n % tile_n * rows
    fill_us = missing_rows * batch * k * ELEMENT_BYTES / rates.edge_fill

    total = rates.launch + _slowest(sm_us, memory_us / rates.memory_share, fill_us)
    if tiling.cluster_ctas > 1:
        total += rates.multicast_launch
    partial_bytes = tile_m * tile_n * PARTIAL_BYTES
    if split == "cluster" and slices > 1:
        total += waves * (rates.cluster + partial_bytes / rates.cluster_exchange)
        total += rates.cluster_placement * slices * busy_sms / sm_count
    elif split == "parallel":
        total += rates.reduction + 2 * ctas * elements * PARTIAL_BYTES / rates.reduction_traffic
    elif split in ("serial", "stream"):
        total += max(slices - 1, 1) * (rates.relay + partial_bytes / rates.relay_traffic)
    return total


def _usable_sms(cluster_ctas: int, sm_count: int) -> int:
    reach = 1 if cluster_ctas <= 2 else LARGE_CLUSTER_REACH * (1 - GPC_SMS % cluster_ctas / GPC_SMS)
    return max(int(sm_count * reach) // cluster_ctas, 1) * cluster_ctas


def _step_us(tiling: Tiling, busy_sms: float, sm_count: int, rates: Rates) -> float:
    """One K step waits for the slowest of the tensor cores, the SM's port and L2."""
    tile_m, tile_n, tile_k = tiling.tile_m, tiling.tile_n, tiling.tile_k
    width = max(tile_n, (tile_n + WGMMA_M) / 2)  # a narrow WGMMA waits for its read of A
    pace = rates.multiply + (rates.lone_consumer if tiling.consumers == 1 else 0)
    pace += (rates.throttle + rates.smem_energy * WGMMA_M / width) * busy_sms / sm_count
    row_bytes = tile_k * ELEMENT_BYTES
    rows_from_l2 = tile_m / tiling.cluster_n + tile_n / tiling.cluster_m
    return _slowest(
        2 * tile_m * width * tile_k / PEAK_FLOPS_PER_SM * pace,
        (tile_m + tile_n) * row_bytes / rates.sm_load,
        rows_from_l2 * row_bytes * busy_sms / rates.l2_load,
    )


def _slowest(x: float, y: float, z: float) -> float:
    """A soft maximum: things that overlap never do so perfectly."""
    return float((x**4 + y**4 + z**4) ** 0.25)
