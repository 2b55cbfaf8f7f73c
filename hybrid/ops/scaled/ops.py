"""The scaled operators that tracers see. A new result is contiguous."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...dispatch.internals import never_compiled
from ...dispatch.runtime.grouped import grouped_gemm
from ...dispatch.runtime.scaled import scaled_gemm
from ..forms import without_kernels
from ..grouped.fallback import grouped_shape
from ..grouped.ops import route_grouped
from ..library import define, register_autograd
from ..routing import multiply
from . import fallback
from .derivatives import record

never_compiled(scaled_gemm)


@never_compiled
def compute(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    backend: str | None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    arguments = a, b, scale_a, scale_b, bias, out_dtype, out, accumulate, fast_accum
    result = scaled_gemm(*arguments, backend)
    if result is None:
        return without_kernels(fallback.product, *arguments)
    if out is not None:
        increment_version(out)
    return result


@never_compiled
def _compute_into(out: Tensor, accumulate: bool, *arguments: Any) -> None:
    compute(*arguments, out, accumulate)  # type: ignore[call-arg]


@never_compiled
def compute_grouped(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None, backend: str | None
) -> Tensor:
    result = grouped_gemm(a, b, offs, scale_a, scale_b, None, False, backend)
    if result is None:
        return without_kernels(fallback.grouped_product, a, b, scale_a, scale_b, offs)
    return result


def _fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    _scale_a, _scale_b, _bias, out_dtype, *_ = rest
    if a.ndim != 2 or b.ndim != 2:
        raise RuntimeError(f"a and b must have 2 dimensions, not {a.ndim} and {b.ndim}")
    return a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype)


def _fake_grouped(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    _scale_a, _scale_b, offs, _backend = rest
    return a.new_empty(grouped_shape(a, b, offs), dtype=torch.bfloat16)


def _record(compute: Callable[[], Tensor], *arguments: Any) -> Tensor:
    a, b, scale_a, scale_b, bias, _out_dtype, _fast_accum, backend = arguments
    return record((a, b, scale_a, scale_b, None), bias, compute, _multiply, backend)


def _record_grouped(compute: Callable[[], Tensor], *arguments: Any) -> Tensor:
    return record(arguments[:5], None, compute, route_grouped, arguments[5])


def _multiply(a: Tensor, b: Tensor, _offs: Tensor | None, backend: str | None) -> Tensor:
    return multiply(a, b, 1.0, None, backend)


_OPERANDS = "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b"
_ARGUMENTS = f"{_OPERANDS}, Tensor? bias, ScalarType out_dtype, bool fast_accum, str? backend"
scaled_gemm_op = define(f"scaled_gemm({_ARGUMENTS}) -> Tensor", compute, _fake)
scaled_gemm_into_op = define(
    f"scaled_gemm_into(Tensor(a!) out, bool accumulate, {_ARGUMENTS}) -> ()",
    _compute_into,
    lambda *_arguments: None,
)
scaled_grouped_gemm_op = define(
    f"scaled_grouped_gemm({_OPERANDS}, Tensor? offs, str? backend) -> Tensor",
    compute_grouped,
    _fake_grouped,
)
register_autograd(scaled_gemm_op, _record)
register_autograd(scaled_grouped_gemm_op, _record_grouped)
