"""Several ways to compute one shape: each is checked, and those that are right are timed."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.gemm import fused_gemm, gemm
from ..dispatch.health import summary
from ..dispatch.options import Options, using
from ..dispatch.shape import Operands, Shape
from ..dispatch.validation import UnusableError
from . import timing, unfused
from .planning import plans_for, precision_of
from .reference import Reference, tensors_in
from .timing import Call, Result, Schedule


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


def ours(name: str, shape: Shape, device: torch.device, options: Options) -> Contender:
    """The dispatcher, with its repairs and reductions, as a call under `options` reaches it."""

    fusion, dtype = shape.work.fusion, shape.result_type

    def call(a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Result:
        with using(options):
            if shape.op:
                out, extra = fused_gemm(a, b, fusion, bias, residual, dtype) or (None, None)
            else:
                out, extra = gemm(a, b, bias, out_dtype=dtype), None
        if out is None:
            raise LeftToTorchError("it went to torch")
        return out if extra is None else (out, extra)

    # The first call may drop a back end, and with it the plan that would have been named.
    with precision_of(shape), contextlib.suppress(Exception):
        call(*shape.tensors(device))
    plan = next(plans_for([shape], device, [options]), None)
    return Contender(name, plan.label if plan else "", call)


def reference_for(shape: Shape, operands: Operands) -> Reference:
    result = unfused.ways(shape, operands[0].device)[0](*operands)
    reference = Reference(shape, operands, result)
    _spoil(result)
    return reference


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
        reference = reference_for(shape, sets[0])
        outcomes = [verify(contender, sets[0], reference) for contender in contenders]
        # torch sets the standard, so it is timed whatever its own rounding is like.
        torchs = Outcome("torch", "torch", error=reference.torchs_error)
        del reference
        first, *others = unfused.ways(shape, device)
        recordings = [timing.record(first, sets)]
        recordings += (timing.record(call, sets, recordings[0]) for call in others)
        timed = [torchs] * len(recordings)
        for contender, outcome in zip(contenders, outcomes, strict=True):
            if outcome.fault is None:
                try:
                    own_sets = [contender.own(operands) for operands in sets]
                    recordings.append(timing.record(contender.call, own_sets, recordings[0]))
                    timed.append(outcome)
                except Exception as error:
                    outcome.fault = summary(error)
    for outcome, us in zip(timed, timing.race(recordings, schedule), strict=True):
        outcome.us = round(min(us, outcome.us or us), 3)  # torch's fastest way counts
    return [torchs, *outcomes]


def _spoil(result: Result) -> None:
    """The next contender reuses this memory, where a right answer would hide its omissions."""
    for tensor in tensors_in(result):
        tensor.fill_(torch.nan)
