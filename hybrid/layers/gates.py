"""Gates: functions from a gate and its up to their result, which an epilogue can hold."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Gate = Callable[[Tensor, Tensor], Tensor]

GPT_OSS_LIMIT, GPT_OSS_SLOPE = 7.0, 1.702


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return (up + 1) * gate * torch.sigmoid(GPT_OSS_SLOPE * gate)


GATES: dict[str, Gate] = {
    "relu": lambda gate, up: functional.relu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gpt_oss": _clamped_swiglu,
}
