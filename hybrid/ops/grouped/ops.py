"""`hybrid::grouped_gemm`, and the way around it that eager calls take."""

from typing import Any

from torch import Tensor, is_grad_enabled

from ...dispatch.internals import is_any_autocast_enabled, is_profiling, never_compiled
from ...dispatch.runtime.grouped import grouped_gemm
from .. import autocast
from ..eager import is_eager
from ..forms import without_kernels
from ..fused.checks import check_tensors
from ..library import define, register_autocast, register_autograd
from ..profiling import profiled
from . import fallback
from .derivatives import record

never_compiled(grouped_gemm)


def route_grouped(a: Tensor, b: Tensor, offs: Tensor | None, backend: str | None) -> Tensor:
    if a is None or b is None or not is_eager(a, b, offs):
        check_tensors({"a": a, "b": b}, {"offs": offs})
        return grouped_gemm_op(a, b, offs, backend)  # type: ignore[no-any-return]
    if is_any_autocast_enabled():
        a, b, _ = autocast.cast(a, b, None)
    run = _profiled if is_profiling() else _compute
    if (a.requires_grad or b.requires_grad) and is_grad_enabled():
        return record((a, b, offs), lambda: run(a, b, offs, backend), route_grouped, backend)
    return run(a, b, offs, backend)


@never_compiled
def _compute(a: Tensor, b: Tensor, offs: Tensor | None, backend: str | None) -> Tensor:
    result = grouped_gemm(a, b, offs, None, None, None, False, backend)
    return without_kernels(fallback.product, a, b, offs) if result is None else result


_profiled = profiled("hybrid::grouped_gemm", _compute)


def _fake(a: Tensor, b: Tensor, offs: Tensor | None, _backend: str | None) -> Tensor:
    return a.new_empty(fallback.grouped_shape(a, b, offs))


def _record(compute: Any, a: Tensor, b: Tensor, offs: Tensor | None, backend: str | None) -> Tensor:
    return record((a, b, offs), compute, grouped_gemm_op, backend)


def _cast(a: Tensor, b: Tensor, *rest: Any) -> tuple[Any, ...]:
    return *autocast.cast(a, b, None)[:2], *rest


grouped_gemm_op = define(
    "grouped_gemm(Tensor a, Tensor b, Tensor? offs, str? backend) -> Tensor", _compute, _fake
)
register_autograd(grouped_gemm_op, _record)
register_autocast(grouped_gemm_op, _cast)
