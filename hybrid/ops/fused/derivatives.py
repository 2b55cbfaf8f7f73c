"""The fused functions' autograd nodes: a plain product's, with one more step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.problem import Fusion
from ...dispatch.problem.options import pin_options
from .. import autocast
from ..derivatives import Node, Settings, describe, gradients
from ..gemm import gemm_op
from . import unfused

# Results come in a closure, or autograd would take them for inputs.
Results = Callable[[], tuple[Tensor, Any]]


def needs_slopes(activation: str | None, gated: bool, residual: Tensor | None) -> bool:
    """For a product that needs a gradient. A bare relu's output shows its slopes."""
    return activation is not None and (gated or activation != "relu" or residual is not None)


class Epilogue(Node):
    """activation(a @ b + addend) + residual, or its gated form."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        residual: Tensor | None,
        results: Results,
        settings: Settings,
        fusion: Fusion,
    ) -> Tensor:
        out, slopes = results()
        needs = ctx.needs_input_grad
        ctx.call = describe(a, b, addend, settings)
        ctx.fusion = fusion
        ctx.residual_shape = residual.shape if residual is not None and needs[3] else None
        if slopes is not None and _is_curved(fusion):
            ctx.save_for_backward(a, b, addend, slopes)  # a second derivative needs them all
        else:
            signs = out if slopes is None and fusion.activation and any(needs[:3]) else slopes
            ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None, None, signs)
        return out

    @staticmethod
    @autocast.ignored
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, fusion, (settings, dtype, *_) = ctx.needs_input_grad, ctx.fusion, ctx.call
        grad_residual = None if ctx.residual_shape is None else grad.sum_to_size(ctx.residual_shape)
        a, b, addend, slopes = ctx.saved_tensors
        if slopes is not None and _is_curved(fusion) and torch.is_grad_enabled():
            # The saved slopes are constants to autograd, though they depend on the inputs.
            product = gemm_op(a, b, addend, 1.0, 1.0, None, settings[-1])
            result = unfused.finish(product, None, fusion.activation, fusion.gated)
            (grad,) = torch.autograd.grad(result, product, grad, create_graph=True)
        elif slopes is not None:
            grad = _times_slopes(grad, slopes, fusion)
        if grad.dtype != dtype and any(needs[:3]):
            grad = grad.to(dtype)
        operands = a if needs[1] else None, b if needs[0] else None
        return *gradients(ctx.call, grad, *operands), grad_residual, None, None, None


class Reduction(Node):
    """a @ b, and a reduction of `a` over K."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, results: Results, settings: Settings, op: str
    ) -> tuple[Tensor, Tensor]:
        out, sums = results()
        of_a, of_b = ctx.needs_input_grad[:2]
        ctx.call = describe(a, b, None, settings)
        ctx.op, ctx.a_shape = op, a.shape
        ctx.save_for_backward(a if of_b or op == "sumsq" else None, b if of_a else None)
        ctx.set_materialize_grads(False)  # an unused result costs nothing
        if not of_a:
            ctx.mark_non_differentiable(sums)
        return out, sums

    @staticmethod
    @autocast.ignored
    def backward(
        ctx: Any, grad: Tensor | None, grad_sums: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (of_a, of_b, *_), (a, b) = ctx.needs_input_grad, ctx.saved_tensors
        grad_a = grad_b = None
        if grad is not None:
            dtype = ctx.call[1]  # b's, which a 16-bit `a` may lack
            grad_a, grad_b, _ = gradients(ctx.call, grad, a.to(dtype) if of_b else None, b)
        if grad_sums is not None and of_a:
            column = grad_sums.unsqueeze(-1)
            term = a * (2 * column) if ctx.op == "sumsq" else column.expand(ctx.a_shape)
            grad_a = term if grad_a is None else grad_a + term
        return grad_a, grad_b, None, None, None


def record_epilogue(
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    results: tuple[Tensor, Tensor | None],
    settings: Settings,
    fusion: Fusion,
) -> Tensor:
    """The first of `results`, made differentiable in (a, b, addend, residual)."""
    out: Tensor = Epilogue.apply(*tensors, lambda: results, settings, fusion)
    pin_options(out)
    return out


def record_reduction(
    a: Tensor, b: Tensor, results: tuple[Tensor, Tensor], settings: Settings, op: str
) -> tuple[Tensor, Tensor]:
    out, sums = Reduction.apply(a, b, lambda: results, settings, op)
    pin_options(out)
    return out, sums


def _is_curved(fusion: Fusion) -> bool:
    return fusion.gated or fusion.activation != "relu"


def _times_slopes(grad: Tensor, slopes: Tensor, fusion: Fusion) -> Tensor:
    if fusion.gated:
        halves = slopes.view(*grad.shape[:-1], 2, grad.shape[-1])
        return (halves * grad.unsqueeze(-2)).reshape(slopes.shape)
    if fusion.activation == "relu":  # its output has the signs of its slopes, and so will do
        return unfused.ACTIVATIONS["relu"].backward(grad, slopes)
    return slopes * grad
