"""Casting a GEMM's operands as `torch.autocast` does for torch's own."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..dispatch.internals import Function, disable_autocast, is_any_autocast_enabled
from ..dispatch.problem.call import Call
from ..dispatch.problem.formats import HALF_TYPES
from ..dispatch.problem.lowering import Layout
from ..dispatch.runtime.executor import Tensors
from .eager import PLAIN, is_eager

DEVICE_TYPES = "cuda", "cpu"


def dtype_on(device: torch.device) -> torch.dtype | None:
    """What autocast casts a product's operands to, if it is on."""
    is_enabled = device.type in DEVICE_TYPES and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else None


def cast(a: Tensor, b: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    if (dtype := dtype_on(a.device)) is None:
        return a, b, addend
    left = _cast(a, dtype)
    right = left if b is a else _cast(b, dtype)
    if left is not a and right is not left and _is_transpose(b, a):
        # The product is planned as symmetric only if both operands read one copy. Assigning the
        # data leaves each with its own way back to its gradient.
        right.data = left.mT
    return left, right, None if addend is None else _cast(addend, dtype)


def cast_with_residual(
    a: Tensor, b: Tensor, addend: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, torch.dtype | None]:
    """Also gives the `out_dtype`: a float32 residual keeps its precision, as in torch's sum."""
    a, b, addend = cast(a, b, addend)
    if residual is None or dtype_on(a.device) is None or a.dtype not in HALF_TYPES:
        return a, b, addend, residual, None
    if residual.dtype == torch.float32:
        return a, b, addend, residual, torch.float32
    return a, b, addend, _cast(residual, a.dtype), None


def cast_call(call: Call, tensors: Tensors) -> tuple[Call, Tensors]:
    """8-bit operands stay as they are, and so do the inputs of a user's epilogue."""
    preset, (a, b, *rest) = call.graph.preset, tensors
    if call.scaled or (call.out_dtype is not None and not (preset and preset.residual)):
        return call, tensors
    if preset is None or call.grouped:
        return call, (*cast(a, b, None)[:2], *rest)
    terms = rest[0] if preset.addend else None, rest[-1] if preset.residual else None
    *cast_tensors, out_dtype = cast_with_residual(a, b, *terms)
    present = tuple(x for x in cast_tensors if isinstance(x, Tensor))
    return call._replace(out_dtype=out_dtype), present


def ignored(backward: Function) -> Function:
    """Keep a backward pass in the dtypes of its forward pass.

    torch.compile traces it under the forward pass's autocast, which would cast the products of a
    call that autocast itself left alone.
    """

    @functools.wraps(backward)
    def without_autocast(*arguments: Any) -> Any:
        if not is_any_autocast_enabled():
            return backward(*arguments)
        with disable_autocast():
            return backward(*arguments)

    return without_autocast  # type: ignore[return-value]


def _is_transpose(b: Tensor, a: Tensor) -> bool:
    """Only of eager tensors: a compiled graph may later be given two that are unrelated."""
    if is_dynamo_compiling() or type(a) not in PLAIN or type(b) not in PLAIN:
        return False
    try:
        if a.data_ptr() != b.data_ptr() or a.ndim < 2 or not is_eager(a, b):
            return False
        return Layout.of(b) == Layout.of(a.mT)
    except RuntimeError:  # a sparse or nested tensor, or a transform's
        return False


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    own = tensor.dtype
    is_eligible = own != dtype and own.is_floating_point and own != torch.float64
    return tensor.to(dtype) if is_eligible else tensor
