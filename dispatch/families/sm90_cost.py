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
# A cluster must fit one GPC. Pairs always do; larger ones leave each GPC's odd SMs out.
LARGE_CLUSTER_REACH = 120 / 132


class Rates(NamedTuple):
    """Times are in microseconds, and rates in bytes per microsecond."""

    launch: float = 2.0
    overlapped_launch: float = 1.0  # when two CTAs share an SM, the next kernel sets up early
    multicast_launch: float = 0.3
    step: float = 0.005  # barriers, per K step
    multiply: float = 1.05  # of the time at peak
    throttle: float = 0.15  # what a fully busy GPU adds to it, by lowering the clock
    smem_energy: float = 0.1  # what each byte per FLOP of operand reads adds to that
    sm_load: float = 110e3
    l2_load: float = 14e6
    memory_share: float = 0.98  # of the GPU's bandwidth
    sm_store: float = 40e3
    exposed_store: float = 0.3  # the part of a cooperative tile's store that nothing hides
    direct_store: float = 2.0  # how much longer a store takes without TMA
    cluster: float = 0.6
    cluster_exchange: float = 50e3
    reduction: float = 1.8
    reduction_traffic: float = 4e6
    relay: float = 2.5
    relay_traffic: float = 40e3


class Workload(NamedTuple):
    """A problem in the terms that every tiling's estimate shares."""

    m: int
    n: int
    k: int
    batch: int
    memory_us: float
    out_bytes: int
    direct_store: bool

    @staticmethod
    def of(problem: Problem, arch: Arch) -> "Workload":
        memory_us = problem.traffic_bytes / arch.memory_bandwidth
        sizes = problem.m, problem.n, problem.k, problem.batch_count
        direct = not tma_can_store(problem.out)
        return Workload(*sizes, memory_us, problem.out.dtype.itemsize, direct)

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
    m, n, k, batch, memory_us, out_bytes, direct_store = work
    tile_m, tile_n, tile_k = tiling.tile_m, tiling.tile_n, tiling.tile_k
    cluster_m, cluster_n = tiling.cluster_m, tiling.cluster_n

    # Wave fill: how many tiles the busiest SM computes, and how busy the average one is.
    group = cluster_m * cluster_n
    ctas = -(-m // (tile_m * cluster_m)) * -(-n // (tile_n * cluster_n)) * batch * group * slices
    if split == "cluster" and tiling.ctas_per_sm == 1:
        group *= slices
    usable = max(int(sm_count * LARGE_CLUSTER_REACH if group > 2 else sm_count) // group, 1) * group
    waves = ctas / usable if split == "stream" else -(-ctas // usable)
    busy_sms = ctas / waves

    # One K step takes as long as the slowest of the tensor cores, the SM's port and L2.
    width = max(tile_n, (tile_n + WGMMA_M) / 2)  # a narrow WGMMA waits for its read of A
    slowdown = rates.throttle + rates.smem_energy * WGMMA_M / width
    multiply = 2 * tile_m * width * tile_k / PEAK_FLOPS_PER_SM
    multiply *= rates.multiply + slowdown * busy_sms / sm_count
    a_bytes, b_bytes = (
        min(tile_m, m) * tile_k * ELEMENT_BYTES,
        min(tile_n, n) * tile_k * ELEMENT_BYTES,
    )
    port = (a_bytes + b_bytes) / rates.sm_load
    l2 = (a_bytes / cluster_n + b_bytes / cluster_m) * busy_sms / rates.l2_load
    mainloop = -(-k // (tile_k * slices)) * ((multiply**4 + port**4 + l2**4) ** 0.25 + rates.step)

    elements = min(tile_m, m) * min(tile_n, n)
    store = elements * out_bytes / rates.sm_store * (rates.direct_store if direct_store else 1)
    hidden = store if tiling.pingpong else store * (1 - rates.exposed_store)
    sm_us = mainloop + store + (waves - 1) * (max(mainloop, hidden) + store - hidden)

    total = (sm_us**4 + (memory_us / rates.memory_share) ** 4) ** 0.25
    total += rates.launch if tiling.ctas_per_sm == 1 else rates.overlapped_launch
    total += rates.multicast_launch if cluster_m * cluster_n > 1 else 0
    partial_bytes = tile_m * tile_n * PARTIAL_BYTES
    if split == "stream":
        total += rates.relay + partial_bytes / rates.relay_traffic
    elif slices == 1:
        pass
    elif split == "cluster":
        total += waves * (rates.cluster + partial_bytes / rates.cluster_exchange)
    elif split == "parallel":
        total += rates.reduction + 2 * ctas * elements * PARTIAL_BYTES / rates.reduction_traffic
    else:
        total += rates.relay + (slices - 1) * (1 + partial_bytes / rates.relay_traffic)
    return float(total)
