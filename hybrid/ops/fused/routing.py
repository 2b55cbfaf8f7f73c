"""Which way a fused call goes: to a plan, through an operator, or as a plain product and more.

On the first way, arguments are checked only when the dispatcher first sees their like.
"""

import torch
from torch import Tensor, is_grad_enabled

from ...dispatch.internals import (
    any_requires_grad,
    is_any_autocast_enabled,
    is_profiling,
    never_compiled,
)
from ...dispatch.problem import REDUCTIONS, Fusion
from ...dispatch.problem.options import check_backend
from ...dispatch.problem.validation import FLOAT_TYPES
from ...dispatch.runtime.gemm import fused_gemm
from .. import autocast
from ..eager import is_eager
from ..forms import GENERAL, LINEAR, MATMUL
from ..profiling import profiled
from ..routing import is_dense, multiply, route
from ..subclasses import is_distributed
from . import checks, unfused
from .derivatives import needs_slopes, record_epilogue, record_reduction
from .ops import Pair, fused_gemm_op, gemm_reduce_op, without_repeats

never_compiled(fused_gemm)
_profiled_linear = profiled("hybrid::fused_gemm", fused_gemm)
_profiled_reduction = profiled("hybrid::gemm_reduce", fused_gemm)


def route_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    gated: bool,
    backend: str | None,
) -> Tensor:
    if x is None or weight is None or not is_eager(x, weight, bias, residual):
        return _long_linear(x, weight, bias, residual, activation, gated, backend, watched=True)
    out_dtype = None
    if is_any_autocast_enabled():
        x, weight, bias, residual, out_dtype = autocast.cast_with_residual(
            x, weight, bias, residual
        )
    records = is_grad_enabled() and any_requires_grad(x, weight, bias, residual)
    trains = records and any_requires_grad(x, weight, bias)
    fusion = Fusion(activation, gated, trains and needs_slopes(activation, gated, residual))
    run = _profiled_linear if is_profiling() else fused_gemm
    results = run(x, weight, fusion, bias, residual, out_dtype, backend, checks.admit_linear)
    if results is None:
        return _long_linear(x, weight, bias, residual, activation, gated, backend, watched=False)
    if not records:
        return results[0]
    settings = multiply, 1.0, 1.0, None, backend
    return record_epilogue((x, weight.t(), bias, residual), results, settings, fusion)


def route_reduction(
    a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None, backend: str | None
) -> Pair:
    if a is None or b is None or not is_eager(a, b):
        return _long_reduction(a, b, op, out_dtype, backend, watched=True)
    if is_any_autocast_enabled() and out_dtype is None:
        a, b, _ = autocast.cast(a, b, None)
    fusion = Fusion(None, False, False, op)
    run = _profiled_reduction if is_profiling() else fused_gemm
    both = run(a, b, fusion, None, None, out_dtype, backend, checks.admit_reduction)
    if both is None:
        return _long_reduction(a, b, op, out_dtype, backend, watched=False)
    assert both[1] is not None
    results = both[0], both[1] if b.ndim <= 2 else without_repeats(both[1], a)
    if not (is_grad_enabled() and any_requires_grad(a, b)):
        return results
    return record_reduction(a, b, results, (multiply, 1.0, 1.0, out_dtype, backend), op)


def _long_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    gated: bool,
    backend: str | None,
    watched: bool,
) -> Tensor:
    """For a call that torch's dispatcher is to see, or else one that no fused kernel takes."""
    checks.check_tensors({"x": x, "weight": weight}, {"bias": bias, "residual": residual})
    tensors = [tensor for tensor in (x, weight, bias, residual) if tensor is not None]
    if all(is_dense(tensor) for tensor in tensors):
        x, weight, bias, residual, out_dtype = autocast.cast_with_residual(
            x, weight, bias, residual
        )
        b = checks.admit_linear(x, weight, bias, residual, Fusion(activation, gated), out_dtype)
        if watched and _suits_operator(tensors, x.dtype, backend):
            return fused_gemm_op(x, b, bias, residual, activation, gated, backend)  # type: ignore[no-any-return]
        product = route(GENERAL, x, b, bias, 1.0, 1.0, None, None, backend)
    else:  # a subclass has its own rules for dtypes and devices
        checks.check_activation(activation, gated)
        checks.check_layer_shapes(x, weight, bias, residual, gated)
        product = route(LINEAR, x, weight, bias, 1.0, 1.0, None, None, backend)
    return unfused.finish(product, residual, activation, gated)


def _long_reduction(
    a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None, backend: str | None, watched: bool
) -> Pair:
    """As `_long_linear`."""
    checks.check_tensors({"a": a, "b": b}, {})
    checks.check_name("op", op, REDUCTIONS)
    if is_dense(a) and is_dense(b):
        if out_dtype is None:
            a, b, _ = autocast.cast(a, b, None)
        checks.admit_reduction(a, b, None, None, Fusion(reduction=op), out_dtype)
        if watched and _suits_operator([a, b], a.dtype, backend):
            return gemm_reduce_op(a, b, op, out_dtype, backend)  # type: ignore[no-any-return]
    left = a.float() if checks.is_mixed(a, b) else a
    product = route(MATMUL, left, b, None, 1.0, 1.0, None, out_dtype, backend)
    return product, unfused.reduce_rows(a, op)


def _suits_operator(tensors: list[Tensor], dtype: torch.dtype, backend: str | None) -> bool:
    if backend is not None:
        check_backend("backend", backend)
    # A shard of K has only part of the sum that an activation needs.
    return dtype in FLOAT_TYPES and not any(is_distributed(type(tensor)) for tensor in tensors)
