"""The derivatives of alpha * a @ b + beta * addend, as further products of the same kind."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .dispatch.options import pin_options

# (a, b, alpha, out_dtype, backend) -> alpha * a @ b, itself differentiable
Multiply = Callable[[Tensor, Tensor, float, torch.dtype | None, str | None], Tensor]


class Settings(NamedTuple):
    """A call besides its tensors, and how to make the products of its derivatives."""

    multiply: Multiply
    alpha: float
    beta: float
    out_dtype: torch.dtype | None
    backend: str | None


class Operand(NamedTuple):
    """What a gradient must match. The operand itself is kept only if the other one needs it."""

    shape: torch.Size
    column_major: bool

    @staticmethod
    def of(tensor: Tensor) -> "Operand":
        strides = tensor.stride()
        column_major = len(strides) > 1 and strides[-2] == 1 and strides[-1] != 1
        return Operand(tensor.shape, bool(column_major))


class Product(torch.autograd.function._SingleLevelFunction):
    """Gives a product its place in the graph.

    The base class leaves out what `autograd.Function` adds for `torch.func`, which costs
    microseconds. Transforms reach this through an operator, and so one level at a time.
    """

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        compute: Callable[[], Tensor],
        settings: Settings,
    ) -> Tensor:
        needs_a, needs_b, needs_addend = ctx.needs_input_grad[:3]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        ctx.operands = a.dtype, Operand.of(a), Operand.of(b)
        ctx.addend_shape = addend.shape if addend is not None and needs_addend else None
        result = compute()
        ctx.result = result.shape, result.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None
        multiply, alpha, beta, _, backend = ctx.settings
        dtype, like_a, like_b = ctx.operands
        a, b = ctx.saved_tensors
        grad_a = grad_b = grad_addend = None
        if ctx.addend_shape is not None:
            grad_addend = (grad if beta == 1 else grad * beta).sum_to_size(ctx.addend_shape)

        def times(x: Tensor, y: Tensor) -> Tensor:
            return multiply(x, y, alpha, None, backend)  # type: ignore[no-any-return]

        grad = grad if grad.dtype == dtype else grad.to(dtype)
        # A vector `a` is a row and a vector `b` a column, whose dimension the result lacks.
        grad = grad.unsqueeze(-1) if len(like_b.shape) == 1 else grad
        grad = grad.unsqueeze(-2) if len(like_a.shape) == 1 else grad
        if b is not None:
            grad_a = _gradient(times, grad, b.unsqueeze(0) if b.ndim == 1 else b.mT, like_a)
        if a is not None:
            grad_b = _gradient(times, a.unsqueeze(1) if a.ndim == 1 else a.mT, grad, like_b)
        return grad_a, grad_b, grad_addend, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        multiply, alpha, beta, out_dtype, backend = ctx.settings
        a, b = ctx.saved_tensors
        of_a, of_b, of_addend = tangents[:3]
        shape, dtype = ctx.result
        # An outer `torch.func.jvp` needs forward mode on, and this level must then see no duals.
        a, b = (torch._unpack_dual(x, 0)[0] for x in (a, b))
        with forward_ad._set_fwd_grad_enabled(True):
            pairs = (of_a, b), (a, of_b)
            terms = [
                multiply(x, y, alpha, out_dtype, backend)
                for x, y in pairs
                if x is not None and y is not None
            ]
            if of_addend is not None:
                terms.append((of_addend.to(dtype) * beta).expand(shape).contiguous())
            return sum(terms[1:], terms[0])  # type: ignore[no-any-return]


def record(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    compute: Callable[[], Tensor],
    settings: Settings,
) -> Tensor:
    """`compute()`, made differentiable."""
    result: Tensor = Product.apply(a, b, addend, compute, settings)  # type: ignore[attr-defined]
    if (node := result.grad_fn) is not None:
        pin_options(node)
    return result


def _gradient(
    times: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, like: Operand
) -> Tensor:
    """x @ y, summed over the batches that shared the operand, and laid out as the operand is."""
    if len(like.shape) <= 2 and x.ndim > 2:
        # The sum over batches is a longer K: one product, and one rounding.
        x, y = _stacked(x.mT).mT, _stacked(y)
    # A gradient in its parameter's layout is stored as it is, without a transposing copy.
    product = times(y.mT, x.mT).mT if like.column_major else times(x, y)
    if product.shape == like.shape:
        return product
    return product.view(like.shape) if len(like.shape) == 1 else product.sum_to_size(like.shape)


def _stacked(batch: Tensor) -> Tensor:
    """A batch's matrices one under another. Batched gradients have no rule for `flatten`."""
    return batch.reshape(math.prod(batch.shape[:-1]), batch.shape[-1])
