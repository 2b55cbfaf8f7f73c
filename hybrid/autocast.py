"""Casting a GEMM's operands as `torch.autocast` does for torch's own."""

import torch
from torch import Tensor

DEVICE_TYPES = "cuda", "cpu"


def cast(a: Tensor, b: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    device_type = a.device.type
    if device_type not in DEVICE_TYPES or not torch.is_autocast_enabled(device_type):
        return a, b, addend
    dtype = torch.get_autocast_dtype(device_type)
    return _cast(a, dtype), _cast(b, dtype), None if addend is None else _cast(addend, dtype)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    own = tensor.dtype
    is_eligible = own != dtype and own.is_floating_point and own != torch.float64
    return tensor.to(dtype) if is_eligible else tensor
