"""Several ways to compute one shape: each is checked, and those that are right are timed."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch.health import summary
from ...dispatch.planning.shape import Shape
from ...dispatch.problem.options import Options, using
from ...dispatch.problem.validation import UnusableError
from ...dispatch.runtime.gemm import run
from ...dispatch.stats import CALLS
from . import samples, timing
from .equivalents import AS_GIVEN, Equivalent, equivalents
from .planning import call_of, plans_for, precision_of
from .public import public_call
from .reference import Reference, tensors_in
from .samples import Arguments, Operands
from .timing import Call, Recording, Result, Schedule


class Contender(NamedTuple):
    name: str
    kernel: str
    call: Call
    repack: Callable[..., Operands] | None = None  # makes its own operands, outside the timing
    is_yardstick: bool = False  # it does only a part of the work, so its result is not judged
    roundings: int = 1  # how often it may round, for each time that torch's fastest does

    def own(self, operands: Operands) -> Operands:
        return self.repack(*operands) if self.repack else operands


@dataclass
class Outcome:
    """`fault` says why there is no time. It is `declined` if the shape is not the contender's."""

    name: str
    kernel: str
    us: float | None = None
    error: float | None = None
    fault: str | None = None
    declined: bool = False

    @property
    def failed(self) -> bool:
        return self.fault is not None and not self.declined

    def speedup_over(self, other: "Outcome") -> float | None:
        return other.us / self.us if other.us and self.us else None


class LeftToTorchError(UnusableError):
    """The dispatcher gave the call to torch, so its time is not ours."""


class Baseline(NamedTuple):
    """torch's part in a contest."""

    reference: Reference
    outcome: Outcome
    calls: list[Call]


class Timings(NamedTuple):
    torchs: Outcome
    ours: Outcome
    eager_us: tuple[float, float] | None  # torch's and ours, with host time


def ours(name: str, shape: Shape, device: torch.device, options: Options) -> Contender:
    """The dispatcher, with its repacks and reductions, as a call under `options` reaches it."""
    options = _waiting(options)

    def call(*operands: Tensor) -> Result:
        before = CALLS["torch"].total
        with using(options):
            out, extra = _dispatch(shape, Arguments(*operands))
        if out is None or CALLS["torch"].total > before:
            raise LeftToTorchError("it went to torch")
        return out if extra is None else (out, extra)

    # The first call may drop a back end, and with it the plan that would have been named.
    with precision_of(shape), contextlib.suppress(Exception):
        call(*samples.operands(shape, device))
    plan = next(plans_for([shape], device, [options]), None)
    return Contender(name, plan.label if plan else "", call, repack_for(shape))


def repack_for(shape: Shape) -> Callable[..., Operands] | None:
    """A call that accumulates needs an `out` of its own."""

    def with_own_out(*operands: Tensor) -> Operands:
        given = Arguments(*operands)
        return given._replace(residual=given.residual.clone())

    return with_own_out if shape.work.accumulate else None


def baseline_for(shape: Shape, operands: Operands) -> Baseline:
    """By the first of torch's equivalents that runs. With none, the reference stands alone."""
    found, result = Equivalent(AS_GIVEN, []), None
    fault: str | None = "it has no such call"
    for equivalent in equivalents(shape, operands[0].device):
        try:
            found, result, fault = equivalent, equivalent.calls[0](*operands), None
            break
        except (RuntimeError, ValueError) as error:
            if not (shape.is_grouped or shape.operand_type.itemsize == 1):
                raise
            fault = summary(error)
    reference = Reference(shape, operands, result)
    if result is None:
        return Baseline(reference, Outcome("torch", found.label, fault=fault, declined=True), [])
    _spoil(result)
    # torch sets the standard, so it is timed whatever its own rounding is like.
    outcome = Outcome("torch", found.label, error=reference.torchs_error)
    return Baseline(reference, outcome, found.calls)


def reference_for(shape: Shape, operands: Operands) -> Reference:
    return baseline_for(shape, operands).reference


def verify(contender: Contender, operands: Operands, reference: Reference) -> Outcome:
    outcome = Outcome(contender.name, contender.kernel)
    try:
        result = contender.call(*contender.own(operands))
        if not contender.is_yardstick:
            outcome.error, outcome.fault = reference.judge(result, contender.roundings)
        _spoil(result)
    except UnusableError as error:
        outcome.fault, outcome.declined = str(error), True
    except Exception as error:
        outcome.fault = summary(error)
    return outcome


def compare(
    shape: Shape,
    contenders: Sequence[Contender],
    device: torch.device,
    schedule: Schedule = Schedule(),  # noqa: B008 (immutable)
) -> list[Outcome]:
    """torch's outcome, then each contender's, from the same inputs in the same rounds."""
    torch.cuda.empty_cache()  # the memory of earlier graphs is returned no other way
    sets = timing.input_sets(shape, device)
    with precision_of(shape):
        reference, torchs, calls = baseline_for(shape, sets[0])
        outcomes = [verify(contender, sets[0], reference) for contender in contenders]
        del reference
        entries = [(Contender("torch", "", call), torchs) for call in calls]
        entries += zip(contenders, outcomes, strict=True)
        recordings: list[Recording] = []
        timed = []
        for contender, outcome in entries:
            if outcome.fault is None:
                try:
                    own_sets = [contender.own(operands) for operands in sets]
                    beside = next(iter(recordings), None)
                    recordings.append(timing.record(contender.call, own_sets, beside))
                    timed.append(outcome)
                except Exception as error:
                    outcome.fault = summary(error)
    for outcome, us in zip(timed, timing.race(recordings, schedule), strict=True):
        outcome.us = round(min(us, outcome.us or us), 3)  # torch's fastest way counts
    return [torchs, *outcomes]


def beside_torch(shape: Shape, device: torch.device, options: Options) -> Timings:
    torchs, own = compare(shape, [ours("hybrid", shape, device, options)], device)
    both_ran = torchs.us and own.us
    eager_us = _compare_eagerly(shape, torchs.kernel, device, options) if both_ran else None
    return Timings(torchs, own, eager_us)


def _compare_eagerly(
    shape: Shape, baseline: str, device: torch.device, options: Options
) -> tuple[float, float] | None:
    """None if no public function makes this call. `baseline` names torch's equivalent."""
    if (public := public_call(shape)) is None:
        return None
    torchs = next(way.calls for way in equivalents(shape, device) if way.label == baseline)
    sets = timing.input_sets(shape, device)
    entries = [(call, sets) for call in torchs]
    entries.append((public.call, [public.arguments(Arguments(*given)) for given in sets]))
    with precision_of(shape), using(_waiting(options)):
        *torch_us, our_us = timing.race_eagerly(entries, Schedule())
    return min(torch_us), our_us


def _waiting(options: Options) -> Options:
    """The plan's own kernel is the one to judge, and not one that stands in while it compiles."""
    return options._replace(compile="wait")


def _dispatch(shape: Shape, given: Arguments) -> tuple[Tensor | None, Tensor | None]:
    """The result, and the derivative or the row sums."""
    call, tensors, out = call_of(shape, given)
    result, extra, *_ = *(run(call, tensors, (), out) or ()), None, None
    return result, extra


def _spoil(result: Result) -> None:
    """The next contender reuses this memory, where a right answer would hide its omissions."""
    for tensor in tensors_in(result):
        tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min)
