"""Time per call, free of a warm L2 cache and of drifting clocks: on the GPU alone, or eager."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.planning.shape import Shape
from . import samples
from .samples import Operands

GRAPH_US = 2000
ROTATION_BYTES = 150e6  # three times an H100's L2 cache
MAX_INPUT_SETS = 1024  # reached only by shapes so small that launching them is all of their time
ROUNDS = 9
PAUSE_S = 0.005  # without one, long calls meet the power limit, and its clock sets their times

Result = Tensor | tuple[Tensor, Tensor]  # the second is the slopes or the row sums
Call = Callable[..., Result]  # from a shape's `Operands` to a new result


class Schedule(NamedTuple):
    rounds: int = ROUNDS
    turn_us: float = 0  # replay each graph for this long at a stretch; 0 replays it once
    pause_s: float = PAUSE_S  # the GPU rests before each turn, so none inherits another's load


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int
    estimate_us: float  # of one replay
    sets: Sequence[Operands] = ()  # the graph holds only their addresses


def input_sets(shape: Shape, device: torch.device, most: int = MAX_INPUT_SETS) -> list[Operands]:
    count = min(int(ROTATION_BYTES // shape.input_bytes) + 1, most)
    return [samples.operands(shape, device) for _ in range(count)]


def record(
    call: Call,
    sets: Sequence[Operands],
    beside: Recording | None = None,
    graph_us: float = GRAPH_US,
) -> Recording:
    """A CUDA graph of about 2 ms that goes through all the sets a whole number of times.

    Graphs that are recorded beside one another write their results to the same memory.
    """
    graph = _capture(call, sets, beside.graph.pool() if beside else None)
    graph.replay()  # the first replay also uploads the graph
    pass_us = _elapsed_us(*_enqueue(graph, 1))
    passes = max(round(graph_us / pass_us), 1)
    if passes > 1:
        graph = _capture(call, list(sets) * passes, graph.pool())
    return Recording(graph, len(sets) * passes, pass_us * passes, sets)


def race(recordings: Sequence[Recording], schedule: Schedule) -> list[float]:
    """Each recording's median microseconds per call, over interleaved rounds in rotating order."""
    replays = [max(round(schedule.turn_us / r.estimate_us), 1) for r in recordings]
    turns: list[list[tuple[Any, Any]]] = [[] for _ in recordings]
    for index in _turns(len(recordings), schedule):
        turns[index].append(_enqueue(recordings[index].graph, replays[index]))
    return [
        statistics.median(_elapsed_us(*turn) for turn in own[1:]) / (count * recording.calls)
        for own, count, recording in zip(turns, replays, recordings, strict=True)
    ]


def race_eagerly(
    entries: Sequence[tuple[Call, Sequence[Operands]]], schedule: Schedule
) -> list[float]:
    """As `race`, but by the wall clock over calls from Python, so that host time counts too."""
    turns = []
    for call, sets in entries:
        call(*sets[0])  # it plans, and loads its kernel
        passes = max(round(GRAPH_US / _wall_us(call, sets)), 1)
        turns.append((call, list(sets) * passes))
    times: list[list[float]] = [[] for _ in entries]
    for index in _turns(len(entries), schedule):
        call, sets = turns[index]
        times[index].append(_wall_us(call, sets) / len(sets))
    return [statistics.median(own[1:]) for own in times]


def _turns(count: int, schedule: Schedule) -> Iterator[int]:
    """Whose turn it is, once the GPU has rested. Round 0 only warms up."""
    for first in range(schedule.rounds + 1):
        for place in range(count):
            if first and schedule.pause_s:
                _rest(schedule.pause_s)
            yield (first + place) % count


def _rest(seconds: float) -> None:
    torch.cuda.synchronize()
    time.sleep(seconds)


def _wall_us(call: Call, sets: Sequence[Operands]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for operands in sets:
        call(*operands)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


def _capture(call: Call, sets: Sequence[Operands], pool: Any) -> torch.cuda.CUDAGraph:
    """As `torch.cuda.graph`, which would also empty the allocator's cache every time."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(*sets[0])  # cuBLAS sets up a workspace for each stream on first use
        stream.synchronize()
        graph.capture_begin(pool=pool)
        try:
            for operands in sets:
                call(*operands)
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _enqueue(graph: torch.cuda.CUDAGraph, replays: int) -> tuple[Any, Any]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    return start, end


def _elapsed_us(start: Any, end: Any) -> float:
    end.synchronize()
    return float(1000 * start.elapsed_time(end))
