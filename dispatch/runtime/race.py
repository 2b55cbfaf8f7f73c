"""Timing several ways to make one call, briefly, in the middle of a running program.

They run on copies of the call's tensors. No CUDA graph is captured and no other stream is waited
for, as either could break what the program's other threads and collectives have under way.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

BUDGET_US = 28_000  # for loading and timing. With planning and storing, a shape takes under 50 ms
ROUNDS = 9
TRAILING = 1.15  # a contender whose best time is this far behind the leader's takes no more turns
# Short calls are timed several at a stretch, each on a copy of its own, so that none finds its
# operands in L2 and the events' own microseconds count for little.
BURST_US, LONGEST_BURST, BURST_BYTES = 100, 8, 2**28
LEAST_FILLER_BYTES = 2**26  # reading so much takes a GPU longer than launching it takes the host
US_PER_PASS, ATTEMPTS = 1000, 5
NEGLIGIBLE = 0.01  # of a turn's time
ADDRESS_BYTES = 256  # no kernel cares about a coarser alignment

Arguments = tuple[Any, ...]
Call = Callable[..., object]

_Event: Any = torch.cuda.Event  # which is untyped


class Clock:
    """Times the GPU alone, on the current stream. Its device must be current."""

    def __init__(self, device: torch.device, estimate_us: float) -> None:
        size = max(2 * torch.cuda.get_device_properties(device).L2_cache_size, LEAST_FILLER_BYTES)
        self._filler = torch.empty(size // 4, dtype=torch.int32, device=device)
        # Over the filler, for each call that the host has to launch meanwhile. A long call is dear
        # to repeat, and so gets a longer lead from the start.
        self._passes = 1 + int(estimate_us / US_PER_PASS)
        torch.cuda.current_stream().synchronize()  # the program's own work is not our cost

    @staticmethod
    def can_time(device: torch.device) -> bool:
        if device.type != "cuda":
            return False
        with torch.cuda.device(device):
            return not torch.cuda.is_current_stream_capturing()

    def now_us(self) -> float:
        return 1e6 * time.perf_counter()

    def measure(self, call: Call, burst: Sequence[Arguments]) -> float:
        """Microseconds for each call. Reading the filler empties L2 and lets the host get ahead."""
        for attempt in range(ATTEMPTS):
            start, end = _Event(enable_timing=True), _Event(enable_timing=True)
            for _ in range(self._passes * (len(burst) + 1)):
                self._filler.amax()
            began_us = self.now_us()
            start.record()
            for arguments in burst:
                call(*arguments)
            end.record()
            has_waited, host_us = start.query(), self.now_us() - began_us
            end.synchronize()
            gpu_us: float = 1000 * start.elapsed_time(end)
            if not has_waited or host_us < NEGLIGIBLE * gpu_us:
                return gpu_us / len(burst)
            if attempt:  # a first call is slow to launch for reasons of its own
                self._passes *= 2
        raise RuntimeError("the host could not launch its kernels as fast as the GPU ran them")


def race(
    calls: Sequence[Call], arguments: Arguments, estimate_us: float, clock: Clock, budget_us: float
) -> list[float | None]:
    """Each call's median microseconds, or None if there was no time for it.

    The first two are timed whatever that takes.
    """
    deadline_us = clock.now_us() + budget_us
    burst = _copies(arguments, min(int(BURST_US / estimate_us), LONGEST_BURST))
    times: list[list[float]] = [[] for _ in calls]

    def take_turns(indices: Sequence[int]) -> float:
        """Returns the mean length of a turn."""
        began_us = clock.now_us()
        for index in indices:
            times[index].append(clock.measure(calls[index], burst))
        return (clock.now_us() - began_us) / len(indices)

    turn_us = take_turns(range(len(calls))[:2])
    for index in range(2, len(calls)):
        if clock.now_us() + turn_us <= deadline_us:
            turn_us = take_turns([index])
    for first in range(1, ROUNDS):
        leading_us = min(statistics.median(own) for own in times if own)
        # One turn may have been disturbed, so it rules out only those that are far behind.
        most_us = leading_us * (TRAILING if first > 1 else TRAILING**3)
        racing = [index for index, own in enumerate(times) if own and min(own) <= most_us]
        if len(racing) == 1 or clock.now_us() + len(racing) * turn_us > deadline_us:
            break
        first %= len(racing)
        turn_us = take_turns(racing[first:] + racing[:first])
    return [statistics.median(own) if own else None for own in times]


def _copies(arguments: Arguments, most: int) -> list[Arguments]:
    """At least one. Tensors that are the same memory, as `out` and an addend may be, stay so."""
    memory: dict[object, Tensor] = {}
    copies = [_copied(arguments, memory)]
    size = sum(block.nbytes for block in memory.values())
    return copies + [_copied(arguments, {}) for _ in range(1, min(most, BURST_BYTES // size))]


def _copied(value: Any, memory: dict[object, Tensor]) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(_copied(x, memory) for x in value)
    if not isinstance(value, Tensor):
        raise TypeError(f"a {type(value).__name__} may hold tensors that would not be copied")
    steps = zip(value.shape, value.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if value.numel() else 0
    if (key := (value.data_ptr(), span, value.dtype)) not in memory:
        offset = value.data_ptr() % ADDRESS_BYTES // value.itemsize
        memory[key] = value.new_empty(offset + span)[offset:].copy_(value.as_strided((span,), (1,)))
    return memory[key].as_strided(value.shape, value.stride())
