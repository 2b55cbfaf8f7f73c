"""`explain`: the plan of a call, without making it."""

from typing import Any

import torch
from torch import Tensor

from .dispatch.plan import Plan
from .dispatch.request import Request
from .scope import options


def explain(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    **choices: Any,
) -> Plan:
    """How `matmul(a, b)` would run, and why. Nothing is compiled or launched.

    Other keywords are those of `options`. With `arch=`, meta tensors stand in for that GPU's.
    """
    with options(**choices):
        return Request.of(a, b, bias, out=out, out_dtype=out_dtype).plan()
