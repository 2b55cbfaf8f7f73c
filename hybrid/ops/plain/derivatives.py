"""The derivatives of alpha * a @ b + beta * addend, as further products of the same kind."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ...dispatch.internals import (
    SingleLevelFunction,
    compiled_autograd_key,
    in_dual_level,
    set_forward_mode,
)
from ...dispatch.problem.formats import HALF_TYPES
from ...dispatch.problem.lowering import result_shape
from ...dispatch.problem.options import pin_options
from .. import autocast
from . import bias_gradient

# (a, b, alpha, out_dtype, backend) -> alpha * a @ b, itself differentiable
Multiply = Callable[[Tensor, Tensor, float, torch.dtype | None, str | None], Tensor]
Times = Callable[[Tensor, Tensor], Tensor]
# (multiply, alpha, beta, out_dtype, backend). Naming the fields would cost every call 0.4 us.
Settings = tuple[Any, ...]
# All that a backward pass needs, besides the saved operands. `describe` makes it.
Description = tuple[Any, ...]


class Node(SingleLevelFunction):  # type: ignore[misc]
    """`autograd.Function` without what it adds for `torch.func`, which costs microseconds.

    Transforms reach these through an operator, and so one level at a time.
    """

    _compiled_autograd_key = staticmethod(compiled_autograd_key)


class Product(Node):
    """Gives a product its place in the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        call: tuple[Callable[[], Tensor], Description],
    ) -> Tensor:
        compute, ctx.call = call  # one argument, as each shows in host time
        needs = ctx.needs_input_grad
        # An operand is kept only for the other's gradient. Its own needs no more than its layout.
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
        if in_dual_level():
            ctx.save_for_forward(a, b)
            ctx.set_materialize_grads(False)  # an input without a tangent costs no product
        return compute()

    @staticmethod
    @autocast.ignored
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        return *gradients(ctx.call, grad, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        multiply, alpha, beta, out_dtype, backend = ctx.call[0]
        a, b = ctx.saved_tensors
        of_a, of_b, of_addend = tangents[:3]
        shape, dtype = result_shape(a.shape, b.shape), out_dtype or a.dtype
        # An outer `torch.func.jvp` needs forward mode on, and this level must then see no duals.
        a, b = (primal(x) for x in (a, b))
        with set_forward_mode(True):
            pairs = (of_a, b), (a, of_b)
            terms = [
                multiply(x, y, alpha, out_dtype, backend)
                for x, y in pairs
                if x is not None and y is not None
            ]
            if of_addend is not None:
                terms.append((of_addend.to(dtype) * beta).expand(shape).contiguous())
            return sum(terms[1:], terms[0])  # type: ignore[no-any-return]


def primal(x: Tensor) -> Tensor:
    """A dual tensor without its tangent."""
    values: Tensor = unpack_dual(x, level=0).primal  # type: ignore[no-untyped-call]
    return values


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes a microsecond even to do nothing."""
    return x if x.dtype is dtype else x.to(dtype)


def describe(a: Tensor, b: Tensor, addend: Tensor | None, settings: Settings) -> Description:
    addend_shape = addend.shape if addend is not None and addend.requires_grad else None
    return settings, b.dtype, a.shape, a.stride(), b.shape, b.stride(), addend_shape


def record(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    compute: Callable[[], Tensor],
    settings: Settings,
) -> Tensor:
    """`compute()`, made differentiable."""
    result: Tensor = Product.apply(a, b, addend, (compute, describe(a, b, addend, settings)))
    pin_options(result)
    return result


def gradients(
    call: Description, grad: Tensor, a: Tensor | None, b: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of a, b and the addend. An operand asks for the other's."""
    settings, dtype, a_shape, a_strides, b_shape, b_strides, addend_shape = call
    multiply: Multiply = settings[0]
    alpha, beta, _, backend = settings[1:]
    grad_a = grad_b = grad_addend = None
    if addend_shape is not None:
        is_bias = alpha == beta == 1 and _is_row_of(addend_shape, b_shape)
        is_16_bit = grad.dtype == dtype and dtype in HALF_TYPES
        if a is not None and is_bias and is_16_bit and (both := bias_gradient.way(a, grad)):
            matrices = (a, grad) if a.ndim == 2 else (_stacked(a), _stacked(grad))
            grad_b, sums = both(*matrices, _is_column_major(b_strides), backend)
            grad_addend = sums if len(addend_shape) == 1 else sums.view(addend_shape)
        else:
            grad_addend = (grad if beta == 1 else grad * beta).sum_to_size(addend_shape)

    def times(x: Tensor, y: Tensor) -> Tensor:
        return multiply(x, y, alpha, None, backend)

    grad = cast(grad, dtype)
    # A vector `a` is a row and a vector `b` a column, whose dimension the result lacks.
    grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
    grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
    if b is not None:
        b_transposed = b.unsqueeze(0) if b.ndim == 1 else b.mT
        grad_a = _gradient(times, grad, b_transposed, a_shape, a_strides)
    if a is not None and grad_b is None:
        a_transposed = a.unsqueeze(1) if a.ndim == 1 else a.mT
        grad_b = _gradient(times, a_transposed, grad, b_shape, b_strides)
    return grad_a, grad_b, grad_addend


def _is_row_of(addend: torch.Size, b: torch.Size) -> bool:
    return len(b) == 2 and len(addend) > 0 and addend[-1] == b[1] and math.prod(addend[:-1]) == 1


def _is_column_major(strides: tuple[int, ...]) -> bool:
    return bool(len(strides) > 1 and strides[-2] == 1 and strides[-1] != 1)


def laid_out(times: Times, x: Tensor, y: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A gradient in its parameter's layout is stored as it is, without a transposing copy."""
    return times(y.mT, x.mT).mT if _is_column_major(strides) else times(x, y)


def _gradient(
    times: Times,
    x: Tensor,
    y: Tensor,
    shape: torch.Size,
    strides: tuple[int, ...],
) -> Tensor:
    """x @ y, summed over the batches that shared the operand, and laid out as the operand is."""
    if len(shape) <= 2 and x.ndim > 2:
        # The sum over batches is a longer K: one product, and one rounding.
        x, y = _stacked(x.mT).mT, _stacked(y)
    product = laid_out(times, x, y, strides)
    if product.shape == shape:
        return product
    return product.view(shape) if len(shape) == 1 else product.sum_to_size(shape)


def _stacked(batch: Tensor) -> Tensor:
    """A batch's matrices one under another. Batched gradients have no rule for `flatten`."""
    return batch.reshape(math.prod(batch.shape[:-1]), batch.shape[-1])
