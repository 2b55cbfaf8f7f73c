"""Running each peer's call once before it is timed. That compiles it, and finds its crashes."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from hybrid.cli.harness import samples
from hybrid.cli.harness.contest import Contender
from hybrid.cli.harness.planning import precision_of
from hybrid.dispatch.health import summary
from hybrid.dispatch.planning.shape import Shape

from .peers import INDUCTOR, PEERS
from .worker import Worker

LIMIT_S = 240
MOST_WORKERS = 32  # each holds torch and a compiler, which is about a gigabyte


class Rehearsal(NamedTuple):
    shape: Shape
    contender: Contender
    fault: str | None = None


def rehearse(
    names: Sequence[str], shapes: Sequence[Shape], device: torch.device
) -> list[Rehearsal]:
    """Each contender of the named peers, on all cores."""
    planned = [Rehearsal(s, c) for n in names for s in shapes for c in PEERS[n].contenders(s)]
    count = min(len(planned), len(os.sched_getaffinity(0)), MOST_WORKERS)
    queue = iter(_in_turn(planned))

    def serve(_thread: int) -> None:
        with Worker(device, LIMIT_S) as worker:
            for index in queue:
                shape, contender, _ = planned[index]
                try:
                    fault = worker.run(_run_once, shape, contender, device)
                except RuntimeError as error:
                    fault = summary(error)
                if fault:
                    planned[index] = Rehearsal(shape, contender, fault)
                    worker.recover()

    with ThreadPoolExecutor(MOST_WORKERS) as threads:
        list(threads.map(serve, range(count)))
    return planned


def _in_turn(planned: Sequence[Rehearsal]) -> list[int]:
    """A repeat of a kernel goes late, as its worker would only wait for the first one's compile."""
    seen: Counter[object] = Counter()

    def turn(index: int) -> int:
        shape, contender, _ = planned[index]
        kernel = contender.kernel, shape.dtype, shape.layout, shape.batch > 1, shape.work
        seen[kernel] += 1
        return 0 if contender.name == INDUCTOR else seen[kernel]  # autotuning takes the longest

    return sorted(range(len(planned)), key=turn)


def _run_once(shape: Shape, contender: Contender, device: torch.device) -> str | None:
    """The fault, as text. A compiler's exception may not survive pickling."""
    try:
        with precision_of(shape):  # as in the timing, since torch's cache is keyed by it
            contender.call(*contender.own(samples.operands(shape, device)))
        if device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except Exception as error:
        return summary(error)
    return None
