"""Which way a call goes: straight to a plan, through an operator, or as plain torch.

An eager call on plain tensors skips torch's dispatcher, and its arguments are checked only on a
cache miss. Dynamo traces the other ways, so they make no `Call`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ..dispatch.internals import (
    any_requires_grad,
    is_any_autocast_enabled,
    is_profiling,
    never_compiled,
)
from ..dispatch.problem import ROW_SUMS
from ..dispatch.problem.call import Call, is_mixed
from ..dispatch.problem.epilogue.graph import Preset
from ..dispatch.problem.epilogue.presets import graph_of
from ..dispatch.problem.epilogue.reference import unfused
from ..dispatch.problem.formats import FLOAT_TYPES
from ..dispatch.problem.options import check_backend
from ..dispatch.runtime.executor import Scalars, Tensors
from . import autocast, autograd, backward, calls, checks, operators, quantizing, reference
from .eager import is_eager, is_transforming
from .plain import routing as plain
from .plain.forms import GENERAL, LINEAR, MATMUL
from .plain.subclasses import is_distributed
from .profiling import in_range, operator_name
from .scales import Scale, by_levels


@never_compiled
def route(
    call: Call, tensors: Tensors, scalars: Scalars = (), out: Tensor | None = None
) -> Sequence[Tensor]:
    """Any call for which `is_eager` holds."""
    if is_any_autocast_enabled():
        call, tensors = autocast.cast_call(call, tensors)
    records = is_grad_enabled() and any_requires_grad(*tensors)
    if records and call.graph.quantizes:
        return quantizing.differentiably(call, tensors, scalars, route)
    computed = backward.saving(call, tensors) if records else call
    if is_profiling():
        with in_range(operator_name(call), (*tensors, out)):
            results = _compute(computed, tensors, scalars, out)
    else:
        results = _compute(computed, tensors, scalars, out)
    if results is None:
        return reference.composed(call, tensors, scalars, _plain_product, route)
    if not records:
        return results
    return autograd.record(call, tensors, scalars, lambda: results, _PRODUCTS)


def _compute(call: Call, tensors: Tensors, scalars: Scalars, out: Tensor | None) -> Tensors | None:
    results = operators.by_kernel(call, tensors, scalars, out)
    if results is not None or call.is_composed:
        return results
    with torch.no_grad():
        return operators.by_torch(call, tensors, scalars, out)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    gated: bool,
    backend: str | None,
) -> Tensor:
    if x is not None and weight is not None and is_eager(x, weight, bias, residual):
        prepared = calls.layer(x, weight, bias, residual, activation, gated, backend, None, True)
        return route(*prepared)[0]
    checks.check_tensors({"x": x, "weight": weight}, {"bias": bias, "residual": residual})
    checks.check_activation(activation, gated)
    tensors = [tensor for tensor in (x, weight, bias, residual) if tensor is not None]
    if all(plain.is_dense(tensor) for tensor in tensors):
        x, weight, bias, residual, dtype = autocast.cast_with_residual(x, weight, bias, residual)
        checks.check_layer(x, weight, bias, residual, gated, dtype)
        if suits_operator(tensors, x.dtype, backend):
            arguments = x, weight.t(), bias, residual, activation, gated, backend
            return operators.fused_gemm_op(*arguments)  # type: ignore[no-any-return]
        product = _plain_product(x, weight.t(), bias, 1.0, 1.0, None, backend)
    else:  # a subclass has its own rules for dtypes and devices
        checks.check_layer_shapes(x, weight, bias, residual, gated)
        product = plain.route(LINEAR, x, weight, bias, 1.0, 1.0, None, None, backend)
    return unfused(product, residual, activation, gated)


def with_row_sums(
    a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    if a is not None and b is not None and is_eager(a, b):
        product, sums = route(*calls.with_row_sums(a, b, op, out_dtype, backend))
        return product, sums
    checks.check_tensors({"a": a, "b": b}, {})
    checks.check_name("op", op, ROW_SUMS)
    if plain.is_dense(a) and plain.is_dense(b):
        if out_dtype is None:
            a, b, _ = autocast.cast(a, b, None)
        checks.check_row_sums(a, b, op, out_dtype)
        if suits_operator([a, b], a.dtype, backend):
            return operators.gemm_reduce_op(a, b, op, out_dtype, backend)  # type: ignore[no-any-return]
    left = a.float() if is_mixed(a, b) else a
    product = plain.route(MATMUL, left, b, None, 1.0, 1.0, None, out_dtype, backend)
    return product, reference.row_sums(a, op)


def scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Scale,
    scale_b: Scale,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    out: Tensor | None,
    accumulate: bool,
    fast_accum: bool,
    backend: str | None,
) -> Tensor:
    scales, out_dtype = by_levels(scale_a, scale_b), out_dtype or torch.bfloat16
    operands = a, b, *scales
    are_given = a is not None and b is not None and scale_a is not None and scale_b is not None
    is_direct = are_given and is_eager(*operands, bias, out)
    if not is_direct:
        named = {"a": a, "b": b, **checks.named_scales(scales)}
        checks.check_tensors(named, {"bias": bias, "out": out})
    if out is not None:
        records = is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (*operands, bias)
        )
        if records or plain.is_protected(out) or (not is_direct and is_transforming()):
            raise RuntimeError(
                "out cannot be used while gradients are recorded, nor be an inference tensor "
                "outside inference mode"
            )
    if is_direct:
        settings = bias, out_dtype, out, accumulate, fast_accum, backend
        call, tensors = calls.scaled(a, b, scale_a, scale_b, *settings)
        return route(call, tensors, (), out)[0]
    if len(scales) > 2:
        return _in_two_levels(operands, bias, out_dtype, out, accumulate, backend)
    arguments = *operands, bias, out_dtype, fast_accum, backend
    if out is not None:
        operators.scaled_gemm_into_op(out, accumulate, *arguments)
        return out
    if accumulate:
        checks.check_accumulation(out)
    return operators.scaled_gemm_op(*arguments)  # type: ignore[no-any-return]


def _in_two_levels(
    operands: Tensors,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    out: Tensor | None,
    accumulate: bool,
    backend: str | None,
) -> Tensor:
    """The operators that have names take one scale for each operand."""
    if accumulate:
        checks.check_accumulation(out)
    if out is not None and out_dtype == torch.bfloat16:
        out_dtype = out.dtype
    inputs = [x for x in (bias, out if accumulate else None) if x is not None]
    settings = _ADDITIONS[len(inputs)], out_dtype, 2, False, backend
    result: Tensor = operators.fused_matmul_op([*operands, *inputs], None, *settings)[0]
    if out is not None and (out.shape, out.dtype) != (result.shape, result.dtype):
        raise RuntimeError(f"out must be {result.dtype} of shape {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def grouped(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    backend: str | None,
    scale_a: Scale | None = None,
    scale_b: Scale | None = None,
) -> Tensor:
    scales = () if scale_a is scale_b is None else by_levels(scale_a, scale_b)
    if a is not None and b is not None and is_eager(a, b, offs, *scales):
        return route(*calls.grouped(a, b, offs, scale_a, scale_b, None, False, backend))[0]
    checks.check_both_scales(scale_a, scale_b)
    checks.check_tensors({"a": a, "b": b}, {"offs": offs, **checks.named_scales(scales)})
    if len(scales) > 2:
        tensors, settings = [a, b, *scales, *([] if offs is None else [offs])], (2, True, backend)
        return operators.fused_matmul_op(tensors, None, _ADDITIONS[0], None, *settings)[0]  # type: ignore[no-any-return]
    if scale_a is None:
        return operators.grouped_gemm_op(a, b, offs, backend)  # type: ignore[no-any-return]
    return operators.scaled_grouped_gemm_op(a, b, scale_a, scale_b, offs, backend)  # type: ignore[no-any-return]


def suits_operator(tensors: list[Tensor], dtype: torch.dtype, backend: str | None) -> bool:
    if backend is not None:
        check_backend("backend", backend)
    # A shard of K has only part of the sum that an activation needs.
    return dtype in FLOAT_TYPES and not any(is_distributed(type(tensor)) for tensor in tensors)


def _plain_product(a: Tensor, b: Tensor, addend: Tensor | None, *settings: Any) -> Tensor:
    """With the arguments of `hybrid::gemm`."""
    alpha, beta, out_dtype, backend = settings
    return plain.route(GENERAL, a, b, addend, alpha, beta, None, out_dtype, backend)


# The graphs of a product plus no matrix, plus one, and plus two.
_ADDITIONS = [graph_of(Preset(count > 0, residual=count > 1)).text for count in range(3)]
_PRODUCTS = autograd.Products(plain.multiply, grouped)
