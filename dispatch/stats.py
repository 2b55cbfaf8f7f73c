"""Counts of what this process has run and compiled."""

import threading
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
    """Exact across threads without a lock on the way up: each thread adds to its own entry."""

    def __init__(self) -> None:
        self._by_thread: dict[int, float] = {}

    def add(self, amount: float = 1) -> None:
        thread = threading.get_ident()
        self._by_thread[thread] = self._by_thread.get(thread, 0) + amount

    @property
    def amount(self) -> float:
        return sum(list(self._by_thread.values()))

    @property
    def total(self) -> int:
        return round(self.amount)


CALLS = {backend: Counter() for backend in BACKENDS}
COMPILES, COMPILE_WAIT_S, STAND_IN_CALLS = Counter(), Counter(), Counter()


def stats() -> Stats:
    """How many GEMMs each back end has run in this process, and what compiling has cost it."""
    calls = {backend: counter.total for backend, counter in CALLS.items()}
    return Stats(calls, COMPILES.total, float(COMPILE_WAIT_S.amount), STAND_IN_CALLS.total)
