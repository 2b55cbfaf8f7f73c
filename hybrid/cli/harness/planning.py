"""The request that a call of some shape would make, without its memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...dispatch.planning.request import Request
from ...dispatch.planning.shape import Shape
from ...dispatch.problem.options import Options, using
from ...dispatch.problem.plan import Plan
from ...dispatch.problem.validation import UnusableError
from ...dispatch.runtime.grouped import grouped_request
from ...dispatch.runtime.scaled import scaled_request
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


def request_for(shape: Shape, device: torch.device = META) -> Request:
    """Under the current options. On the meta device their `arch` says which GPU is meant."""
    a, b, bias, residual, scale_a, scale_b, offs = Arguments(*samples.operands(shape, META))
    work, dtype, fast = shape.work, shape.result_type, shape.fast_accum
    with precision_of(shape):
        if shape.is_grouped:
            request = grouped_request(a, b, offs, scale_a, scale_b, dtype, fast)
        elif work.scaling:
            scaled = a, b, scale_a, scale_b, bias, dtype
            request = scaled_request(*scaled, residual, work.accumulate, fast)
        else:
            request = Request.of(a, b, bias, out_dtype=dtype, residual=residual, fusion=work.fusion)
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
