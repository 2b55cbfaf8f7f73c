"""Each shape's speed over torch's once autotuning has timed it, and what the timing cost."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import hybrid
from hybrid.cli.common import print_table, progress
from hybrid.cli.harness import contest, samples, tuner
from hybrid.cli.harness.contest import Contender
from hybrid.cli.harness.draw import draw
from hybrid.cli.harness.equivalents import AS_GIVEN, equivalents
from hybrid.cli.harness.planning import precision_of
from hybrid.cli.harness.public import public_call
from hybrid.cli.harness.timing import Result
from hybrid.dispatch.planning import tuning
from hybrid.dispatch.planning.autotuning import CANDIDATES
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.options import changed, using
from hybrid.dispatch.problem.plan import Plan
from hybrid.dispatch.runtime.autotune import USES

from .figures import summarise, times_of

TARGET, MOST_MS = 0.97, 50


def shapes(count: int, seed: int) -> list[Shape]:
    return [case.shape for case in draw(count, seed)]


def plans(shape: Shape, device: torch.device) -> list[Plan]:
    """Where torch wins a fused call, its plain product is tuned in turn."""
    shapes = [shape, replace(shape, op="")] if shape.work.is_fused else [shape]
    return [plan for each in shapes for plan in tuner.shortlist(each, device, CANDIDATES)]


def report(drawn: Sequence[Shape], device: torch.device) -> None:
    """The winners go to a tuning file of this run's own."""
    rows, costs = [], []
    ratios: dict[str, list[float]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {tuning.PATH_VARIABLE: str(Path(folder, "tuning.json"))}),
        using(changed(autotune=True)),
    ):
        for shape in progress(drawn, "Timing"):
            program, operands = _program(shape, device), samples.operands(shape, device)
            with precision_of(shape):
                # This also loads torch's libraries, as a program has by now.
                has_call = contest.baseline_for(shape, operands).outcome.kernel == AS_GIVEN
                costs.append(_tuning_ms(program, operands))
            before = hybrid.stats().calls["torch"]
            torch_us, us = times_of(shape, [program], device)
            winner = "torch" if hybrid.stats().calls["torch"] > before else "ours"
            winner += "" if has_call else ", where torch has no one call"
            ratios[winner].append(torch_us / us)
            rows.append((str(shape), f"{costs[-1]:.0f}", f"{torch_us / us:.2f}", winner))
    print_table(("Shape", ">Tuning, ms", ">Over torch", "Winner"), rows)
    for winner, own in sorted(ratios.items()):
        summarise(f"Won by {winner}", own, TARGET)
    print(
        f"Tuning: median {statistics.median(costs):.0f} ms, worst {max(costs):.0f} ms, "
        f"{sum(ms > MOST_MS for ms in costs)} of {len(costs)} over {MOST_MS} ms"
    )


def _program(shape: Shape, device: torch.device) -> Contender:
    """A public function's call. Groups come through torch's operator, as only then may it win."""
    public = public_call(shape)
    assert public is not None

    def call(*operands: torch.Tensor) -> Result:
        if not shape.is_grouped:
            return public.call(*public.arguments(samples.Arguments(*operands)))
        with hybrid.override():
            return next(equivalents(shape, device)).calls[0](*operands)

    return Contender("hybrid", "autotuned", call)


def _tuning_ms(program: Contender, operands: samples.Operands) -> float:
    """How much longer than the others a call takes that tunes, with the kernels on disk."""
    seconds = []
    for _ in range(2 * USES):
        torch.cuda.synchronize()
        began = time.perf_counter()
        program.call(*operands)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    # The second to tune is the plain product of a fused call that torch has won.
    return 1e3 * (max(seconds[USES - 1], seconds[2 * USES - 2]) - statistics.median(seconds))
