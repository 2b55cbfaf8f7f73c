"""The public functions' own errors. Wrong tensors raise RuntimeError, as in torch."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch.problem import OUTER_SCALES, ROW_SUMS
from ..dispatch.problem.call import is_mixed, require_one_device, require_tensors, result_dtype
from ..dispatch.problem.epilogue.activations import ACTIVATIONS
from ..dispatch.problem.epilogue.presets import SCALES
from ..dispatch.problem.formats import FLOAT_TYPES, dtype_name
from ..dispatch.problem.lowering import Layout, broadcast, result_shape
from .plain.forms import broadcasts


def check_name(argument: str, name: Any, names: tuple[str, ...]) -> None:
    if not isinstance(name, str) or name not in names:
        listed = ", ".join([repr(known) for known in names])
        raise ValueError(f"{argument} must be one of {listed}, not {name!r}")


def check_activation(activation: Any, gated: bool) -> None:
    if gated or activation is not None:
        check_name("activation", activation, tuple(ACTIVATIONS))


def check_tensors(required: dict[str, Any], optional: dict[str, Any]) -> None:
    require_tensors(**required, **{name: x for name, x in optional.items() if x is not None})


def check_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    gated: bool,
    out_dtype: torch.dtype | None,
) -> None:
    """For dense tensors."""
    check_layer_shapes(x, weight, bias, residual, gated)
    others = ("weight", weight, x.dtype), ("bias", bias, x.dtype)
    for name, tensor, dtype in *others, ("residual", residual, out_dtype or x.dtype):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"{name} must be on x's device, {x.device}, not {tensor.device}")
        if tensor is not None and tensor.dtype != dtype:
            raise RuntimeError(f"{name} must have dtype {dtype}, not {tensor.dtype}")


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


def check_row_sums(a: Tensor, b: Tensor, op: str, out_dtype: torch.dtype | None) -> None:
    """Those of `matmul_reduce`, for dense tensors."""
    check_name("op", op, ROW_SUMS)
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


def check_scaled(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> None:
    optional = {name: x for name, x in (("bias", bias), ("out", out)) if x is not None}
    require_tensors(**optional)
    require_one_device(a, **optional)
    for name, tensor in optional.items():
        if tensor.dtype not in FLOAT_TYPES:
            found = dtype_name(tensor.dtype)
            raise RuntimeError(f"{name} must be bfloat16, float16 or float32, not {found}")
    if bias is not None and a.ndim == b.ndim == 2:
        broadcast("bias", Layout.of(bias), result_shape(a.shape, b.shape))


def check_accumulation(out: Tensor | None) -> None:
    if not isinstance(out, Tensor) or out.dtype != torch.float32:
        found = dtype_name(out.dtype) if isinstance(out, Tensor) else out
        raise RuntimeError(f"accumulate=True needs a float32 out, not {found}")


def named_scales(scales: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((*SCALES, *OUTER_SCALES), scales, strict=False))


def check_both_scales(scale_a: object, scale_b: object) -> None:
    if (scale_a is None) != (scale_b is None):
        missing = "scale_a" if scale_a is None else "scale_b"
        raise RuntimeError(f"scale_a and scale_b must be given together, and {missing} is None")
