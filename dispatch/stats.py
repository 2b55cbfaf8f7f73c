"""Counts of what this process has run and compiled."""

import threading
from dataclasses import dataclass

BACKENDS = ("cute", "triton", "torch")


@dataclass(frozen=True)
class Stats:
    """A snapshot. `calls` counts GEMMs by the back end that ran them."""

    calls: dict[str, int]
    compiles: int


class Counter:
    """Exact across threads without a lock on the way up: each thread adds to its own entry."""

    def __init__(self) -> None:
        self._by_thread: dict[int, int] = {}

    def add(self) -> None:
        thread = threading.get_ident()
        self._by_thread[thread] = self._by_thread.get(thread, 0) + 1

    @property
    def total(self) -> int:
        return sum(list(self._by_thread.values()))


CALLS = {backend: Counter() for backend in BACKENDS}
COMPILES = Counter()


def stats() -> Stats:
    """How many GEMMs each back end has run in this process, and how many kernels it compiled."""
    return Stats({backend: counter.total for backend, counter in CALLS.items()}, COMPILES.total)
