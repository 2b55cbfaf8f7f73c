"""Timing cases in a process of their own, so that a kernel's crash or hang loses only its case."""

import contextlib
import signal
from collections.abc import Sequence
from concurrent.futures import Executor
from importlib import import_module

import torch

from hybrid.cli.harness import contest
from hybrid.cli.harness.compiling import fresh_processes
from hybrid.cli.harness.contest import Contender, Outcome
from hybrid.cli.harness.timing import Schedule
from hybrid.dispatch.health import summary
from hybrid.dispatch.problem.options import Options

from . import yardsticks
from .cases import SUSTAINED, Case

CASE_LIMIT_S = 90
SUSTAINED_SCHEDULE = Schedule(rounds=2, turn_us=1.5e6, pause_s=0)


class Timer(contextlib.ExitStack):
    """Its worker starts at once, and so is ready when the compiles are done."""

    def __init__(
        self, variants: dict[str, Options], device: torch.device, with_yardsticks: bool = True
    ) -> None:
        super().__init__()
        self._variants, self._device, self._with_yardsticks = variants, device, with_yardsticks
        self._worker = self._start()

    def measure(self, case: Case, rivals: Sequence[Contender]) -> list[Outcome]:
        """torch's outcome comes first."""
        try:
            arguments = case, self._variants, rivals, self._device, self._with_yardsticks
            outcomes = self._worker.submit(_measure, *arguments).result()
        except Exception as error:
            fault = f"the case was lost to {summary(error)}"
            outcomes = [Outcome(name, "", fault=fault) for name in ("torch", *self._variants)]
        if any(outcome.failed for outcome in outcomes) and not self._still_works():
            self.close()
            self._worker = self._start()
        return outcomes

    def _still_works(self) -> bool:
        """After a kernel's fault, every CUDA call of that process fails."""
        try:
            self._worker.submit(_multiply, self._device).result()
        except RuntimeError:  # a worker's death is one too
            return False
        return True

    def _start(self) -> Executor:
        worker = self.enter_context(fresh_processes(1))
        worker.submit(_warm_up, self._device)
        return worker


def _warm_up(device: torch.device) -> None:
    """Spare the first case these seconds. What fails here fails again there, with its cause."""
    _multiply(device)
    if device.type == "cuda":
        import_module("triton")
        import_module("cutlass.cute")


def _multiply(device: torch.device) -> None:
    for dtype in torch.float64, torch.bfloat16:
        square = torch.empty(8, 8, dtype=dtype, device=device)
        square.normal_().mm(square).sum().item()


def _measure(
    case: Case,
    variants: dict[str, Options],
    rivals: Sequence[Contender],
    device: torch.device,
    with_yardsticks: bool,
) -> list[Outcome]:
    signal.alarm(CASE_LIMIT_S)  # ends the worker, and so a hang
    try:
        torch.manual_seed(0)
        shape = case.shape
        ours = [contest.ours(name, shape, device, options) for name, options in variants.items()]
        if case == SUSTAINED:
            return contest.compare(shape, ours[:1], device, SUSTAINED_SCHEDULE)
        units = yardsticks.beside(shape, device, variants["hybrid"]) if with_yardsticks else ()
        return contest.compare(shape, [*ours, *units, *rivals], device)
    finally:
        signal.alarm(0)
