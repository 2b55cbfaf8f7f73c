"""Timing cases in a worker, so that a kernel's crash or hang loses only its case."""

from collections.abc import Sequence

import torch

from hybrid.cli.harness import contest
from hybrid.cli.harness.contest import Contender, Outcome
from hybrid.cli.harness.timing import Schedule
from hybrid.dispatch.health import summary
from hybrid.dispatch.problem.options import Options

from . import yardsticks
from .cases import SUSTAINED, Case
from .worker import Worker

CASE_LIMIT_S = 90
SUSTAINED_SCHEDULE = Schedule(rounds=2, turn_us=1.5e6, pause_s=0)


class Timer(Worker):
    def __init__(
        self, variants: dict[str, Options], device: torch.device, with_yardsticks: bool = True
    ) -> None:
        super().__init__(device, CASE_LIMIT_S)
        self._variants, self._with_yardsticks = variants, with_yardsticks

    def measure(self, case: Case, rivals: Sequence[Contender]) -> list[Outcome]:
        """torch's outcome comes first."""
        try:
            arguments = case, self._variants, rivals, self._device, self._with_yardsticks
            outcomes = self.run(_measure, *arguments)
        except Exception as error:
            fault = f"the case was lost to {summary(error)}"
            outcomes = [Outcome(name, "", fault=fault) for name in ("torch", *self._variants)]
        if any(outcome.failed for outcome in outcomes):
            self.recover()
        return outcomes


def _measure(
    case: Case,
    variants: dict[str, Options],
    rivals: Sequence[Contender],
    device: torch.device,
    with_yardsticks: bool,
) -> list[Outcome]:
    torch.manual_seed(0)
    shape = case.shape
    ours = [contest.ours(name, shape, device, options) for name, options in variants.items()]
    if case == SUSTAINED:
        return contest.compare(shape, ours[:1], device, SUSTAINED_SCHEDULE)
    units = yardsticks.beside(shape, device, variants["hybrid"]) if with_yardsticks else ()
    return contest.compare(shape, [*ours, *units, *rivals], device)
