"""The `forward` of converted linear layers, MLPs and norms.

A block decides at each call whether it may bypass a layer and read its weight. So an adapter, a
hook or a shard that comes after the conversion still takes effect.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ..dispatch.internals import has_hooks
from ..dispatch.problem.epilogue.activations import ACTIVATIONS
from ..functional import fused_matmul, linear
from ..layers.float8 import float8_linear, takes_fp8
from ..layers.float8_mlp import float8_mlp, suits_float8_mlp
from ..layers.gates import GATES, Gate
from ..layers.pointwise import pointwise
from ..nn import Float8Linear, Linear
from ..ops.tracing.cache import fixed
from .classes import Forward, replacement_of


def bare_weight(layer: Any, x: Tensor) -> Tensor | None:
    """The weight, if calling a layer on `x` would do no more than `linear` with it and its bias."""
    kind = type(layer)
    if kind is Linear and layer.activation is None:
        weight, may_take_fp8 = layer.weight, False
    elif kind is Float8Linear:
        weight, may_take_fp8 = layer.weight, True
    elif replacement_of(kind) is conv1d:
        weight, may_take_fp8 = layer.weight.t(), hasattr(layer, "min_tokens")
    else:
        return None
    if not is_untouched(layer) or (may_take_fp8 and takes_fp8(x, weight, layer.min_tokens)):
        return None
    return weight  # type: ignore[no-any-return]


def is_untouched(module: torch.nn.Module) -> bool:
    return "forward" not in module.__dict__ and not has_hooks(module)


def conv1d(layer: Any, _original: Forward, x: Tensor) -> Tensor:
    weight = layer.weight.t()
    if hasattr(layer, "min_tokens") and takes_fp8(x, weight, layer.min_tokens):
        return float8_linear(x, weight, layer.bias)
    return linear(x, weight, layer.bias)


def _epilogue(gate: Gate) -> Forward:
    return lambda up, gates, bias: gate(gates, up if bias is None else up + bias)


EPILOGUES = {name: fixed(_epilogue(gate)) for name, gate in GATES.items()}


def gated_mlp(mlp: Any, original: Forward, activation: str, x: Tensor) -> Any:
    """The gate's product is an input of up's epilogue, so the two weights need not be stacked."""
    if has_hooks(mlp.act_fn):
        return original(mlp, x)
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if all(_is_bare_float8(layer, x) for layer in layers):
        gate, up, down = (layer.weight for layer in layers)
        if suits_float8_mlp(x, gate, up, down):
            return float8_mlp(x, gate, up, down, activation)
    gates, weight = mlp.gate_proj(x), bare_weight(mlp.up_proj, x)
    if weight is None:
        hidden = pointwise(GATES[activation], gates, mlp.up_proj(x))
    else:
        hidden = fused_matmul(x, weight.t(), EPILOGUES[activation], gates, mlp.up_proj.bias)
    return mlp.down_proj(hidden)


def _is_bare_float8(layer: Any, x: Tensor) -> bool:
    """Whether it would do no more than an FP8 product, for as many tokens as `x` has."""
    if type(layer) is not Float8Linear or layer.bias is not None or not is_untouched(layer):
        return False
    return takes_fp8(x, layer.weight, layer.min_tokens)


def plain_mlp(
    mlp: Any,
    original: Forward,
    names: tuple[str, str, tuple[str, ...]],
    activation: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if len(args) != 1 or has_hooks(getattr(mlp, names[1])):
        return original(mlp, *args, **kwargs)
    first, x = getattr(mlp, names[0]), args[0]
    if (weight := bare_weight(first, x)) is None:
        x = ACTIVATIONS[activation].by_torch(first(x))
    else:
        x = linear(x, weight, first.bias, activation=activation)
    for name in names[2]:
        x = getattr(mlp, name)(x)
    return x


def norm(module: Any, original: Forward, hidden_states: Tensor) -> Any:
    weight, x = module.weight, hidden_states
    if weight.dtype != x.dtype:  # torch's fused kernel takes only one dtype
        return original(module, x)
    return rms_norm(x, weight.shape, weight, module.variance_epsilon).to(x.dtype)


def norm_plus_one(module: Any, _original: Forward, x: Tensor) -> Tensor:
    """In float32, as 16 bits of 1 + weight would lose the weight's small changes."""
    return rms_norm(x.float(), module.weight.shape, 1 + module.weight.float(), module.eps).to(
        x.dtype
    )
