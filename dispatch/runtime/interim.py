"""What a call does while its plan's kernels compile."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler import pool
from ..compiler.job import Job, Priority
from ..health import BuildError
from ..planning.request import Request
from ..problem.plan import Plan
from ..stats import STAND_IN_CALLS
from .executor import Tensors
from .kernels import kernels_of
from .loading import load, unloaded
from .stand_ins import general_kernels, stand_ins

Run = Callable[..., Tensors | None]

# A call that must wait anyway stays this long for its relatives, so that later calls need not.
FIRST_WAIT_S = 6.0

_relatives: dict[Hashable, list[Job]] = {}


@dataclass
class _StandIn:
    plan: Plan
    jobs: list[Job]
    run: Run | None = None


class Interim:
    """Serves a request by a stand-in, by torch or after a wait, and then steps out of its path.

    Kernels are loaded only here, by the calling thread and before it launches anything. Loading can
    wait for the GPU's other streams, which a call's first sight may do too.
    """

    def __init__(
        self,
        request: Request,
        plan: Plan,
        jobs: Sequence[Job],
        bind: Callable[[Plan], Run],
        prepare_again: Callable[[], Run],
        by_torch: Run | None,
    ) -> None:
        """`jobs` are those of the plan's kernels, and `bind` takes a plan whose own are done."""
        self._device, self._jobs = request.device, jobs
        self._bind, self._prepare_again, self._by_torch = bind, prepare_again, by_torch
        self._stand_ins: list[_StandIn] = []
        for substitute in stand_ins(plan):
            if not any(_are_done(better.jobs) for better in self._stand_ins):
                self._stand_ins.append(_StandIn(substitute, self._start(substitute)))
        for job in self._stand_ins[-1].jobs:
            job.priority = min(job.priority, Priority.GENERAL)
        self._relatives = _start_relatives(request, self._stand_ins[-1].plan)
        # Callers keep this. Unlike a function it can be pointed elsewhere, and it adds no frame.
        self.run = functools.partial(self._serve)

    def _start(self, plan: Plan) -> list[Job]:
        kernels = unloaded(kernels_of([plan]), self._device)
        return [pool.start(kernel, Priority.FASTEST) for kernel in kernels]

    def _serve(self, *arguments: Any) -> Tensors | None:
        for job in self._jobs:
            job.demand += 1
        # A graph would replay a stand-in for ever.
        while not (self._is_over() or is_capturing(self._device)):
            if (run := self._stand_in()) is not None:
                STAND_IN_CALLS.add()
                return run(*arguments)
            if self._by_torch is not None:
                return self._by_torch(*arguments)
            self._wait()
        pool.wait(self._jobs)
        run = self._prepare_again()  # which finds them compiled, or else drops their back end
        self.run.__setstate__((run, (), None, None))  # type: ignore[attr-defined]
        return run(*arguments)

    def _is_over(self) -> bool:
        """Whether nothing is to be gained by putting off the plan's own kernels."""
        return _are_done(self._jobs) or any(job.is_stranded for job in self._jobs)

    def _stand_in(self) -> Run | None:
        for stand_in in self._stand_ins:
            if stand_in.run is None and _are_done(stand_in.jobs):
                try:
                    stand_in.run = self._bind(stand_in.plan)
                except BuildError:  # the plan's own kernels will show if the back end is at fault
                    stand_in.jobs = list(self._jobs)
            if stand_in.run is not None:
                return stand_in.run
        return None

    def _wait(self) -> None:
        deadline = time.monotonic() + FIRST_WAIT_S
        pool.wait(self._stand_ins[-1].jobs, unless=self._is_over)
        relatives, self._relatives = self._relatives, []
        pool.wait(
            relatives,
            unless=lambda: time.monotonic() > deadline or any(x.is_stranded for x in relatives),
        )
        # The first load of a back end's kernels imports its launcher, which is best done now.
        for job in relatives:
            if job.is_done and not job.has_failed:
                with contextlib.suppress(BuildError):
                    load([job.kernel], self._device)


def _start_relatives(request: Request, general: Plan) -> list[Job]:
    """The general kernels of the same call with other numbers of tokens."""
    assert general.arch is not None
    problem, options = request.problem, request.options
    if problem.is_pointwise:  # its one kernel takes any size
        return []
    key = general.config, general.arch, options, problem.n.bit_length(), problem.k.bit_length()
    if key not in _relatives:
        kernels = unloaded(general_kernels([problem], general.arch, options), request.device)
        _relatives[key] = [pool.start(kernel, Priority.GENERAL) for kernel in kernels]
    return _relatives[key]


def _are_done(jobs: Iterable[Job]) -> bool:
    return all(job.is_done for job in jobs)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
