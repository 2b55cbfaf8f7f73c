"""`explain`: the plan of a call, without making it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch.planning.request import Request
from .dispatch.problem import ROW_SUMS
from .dispatch.problem.plan import Plan
from .ops import calls, checks, fused_matmul
from .ops.scales import Scale
from .quant.weights.tensor import with_codes
from .scope import options


def explain(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    reduce: str | None = None,
    scale_a: Scale | None = None,
    scale_b: Scale | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    offs: Tensor | None = None,
    fn: Callable[..., Any] | None = None,
    args: Sequence[Any] = (),
    **choices: Any,
) -> Plan:
    """How `matmul(a, b)` would run, and why. Nothing is compiled or launched.

    `activation` and `residual` ask about `linear(a, b.T, bias)`, `gated` about `gated_linear`, and
    `reduce` about `matmul_reduce`. Scales ask about `scaled_mm`, and `offs` about `grouped_mm`.
    `fn` and `args` ask about `fused_matmul`. `b` may be the transpose of a `QuantizedWeight`.
    Other keywords are those of `options`. With `arch=`, meta tensors stand in for that GPU's.
    """
    activation = "silu" if gated and activation is None else activation
    has_epilogue = activation is not None or residual is not None
    if fn is not None:
        others = out, out_dtype, bias, reduce
        if has_epilogue or accumulate or fast_accum or any(x is not None for x in others):
            raise ValueError("fn can be combined only with args, scale_a, scale_b and offs")
        (text, *_), tensors, _, settings = fused_matmul.prepare(
            a, b, fn, args, scale_a, scale_b, offs
        )
        with options(**choices):
            call, tensors = with_codes(fused_matmul.call_of(text, settings), tensors)
            return Request.of(*tensors, call=call).plan()
    is_scaled = scale_a is not None or scale_b is not None
    is_grouped = offs is not None or (is_scaled and a.ndim == b.ndim == 3)
    if (is_scaled or is_grouped) and (has_epilogue or reduce is not None):
        raise ValueError("activation, residual, gated and reduce take no scales and no offs")
    if (accumulate or fast_accum) and not is_scaled:
        raise ValueError("accumulate and fast_accum need scale_a and scale_b")
    if is_grouped and (out is not None or bias is not None or accumulate):
        raise ValueError("offs cannot be combined with out, bias or accumulate")
    if out is not None and (has_epilogue or reduce is not None):
        raise ValueError("out cannot be combined with activation, residual, gated or reduce")
    if reduce is not None:
        if has_epilogue or bias is not None:
            raise ValueError("reduce cannot be combined with bias, activation, residual or gated")
        checks.check_name("reduce", reduce, ROW_SUMS)
    elif has_epilogue:
        checks.check_activation(activation, gated)
        checks.check_layer(a, b.t() if b.ndim == 2 else b, bias, residual, gated, out_dtype)
    checks.check_both_scales(scale_a, scale_b)
    if is_grouped:
        call, tensors = calls.grouped(a, b, offs, scale_a, scale_b, out_dtype, fast_accum)
    elif scale_a is not None and scale_b is not None:
        scaled = a, b, scale_a, scale_b, bias, out_dtype
        call, tensors = calls.scaled(*scaled, out, accumulate, fast_accum)
    elif reduce is not None:
        call, tensors = calls.with_row_sums(a, b, reduce, out_dtype)
    else:
        call, tensors = calls.layer(a, b, bias, residual, activation, gated, None, out_dtype)
    with options(**choices):
        call, tensors = with_codes(call, tensors)
        return calls.checked_request(*tensors, call=call, out=out).plan()
