"""The way in for FP8 and int8 matrices with scales."""

from typing import Any

import torch
from torch import Tensor

from ..planning.request import Request, require_one_device, require_tensors, result_layout
from ..problem import dtype_name
from ..problem.lowering import Layout, broadcast, lower, result_shape
from ..problem.options import changed
from ..problem.scaling import lower_scales, scaled_result_dtype
from ..problem.validation import FLOAT_TYPES
from .executor import Extras
from .gemm import run_for


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    out: Tensor | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    backend: str | None = None,
    only_faster: bool = False,
) -> Tensor | None:
    """(a * scale_a) @ (b * scale_b) + bias, outside autograd. `accumulate` adds it to `out`.

    Returns None, having counted the call, where the caller is to ask torch.
    """
    choices = out_dtype, accumulate, fast_accum, backend, only_faster
    run = run_for(_request, (a, b, scale_a, scale_b, bias, out), choices)
    addend, residual = addend_and_residual(bias, out, accumulate)
    return run(a, b, addend, 1.0, 1.0, out, Extras(residual, None, None, scale_a, scale_b))


def scaled_request(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    out: Tensor | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    backend: str | None = None,
    only_faster: bool = False,
) -> Request:
    """Raises for arguments that have no product. An `out` overrides the default `out_dtype`."""
    options = changed(backend=backend)
    optional = {name: x for name, x in (("bias", bias), ("out", out)) if x is not None}
    require_tensors(a=a, b=b, **optional)
    require_one_device(a, b=b, **optional)
    if (a.ndim, b.ndim) != (2, 2):
        raise RuntimeError(f"a and b must have 2 dimensions, not {a.ndim} and {b.ndim}")
    shape, dtype = result_shape(a.shape, b.shape), scaled_result_dtype(a, b, out_dtype)
    for name, tensor in optional.items():
        if tensor.dtype not in FLOAT_TYPES:
            found = dtype_name(tensor.dtype)
            raise RuntimeError(f"{name} must be bfloat16, float16 or float32, not {found}")
    if accumulate and (out is None or out.dtype != torch.float32):
        found = "None" if out is None else dtype_name(out.dtype)
        raise RuntimeError(f"accumulate=True needs a float32 out, not {found}")
    if bias is not None:
        broadcast("bias", Layout.of(bias), shape)
    if out is not None and dtype == torch.bfloat16:
        dtype = out.dtype
    result = result_layout(out, dtype, shape)
    terms = addend_and_residual(bias, out, accumulate)
    addend, residual = (None if x is None else Layout.of(x) for x in terms)
    problem = lower(Layout.of(a), Layout.of(b), result, addend, residual=residual)
    problem = problem._replace(scales=lower_scales(a, b, scale_a, scale_b, fast_accum))
    return Request(problem, result, a.device, options, out is not None, only_faster)


def _request(*arguments: Any) -> Request:
    """`run_for` passes the tensors before the choices."""
    a, b, scale_a, scale_b, bias, out, out_dtype, *flags = arguments
    return scaled_request(a, b, scale_a, scale_b, bias, out_dtype, out, *flags)


def addend_and_residual(
    bias: Tensor | None, out: Tensor | None, accumulate: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Accumulating reads `out` as the addend, unless a bias has taken that place."""
    if not accumulate:
        return bias, None
    return (out, None) if bias is None else (bias, out)
