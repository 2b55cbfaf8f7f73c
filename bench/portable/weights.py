"""int4 weights in groups of 128 at M up to 16, beside torch with bfloat16 weights."""

from collections.abc import Sequence
from random import Random

import torch

from hybrid.cli.common import print_table, progress
from hybrid.cli.harness import contest
from hybrid.cli.harness.draw import WEIGHT_GROUPS
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.options import changed
from hybrid.dispatch.problem.plan import Plan

from .. import cases
from .figures import summarise, times_of

MOST_ROWS, TARGET = 16, 1.8
CHOSEN = [x.shape for x in cases.WEIGHTS if x.group == "weights_int4" and x.shape.m <= MOST_ROWS]


def shapes(count: int, seed: int) -> list[Shape]:
    """Llama 3 8B's three weights, and then the drawn ones."""
    rng, group = Random(seed), WEIGHT_GROUPS["int4_1_16"]
    return CHOSEN + [group.sample(rng)[0] for _ in range(count)]


def plans(shape: Shape, device: torch.device) -> list[Plan]:
    return [request_for(shape, device).plan()]


def report(listed: Sequence[Shape], device: torch.device) -> None:
    rows, ratios = [], []
    for shape in progress(listed, "Timing"):
        ours = contest.ours("hybrid", shape, device, changed())
        torch_us, us = times_of(shape, [ours], device)
        ratios.append(torch_us / us)
        rows.append((str(shape), f"{torch_us:.1f}", f"{us:.1f}", f"{ratios[-1]:.2f}", ours.kernel))
    print_table(("Shape", ">torch, us", ">Ours, us", ">Over torch", "Kernel"), rows)
    summarise("Over torch, on Llama 3 8B's weights", ratios[: len(CHOSEN)], TARGET)
    summarise("On drawn weights", ratios[len(CHOSEN) :], TARGET)
