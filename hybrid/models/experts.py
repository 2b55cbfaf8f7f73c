"""`moe` behind transformers' interface for experts."""

from typing import Any

from torch import Tensor

from ..layers.gates import GPT_OSS_LIMIT, GPT_OSS_SLOPE
from ..layers.moe import mix, moe, project
from ..layers.routing import Routing
from ..ops.plain.subclasses import name_of
from . import known
from .classes import Forward

NAME = "hybrid"


def register_experts() -> None:
    """Let transformers take `experts_implementation="hybrid"`. This imports transformers."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if reason := why_unfit(module):
        raise NotImplementedError(f'experts_implementation="{NAME}" cannot run these: {reason}')
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    up, down = (up.mT, down.mT) if module.is_transposed else (up, down)
    up_bias = getattr(module, f"{first}_bias") if module.has_bias else None
    down_bias = module.down_proj_bias if module.has_bias else None

    def by_its_own_gate(tokens: Tensor, routing: Routing, weights: Tensor) -> Tensor:
        apply = module._apply_gate if module.has_gate else module.act_fn
        return apply(project(tokens, up, up_bias, routing)) * weights  # type: ignore[no-any-return]

    if (gate := gate_of(module)) is None:
        out = mix(hidden_states, by_its_own_gate, down, down_bias, top_k_index, top_k_weights)
    else:
        out = moe(
            hidden_states,
            up,
            down,
            top_k_index,
            top_k_weights,
            activation=gate,
            gate_up_bias=up_bias,
            down_bias=down_bias,
            interleaved=gate == "gpt_oss",
        )
    return out.to(hidden_states.dtype)


def converted(module: Any, original: Forward, *args: Any, **kwargs: Any) -> Any:
    """The keywords' names differ between models, and all of them pass these three by position."""
    if kwargs or len(args) != 3:
        return original(module, *args, **kwargs)
    return experts_forward(module, *args)


def has_interface(module: Any) -> bool:
    flags = "has_gate", "has_bias", "is_transposed"
    return type(module).__module__.startswith("transformers.models.") and all(
        hasattr(module, name) for name in (*flags, "down_proj", "_apply_gate")
    )


def why_unfit(module: Any) -> str | None:
    if getattr(module, "has_post_expert_norm", False):
        return "each expert's output has a norm of its own"
    if module.down_proj.dtype.itemsize < 2:
        return f"their weights are stored as {module.down_proj.dtype}"
    return None


def gate_of(module: Any) -> str | None:
    """`moe`'s name for it, if an epilogue can stand in for the module's own gate."""
    if not module.has_gate or "_apply_gate" in module.__dict__:
        return None
    name = name_of(type(module)._apply_gate)
    if name == f"{known.GPT_OSS_EXPERTS}._apply_gate":
        return "gpt_oss" if (module.limit, module.alpha) == (GPT_OSS_LIMIT, GPT_OSS_SLOPE) else None
    return known.activation_of(module.act_fn) if name == known.DEFAULT_GATE else None
