"""Layers on the fused kernels, whose state dicts are those of `torch.nn.Linear`."""

from typing import Any

import torch
from torch import Tensor

from .dispatch.internals import is_sharded
from .functional import gated_linear, linear
from .layers.float8 import FrozenWeight, float8_linear, takes_fp8
from .ops.checks import check_activation

__all__ = ["Float8Linear", "GatedLinear", "Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with an activation and a residual in the same kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        check_activation(activation, gated=False)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        return _describe(self)


class Float8Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with all three products of training in FP8 with block scales.

    A call with fewer than `min_tokens` rows stays in 16 bits. The default is an estimate of where
    FP8 starts to win on the weight's device, and 0 always takes FP8.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        min_tokens: int | None = None,
    ) -> None:
        if not (min_tokens is None or (isinstance(min_tokens, int) and min_tokens >= 0)):
            raise ValueError(f"min_tokens must be None or a count, not {min_tokens!r}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.min_tokens, self.frozen = min_tokens, FrozenWeight()

    def forward(self, input: Tensor) -> Tensor:
        if not takes_fp8(input, self.weight, self.min_tokens):
            return linear(input, self.weight, self.bias)
        frozen = None if is_sharded(self) else self.frozen
        return float8_linear(input, self.weight, self.bias, frozen)

    # A write through `weight.data` leaves no trace, so these drop the kept copies in any case.

    def train(self, mode: bool = True) -> "Float8Linear":
        if not (mode and self.training):  # a trainer may call `train()` before every step
            self.frozen.clear()
        return super().train(mode)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if hasattr(self, "frozen"):
            self.frozen.clear()
        super().register_parameter(name, param)


class GatedLinear(torch.nn.Module):
    """activation(gate) * up. `weight` has 2 * `out_features` rows: the gate's, and then up's.

    It is no subclass of `torch.nn.Linear`, as code that replaces those would drop the gate.
    """

    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
    ) -> None:
        check_activation(activation, gated=True)
        super().__init__()
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        both: Any = torch.nn.Linear(in_features, 2 * out_features, bias, device, dtype)
        self.register_parameter("weight", both.weight)
        self.register_parameter("bias", both.bias)

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        return gated_linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return _describe(self)


def _describe(layer: Linear | GatedLinear) -> str:
    sizes = f"in_features={layer.in_features}, out_features={layer.out_features}"
    activation = f", activation={layer.activation!r}" if layer.activation else ""
    return f"{sizes}, bias={layer.bias is not None}{activation}"
