"""Each shape's speed over torch's once autotuning has timed it, and what the timing cost."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from hybrid.cli.common import print_table, progress
from hybrid.cli.harness import contest, samples, tuner
from hybrid.cli.harness.draw import draw
from hybrid.cli.harness.planning import call_of, precision_of, request_for
from hybrid.dispatch.planning import tuning
from hybrid.dispatch.planning.autotuning import CANDIDATES
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.options import changed, using
from hybrid.dispatch.problem.plan import Plan
from hybrid.dispatch.runtime.autotune import USES
from hybrid.dispatch.runtime.gemm import run

from .figures import summarise, times_of

TARGET, MOST_MS = 0.97, 50


def shapes(count: int, seed: int) -> list[Shape]:
    return [case.shape for case in draw(count, seed)]


def plans(shape: Shape, device: torch.device) -> list[Plan]:
    return tuner.shortlist(shape, device, CANDIDATES)


def report(drawn: Sequence[Shape], device: torch.device) -> None:
    """The winners go to a tuning file of this run's own."""
    rows, costs = [], []
    ratios: dict[bool, list[float]] = {True: [], False: []}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {tuning.PATH_VARIABLE: str(Path(folder, "tuning.json"))}),
        using(options := changed(autotune=True)),
    ):
        for shape in progress(drawn, "Timing"):
            costs.append(_tuning_ms(shape, device))
            request = request_for(shape, device)
            plan, ratio = request.plan(), 1.0
            assert plan.arch is not None
            if plan.backend != "torch":
                ours = contest.ours("hybrid", shape, device, options)
                torch_us, us = times_of(shape, [ours], device)
                ratio = torch_us / us
            ratios[request.subject(plan.arch).races_torch].append(ratio)
            rows.append((str(shape), f"{costs[-1]:.0f}", f"{ratio:.2f}", plan.label))
    print_table(("Shape", ">Tuning, ms", ">Over torch", "Winner"), rows)
    summarise("Over torch, where it may win and then counts as 1", ratios[True], TARGET)
    summarise("Fused, scaled and grouped calls, which it may not win", ratios[False], TARGET)
    print(
        f"Tuning: median {statistics.median(costs):.0f} ms, worst {max(costs):.0f} ms, "
        f"{sum(ms > MOST_MS for ms in costs)} of {len(costs)} over {MOST_MS} ms"
    )


def _tuning_ms(shape: Shape, device: torch.device) -> float:
    """How much longer than the others the call takes that tunes, with the kernels on disk."""
    operands = samples.operands(shape, device)
    call, tensors, out = call_of(shape, samples.Arguments(*operands))
    seconds = []
    with precision_of(shape):
        contest.baseline_for(shape, operands)  # a program has loaded torch's libraries by now
        for _ in range(USES):
            torch.cuda.synchronize()
            began = time.perf_counter()
            run(call, tensors, (), out)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
    return 1e3 * (seconds[-1] - statistics.median(seconds))
