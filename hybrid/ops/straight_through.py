"""How a gradient gets from a scaled product to the tensor that `quantize` was given.

It cannot go by way of the 8-bit values: autograd would round it to their dtype, which flushes most
gradients to zero. So the scale's node names a stand-in for that tensor, and products send their
gradient straight there.
"""

from typing import Any

import torch
from torch import Tensor

from ..dispatch.internals import is_functorch_active, never_compiled, view_base
from .library import LIBRARY, define


class StandIn(torch.autograd.Function):
    """Zeros that take a tensor's place in the graph, and do not keep its memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Quantized(torch.autograd.Function):
    """The node of a scale from `quantize`. It runs only if the stand-in was missed."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, values: Tensor, scale: Tensor) -> Tensor:
        ctx.stand_in, ctx.quantized = stand_in, values
        return scale.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _refuse_op(grad).expand(ctx.stand_in.shape), None, None


def stand_in_for(x: Tensor) -> Tensor:
    if is_functorch_active():
        raise NotImplementedError("torch.func cannot differentiate quantize or a scaled product")
    return StandIn.apply(x)  # type: ignore[no-any-return]


def source_of(values: Tensor, scale: Tensor) -> Tensor | None:
    """The stand-in for what `quantize` made these from, if it did. They may be transposed."""
    node: Any = view_base(scale).grad_fn
    if getattr(node, "quantized", None) is not view_base(values):
        return None
    stand_in: Tensor = node.stand_in
    if _layout(values) == _layout(node.quantized):
        return stand_in
    return stand_in.mT if _layout(values) == _layout(node.quantized.mT) else None


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


@never_compiled
def _link(x: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    return Quantized.apply(stand_in_for(x), values, scale)  # type: ignore[no-any-return]


def _refuse(_grad: Tensor) -> Tensor:
    raise RuntimeError(
        "a gradient reaches the input of quantize only if its values and scale go to scaled_mm or "
        "grouped_mm as they are, or transposed, with no graph break in between. To do without "
        "that gradient, quantize x.detach()"
    )


# Operators, so that Dynamo keeps the first whole, and tracing a backward pass does not raise.
LIBRARY.define("link_scale(Tensor x, Tensor values, Tensor scale) -> Tensor")
link_scale_op = torch.ops.hybrid.link_scale.default
LIBRARY.impl(link_scale_op, _link, "CompositeImplicitAutograd")
_refuse_op = define("refuse_gradient(Tensor grad) -> Tensor", _refuse, lambda x: x.new_empty(()))
