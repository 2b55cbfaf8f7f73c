"""`explain`: the plan of a call, without making it."""

from typing import Any

import torch
from torch import Tensor

from .dispatch.planning.request import Request
from .dispatch.problem import REDUCTIONS, Fusion
from .dispatch.problem.plan import Plan
from .dispatch.runtime.grouped import grouped_request
from .dispatch.runtime.scaled import scaled_request
from .ops.fused import checks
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
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    offs: Tensor | None = None,
    **choices: Any,
) -> Plan:
    """How `matmul(a, b)` would run, and why. Nothing is compiled or launched.

    `activation` and `residual` ask about `linear(a, b.T, bias)`, `gated` about `gated_linear`, and
    `reduce` about `matmul_reduce`. Scales ask about `scaled_mm`, and `offs` about `grouped_mm`.
    Other keywords are those of `options`. With `arch=`, meta tensors stand in for that GPU's.
    """
    fusion = Fusion("silu" if gated and activation is None else activation, gated, False, reduce)
    has_epilogue = fusion.activation is not None or residual is not None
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
        checks.check_name("reduce", reduce, REDUCTIONS)
    elif has_epilogue:
        checks.admit_linear(a, b.t() if b.ndim == 2 else b, bias, residual, fusion, out_dtype)
    with options(**choices):
        if is_grouped:
            return grouped_request(a, b, offs, scale_a, scale_b, out_dtype, fast_accum).plan()
        if is_scaled:
            if scale_a is None or scale_b is None:
                raise RuntimeError("scale_a and scale_b must be given together")
            return scaled_request(
                a, b, scale_a, scale_b, bias, out_dtype, out, accumulate, fast_accum
            ).plan()
        request = Request.of(a, b, bias, False, out, out_dtype, residual=residual, fusion=fusion)
        return request.plan()
