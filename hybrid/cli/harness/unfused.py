"""A shape's call as eager torch makes it fastest: what we are timed and judged beside."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...dispatch.internals import addmm_activation
from ...dispatch.planning.op_names import Op
from ...dispatch.planning.shape import Shape
from ...dispatch.problem.epilogue.reference import unfused
from .timing import Call, Result


def ways(shape: Shape, device: torch.device) -> list[Call]:
    """The sequences of which one is torch's fastest. The first is the most accurate."""
    if not shape.work.is_fused:
        return [_multiplier(shape)]
    if shape.work == Op(residual=True):
        # One call, but it may first copy the residual, so it is not always the faster.
        multiply = _multiplier(shape)
        return [lambda a, b, _, residual: multiply(a, b, residual), expression(shape)]
    return [expression(shape, with_epilogue=_has_epilogue(shape, device))]


def expression(shape: Shape, with_epilogue: bool = False) -> Call:
    """In place of a derivative it returns the product, which torch keeps for a backward pass."""
    multiply, work = _multiplier(shape), shape.work
    use_gelu = work.activation == "gelu_tanh"

    def call(a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Result:
        if with_epilogue:
            assert bias is not None
            out = product = addmm_activation(bias, a, b, use_gelu=use_gelu)
        else:
            product = multiply(a.to(b.dtype), b, bias)
            out = activate(work, product)
        if residual is not None:
            out = out + residual
        if work.saves_derivative:
            return out, product
        return (out, row_sums(work, a, torch.float32)) if work.row_sums else out

    return call


def activate(work: Op, product: Tensor) -> Tensor:
    return unfused(product, None, work.activation, work.gated)


def row_sums(work: Op, a: Tensor, dtype: torch.dtype) -> Tensor:
    if work.row_sums == "sum":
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
    ops = [Op(True, activation) for activation in ("relu", gelu) if activation]
    return shape.batch == 1 and not shape.out_dtype and shape.work._replace(residual=False) in ops
