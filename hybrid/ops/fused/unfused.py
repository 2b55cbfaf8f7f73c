"""The work around a product in torch's operators, for calls that no fused kernel takes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # (grad, x) -> grad * function'(x)


ACTIVATIONS = {
    "relu": Activation(functional.relu, lambda grad, x: aten.threshold_backward(grad, x, 0)),
    "gelu": Activation(functional.gelu, aten.gelu_backward),
    "gelu_tanh": Activation(
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "silu": Activation(functional.silu, aten.silu_backward),
}


def finish(product: Tensor, residual: Tensor | None, activation: str | None, gated: bool) -> Tensor:
    result = product
    if activation is not None:
        function = ACTIVATIONS[activation].function
        if gated:
            gate, up = product.chunk(2, -1)
            result = function(gate) * up
        else:
            result = function(product)
    return result if residual is None else result + residual


def slopes(product: Tensor, activation: str, gated: bool) -> Tensor:
    """The result's derivative by each column of the product."""
    function, backward = ACTIVATIONS[activation]
    if not gated:
        return backward(torch.ones_like(product), product)
    gate, up = product.chunk(2, -1)
    return torch.cat([backward(up, gate), function(gate)], -1)


def reduce_rows(a: Tensor, op: str) -> Tensor:
    dtype = torch.float64 if a.dtype == torch.float64 else torch.float32
    return (a.to(dtype).square() if op == "sumsq" else a).sum(-1, dtype=dtype).float()
