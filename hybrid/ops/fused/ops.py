"""The fused operators that tracers see. Their results are contiguous.

`hybrid::fused_gemm` is activation(a @ b + addend) + residual, or its gated form, for a matrix `b`.
Its result has the residual's dtype. Only its autograd kernel turns to the variant that writes
slopes, so one exported graph serves both training and inference.
"""

from typing import Any

import torch
from torch import Tensor

from ...dispatch.internals import any_requires_grad, below_autograd, never_compiled
from ...dispatch.planning.request import result_dtype
from ...dispatch.problem import Fusion
from ...dispatch.problem.lowering import result_shape
from ...dispatch.runtime.gemm import fused_gemm
from .. import autocast
from ..eager import is_transforming
from ..gemm import compute_gemm, gemm_op, multiply
from ..library import LIBRARY, define, register_autocast
from . import unfused
from .derivatives import needs_slopes, record_epilogue, record_reduction

Pair = tuple[Tensor, Tensor]


@never_compiled
def _compute(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    gated: bool,
    backend: str | None,
    saves_slopes: bool = False,
) -> Any:
    dtype = (a if residual is None else residual).dtype
    fusion = Fusion(activation, gated, saves_slopes)
    if (results := fused_gemm(a, b, fusion, addend, residual, dtype, backend)) is not None:
        return results if saves_slopes else results[0]
    product = compute_gemm(a, b, addend, 1.0, 1.0, None, backend)
    out = unfused.finish(product, residual, activation, gated).contiguous()
    if saves_slopes and activation is not None:
        return out, unfused.slopes(product, activation, gated).to(dtype).contiguous()
    return out


@never_compiled
def _compute_with_slopes(*arguments: Any) -> Any:
    return _compute(*arguments, saves_slopes=True)  # type: ignore[misc]


def _fake(
    a: Tensor,
    b: Tensor,
    _addend: Tensor | None,
    residual: Tensor | None,
    _activation: str | None,
    gated: bool,
    _backend: str | None,
) -> Tensor:
    width = b.shape[1] // 2 if gated else b.shape[1]
    return (a if residual is None else residual).new_empty(*a.shape[:-1], width)


def _fake_with_slopes(a: Tensor, b: Tensor, *rest: Any) -> Pair:
    out = _fake(a, b, *rest)
    return out, out.new_empty(*a.shape[:-1], b.shape[1])


@never_compiled
def _differentiate(
    a: Tensor, b: Tensor, addend: Tensor | None, residual: Tensor | None, *settings: Any
) -> Tensor:
    activation, gated, backend = settings
    if is_transforming():
        product = gemm_op(a, b, addend, 1.0, 1.0, None, backend)
        return unfused.finish(product, residual, activation, gated)
    tensors = a, b, addend, residual
    trains = torch.is_grad_enabled() and any_requires_grad(a, b, addend)
    with below_autograd():
        if trains and needs_slopes(activation, gated, residual):
            results = fused_gemm_with_slopes_op(*tensors, *settings)
        else:
            results = fused_gemm_op(*tensors, *settings), None
    if not (torch.is_grad_enabled() and any_requires_grad(*tensors)):
        return results[0]  # type: ignore[no-any-return]
    product_settings = multiply, 1.0, 1.0, None, backend
    return record_epilogue(tensors, results, product_settings, Fusion(activation, gated))


def _cast(*arguments: Any) -> tuple[Any, ...]:
    *tensors, _out_dtype = autocast.cast_with_residual(*arguments[:4])
    return *tensors, *arguments[4:]


def without_repeats(sums: Tensor, a: Tensor) -> Tensor:
    """A kernel's row sums in the shape of `a`, where the batch of `b` has broadcast it."""
    if sums.ndim == a.ndim - 1 and sums.shape == a.shape[:-1]:
        return sums
    first = (0,) * (sums.ndim - a.ndim + 1) + tuple(map(slice, a.shape[:-1]))
    return sums[first].clone(memory_format=torch.contiguous_format)


@never_compiled
def _compute_reduction(
    a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None, backend: str | None
) -> Pair:
    results: Any = fused_gemm(a, b, Fusion(reduction=op), None, None, out_dtype, backend)
    if results is not None:
        return results[0], without_repeats(results[1], a)
    product = compute_gemm(a.to(b.dtype), b, None, 1.0, 1.0, out_dtype, backend)
    return product, unfused.reduce_rows(a, op).contiguous()


def _fake_reduction(
    a: Tensor, b: Tensor, _op: str, out_dtype: torch.dtype | None, _backend: str | None
) -> Pair:
    product = a.new_empty(result_shape(a.shape, b.shape), dtype=result_dtype(b.dtype, out_dtype))
    return product, a.new_empty(a.shape[:-1], dtype=torch.float32)


@never_compiled
def _differentiate_reduction(
    a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None, backend: str | None
) -> Pair:
    if is_transforming():
        return multiply(a.to(b.dtype), b, 1.0, out_dtype, backend), unfused.reduce_rows(a, op)
    with below_autograd():
        results: Pair = gemm_reduce_op(a, b, op, out_dtype, backend)
    if not (torch.is_grad_enabled() and any_requires_grad(a, b)):
        return results
    return record_reduction(a, b, results, (multiply, 1.0, 1.0, out_dtype, backend), op)


def _cast_reduction(
    a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None, backend: str | None
) -> tuple[Any, ...]:
    if out_dtype is None:
        a, b, _ = autocast.cast(a, b, None)
    return a, b, op, out_dtype, backend


_TENSORS = "Tensor a, Tensor b, Tensor? addend, Tensor? residual"
fused_gemm_op = define(
    f"fused_gemm({_TENSORS}, str? activation, bool gated, str? backend) -> Tensor", _compute, _fake
)
fused_gemm_with_slopes_op = define(
    f"fused_gemm_with_slopes({_TENSORS}, str activation, bool gated, str? backend) "
    "-> (Tensor, Tensor)",
    _compute_with_slopes,
    _fake_with_slopes,
)
gemm_reduce_op = define(
    "gemm_reduce(Tensor a, Tensor b, str op, ScalarType? out_dtype, str? backend) "
    "-> (Tensor, Tensor)",
    _compute_reduction,
    _fake_reduction,
)
# Under the second key, `torch.func` meets only the unfused form, for which it has rules.
for _key in "Autograd", "FuncTorchDynamicLayerFrontMode":
    LIBRARY.impl(fused_gemm_op, _differentiate, _key)
    LIBRARY.impl(gemm_reduce_op, _differentiate_reduction, _key)
register_autocast(fused_gemm_op, _cast)
register_autocast(gemm_reduce_op, _cast_reduction)
