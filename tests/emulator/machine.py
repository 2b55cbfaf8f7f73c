"""What a running kernel consists of: a launch, its clusters, their CTAs and their warps."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .barriers import Mbarriers, WarpBarrier
from .errors import KernelError
from .formats import LANES
from .memory import SHARED_START, GlobalMemory, SharedMemory, in_cta
from .tensor_memory import TensorMemory

NAMED_BARRIERS = 16
ALL_LANES = np.arange(LANES)

Dim3 = tuple[int, int, int]
Mask = np.ndarray | None  # the lanes that run an instruction. None is all of them


class Launch(NamedTuple):
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int
    parameters: dict[str, np.ndarray]  # their bytes


class Wait(NamedTuple):
    """What an instruction returns to stop its warp."""

    is_over: Callable[[], bool]
    subject: object  # its `str` goes into the report of a deadlock


class Delay(NamedTuple):
    """What an instruction returns to let all other warps go first, and only then `finish`."""

    finish: Callable[[], None]


def places(shape: Dim3) -> Iterator[Dim3]:
    """In the order of their numbers: x runs fastest."""
    return (place[::-1] for place in np.ndindex(*shape[::-1]))


class Cluster:
    def __init__(self, launch: Launch, place: Dim3, memory: GlobalMemory, neighbour: int):
        self.launch, self.place, self.global_memory = launch, place, memory
        self.neighbour = neighbour  # the columns of TMEM that another kernel holds on each SM
        self.shared = SharedMemory(math.prod(launch.cluster), launch.shared_bytes)
        self.mbarriers = Mbarriers(self.shared)
        self.barrier = WarpBarrier("the cluster barrier", lambda: len(self.warps))
        self.loads_in_flight: deque[Callable[[], None]] = deque()  # calling one lands it
        self.commits_in_flight: deque[Callable[[], None]] = deque()  # of tcgen05
        self.group_size: int | None = None  # the kernel's `cta_group`
        self.ctas = [Cta(self, rank, seat) for rank, seat in enumerate(places(launch.cluster))]

    @property
    def warps(self) -> list["Warp"]:
        return [warp for cta in self.ctas for warp in cta.warps]


class Cta:
    def __init__(self, cluster: Cluster, rank: int, seat: Dim3):
        self.cluster, self.rank, self.seat, launch = cluster, rank, seat, cluster.launch
        self.place = tuple((np.multiply(cluster.place, launch.cluster) + seat).tolist())
        self.shared_start = in_cta(SHARED_START, rank)
        self.barriers = [
            WarpBarrier(f"barrier {number}", lambda: len(self.warps))
            for number in range(NAMED_BARRIERS)
        ]
        self.warps = [Warp(self, index) for index in range(-(-math.prod(launch.block) // LANES))]
        self.unread_stores = 0
        self.tmem, self.tmem_requests = TensorMemory(cluster.neighbour), []

    def group(self, size: int) -> list["Cta"]:
        """The CTAs on which a tcgen05 instruction acts: this one, or its pair."""
        cluster, first = self.cluster, self.rank - self.rank % size
        if cluster.group_size not in (None, size):
            raise KernelError("a kernel must keep to one cta_group")
        if len(cluster.ctas) % size:
            raise KernelError(f"a cluster of {len(cluster.ctas)} CTAs has no pairs")
        cluster.group_size = size
        return cluster.ctas[first : first + size]

    def retire(self, warp: "Warp") -> None:
        self.warps.remove(warp)
        for barrier in *self.barriers, self.cluster.barrier:
            barrier.forget(warp)
        self.unread_stores += len(warp.stores)
        if not self.warps:
            self.cluster.shared.exited.add(self.rank)
            if self.unread_stores:
                raise KernelError("the CTA exits while a TMA store may still read its memory")
            if self.tmem.held:
                raise KernelError("the CTA exits without freeing its TMEM")


class Warp:
    def __init__(self, cta: Cta, index: int):
        self.cta, self.cluster, self.index = cta, cta.cluster, index
        self.threads = ALL_LANES + index * LANES
        # No instruction changes a register's array: it puts a new one in its place.
        self.registers: list[np.ndarray] = []
        self.pc = 0
        self.cluster_phase: int | None = None  # of an arrival that it has yet to wait for
        self.last_poll, self.polls = None, 0
        self.wgmmas: list = []  # uncommitted
        self.wgmma_groups: deque[list] = deque()
        self.accumulators: list = []  # with WGMMAs in flight
        self.uncommitted: dict[int, list] = defaultdict(list)  # each lane's tcgen05 operations
        self.tmem_accesses: dict[str, list] = defaultdict(list)  # loads and stores in flight
        self.copy_groups: deque[int] = deque()  # of `cp.async`, in flight
        self.stores: list = []  # by TMA, in flight
        self.store_groups = np.zeros(LANES, int)  # how many each lane has committed

    def set(self, slot: int, value: np.ndarray, mask: Mask) -> None:
        registers = self.registers
        registers[slot] = value if mask is None else np.where(mask, value, registers[slot])

    def uniform(self, slot: int) -> int:
        """The value of an operand that all lanes must agree on."""
        value = self.registers[slot]
        data = value.tobytes()
        if data != data[: value.itemsize] * LANES:
            raise KernelError(f"the lanes must agree on an operand, and have {value}")
        return value.item(0)

    def count_poll(self, observed: object) -> int:
        """How many times in a row this instruction has been the one to poll, and seen this."""
        poll = self.pc, observed
        self.polls = self.polls + 1 if poll == self.last_poll else 1
        self.last_poll = poll
        return self.polls

    def special_registers(self) -> dict[str, np.ndarray | int]:
        cta, launch = self.cta, self.cluster.launch
        x, y, _ = launch.block
        vectors = {
            "tid": (self.threads % x, self.threads // x % y, self.threads // (x * y)),
            "ntid": launch.block,
            "ctaid": cta.place,
            "nctaid": launch.grid,
            "cluster_ctaid": cta.seat,
            "cluster_nctaid": launch.cluster,
            "clusterid": self.cluster.place,
            "nclusterid": np.floor_divide(launch.grid, launch.cluster),
        }
        return {
            "%laneid": ALL_LANES,
            "%cluster_ctarank": cta.rank,
            "%cluster_nctarank": len(self.cluster.ctas),
            **{f"%{name}.{'xyz'[i]}": v[i] for name, v in vectors.items() for i in range(3)},
        }

    def __str__(self) -> str:
        return f"block {self.cta.place} (CTA {self.cta.rank} of its cluster), warp {self.index}"


def lanes_of(mask: Mask) -> range | list[int]:
    return range(LANES) if mask is None else mask.nonzero()[0].tolist()
