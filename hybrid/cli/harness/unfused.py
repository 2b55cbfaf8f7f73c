"""A shape's call as eager torch makes it fastest: what we are timed and judged beside."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...dispatch.internals import addmm_activation
from ...dispatch.planning.shape import Shape
from ...dispatch.problem import NO_FUSION, Fusion
from ...ops.fused.unfused import ACTIVATIONS
from .timing import Call, Result


def ways(shape: Shape, device: torch.device) -> list[Call]:
    """The sequences of which one is torch's fastest. The first is the most accurate."""
    if not shape.work.is_fused:
        return [_multiplier(shape)]
    if shape.work.residual and shape.work.fusion == NO_FUSION and not shape.bias:
        # One call, but it may first copy the residual, so it is not always the faster.
        multiply = _multiplier(shape)
        return [lambda a, b, _, residual: multiply(a, b, residual), expression(shape)]
    return [expression(shape, with_epilogue=_has_epilogue(shape, device))]


def expression(shape: Shape, with_epilogue: bool = False) -> Call:
    """In place of slopes it returns the product, which is what torch keeps for a backward pass."""
    multiply, fusion = _multiplier(shape), shape.work.fusion
    use_gelu = fusion.activation == "gelu_tanh"

    def call(a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Result:
        if with_epilogue:
            assert bias is not None
            out = product = addmm_activation(bias, a, b, use_gelu=use_gelu)
        else:
            product = multiply(a.to(b.dtype), b, bias)
            out = activate(fusion, product)
        if residual is not None:
            out = out + residual
        if fusion.saves_slopes:
            return out, product
        return (out, row_sums(fusion, a, torch.float32)) if fusion.reduction else out

    return call


def activate(fusion: Fusion, product: Tensor) -> Tensor:
    gate, up = product.chunk(2, -1) if fusion.gated else (product, None)
    if fusion.activation:
        gate = ACTIVATIONS[fusion.activation].function(gate)
    return gate if up is None else gate * up


def row_sums(fusion: Fusion, a: Tensor, dtype: torch.dtype) -> Tensor:
    if fusion.reduction == "sum":
        return a.sum(-1, dtype=dtype)
    # One pass over `a`, where squaring it first would take three.
    norms: Tensor = torch.linalg.vector_norm(a, dim=-1, dtype=dtype)
    return norms.square()


def _multiplier(shape: Shape) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    plain: Callable[..., Tensor] = torch.bmm if shape.batch > 1 else torch.mm
    adding: Callable[..., Tensor] = torch.baddbmm if shape.batch > 1 else torch.addmm
    widening = {"out_dtype": shape.result_type} if shape.out_dtype else {}

    def multiply(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor:
        if addend is None:
            return plain(a, b, **widening)
        # Some releases do not broadcast a bias when given `out_dtype`.
        return adding(addend.expand(*a.shape[:-1], -1) if widening else addend, a, b, **widening)

    return multiply


def _has_epilogue(shape: Shape, device: torch.device) -> bool:
    """Whether `torch._addmm_activation` fits. Its GELU is the tanh form on a GPU alone."""
    gelu = "gelu_tanh" if device.type == "cuda" else None
    fusions = [Fusion(activation) for activation in ("relu", gelu) if activation]
    return shape.bias and shape.batch == 1 and not shape.out_dtype and shape.work.fusion in fusions
