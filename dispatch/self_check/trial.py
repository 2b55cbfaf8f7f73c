"""One GEMM of the self-check: integers, so that every element has one right value."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem.epilogue.graph import Graph
from ..problem.epilogue.reference import evaluate
from ..problem.formats import E2M1_PAIR
from ..problem.lowering import Layout
from ..problem.plan import Plan
from ..runtime import executor
from .kinds import Scaling

SCALARS = 2.0, -3.0  # alpha and beta
E2M1_INTEGERS = {0: 0, 2: 1, 4: 2, 5: 3, 10: -1, 12: -2, 13: -3}  # by their codes


class Guarded(NamedTuple):
    """An output, inside a buffer of blanks that shows a stray write."""

    view: Tensor
    buffer: Tensor

    @property
    def blank(self) -> float:
        return math.nan if self.buffer.is_floating_point() else torch.iinfo(self.buffer.dtype).min

    def holding(self, values: Tensor) -> Tensor:
        """On the CPU, what the buffer is once the output has these values, rounded once."""
        buffer = torch.full_like(self.buffer, self.blank, device="cpu")
        place = self.view.shape, self.view.stride(), self.view.storage_offset()
        buffer.as_strided(*place).copy_(values)
        return buffer


@dataclass(frozen=True)
class Trial:
    plan: Plan
    graph: Graph  # as it was before any repack
    a: Tensor
    b: Tensor
    scaling: Scaling | None
    scales: tuple[Tensor, ...]  # a's and b's, or none
    inputs: tuple[Tensor, ...]
    offsets: Tensor | None
    outputs: tuple[Guarded, ...]  # the graph's, and then any row sums

    @property
    def scalars(self) -> tuple[float, ...]:
        return SCALARS[: self.graph.scalars]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of a launch."""
        offsets = () if self.offsets is None else (self.offsets,)
        return self.a, self.b, *self.scales, *self.inputs, *offsets

    def expected(self) -> list[Tensor]:
        """What each output's buffer must hold afterwards, from float64 on the CPU."""
        a, b, inputs = _values(self.a), _values(self.b.mT).mT, list(map(_values, self.inputs))
        if self.scaling:
            a = a * _repeated(self.scales[0], self.scaling.of_a, a.shape)
            b = b * _repeated(self.scales[1], self.scaling.of_b, b.shape)
        results = evaluate(self.graph, self._product(a, b), inputs, self.scalars)
        if op := self.plan.problem.row_sums:
            results.append((a * a if op == "sumsq" else a).sum(-1))
        return [output.holding(x) for output, x in zip(self.outputs, results, strict=True)]

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        if self.offsets is None:
            return a @ b
        groups = list(itertools.starmap(slice, itertools.pairwise([0, *self.offsets.tolist()])))
        if self.plan.problem.ragged == "k":
            return torch.stack([a[:, ks] @ b[ks] for ks in groups])
        product = a.new_zeros(a.shape[-2], b.shape[-1])
        for number, lines in enumerate(groups):
            if self.plan.problem.ragged == "m":
                product[lines] = a[lines] @ b[number]
            else:
                product[:, lines] = a[number] @ b[:, lines]
        return product


def _values(x: Tensor) -> Tensor:
    """float64 on the CPU. FP4 must run along its last dimension."""
    if x.dtype != E2M1_PAIR:
        return x.cpu().double()
    table = torch.tensor([E2M1_INTEGERS.get(code, math.nan) for code in range(16)]).double()
    pairs = x.view(torch.uint8).cpu().long()
    return table[torch.stack((pairs % 16, pairs // 16), -1).flatten(-2)]


def _repeated(scales: Tensor, sharing: tuple[int | None, int | None], shape: torch.Size) -> Tensor:
    """On the CPU, scales that broadcast to their operand's shape."""
    scales = scales.cpu().float()
    for dim, count in zip((-2, -1), sharing, strict=True):
        if count:
            scales = scales.repeat_interleave(count, dim).narrow(dim, 0, shape[dim])
    return scales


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
            output.buffer.fill_(output.blank)
        self._execute(trial.tensors, trial.scalars, self._views)
        names = *trial.graph.output_names, "row_sums"
        for name, output, expected in zip(names, trial.outputs, self._expected, strict=False):
            found = output.buffer.cpu()
            if wrong := int(((found != expected) & ~(found.isnan() & expected.isnan())).sum()):
                return f"{wrong} elements of {name} were wrong"
        return None
