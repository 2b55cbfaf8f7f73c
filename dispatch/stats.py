"""Counts of what this process has run and compiled."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

BACKENDS = ("cute", "triton", "torch")


@dataclass(frozen=True)
class Stats:
    """A snapshot. `calls` counts GEMMs by the back end that ran them."""

    calls: dict[str, int]
    compiles: int
    compile_wait_s: float  # summed over the threads that waited
    stand_in_calls: int  # those of `calls` that ran while their own kernels compiled


class Counter:
    """Exact across threads without a lock, since `next` of a C iterator is atomic."""

    def __init__(self) -> None:
        self._ticks, self._reads = itertools.count(), itertools.count()
        self.add: Callable[[], object] = self._ticks.__next__
        self.subtract: Callable[[], object] = self._reads.__next__
        self._totals = map(operator.sub, self._ticks, self._reads)  # a read takes a tick too

    @property
    def total(self) -> int:
        total: int = next(self._totals)
        return total


CALLS = {backend: Counter() for backend in BACKENDS}
COMPILES, STAND_IN_CALLS = Counter(), Counter()
COMPILE_WAITS_S: list[float] = []


def stats() -> Stats:
    """How many GEMMs each back end has run in this process, and what compiling has cost it."""
    calls = {backend: counter.total for backend, counter in CALLS.items()}
    return Stats(calls, COMPILES.total, sum(COMPILE_WAITS_S, 0.0), STAND_IN_CALLS.total)
