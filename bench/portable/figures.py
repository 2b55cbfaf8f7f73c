"""What the parts share in timing and in reporting."""

import statistics
from collections.abc import Sequence

import torch

from hybrid.cli.harness import contest, timing
from hybrid.cli.harness.contest import Contender
from hybrid.dispatch.planning.shape import Shape

SCHEDULE = timing.Schedule(rounds=5, pause_s=0.002)


def times_of(shape: Shape, contenders: Sequence[Contender], device: torch.device) -> list[float]:
    """torch's microseconds, and then each contender's. A wrong result ends the run."""
    times = []
    for outcome in contest.compare(shape, contenders, device, SCHEDULE):
        if outcome.us is None:
            raise RuntimeError(f"{shape}, {outcome.kernel}: {outcome.fault}")
        times.append(outcome.us)
    return times


def summarise(title: str, ratios: Sequence[float], target: float) -> None:
    if ratios:
        print(
            f"{title}: mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.2f}, "
            f"{sum(x < target for x in ratios)} of {len(ratios)} under {target}"
        )
