"""One GEMM of the self-check: integers, so that every element has one right value."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem.epilogue.graph import Graph
from ..problem.epilogue.reference import evaluate
from ..problem.lowering import Layout
from ..problem.plan import Plan
from ..runtime import executor

SCALARS = 2.0, -3.0  # alpha and beta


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
    graph: Graph  # as it was before any repack
    a: Tensor
    b: Tensor
    scales: tuple[Tensor, ...]  # a's and b's, which broadcast to the product, or none
    inputs: tuple[Tensor, ...]
    outputs: tuple[Guarded, ...]  # the graph's, and then any row sums

    @property
    def scalars(self) -> tuple[float, ...]:
        return SCALARS[: self.graph.scalars]

    def expected(self) -> list[Tensor]:
        """What each output's buffer must hold afterwards, from float64 on the CPU."""
        a, b, *inputs = (x.cpu().double() for x in (self.a, self.b, *self.inputs))
        product = a @ b
        for scale in self.scales:
            product *= scale.cpu()
        results = evaluate(self.graph, product, inputs, self.scalars)
        if op := self.plan.problem.row_sums:
            results.append((a * a if op == "sumsq" else a).sum(-1))
        return [output.holding(x) for output, x in zip(self.outputs, results, strict=True)]


class BoundTrial:
    """A trial whose kernel is compiled and loaded, and whose reference is ready."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._expected = trial, trial.expected()
        self._views = tuple(output.view for output in trial.outputs)
        layouts = [Layout.of(view) for view in self._views]
        self._execute = executor.bind(trial.plan, layouts, trial.a.device)

    def __str__(self) -> str:
        return f"{self._trial.plan.label} on {self._trial.plan.problem}"

    def run(self) -> str | None:
        """What is wrong with the results, if anything."""
        trial = self._trial
        for output in trial.outputs:
            output.buffer.fill_(math.nan)
        self._execute((trial.a, trial.b, *trial.scales, *trial.inputs), trial.scalars, self._views)
        names = *trial.graph.output_names, "row_sums"
        for name, output, expected in zip(names, trial.outputs, self._expected, strict=False):
            found = output.buffer.cpu()
            if wrong := int((~found.isclose(expected, rtol=0, atol=0, equal_nan=True)).sum()):
                return f"{wrong} elements of {name} were wrong"
        return None
