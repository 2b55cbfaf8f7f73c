"""Torch's operators that choose a way by shape or stride, rewritten for batch-invariant mode.

Each way rounds differently, so a row's bits would depend on its batch before any kernel of ours is
reached. Each function takes its operator's arguments, and returns None to leave them to torch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..dispatch.runtime.gemm import gemm
from ..ops.eager import PLAIN
from ..ops.plain.forms import is_one_row, store, vectors


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor | None:
    """Torch rounds the product before it adds the bias, unless `x` is a matrix or contiguous."""
    if bias is None or any(type(t) not in PLAIN or t.layout != torch.strided for t in (x, weight)):
        return None
    if x.ndim in (0, 2) or weight.ndim != 2 or not is_one_row(bias, x):
        return None
    if bias.dtype != x.dtype or (out is not None and out.dtype != x.dtype):
        return None
    *leading, k = x.shape
    rows = torch.addmm(bias, x.reshape(math.prod(leading), k), weight.t())
    result = rows.view(*leading, weight.shape[0])
    return result if out is None else store(result, out)


def dot(a: Tensor, b: Tensor) -> Tensor | None:
    """`row @ vector` ends here, while `rows @ vector` is a GEMM."""
    return gemm(a, b, admit=vectors)


def addmm_activation(
    bias: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **keywords: Any
) -> Tensor:
    """Torch's fused kernel depends on M. Its GELU is the tanh form on a GPU alone."""
    result = torch.addmm(bias, a, b, **keywords)
    if not use_gelu:
        return result.relu_()
    torch.ops.aten.gelu_(result, approximate="tanh" if result.is_cuda else "none")
    return result
