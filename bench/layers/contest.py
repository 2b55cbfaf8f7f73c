"""Timing several ways to do one piece of work, in interleaved rounds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hybrid
from hybrid.cli.harness import timing
from hybrid.dispatch.health import summary

Step = Callable[[], Sequence[Tensor]]  # it returns its results, and then any gradients
Contenders = dict[str, Callable[[], Step]]  # each makes its step. The baseline is first
COMPARED = 2  # of a step's tensors


class Case(NamedTuple):
    name: str
    contenders: Callable[..., Contenders]  # from the device and the arguments
    arguments: tuple[Any, ...]
    target: str
    in_graph: bool = False  # whether host time is left out
    compares: bool = True  # whether all contenders give the same results


class Outcome(NamedTuple):
    name: str
    ms: float | None = None
    peak_gb: float | None = None  # beyond the inputs
    scratch_gb: float | None = None  # beyond the results and the gradients too
    error: float | None = None  # relative to the first contender that ran
    note: str = ""


def differentiated(function: Callable[[], Tensor], inputs: Sequence[Tensor], *grad: Tensor) -> Step:
    def step() -> Sequence[Tensor]:
        result = function()
        return result.detach(), *torch.autograd.grad(result, inputs, grad or None)

    return step


def run(case: Case, device: torch.device, names: Sequence[str] | None = None) -> list[Outcome]:
    """`names` picks peers. A contender that is not installed, or that fails, says so."""
    torch.manual_seed(0)
    outcomes, steps, reference = {}, {}, None
    with hybrid.options(compile="wait"):
        for turn, (name, make) in enumerate(case.contenders(device, *case.arguments).items()):
            if turn and names is not None and not name.startswith(("hybrid", *names)):
                continue
            try:
                step = make()
                first = [x.float() for x in step()[:COMPARED]]  # this call compiles and tunes
                reference = reference or first
                outcome = _observed(name, step)
            except Exception as error:
                outcomes[name] = Outcome(name, note=summary(error)[:100])
                continue
            found = difference(first, reference) if case.compares else None
            outcomes[name], steps[name] = outcome._replace(error=found), step
        times = _race(list(steps.values()), case.in_graph)
    for name, us in zip(steps, times, strict=True):
        outcomes[name] = outcomes[name]._replace(ms=us / 1000)
    return list(outcomes.values())


def difference(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    pairs = zip(results, references, strict=True)
    return float(torch.stack([(x - y).float().norm() / y.float().norm() for x, y in pairs]).max())


def _observed(name: str, step: Step) -> Outcome:
    torch.cuda.reset_peak_memory_stats()
    resident, handed = torch.cuda.memory_allocated(), hybrid.stats().calls["torch"]
    returned = sum(x.nbytes for x in step())
    peak = torch.cuda.max_memory_allocated() - resident
    handed = hybrid.stats().calls["torch"] - handed
    note = f"{handed} products went to torch" if handed else ""
    return Outcome(name, None, peak / 1e9, (peak - returned) / 1e9, note=note)


def _race(steps: Sequence[Any], in_graph: bool) -> list[float]:
    no_operands: list[Any] = [()]
    if in_graph:
        return timing.race([timing.record(x, no_operands) for x in steps], timing.Schedule())
    return timing.race_eagerly([(x, no_operands) for x in steps], timing.Schedule())
