"""One GEMM of the self-check: integers, so that every element has one right value."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem.lowering import Layout
from ..problem.plan import Plan
from ..runtime import executor

ALPHA, BETA = 2.0, -3.0  # of a trial that has an addend


class Guarded(NamedTuple):
    """An output, inside a buffer of NaN that shows a stray write."""

    view: Tensor
    buffer: Tensor

    def holding(self, values: Tensor) -> Tensor:
        """On the CPU, what the buffer is once the output has these values, rounded once."""
        buffer = torch.full_like(self.buffer, math.nan, device="cpu")
        place = self.view.shape, self.view.stride(), self.view.storage_offset()
        buffer.as_strided(*place).copy_(values)
        return buffer


@dataclass(frozen=True)
class Trial:
    plan: Plan
    a: Tensor
    b: Tensor
    addend: Tensor | None
    residual: Tensor | None
    scales: tuple[Tensor, Tensor] | None  # a's and b's, which broadcast to the output
    outputs: dict[str, Guarded]  # "out", and "slopes" or "row_sums" if the kernel writes them

    def expected(self) -> dict[str, Tensor]:
        """What each output's buffer must hold afterwards, from float64 on the CPU."""
        fusion, a = self.plan.problem.fusion, self.a.cpu().double()
        out = a @ self.b.cpu().double()
        for scale in self.scales or ():
            out *= scale.cpu()
        if self.addend is not None:
            out = ALPHA * out + BETA * self.addend.cpu().double()
        results = {"row_sums": (a * a if fusion.reduction == "sumsq" else a).sum(-1)}
        if fusion.gated:
            gate, up = out.chunk(2, -1)
            out, results["slopes"] = gate.relu() * up, torch.cat([(gate > 0) * up, gate.relu()], -1)
        elif fusion.activation:
            out, results["slopes"] = out.relu(), out > 0
        results["out"] = out if self.residual is None else out + self.residual.cpu().double()
        return {name: output.holding(results[name]) for name, output in self.outputs.items()}


class BoundTrial:
    """A trial whose kernel is compiled and loaded, and whose reference is ready."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._expected = trial, trial.expected()
        views = {name: output.view for name, output in trial.outputs.items()}
        self._out = views.pop("out")
        if trial.scales:
            views["scale_a"], views["scale_b"] = trial.scales
        has_extras = trial.plan.problem.has_extras
        self._extras = executor.Extras(trial.residual, **views) if has_extras else None
        self._execute = executor.bind(trial.plan, Layout.of(self._out), self._out.device)

    def __str__(self) -> str:
        return f"{self._trial.plan.label} on {self._trial.plan.problem}"

    def run(self) -> str | None:
        """What is wrong with the results, if anything."""
        trial = self._trial
        for output in trial.outputs.values():
            output.buffer.fill_(math.nan)
        alpha = 1.0 if trial.addend is None else ALPHA
        self._execute(trial.a, trial.b, trial.addend, alpha, BETA, self._out, self._extras)
        for name, expected in self._expected.items():
            found = trial.outputs[name].buffer.cpu()
            if wrong := int((~found.isclose(expected, rtol=0, atol=0, equal_nan=True)).sum()):
                return f"{wrong} elements of {name} were wrong"
        return None
