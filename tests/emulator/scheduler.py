"""Running a launch, in the legal order that is least kind to a kernel.

Clusters run one at a time, in block order. A warp runs until it must wait. Only when no warp can
run does one WGMMA or TMA store finish, and only when none of those is awaited does a load land.
Last of all come tcgen05's MMAs.
"""

import itertools
from collections import deque

import numpy as np

from .errors import DeadlockError, KernelError
from .machine import Cluster, Delay, Launch, Wait, Warp, places
from .memory import GlobalMemory
from .program import Program
from .tensor_memory import NEIGHBOURS

MAX_SHARED_BYTES = 227 * 1024
MAX_CLUSTER_CTAS = 16
MAX_GRID = 2**31 - 1, 65535, 65535


def run_launch(program: Program, launch: Launch) -> None:
    clusters, left_over = np.divmod(launch.grid, launch.cluster)
    is_legal = (
        not left_over.any()
        and all(0 < size <= most for size, most in zip(launch.grid, MAX_GRID, strict=True))
        and np.prod(launch.cluster) <= MAX_CLUSTER_CTAS
        and launch.shared_bytes <= MAX_SHARED_BYTES
    )
    if not is_legal:
        raise KernelError(f"an illegal launch: {launch._replace(parameters=...)}")
    memory = GlobalMemory()
    with np.errstate(all="ignore"):
        for place, neighbour in zip(places(tuple(clusters)), itertools.cycle(NEIGHBOURS)):
            ClusterRun(program, Cluster(launch, place, memory, neighbour)).finish()


class ClusterRun:
    def __init__(self, program: Program, cluster: Cluster):
        self.program, self.cluster = program, cluster
        self.coroutines = {warp: program.run(warp) for warp in cluster.warps}
        self.waiting: dict[Warp, Wait] = {}
        self.delayed: deque[tuple[Warp, Delay]] = deque()

    def finish(self) -> None:
        for warp in self.coroutines:
            self._resume(warp)
        loads, commits = self.cluster.loads_in_flight, self.cluster.commits_in_flight
        while self.waiting or self.delayed or loads or commits:
            if woken := [warp for warp, wait in self.waiting.items() if wait.is_over()]:
                for warp in woken:
                    # An mbarrier's phase may have moved on again, in which case the warp missed it.
                    if self.waiting[warp].is_over():
                        del self.waiting[warp]
                        self._resume(warp)
            elif self.delayed:
                self._resume(*self.delayed.popleft())
            elif loads or commits:
                (loads or commits).popleft()()
            else:
                raise DeadlockError("\n".join(["no warp can go on:", *self._waits()]))

    def _resume(self, warp: Warp, delay: Delay | None = None) -> None:
        try:
            if delay:
                delay.finish()
            match next(self.coroutines[warp], None):
                case None:
                    warp.cta.retire(warp)
                case Wait() as wait:
                    self.waiting[warp] = wait
                case delay:
                    self.delayed.append((warp, delay))
        except KernelError as error:
            raise type(error)(f"{error}\n  in {self.program.where(warp)}") from None

    def _waits(self) -> list[str]:
        return [
            f"  {self.program.where(warp)}\n    waits for {self.waiting[warp].subject}"
            for warp in self.cluster.warps
        ]
