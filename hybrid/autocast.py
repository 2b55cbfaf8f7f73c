"""Casting a GEMM's operands as `torch.autocast` does for torch's own."""

import torch
from torch import Tensor

from .dispatch.request import HALF_TYPES

DEVICE_TYPES = "cuda", "cpu"


def cast(a: Tensor, b: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    device_type = a.device.type
    if device_type not in DEVICE_TYPES or not torch.is_autocast_enabled(device_type):
        return a, b, addend
    dtype = torch.get_autocast_dtype(device_type)
    return _cast(a, dtype), _cast(b, dtype), None if addend is None else _cast(addend, dtype)


def cast_with_residual(
    a: Tensor, b: Tensor, addend: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, torch.dtype | None]:
    """Also gives the `out_dtype`: a float32 residual keeps its precision, as in torch's sum."""
    a, b, addend = cast(a, b, addend)
    device_type = a.device.type
    is_enabled = device_type in DEVICE_TYPES and torch.is_autocast_enabled(device_type)
    if residual is None or not is_enabled or a.dtype not in HALF_TYPES:
        return a, b, addend, residual, None
    if residual.dtype == torch.float32:
        return a, b, addend, residual, torch.float32
    return a, b, addend, _cast(residual, a.dtype), None


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    own = tensor.dtype
    is_eligible = own != dtype and own.is_floating_point and own != torch.float64
    return tensor.to(dtype) if is_eligible else tensor
