"""A gated MLP whose products are all FP8, as one node of autograd.

The FP8 copies of the gate's and up's weights are stacked, so the two layers share their products
and the quantising of their input. The gate runs in the kernel that quantises its result.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dispatch.problem.formats import FLOAT_TYPES, SCALE_BLOCK
from ..dispatch.problem.symbolic import surely
from ..ops import autocast
from ..quant.gated import quantize_gated
from ..quant.layouts import quantize_both
from .float8 import product_of
from .tensors import are_ordinary


def suits_float8_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> bool:
    """Frozen weights do not, as their own layers quantise them only once."""
    (inner, width), dtype = gate.shape, gate.dtype
    return (
        are_ordinary(x, gate, up, down)
        and gate.requires_grad and up.requires_grad and down.requires_grad
        and (up.shape, down.shape[1], x.shape[-1:]) == ((inner, width), inner, (width,))
        and inner % SCALE_BLOCK == 0
        and x.numel() > 0
        and x.device == gate.device == up.device == down.device
        and dtype in FLOAT_TYPES and dtype == up.dtype == down.dtype
        and (x.dtype == dtype or (x.dtype in FLOAT_TYPES and bool(autocast.dtype_on(x.device))))
    )  # fmt: skip


def float8_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str) -> Tensor:
    """(activation(x @ gate.T) * (x @ up.T)) @ down.T, for tensors that suit it."""
    settings = activation, autocast.dtype_on(x.device) or x.dtype, torch.is_grad_enabled()
    y: Tensor = Float8Mlp.apply(x.reshape(-1, x.shape[-1]), gate, up, down, *settings)
    return y.view(*x.shape[:-1], down.shape[0])


class Float8Mlp(torch.autograd.Function):
    """It saves the first product in 16 bits, and the inputs of both products in 8.

    With so many tokens that they add under a third to that, it saves the FP8 weights too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        activation: str,
        dtype: torch.dtype,
        trains: bool,
    ) -> Tensor:
        keeps = trains and surely(x.shape[0] >= 2 * x.shape[1])
        rows, x_columns = quantize_both(x, False, True, trains)
        first, first_t = quantize_both(gate, True, True, keeps, up)
        product = product_of(rows, first, dtype)
        rows, hidden_columns = quantize_gated(product, None, activation, trains)
        second, second_t = quantize_both(down, True, True, keeps)
        pairs = x_columns, hidden_columns, first_t, second_t
        ctx.save_for_backward(gate, up, down, product, *[x for pair in pairs for x in pair or ()])
        ctx.activation, ctx.x_dtype = activation, x.dtype
        return product_of(rows, second, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, down, product, *saved = ctx.saved_tensors
        x_columns, hidden_columns, first_t, second_t = saved[:2], saved[2:4], saved[4:6], saved[6:]
        rows, columns = quantize_both(grad, False)
        of_hidden = product_of(rows, second_t or quantize_both(down, True, False)[1], product.dtype)
        of_down = product_of(columns, hidden_columns, down.dtype)
        rows, columns = quantize_gated(product, of_hidden, ctx.activation, True)
        of_x = None
        if ctx.needs_input_grad[0]:
            weight = first_t or quantize_both(gate, True, False, True, up)[1]
            of_x = product_of(rows, weight, ctx.x_dtype)
        of_gate, of_up = product_of(columns, x_columns, gate.dtype).chunk(2)
        return of_x, of_gate, of_up, of_down, None, None, None
