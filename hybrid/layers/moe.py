"""A mixture of gated experts, after its router."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..dispatch.internals import run_while_tracing
from ..dispatch.problem.arch import arch_of_device
from ..dispatch.problem.call import require_one_device
from ..dispatch.problem.formats import SCALE_BLOCK
from ..dispatch.problem.symbolic import surely
from ..functional import addmm, fused_matmul, grouped_mm, mm
from ..ops import autocast, checks
from ..ops.fused_matmul import route_gathered
from ..ops.plain.derivatives import cast
from ..ops.tracing.cache import fixed
from ..quant.quantization import quantize
from ..quant.weights.tensor import QuantizedWeight, by_groups, is_inference
from .gates import GATES, Gate
from .pointwise import pointwise
from .routing import Routing, gather_rows, route, sum_rows
from .tensors import are_ordinary, require_shape

Weights = Tensor | tuple[Tensor, Tensor]  # a stack of matrices, or what `quantize` made of one
# From the tokens, their routing and each row's router weight to the down projection's input.
Hidden = Callable[[Tensor, Routing, Tensor], Tensor]
# A copy pays where a mean expert has so many results. With few rows, its product waits for the
# weights in any case, and with few columns the copy is long beside it. Timed on an H100.
COPIED_RESULTS, COPIED_COLUMNS = 300_000, 1024


def moe(
    x: Tensor,
    gate_up: Weights,
    down: Weights,
    expert_index: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Each token's sum of its experts' gated MLPs, weighted by `expert_weights`.

    `x` is (T, H), `gate_up` (E, 2I, H), `down` (E, H, I), and the router's two tensors (T, top_k).
    The gate's rows come first in `gate_up`, or alternate with up's if it is `interleaved`. An
    expert number outside [0, E) is skipped.
    """
    checks.check_name("activation", activation, tuple(GATES))
    _check(x, gate_up, down, expert_index, expert_weights, gate_up_bias, down_bias)
    gate = GATES[activation]

    def hidden(tokens: Tensor, routing: Routing, weights: Tensor) -> Tensor:
        if interleaved:  # a tile cannot pair neighbouring columns, so the gate is a second kernel
            both = project(tokens, gate_up, gate_up_bias, routing)
            first, second = torch.unflatten(both, -1, (-1, 2)).unbind(-1)
            return pointwise(WEIGHTED[gate], first, second, weights)
        bias = _of_rows(gate_up_bias, routing, tokens.dtype)
        return _by_experts(tokens, gate_up, routing, EPILOGUES[gate], weights, bias)

    return mix(x, hidden, down, down_bias, expert_index, expert_weights)


def mix(
    x: Tensor,
    hidden: Hidden,
    down: Weights,
    down_bias: Tensor | None,
    expert_index: Tensor,
    expert_weights: Tensor,
) -> Tensor:
    """All of a mixture but its first projection.

    The router's weights multiply the input of the down projection and not its wider output, so
    that output is never saved, and their gradient is a row sum in the gate's backward kernel.
    """
    count, x = _values(down).shape[0], cast(x, autocast.dtype_on(x.device) or x.dtype)
    routing = route(expert_index, count)
    if down_bias is not None:  # dense products read the weights of skipped experts too
        chosen = expert_index[..., None] == torch.arange(count, device=x.device)
        expert_weights = expert_weights.where(chosen.any(-1), 0)
    weights = expert_weights.reshape(-1, 1).index_select(0, routing.slots)
    rows = _by_rows(cast(hidden(x, routing, weights), x.dtype), down, routing.offs, _plus, None)
    out = cast(sum_rows(rows, routing), x.dtype)
    if down_bias is None:
        return out
    return addmm(out, (chosen * expert_weights[..., None]).sum(1).to(x.dtype), down_bias)


def project(tokens: Tensor, weights: Weights, bias: Tensor | None, routing: Routing) -> Tensor:
    """Each row's token times the transpose of its expert's matrix, plus its expert's bias."""
    return _by_experts(tokens, weights, routing, _plus, _of_rows(bias, routing, tokens.dtype))


def _by_experts(
    tokens: Tensor, weights: Weights, routing: Routing, fn: Callable[..., Tensor], *args: Any
) -> Tensor:
    """The kernel gathers the rows itself, unless a copy is faster or the weights are not plain."""
    may_gather = isinstance(weights, Tensor) and not _copy_wins(weights, routing)
    if may_gather and are_ordinary(tokens, matrices := _values(weights), *args):
        indices = routing.offs, routing.tokens, routing.places
        return route_gathered(tokens, matrices.mT, fn, args, *indices)
    return _by_rows(gather_rows(tokens, routing), weights, routing.offs, fn, *args)


def _copy_wins(weights: Tensor, routing: Routing) -> bool:
    (experts, columns, _), rows = weights.shape, routing.tokens.shape[0]
    return (
        _gathers_slowly(weights.device)
        and columns >= COPIED_COLUMNS
        and surely(rows * columns >= COPIED_RESULTS * experts)
    )


@run_while_tracing
def _gathers_slowly(device: torch.device) -> bool:
    """Hopper's TMA cannot gather, and the warps that do cannot keep its tensor cores busy."""
    return device.type == "cuda" and arch_of_device(device.index).capability == 90


def _by_rows(
    rows: Tensor, weights: Weights, offs: Tensor, fn: Callable[..., Tensor], *args: Any
) -> Tensor:
    if isinstance(weights, QuantizedWeight) and is_inference(rows, weights, *args):
        return by_groups(rows, weights, offs, fn, *args)
    a, b, scales = _operands(rows, weights)
    if fn is _plus and args[0] is None:  # which spares the look-up of a trace
        return grouped_mm(a, b, offs, **scales)
    return fused_matmul(a, b, fn, *args, **scales, offs=offs)  # type: ignore[no-any-return]


def _plus(product: Tensor, addend: Tensor | None) -> Tensor:
    return product if addend is None else product + addend


def _weighted(gate: Gate) -> Callable[..., Tensor]:
    return lambda first, second, weights: gate(first, second) * weights


def _epilogue(gate: Gate) -> Callable[..., Tensor]:
    def epilogue(product: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        return gate(*(product if bias is None else product + bias).chunk(2, -1)) * weights

    return epilogue


# Made once, because Dynamo hands the tracer of epilogues only functions that already exist.
WEIGHTED = {gate: fixed(_weighted(gate)) for gate in GATES.values()}
EPILOGUES = {gate: fixed(_epilogue(gate)) for gate in GATES.values()}


def _of_rows(bias: Tensor | None, routing: Routing, dtype: torch.dtype) -> Tensor | None:
    """As a product with ones and zeros, whose gradient is a sum in a fixed order."""
    if bias is None:
        return None
    chosen = routing.experts[:, None] == torch.arange(bias.shape[0], device=bias.device)
    return mm(chosen.to(dtype), bias)


def _operands(rows: Tensor, weights: Weights) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Rows that meet 8-bit weights are quantised along K as those are."""
    if isinstance(weights, Tensor):
        return rows, weights.mT, {}
    values, scale = weights
    in_blocks = scale.ndim == 3 and (
        scale.shape[2] > 1 or scale.shape[1] not in (1, values.shape[1])
    )
    dtype = torch.int8 if values.dtype == torch.int8 else torch.float8_e4m3fn
    a, scale_a = quantize(rows, f"1x{SCALE_BLOCK}" if in_blocks else "row", dtype)
    return a, values.mT, {"scale_a": scale_a, "scale_b": scale.mT if scale.ndim == 3 else scale}


def _values(weights: Weights) -> Tensor:
    return weights[0] if isinstance(weights, tuple) else weights


def _check(
    x: Tensor,
    gate_up: Weights,
    down: Weights,
    index: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> None:
    first, second = _values(gate_up), _values(down)
    required = {"gate_up": first, "down": second, "expert_index": index, "expert_weights": weights}
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    checks.check_tensors({"x": x, **required}, biases)
    for name, tensor, ndim in ("x", x, 2), ("down", second, 3), ("expert_index", index, 2):
        if tensor.ndim != ndim:
            raise RuntimeError(f"{name} must have {ndim} dimensions, not {tensor.ndim}")
    (tokens, width), (count, _, inner) = x.shape, second.shape
    require_shape("down", second, (count, width, inner))
    require_shape("gate_up", first, (count, 2 * inner, width))
    require_shape("expert_index", index, (tokens, index.shape[1]))
    require_shape("expert_weights", weights, index.shape)
    require_shape("gate_up_bias", gate_up_bias, (count, 2 * inner))
    require_shape("down_bias", down_bias, (count, width))
    require_one_device(x, "x", **required, **biases)
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"expert_index must be int64 or int32, not {index.dtype}")
    if autocast.dtype_on(x.device) is None:
        for name, given in {"gate_up": gate_up, "down": down, **biases}.items():
            if isinstance(given, Tensor) and given.dtype != x.dtype:
                raise RuntimeError(f"{name} must have x's dtype, {x.dtype}, not {given.dtype}")
