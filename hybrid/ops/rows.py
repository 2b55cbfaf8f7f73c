"""Copying a matrix's rows by an index, and the sum that undoes it, with no atomics.

`index` names the source of each copy. `places` is its inverse, with a row for each source that
lists its copies. A gathered call's tensors end in `places`, `index` and the offsets.
"""

from typing import Any

import torch
from torch import Tensor

from ..dispatch.problem.call import Call
from ..dispatch.problem.formats import FLOAT_TYPES
from ..dispatch.runtime.executor import Tensors
from ..dispatch.runtime.steps import launch
from .eager import is_eager

BLOCK = 1024  # columns to a program, one vector to a thread
MOST_UNROLLED = 32  # copies of one row


class Gather(torch.autograd.Function):
    """It and `Sum` are each other's derivatives. Torch's own derivative would add with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(index, places)
        rows = _by_kernel("steps.rows:copy_rows", x, places, index.shape[0])
        return x.index_select(0, index) if rows is None else rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Sum.apply(grad, *ctx.saved_tensors), None, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(index, places)
        if (sums := _by_kernel("steps.rows:sum_rows", rows, places, places.shape[0])) is not None:
            return sums
        return rows[places].sum(1, dtype=rows.dtype)  # which adds in float32, and Inductor fuses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Gather.apply(grad, *ctx.saved_tensors), None, None


class StandIn(Gather):
    """Zeros without memory, which take the copies' place in the graph while a kernel gathers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(index, places)
        return x.new_zeros(()).expand(index.shape[0], x.shape[1])


def _by_kernel(step: str, x: Tensor, places: Tensor, length: int) -> Tensor | None:
    """A step from `x` to a matrix with so many rows."""
    (count, top_k), width = places.shape, x.shape[1]
    if not (is_eager(x, places) and x.dtype in FLOAT_TYPES and 0 < top_k <= MOST_UNROLLED):
        return None
    tensors, programs = (x.contiguous(), places, x.new_empty(length, width)), -(-width // BLOCK)
    is_done = launch(step, count * programs, 4, tensors, (width,), (), COUNT=top_k, BLOCK=BLOCK)
    return tensors[2] if is_done else None


def on_rows(call: Call, tensors: Tensors, rows: type[Gather] = Gather) -> tuple[Call, Tensors]:
    """A gathered call as a grouped one, whose `a` is what `rows` makes."""
    a, *others, places, index, offs = tensors
    return call._replace(gathered=False), (rows.apply(a, index, places), *others, offs)
