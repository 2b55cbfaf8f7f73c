"""Autotuning: counting a shape's calls, and timing its candidates once a program keeps using it."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import health
from ..backends.registry import REGISTRY
from ..compiler import pool
from ..compiler.job import Job, Priority
from ..internals import disable_autocast
from ..planning import tuning
from ..planning.autotuning import Subject, nearby
from ..planning.request import Request
from ..planning.torch_kernels import kernel_for
from ..planning.winners import Winner
from ..problem.arch import require_runnable
from ..problem.plan import Plan
from ..stats import CALLS
from . import binding, executor, race
from .binding import Run
from .executor import Tensors
from .kernels import kernels_of
from .loading import load, unloaded
from .torch_product import torch_product

USES = 32  # of nearby shapes, after which they are worth their candidates' compiles
COUNTED_SHAPES = 4096
# Loading a kernel takes several milliseconds. After this much of the budget, no more are loaded.
LOADING_US, FEWEST_CONTENDERS = race.BUDGET_US / 2, 3
SHORTEST_RACE_US = race.BUDGET_US / 4

_timing = threading.Lock()  # two races at once would time each other


@dataclass
class _Trial:
    """What the calls of nearby shapes have in common."""

    uses: int = 0
    entrants: list[Winner] | None = None
    jobs: Sequence[Job] = ()
    verdicts: int = 0  # after each, the calls plan again
    timed: set[int] = field(default_factory=set)  # values of M, none of which is timed twice
    is_abandoned: bool = False


def prepare(request: Request, plan: Plan | None = None) -> Run:
    """As `binding.prepare`. Only a call that autotuning has yet to time is any different."""
    run = binding.prepare(request, plan)
    if not request.options.autotune or (arch := request.arch()) is None:
        return run
    subject = request.subject(arch)
    if not subject.is_tunable or request.tuned_plan(arch):
        return run
    trial = _trial_of((tuning.gpu_model(arch), subject.key, nearby(subject.shape.m)))
    if trial.is_abandoned or subject.shape.m in trial.timed:
        return run
    return _Watch(request, subject, trial, run).run


@functools.lru_cache(COUNTED_SHAPES)
def _trial_of(_key: Hashable) -> _Trial:
    return _Trial()


class _Watch:
    """Serves a request by its untuned plan until there is a verdict, and then leaves its path."""

    def __init__(self, request: Request, subject: Subject, trial: _Trial, untuned: Run) -> None:
        self._request, self._subject, self._trial = request, subject, trial
        self._untuned, self._verdicts = untuned, trial.verdicts
        self.run = functools.partial(self._serve)  # which can be pointed elsewhere

    def _serve(self, *arguments: Any) -> Tensors | None:
        trial = self._trial
        trial.uses += trial.verdicts == self._verdicts
        if self._is_due() and _timing.acquire(blocking=False):
            try:
                self._advance(arguments)
            finally:
                _timing.release()
        if trial.verdicts == self._verdicts:
            return self._untuned(*arguments)
        run = prepare(self._request)
        self.run.__setstate__((run, (), None, None))  # type: ignore[attr-defined]
        return run(*arguments)

    def _is_due(self) -> bool:
        trial = self._trial
        is_ready = trial.uses >= USES and _are_ready(trial.jobs)
        return is_ready and race.Clock.can_time(self._request.device)

    def _advance(self, arguments: race.Arguments) -> None:
        """Start the compiles or, if they are done, reach a verdict. The call never fails for it."""
        trial, subject = self._trial, self._subject
        if trial.verdicts != self._verdicts:
            return
        try:
            require_runnable(subject.arch)
            if trial.entrants is None:
                trial.entrants = subject.entrants()
            plans = subject.contenders(trial.entrants) if trial.entrants else []
            if len(plans) > 1:
                missing = unloaded(kernels_of(plans), self._request.device)
                trial.jobs = [pool.start(kernel, Priority.SPECULATIVE) for kernel in missing]
                if not (subject.options.compile == "wait" or _are_ready(trial.jobs)):
                    return
                pool.wait(trial.jobs)
                subject.keep(_timed(self._request, plans, arguments))
            trial.is_abandoned = len(plans) <= 1
        except (RuntimeError, ValueError) as error:  # most often, there is no memory for the copies
            trial.is_abandoned = True
            if health.is_first_mention(("autotuning", type(error).__name__)):
                message = f"hybrid could not autotune {subject.shape} ({health.summary(error)})"
                warnings.warn(message, tuning.TuningWarning, stacklevel=2)
        trial.timed.add(subject.shape.m)
        trial.uses, trial.entrants, trial.jobs = 0, None, ()
        trial.verdicts += 1


def _are_ready(jobs: Sequence[Job]) -> bool:
    return all(job.is_done or job.is_stranded for job in jobs)


def _timed(
    request: Request, plans: Sequence[Plan], arguments: race.Arguments
) -> list[tuple[Plan, float]]:
    """Those that could be built and that there was time for, with their microseconds."""
    device, is_cuda = request.device, request.device.type == "cuda"
    calls: list[tuple[Plan, race.Call]] = []
    with torch.cuda.device(device if is_cuda else -1), torch.no_grad(), disable_autocast():
        estimate_us = plans[0].estimate_us or race.BURST_US
        clock = race.Clock(device, estimate_us)
        began_us = clock.now_us()
        for plan in plans:
            if len(calls) >= FEWEST_CONTENDERS and clock.now_us() - began_us > LOADING_US:
                break
            with contextlib.suppress(health.BuildError):  # one tiling's failure drops no back end
                if call := _bound(request, plan):
                    calls.append((plan, call))
        if not any(plan.backend != "torch" for plan, _ in calls):
            raise RuntimeError("none of its kernels could be built")
        left_us = max(race.BUDGET_US - (clock.now_us() - began_us), SHORTEST_RACE_US)
        times = race.race([call for _, call in calls], arguments, estimate_us, clock, left_us)
    return [(plan, us) for (plan, _), us in zip(calls, times, strict=True) if us is not None]


def _bound(request: Request, plan: Plan) -> race.Call | None:
    if plan.backend == "torch":
        assert plan.arch is not None
        return torch_product(plan.problem, kernel_for(plan.problem, plan.arch))
    if not (request.options.backend or REGISTRY[plan.kernel].admit(plan, request.device.index)):
        return None
    load(kernels_of([plan]), request.device)
    execute, counter = executor.bind(plan, request.outputs, request.device), CALLS[plan.backend]

    def uncounted(*arguments: Any) -> None:
        execute(*arguments)
        counter.subtract()

    return uncounted
