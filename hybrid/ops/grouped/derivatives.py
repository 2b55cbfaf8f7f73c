"""A grouped product's derivatives, as further grouped products with the same offsets.

Transposing an operand moves the ragged mode. With ragged M, `grad @ b.mT` has ragged M too, and
`a.mT @ grad` has ragged K.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...dispatch.internals import in_dual_level, set_forward_mode
from ...dispatch.problem.options import pin_options
from .. import autocast
from ..derivatives import Node, Times, laid_out, primal

# (a, b, offs, backend) -> the grouped product, itself differentiable
Multiply = Callable[[Tensor, Tensor, Tensor | None, str | None], Tensor]
Strides = tuple[int, ...]


class GroupedProduct(Node):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        offs: Tensor | None,
        compute: Callable[[], Tensor],
        multiply: Multiply,
        backend: str | None,
    ) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None, offs)
        ctx.call = multiply, backend, a.stride(), b.stride()
        if in_dual_level():
            ctx.save_for_forward(a, b, offs)
            ctx.set_materialize_grads(False)  # an input without a tangent costs no product
        return compute()

    @staticmethod
    @autocast.ignored
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        (multiply, backend, *strides), (a, b, offs) = ctx.call, ctx.saved_tensors
        both = gradients(lambda x, y: multiply(x, y, offs, backend), grad, a, b, *strides)
        return *both, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor | None, of_b: Tensor | None, *_rest: None) -> Tensor:
        (multiply, backend, *_), (a, b, offs) = ctx.call, ctx.saved_tensors
        # As in `Product.jvp`, an outer level needs forward mode on, and this one's duals gone.
        pairs = (of_a, primal(b)), (primal(a), of_b)
        with set_forward_mode(True):
            present = [(x, y) for x, y in pairs if x is not None and y is not None]
            first, *others = (multiply(x, y, offs, backend) for x, y in present)
            return sum(others, first)  # type: ignore[no-any-return]


def record(
    tensors: tuple[Tensor, Tensor, Tensor | None],
    compute: Callable[[], Tensor],
    multiply: Multiply,
    backend: str | None,
) -> Tensor:
    """`compute()`, made differentiable in the first two of (a, b, offs)."""
    result: Tensor = GroupedProduct.apply(*tensors, compute, multiply, backend)
    pin_options(result)
    return result


def gradients(
    times: Times,
    grad: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    a_strides: Strides,
    b_strides: Strides,
) -> tuple[Tensor | None, Tensor | None]:
    """Of a and b, each in its operand's layout. An operand asks for the other's."""
    grad_a = None if b is None else laid_out(times, grad, b.mT, a_strides)
    grad_b = None if a is None else laid_out(times, a.mT, grad, b_strides)
    return grad_a, grad_b
