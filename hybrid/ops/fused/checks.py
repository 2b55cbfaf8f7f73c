"""The fused functions' errors. Wrong tensors raise RuntimeError, as in torch."""

from typing import Any

import torch
from torch import Tensor

from ...dispatch.planning.request import HALF_TYPES, require_tensors, result_dtype
from ...dispatch.problem import ACTIVATIONS, REDUCTIONS, Fusion
from ...dispatch.problem.lowering import result_shape
from ..forms import broadcasts


def check_name(argument: str, name: Any, names: tuple[str, ...]) -> None:
    if not isinstance(name, str) or name not in names:
        listed = ", ".join([repr(known) for known in names])
        raise ValueError(f"{argument} must be one of {listed}, not {name!r}")


def check_activation(activation: Any, gated: bool) -> None:
    if gated or activation is not None:
        check_name("activation", activation, ACTIVATIONS)


def check_tensors(required: dict[str, Any], optional: dict[str, Any]) -> None:
    require_tensors(**required, **{name: x for name, x in optional.items() if x is not None})


def admit_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    fusion: Fusion,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Every check of a linear layer on dense tensors. Returns the product's right operand."""
    check_activation(fusion.activation, fusion.gated)
    check_layer_shapes(x, weight, bias, residual, fusion.gated)
    others = ("weight", weight, x.dtype), ("bias", bias, x.dtype)
    for name, tensor, dtype in *others, ("residual", residual, out_dtype or x.dtype):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"{name} must be on x's device, {x.device}, not {tensor.device}")
        if tensor is not None and tensor.dtype != dtype:
            raise RuntimeError(f"{name} must have dtype {dtype}, not {tensor.dtype}")
    return weight.t()


def check_layer_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gated: bool
) -> None:
    if weight.ndim != 2:
        raise RuntimeError(f"weight must have 2 dimensions, not {weight.ndim}")
    width, k = weight.shape
    if gated and width % 2 != 0:
        raise RuntimeError(f"weight must have an even number of rows, gate and up, not {width}")
    if x.is_nested:  # it has no shape to compare
        return
    if x.ndim == 0 or x.shape[-1] != k:
        raise RuntimeError(
            f"x {tuple(x.shape)} must end in {k}, as weight {tuple(weight.shape)} does"
        )
    product = *x.shape[:-1], width
    if bias is not None:
        if gated and (bias.ndim != 1 or bias.shape[0] != width):
            raise RuntimeError(f"bias must have shape {(width,)}, not {tuple(bias.shape)}")
        if not broadcasts(bias.shape, product):
            raise RuntimeError(f"bias {tuple(bias.shape)} does not broadcast to {product}")
    if residual is not None and not broadcasts(residual.shape, product):
        raise RuntimeError(f"residual {tuple(residual.shape)} does not broadcast to {product}")


def admit_reduction(
    a: Tensor,
    b: Tensor,
    _addend: None,
    _residual: None,
    fusion: Fusion,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Every check of `matmul_reduce` on dense tensors."""
    check_name("op", fusion.reduction, REDUCTIONS)
    result_shape(a.shape, b.shape)
    if b.device != a.device:
        raise RuntimeError(f"b must be on a's device, {a.device}, not {b.device}")
    if a.is_complex():
        raise RuntimeError(f"a must be real, as its reduction is float32, not {a.dtype}")
    if b.dtype != a.dtype and not is_mixed(a, b):
        raise RuntimeError(
            f"b must have a's dtype, {a.dtype}, or float32 for a 16-bit a, not {b.dtype}"
        )
    result_dtype(b.dtype, out_dtype)
    return b


def is_mixed(a: Tensor, b: Tensor) -> bool:
    return a.dtype in HALF_TYPES and b.dtype == torch.float32
