"""`hybrid::gemm`, the operator that tracers, transforms and subclasses see.

It is alpha * a @ b + beta * addend by torch.matmul's shape rules, with a contiguous result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.internals import disable_autocast, never_compiled
from ...dispatch.problem.call import result_dtype
from ...dispatch.problem.lowering import result_shape
from ...dispatch.problem.options import with_fallback_guard
from ...dispatch.runtime.gemm import gemm
from .. import autocast
from ..library import LIBRARY, define, register_autocast, register_autograd
from . import derivatives
from .forms import GENERAL


def multiply(
    a: Tensor, b: Tensor, alpha: float, out_dtype: torch.dtype | None, backend: str | None
) -> Tensor:
    return gemm_op(a, b, None, alpha, 1.0, out_dtype, backend)  # type: ignore[no-any-return]


@never_compiled
def compute_gemm(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    backend: str | None,
) -> Tensor:
    result = gemm(a, b, addend, alpha, beta, None, out_dtype, backend)
    if result is None:
        arguments = a, b, addend, alpha, beta, None, out_dtype
        result = with_fallback_guard(GENERAL.by_torch, *arguments).contiguous()
    return result


def _fake(
    a: Tensor,
    b: Tensor,
    _addend: Tensor | None,
    _alpha: float,
    _beta: float,
    out_dtype: torch.dtype | None,
    _backend: str | None,
) -> Tensor:
    return a.new_empty(result_shape(a.shape, b.shape), dtype=result_dtype(a.dtype, out_dtype))


def _record(
    compute: Callable[[], Tensor], a: Tensor, b: Tensor, addend: Tensor | None, *settings: Any
) -> Tensor:
    if a.is_complex():
        raise NotImplementedError("hybrid::gemm has no derivative for complex tensors")
    return derivatives.record(a, b, addend, compute, (multiply, *settings))


@never_compiled
def _autocast(a: Tensor, b: Tensor, addend: Tensor | None, *settings: Any) -> Any:
    _alpha, _beta, out_dtype, _backend = settings
    operands = autocast.cast(a, b, addend) if out_dtype is None else (a, b, addend)
    with disable_autocast():
        return gemm_op(*operands, *settings)


def _vmap(
    info: Any,
    dims: tuple[int | None, ...],
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    *settings: Any,
) -> tuple[Tensor, int]:
    """The mapped dimension becomes the outermost batch dimension of one call."""
    a, b = _mapped_first(a, dims[0]), _mapped_first(b, dims[1])
    if dims[0] is None and dims[1] is None:
        a = a.expand(info.batch_size, *a.shape[1:])
    shape = result_shape(a.shape[1:], b.shape[1:])
    if addend is not None:
        addend = _with_rank(_mapped_first(addend, dims[2]), 1 + len(shape))
    # With a dimension before it, a vector would be taken for a matrix.
    if b.ndim == 2:
        b, addend = b.unsqueeze(-1), None if addend is None else addend.unsqueeze(-1)
    if a.ndim == 2:
        a, addend = a.unsqueeze(-2), None if addend is None else addend.unsqueeze(-2)
    rank = max(a.ndim, b.ndim)
    a, b = _with_rank(a, rank), _with_rank(b, rank)
    # Without batch dimensions, a shared matrix has its gradient summed inside one product.
    b = b.view(b.shape[-2:]) if dims[1] is None and b.shape[:-2].numel() == 1 else b
    return gemm_op(a, b, addend, *settings).view(info.batch_size, *shape), 0


def _mapped_first(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """New dimensions go after the mapped one."""
    return tensor[(slice(None), *[None] * (rank - tensor.ndim))]


gemm_op = define(
    "gemm(Tensor a, Tensor b, Tensor? addend, float alpha, float beta, ScalarType? out_dtype, "
    "str? backend) -> Tensor",
    compute_gemm,
    _fake,
)
register_autograd(gemm_op, _record)
register_autocast(gemm_op, _autocast)
torch.library.register_vmap(gemm_op, _vmap, lib=LIBRARY)
