"""Several ways to compute one shape: each is checked, and those that are right are timed."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.gemm import gemm
from ..dispatch.health import summary
from ..dispatch.options import Options, using
from ..dispatch.shape import Operands, Shape
from ..dispatch.validation import UnusableError
from . import timing
from .planning import plans_for, precision_of
from .reference import Reference
from .timing import Call, Schedule


class Contender(NamedTuple):
    name: str
    kernel: str
    call: Call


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


def torchs(shape: Shape) -> Contender:
    """torch's fastest equivalent: one fused call."""
    plain: Callable[..., Tensor] = torch.bmm if shape.batch > 1 else torch.mm
    with_bias: Callable[..., Tensor] = torch.baddbmm if shape.batch > 1 else torch.addmm
    widening = {"out_dtype": shape.result_type} if shape.out_dtype else {}

    def call(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return plain(a, b, **widening)
        # Some releases do not broadcast the bias when given `out_dtype`.
        return with_bias(bias.expand(*a.shape[:-1], -1) if widening else bias, a, b, **widening)

    return Contender("torch", "torch", call)


def ours(name: str, shape: Shape, device: torch.device, options: Options) -> Contender:
    """The dispatcher, with its repairs and reductions, as a call under `options` reaches it."""

    def call(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        with using(options):
            result = gemm(a, b, bias, out_dtype=shape.result_type)
        if result is None:
            raise LeftToTorchError("it went to torch")
        return result

    # The first call may drop a back end, and with it the plan that would have been named.
    with precision_of(shape), contextlib.suppress(Exception):
        call(*shape.tensors(device))
    plan = next(plans_for([shape], device, [options]), None)
    return Contender(name, plan.label if plan else "", call)


def reference_for(shape: Shape, operands: Operands) -> Reference:
    result = torchs(shape).call(*operands)
    reference = Reference(shape, operands, result)
    _spoil(result)
    return reference


def verify(contender: Contender, operands: Operands, reference: Reference) -> Outcome:
    outcome = Outcome(contender.name, contender.kernel)
    try:
        result = contender.call(*operands)
        outcome.error, outcome.fault = reference.judge(result)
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
    contenders = [torchs(shape), *contenders]
    sets = timing.input_sets(shape, device)
    with precision_of(shape):
        reference = reference_for(shape, sets[0])
        outcomes = [verify(contender, sets[0], reference) for contender in contenders]
        del reference
        # torch sets the standard, so it is timed whatever its own rounding is like.
        outcomes[0].fault = None
        recordings = [timing.record(contenders[0].call, sets)]
        timed = outcomes[:1]
        for contender, outcome in zip(contenders[1:], outcomes[1:], strict=True):
            if outcome.fault is None:
                try:
                    recordings.append(timing.record(contender.call, sets, recordings[0]))
                    timed.append(outcome)
                except Exception as error:
                    outcome.fault = summary(error)
    for outcome, us in zip(timed, timing.race(recordings, schedule), strict=True):
        outcome.us = round(us, 3)
    return outcomes


def _spoil(result: Tensor) -> None:
    """The next contender reuses this memory, where a right answer would hide its omissions."""
    result.fill_(torch.nan)
