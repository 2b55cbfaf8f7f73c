"""Finding the fastest plan of a shape by timing its likeliest candidates."""

import functools
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from ...dispatch.backends.registry import REGISTRY
from ...dispatch.planning import planner, torch_kernels, tuning, winners
from ...dispatch.planning.request import Request
from ...dispatch.planning.shape import Shape
from ...dispatch.problem.arch import require_runnable
from ...dispatch.problem.plan import Plan
from ...dispatch.problem.validation import UnusableError
from ...dispatch.runtime import executor
from ...dispatch.runtime.gemm import forget_plans
from .contest import Contender, Outcome, compare, repack_for
from .equivalents import AS_GIVEN
from .planning import call_of, request_for
from .samples import Arguments
from .timing import Result

CANDIDATES = 24


def shortlist(shape: Shape, device: torch.device, limit: int = CANDIDATES) -> list[Plan]:
    """The untuned plan, and then the others that the cost model thinks best."""
    request = request_for(shape, device)
    problem, arch, options = request.problem, request.arch(), request.options
    assert arch is not None
    require_runnable(arch)
    return planner.shortlist(problem, arch, options, limit)


def tune(shape: Shape, plans: Sequence[Plan], device: torch.device) -> list[Outcome]:
    """Time torch and the plans, store the fastest that is right, and return every outcome."""
    request = request_for(shape, device)
    outcomes = compare(shape, [contender(plan, shape, request) for plan in plans], device)
    if best := winner(request, outcomes):
        arch = request.arch()
        assert arch is not None
        described = [winners.TORCH, *map(winners.describe, plans)][outcomes.index(best)]
        entry = {"winner": described, "us": best.us, "torch_us": outcomes[0].us}
        # A listed shape may be one of several spellings, and calls look up only their own.
        tuning.store(arch, {Shape.of(request.problem): entry})
        forget_plans()
    return outcomes


def winner(request: Request, outcomes: Sequence[Outcome]) -> Outcome | None:
    """torch wins only by being faster on the call as given, and not because our plans failed."""
    ours = [outcome for outcome in outcomes[1:] if outcome.us]
    arch = request.arch()
    rivals = outcomes[:1] if arch and torch_kernels.may_win(request.problem, arch) else ()
    torchs = [outcome for outcome in rivals if outcome.us and outcome.kernel == AS_GIVEN]
    return min(torchs + ours, key=attrgetter("us")) if ours else None


def contender(plan: Plan, shape: Shape, request: Request) -> Contender:
    """One given plan for `request`, which is that of `request_for(shape, device)`."""

    @functools.cache
    def bound() -> executor.Execute:
        if not REGISTRY[plan.kernel].admit(plan, request.device.index):
            raise UnusableError("it did not pass its self-check")
        return executor.bind(plan, request.outputs, request.device)

    def call(*operands: Tensor) -> Result:
        _, tensors, out = call_of(shape, Arguments(*operands))
        first, *extra = bound()(tensors, (), None if out is None else (out,))
        return (first, extra[0]) if extra else first

    return Contender(plan.backend, plan.label, call, repack_for(shape))
