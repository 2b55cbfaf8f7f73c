"""A linear layer whose three products are FP8, with a scale for each block of 128 along K."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dispatch.internals import run_while_tracing, version_of
from ..dispatch.problem.arch import Arch, arch_of_device
from ..dispatch.problem.formats import FLOAT_TYPES
from ..dispatch.runtime.interim import is_capturing
from ..functional import linear, scaled_mm
from ..ops import autocast, checks
from ..ops.eager import is_eager
from ..quant.kernels import Quantized
from ..quant.layouts import quantize_both
from .tensors import are_ordinary

SPEED_UP = 1.6  # of a block-scaled FP8 product over a 16-bit one. An estimate
# What a step's four further kernels cost, however small they are. The host takes several times as
# long to launch them, and a model's large layers hide the rest. An estimate.
LAUNCHES_US = 60.0


class FrozenWeight:
    """The FP8 forms of a weight that needs no gradient, for as long as it does not change."""

    def __init__(self) -> None:
        self._made: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenWeight, ()  # a copy of the layer has a weight of its own

    def clear(self) -> None:
        self._made = ()

    def quantized(self, weight: Tensor, transposed: bool) -> Quantized:
        state = weight.data_ptr(), weight.shape, weight.stride(), version_of(weight)
        made = self._made
        if not (made and made[0] == state):
            # Holding the weight's memory keeps any other tensor from getting its address.
            made = self._made = state, weight.detach(), {}
        if transposed not in made[2]:
            with torch.inference_mode(False):
                made[2][transposed] = _quantized(weight, transposed, None)
        return made[2][transposed]  # type: ignore[no-any-return]


def float8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, frozen: FrozenWeight | None = None
) -> Tensor:
    """x @ weight.T + bias. Tensor subclasses and other dtypes stay as they are."""
    checks.check_tensors({"x": x, "weight": weight}, {"bias": bias})
    if not (are_ordinary(x, weight, bias) and x.dtype in FLOAT_TYPES and x.numel()):
        return linear(x, weight, bias)
    checks.check_layer_shapes(x, weight, bias, None, False)
    dtype = autocast.dtype_on(x.device)
    if dtype is None and x.dtype != weight.dtype:
        raise RuntimeError(f"x must have the weight's dtype, {weight.dtype}, not {x.dtype}")
    # A graph would keep reading the kept forms, whatever became of them or of the weight.
    may_keep = is_eager(weight) and not (weight.is_inference() or is_capturing(weight.device))
    if may_keep and frozen and weight.requires_grad:
        frozen.clear()
    kept = frozen if may_keep and not weight.requires_grad else None
    settings = dtype or x.dtype, torch.is_grad_enabled() and weight.requires_grad, kept
    y: Tensor = Float8Products.apply(x.reshape(-1, x.shape[-1]), weight, bias, *settings)
    return y.view(*x.shape[:-1], weight.shape[0])


class Float8Products(torch.autograd.Function):
    """It saves `x` in FP8. It quantises the weight again in the backward pass, as a saved copy
    would cost a byte for each parameter, and FSDP could not shard it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        trains: bool,
        frozen: FrozenWeight | None,
    ) -> Tensor:
        rows, columns = quantize_both(x, False, True, trains)
        ctx.save_for_backward(weight, *(columns or ()))
        ctx.x_dtype, ctx.frozen = x.dtype, frozen
        return product_of(rows, _quantized(weight, False, frozen), dtype, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *x_columns = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.needs_input_grad[:3]
        rows, columns = quantize_both(grad, False, of_x, of_weight)
        return (
            product_of(rows, _quantized(weight, True, ctx.frozen), ctx.x_dtype) if of_x else None,
            product_of(columns, x_columns, weight.dtype) if of_weight else None,
            grad.sum(0, dtype=torch.float32) if of_bias else None,
            *[None] * 3,
        )


def _quantized(weight: Tensor, transposed: bool, frozen: FrozenWeight | None) -> Any:
    if frozen is not None:
        return frozen.quantized(weight, transposed)
    if weight.stride(0) == 1:  # square blocks are the same either way, so this needs no copy
        weight, transposed = weight.T, not transposed
    return quantize_both(weight, True, not transposed, transposed)[1 if transposed else 0]


def product_of(a: Any, b: Any, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """a @ b.T, for values and their scales."""
    return scaled_mm(a[0], b[0].t(), a[1], b[1].t(), bias=bias, out_dtype=dtype)


def takes_fp8(x: Tensor, weight: Tensor, min_tokens: int | None) -> bool:
    """Whether `x` has enough tokens."""
    outputs, inputs = int(weight.shape[0]), int(weight.shape[1])
    fewest = fewest_tokens(inputs, outputs, weight.device) if min_tokens is None else min_tokens
    return fewest is not None and math.prod(x.shape[:-1]) >= fewest


@run_while_tracing
def fewest_tokens(inputs: int, outputs: int, device: torch.device) -> int | None:
    """From which FP8 should beat 16 bits on a device. None is never."""
    return _on_gpu(inputs, outputs, device.index) if device.type == "cuda" else None


@functools.cache
def _on_gpu(inputs: int, outputs: int, index: int) -> int | None:
    return break_even(inputs, outputs, arch_of_device(index))


def break_even(inputs: int, outputs: int, arch: Arch) -> int | None:
    """The tokens at which what a step's three products save pays for its quantising."""
    if not arch.has_fp8:
        return None
    weights, bandwidth = inputs * outputs, arch.memory_bandwidth
    saved = 6 * weights / (arch.tensor_flops_per_sm * arch.sm_count) * (1 - 1 / SPEED_UP)
    # A token and its gradient are read in 16 bits and written twice in 8. The weight is read twice.
    gain = saved - 4 * (inputs + outputs) / bandwidth
    return math.ceil((6 * weights / bandwidth + LAUNCHES_US) / gain) if gain > 0 else None
