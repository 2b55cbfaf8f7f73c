"""The public products. `backend` is "cute", "triton" or "torch"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .ops import routing
from .ops.fused_matmul import route_fused
from .ops.plain.forms import ADDMM, BADDBMM, BMM, LINEAR, MATMUL, MM
from .ops.plain.routing import route
from .ops.scales import Scale
from .quant.weights.tensor import QuantizedWeight, layer


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.matmul`. `out_dtype` may be float32 for 16-bit inputs, and int32 for int8 ones."""
    return route(MATMUL, a, b, None, 1.0, 1.0, out, out_dtype, backend)


def mm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.mm`: the product of two matrices."""
    return route(MM, input, mat2, None, 1.0, 1.0, out, out_dtype, backend)


def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.bmm`: the products of two equally long batches of matrices."""
    return route(BMM, input, mat2, None, 1.0, 1.0, out, out_dtype, backend)


def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: complex = 1.0,
    alpha: complex = 1.0,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.addmm`: beta * input + alpha * mat1 @ mat2. With beta = 0, `input` is not read."""
    return route(ADDMM, mat1, mat2, _required(input), alpha, beta, out, out_dtype, backend)


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: complex = 1.0,
    alpha: complex = 1.0,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.baddbmm`: `addmm` for batches."""
    return route(BADDBMM, batch1, batch2, _required(input), alpha, beta, out, out_dtype, backend)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual, in one kernel.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". With neither it nor a residual, this is
    `torch.nn.functional.linear`.
    """
    if type(weight) is QuantizedWeight:
        return layer(x, weight, bias, residual, activation, False, backend)
    if activation is None and residual is None:
        return route(LINEAR, x, weight, bias, 1.0, 1.0, None, None, backend)
    return routing.linear(x, weight, bias, residual, activation, False, backend)


def gated_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
    backend: str | None = None,
) -> Tensor:
    """activation(gate) * up in one kernel, for the two halves of x @ weight.T + bias.

    `weight` is `torch.cat([gate_weight, up_weight])`. "silu" gives SwiGLU, and "gelu" GeGLU.
    """
    if type(weight) is QuantizedWeight:
        return layer(x, weight, bias, None, activation, True, backend)
    return routing.linear(x, weight, bias, None, activation, True, backend)


def matmul_reduce(
    a: Tensor,
    b: Tensor,
    op: str,
    *,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """a @ b, and the float32 "sum" or "sumsq" of `a` over its last dimension, from one pass.

    A 16-bit `a` may meet a float32 `b`, which gives a float32 product.
    """
    return routing.with_row_sums(a, b, op, out_dtype, backend)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Scale,
    scale_b: Scale,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    backend: str | None = None,
) -> Tensor:
    """(a * scale_a) @ (b * scale_b) + bias, for FP8, FP4 or int8 matrices of any size and strides.

    The shapes of float32 scales tell what shares a factor: the tensor, a row of `a` or a column of
    `b`, or a block. 8-bit scales are those of MXFP8, MXFP4 or NVFP4, and each may come in a pair
    with its tensor's scale. `quantize` makes them all. `accumulate` adds to a float32 `out`, and
    `fast_accum` leaves the sums in the tensor cores' narrower precision.
    """
    return routing.scaled(
        a, b, scale_a, scale_b, bias, out_dtype, out, accumulate, fast_accum, backend
    )


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    *,
    scale_a: Scale | None = None,
    scale_b: Scale | None = None,
    backend: str | None = None,
) -> Tensor:
    """One product for each group, in one launch. The int32 `offs` hold where each group ends.

    They cut M for (M, K) @ (G, K, N), N for (G, M, K) @ (K, N), and K for two matrices, whose
    result is (G, M, N). 8-bit operands need both scales, and give bfloat16.
    """
    return routing.grouped(a, b, offs, backend, scale_a, scale_b)


def fused_matmul(
    a: Tensor,
    b: Tensor,
    fn: Callable[..., Any],
    *args: Any,
    scale_a: Scale | None = None,
    scale_b: Scale | None = None,
    offs: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """fn(a @ b, *args) inside the kernel, with the product in float32.

    `fn` is pointwise torch code, which may split the product in two with `chunk(2, -1)` and may end
    in a `sum` or an `amax`. `args` are numbers, or tensors that broadcast to the product. The
    scales are those of `scaled_mm`, and `offs` those of `grouped_mm`.
    """
    return route_fused(a, b, fn, args, scale_a, scale_b, offs, backend)


def _required(addend: Tensor | None) -> Tensor:
    if addend is None:
        raise TypeError("input must be a Tensor, not None")
    return addend
