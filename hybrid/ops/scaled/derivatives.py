"""A scaled product's derivatives: those of the plain product of its dequantised operands."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.problem.options import pin_options
from .. import autocast
from ..derivatives import Node
from ..eager import is_transforming
from ..grouped.derivatives import Multiply, gradients
from .factors import dequantize, factors
from .straight_through import source_of, stand_in_for

Operands = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]  # a, b, scale_a, scale_b, offs


class ScaledProduct(Node):
    """Its inputs stand in for the dequantised operands, so that only 8-bit ones are saved."""

    @staticmethod
    def forward(
        ctx: Any,
        wide_a: Tensor | None,
        wide_b: Tensor | None,
        bias: Tensor | None,
        compute: Callable[[], Tensor],
        operands: Operands,
        multiply: Multiply,
        backend: str | None,
    ) -> Tensor:
        ctx.save_for_backward(wide_a, wide_b, *(x if x is None else x.detach() for x in operands))
        ctx.call = multiply, backend, None if bias is None else bias.shape
        return compute()

    @staticmethod
    @autocast.ignored
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (multiply, backend, bias_shape), needs = ctx.call, ctx.needs_input_grad
        wide_a, wide_b, a, b, scale_a, scale_b, offs = ctx.saved_tensors
        of_a, of_b = factors(a, b, scale_a, scale_b, offs)
        both = gradients(
            lambda x, y: multiply(x, y, offs, backend),
            grad,
            _restored(a, of_a, wide_a, grad.dtype) if needs[1] else None,
            _restored(b, of_b, wide_b, grad.dtype) if needs[0] else None,
            a.stride(),
            b.stride(),
        )
        grad_bias = grad.float().sum_to_size(bias_shape) if needs[2] else None
        return *both, grad_bias, None, None, None, None


def record(
    operands: Operands,
    bias: Tensor | None,
    compute: Callable[[], Tensor],
    multiply: Multiply,
    backend: str | None,
) -> Tensor:
    """`compute()`, made differentiable. `multiply` is the same product without scales."""
    stand_ins = _stand_in(operands, 0), _stand_in(operands, 1)
    result: Tensor = ScaledProduct.apply(*stand_ins, bias, compute, operands, multiply, backend)
    pin_options(result)
    return result


def _stand_in(operands: Operands, side: int) -> Tensor | None:
    values, scale = operands[side], operands[2 + side]
    assert values is not None
    assert scale is not None
    if not (values.requires_grad or scale.requires_grad or is_transforming()):
        return None
    if (source := source_of(values, scale)) is not None:
        return source
    if values.requires_grad:
        warnings.warn(
            f"{'ab'[side]} requires a gradient, which autograd rounds to {values.dtype}. Operands "
            "from hybrid.quantize pass theirs on unrounded.",
            stacklevel=2,
        )
    return stand_in_for(dequantize(values, factors(*operands)[side]))


def _restored(values: Tensor, factors: Tensor, wide: Tensor | None, dtype: torch.dtype) -> Tensor:
    restored = dequantize(values, factors)
    if wide is not None and torch.is_grad_enabled():
        restored = restored + wide  # zeros, which lead a second derivative to the operand
    return restored.to(dtype)
