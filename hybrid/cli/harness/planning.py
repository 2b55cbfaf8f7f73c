"""The request that a call of some shape would make, without its memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ...dispatch.planning.request import Request
from ...dispatch.planning.shape import Shape
from ...dispatch.problem.call import Call
from ...dispatch.problem.epilogue.presets import graph_of
from ...dispatch.problem.options import Options, using
from ...dispatch.problem.plan import Plan
from ...dispatch.problem.validation import UnusableError
from ...dispatch.runtime.executor import Tensors
from ...ops import calls
from ...quant.weights.tensor import with_codes
from . import samples
from .samples import Arguments

META = torch.device("meta")


@contextmanager
def precision_of(shape: Shape) -> Iterator[None]:
    """Set torch's TF32 flag, which we follow too, as the shape's dtype says."""
    flags = torch.backends.cuda.matmul
    before, flags.fp32_precision = flags.fp32_precision, "tf32" if shape.dtype == "tf32" else "ieee"
    try:
        yield
    finally:
        flags.fp32_precision = before


def call_of(shape: Shape, given: Arguments) -> tuple[Call, Tensors, Tensor | None]:
    """A shape's call as the dispatcher takes it, and the tensor that it adds into, if any."""
    a, b, bias, residual, scale_a, scale_b, offs = given
    work, dtype, fast = shape.work, shape.result_type, shape.fast_accum
    if work.weight:
        tensors = tuple(x for x in (a, scale_b, bias, residual, offs) if x is not None)
        return *with_codes(
            Call(graph_of(work.preset), dtype, grouped=shape.is_grouped), tensors
        ), None
    if shape.is_grouped:
        return *calls.grouped(a, b, offs, scale_a, scale_b, dtype, fast), None
    if work.scaling:
        scaled = a, b, scale_a, scale_b, bias, dtype
        return *calls.scaled(*scaled, residual, work.accumulate, fast), residual
    tensors = tuple(x for x in (a, b, bias, residual) if x is not None)
    return Call(graph_of(work.preset), dtype, row_sums=work.row_sums), tensors, None


def request_for(shape: Shape, device: torch.device = META) -> Request:
    """Under the current options. On the meta device their `arch` says which GPU is meant."""
    call, tensors, out = call_of(shape, Arguments(*samples.operands(shape, META)))
    with precision_of(shape):
        request = Request.of(*tensors, call=call, out=out)
    return replace(request, device=device)


def plans_for(
    shapes: Iterable[Shape], device: torch.device, variants: Sequence[Options]
) -> Iterator[Plan]:
    """The plan of each shape under each set of options that can run it."""
    for shape in shapes:
        for options in variants:
            try:
                with using(options):
                    plan = request_for(shape, device).plan()
            except UnusableError:
                continue
            yield plan
