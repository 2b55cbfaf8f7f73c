"""`explain`: the plan of a call, without making it."""

from typing import Any

import torch
from torch import Tensor

from .dispatch.plan import Plan
from .dispatch.problem import REDUCTIONS, Fusion
from .dispatch.request import Request
from .fused import checks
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
    **choices: Any,
) -> Plan:
    """How `matmul(a, b)` would run, and why. Nothing is compiled or launched.

    `activation` and `residual` ask about `linear(a, b.T, bias)`, `gated` about `gated_linear`, and
    `reduce` about `matmul_reduce`. Other keywords are those of `options`. With `arch=`, meta
    tensors stand in for that GPU's.
    """
    fusion = Fusion("silu" if gated and activation is None else activation, gated, False, reduce)
    has_epilogue = fusion.activation is not None or residual is not None
    if out is not None and (has_epilogue or reduce is not None):
        raise ValueError("out cannot be combined with activation, residual, gated or reduce")
    if reduce is not None:
        if has_epilogue or bias is not None:
            raise ValueError("reduce cannot be combined with bias, activation, residual or gated")
        checks.check_name("reduce", reduce, REDUCTIONS)
    elif has_epilogue:
        checks.admit_linear(a, b.t() if b.ndim == 2 else b, bias, residual, fusion, out_dtype)
    with options(**choices):
        request = Request.of(a, b, bias, False, out, out_dtype, residual=residual, fusion=fusion)
        return request.plan()
