"""Which way a scaled call goes: straight to a plan, or through an operator."""

import torch
from torch import Tensor, is_grad_enabled

from ...dispatch.internals import is_profiling
from ..eager import is_eager, is_transforming
from ..fused.checks import check_tensors
from ..profiling import profiled
from ..routing import is_protected
from .ops import (
    compute,
    compute_grouped,
    scaled_gemm_into_op,
    scaled_gemm_op,
    scaled_grouped_gemm_op,
)

_profiled = profiled("hybrid::scaled_gemm", compute)
_profiled_grouped = profiled("hybrid::scaled_grouped_gemm", compute_grouped)


def route_scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    out: Tensor | None,
    accumulate: bool,
    fast_accum: bool,
    backend: str | None,
) -> Tensor:
    is_direct = _is_direct(a, b, scale_a, scale_b, bias, out)
    if not is_direct:
        operands = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
        check_tensors(operands, {"bias": bias, "out": out})
    differentiates = not is_direct and (_records(a, b, scale_a, scale_b, bias) or is_transforming())
    if out is not None and (differentiates or is_protected(out)):
        raise RuntimeError(
            "out cannot be used while gradients are recorded, nor be an inference tensor "
            "outside inference mode"
        )
    arguments = a, b, scale_a, scale_b, bias, out_dtype or torch.bfloat16, fast_accum, backend
    if is_direct:
        return (_profiled if is_profiling() else compute)(*arguments, out, accumulate)
    if out is not None:
        scaled_gemm_into_op(out, accumulate, *arguments)
        return out
    if accumulate:
        raise RuntimeError("accumulate=True needs a float32 out, not None")
    return scaled_gemm_op(*arguments)  # type: ignore[no-any-return]


def route_scaled_grouped(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None, backend: str | None
) -> Tensor:
    if _is_direct(a, b, scale_a, scale_b, offs):
        run = _profiled_grouped if is_profiling() else compute_grouped
        return run(a, b, scale_a, scale_b, offs, backend)
    check_tensors({"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}, {"offs": offs})
    return scaled_grouped_gemm_op(a, b, scale_a, scale_b, offs, backend)  # type: ignore[no-any-return]


def _is_direct(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Tensor | None
) -> bool:
    if a is None or b is None or scale_a is None or scale_b is None:
        return False
    return is_eager(a, b, scale_a, scale_b, *rest) and not _records(a, b, scale_a, scale_b, *rest)


def _records(*tensors: Tensor | None) -> bool:
    return is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
