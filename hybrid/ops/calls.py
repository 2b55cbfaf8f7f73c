"""Each named function's arguments as one `Call` and its tensors."""

import functools

import torch
from torch import Tensor

from ..dispatch.planning.request import Request
from ..dispatch.problem import ROW_SUMS
from ..dispatch.problem.call import Call, require_tensors
from ..dispatch.problem.epilogue.graph import Graph, Preset
from ..dispatch.problem.epilogue.presets import BARE, graph_of
from ..dispatch.runtime.executor import Tensors
from . import checks
from .scales import Scale, by_levels

Prepared = tuple[Call, Tensors]


def layer(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    gated: bool,
    backend: str | None = None,
    out_dtype: torch.dtype | None = None,
    transposed: bool = False,
) -> Prepared:
    """activation(a @ b + addend) + residual, or its gated form."""
    if not isinstance(activation, str):  # which could not be looked up
        checks.check_activation(activation, gated)
    graph = _graph(addend is not None, activation, gated, residual is not None)
    tensors = (a, b) if addend is None else (a, b, addend)
    return Call(graph, out_dtype, backend, transposed), _with(tensors, residual)


def with_row_sums(
    a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None = None, backend: str | None = None
) -> Prepared:
    checks.check_name("op", op, ROW_SUMS)
    return Call(BARE, out_dtype, backend, row_sums=op), (a, b)


def scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Scale,
    scale_b: Scale,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    out: Tensor | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    backend: str | None = None,
    only_faster: bool = False,
) -> Prepared:
    """An `out` overrides the default `out_dtype`. To accumulate, it is also the last input."""
    if accumulate:
        checks.check_accumulation(out)
    if out is not None and isinstance(out, Tensor) and out_dtype in (None, torch.bfloat16):
        out_dtype = out.dtype
    inputs = _with(() if bias is None else (bias,), out if accumulate else None)
    graph = _graph(len(inputs) > 0, None, False, len(inputs) > 1)
    scales = by_levels(scale_a, scale_b)
    levels = len(scales) // 2
    call = Call(
        graph, out_dtype, backend, False, True, False, None, fast_accum, only_faster, levels
    )
    return call, (a, b, *scales, *inputs)


def grouped(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    scale_a: Scale | None = None,
    scale_b: Scale | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
    only_faster: bool = False,
) -> Prepared:
    scales: Tensors = ()
    if scaled := scale_a is not None or scale_b is not None:
        checks.check_both_scales(scale_a, scale_b)
        scales = by_levels(scale_a, scale_b)
    levels = len(scales) // 2 or 1
    call = Call(
        BARE, out_dtype, backend, False, scaled, True, None, fast_accum, only_faster, levels
    )
    return call, _with((a, b, *scales), contiguous(offs))


def contiguous(offs: Tensor | None) -> Tensor | None:
    """The kernels read the offsets so. What is no tensor stays, for the checks to name."""
    return offs.contiguous() if isinstance(offs, Tensor) else offs


def checked_request(*tensors: Tensor, call: Call, out: Tensor | None = None) -> Request:
    """`Request.of`, after the checks that name the function's own arguments."""
    preset = call.graph.preset
    if preset and call.transposed:
        x, weight, *rest = tensors
        bias, residual = rest[0] if preset.addend else None, rest[-1] if preset.residual else None
        checks.check_tensors({"x": x, "weight": weight}, {"bias": bias, "residual": residual})
        checks.check_layer(x, weight, bias, residual, preset.gated, call.out_dtype)
    elif preset and call.scaled and not call.grouped:
        require_tensors(a=tensors[0], b=tensors[1])
        bias = call.unpack(tensors).inputs[0] if preset.addend else None
        checks.check_scaled(tensors[0], tensors[1], bias, out)
    require_tensors(**dict(zip(call.names, tensors, strict=False)))
    if call.row_sums:
        checks.check_row_sums(tensors[0], tensors[1], call.row_sums, call.out_dtype)
    return Request.of(*tensors, call=call, out=out)


@functools.cache
def _graph(addend: bool, activation: str | None, gated: bool, residual: bool) -> Graph:
    checks.check_activation(activation, gated)
    return graph_of(Preset(addend, activation, gated, residual))


def _with(tensors: Tensors, last: Tensor | None) -> Tensors:
    return tensors if last is None else (*tensors, last)
