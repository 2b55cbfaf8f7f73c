"""The `forward` of a converted language model, which goes from its last states to its loss.

transformers hands a model's `loss_function` the logits, which is too late to avoid them.
"""

import dataclasses
import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers.cross_entropy import linear_cross_entropy
from ..layers.tensors import are_ordinary
from .blocks import bare_weight
from .classes import Forward
from .known import Family

DEFAULT_LOSS = "ForCausalLMLoss"


class Recipe(NamedTuple):
    """What a call needs to know of its model's class."""

    family: Family
    arguments: tuple[str, ...]  # the names of those that may come by position
    output: Any  # the class
    fields: tuple[str, ...]  # those of it that come from the backbone
    balancing_loss: Any  # of a mixture of experts


def recipe_of(kind: Any, family: Family) -> Recipe:
    module = sys.modules[kind.__module__]
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    arguments = tuple(x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD)
    output = getattr(module, family.output)
    fields = tuple(x.name for x in dataclasses.fields(output))
    return Recipe(
        family, arguments, output, fields, getattr(module, "load_balancing_loss_func", None)
    )


def causal_lm(model: Any, original: Forward, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip(recipe.arguments, args, strict=False)), **kwargs}
    labels, kept = given.pop("labels", None), given.pop("logits_to_keep", 0)
    as_dict = given.pop("return_dict", None)
    as_dict = model.config.return_dict if as_dict is None else as_dict
    # Whoever asks for certain logits, or for a tuple in which they have a place, gets them.
    wants_logits = not (model.training and as_dict and isinstance(kept, int) and kept == 0)
    if labels is None or wants_logits or not _may_fuse(model, labels):
        return original(model, *args, **kwargs)
    if recipe.balancing_loss is not None and given.get("output_router_logits") is None:
        given["output_router_logits"] = model.config.output_router_logits

    outputs = getattr(model, recipe.family.backbone)(**given)
    results = {name: outputs[name] for name in recipe.fields if name in outputs.keys()}  # noqa: SIM118
    loss = _loss(model, recipe.family, outputs.last_hidden_state, labels, given)
    if "router_logits" in results:
        sizes = model.num_experts, model.num_experts_per_tok
        balance = recipe.balancing_loss(outputs.router_logits, *sizes, given.get("attention_mask"))
        results["aux_loss"] = balance
        loss = loss + model.router_aux_loss_coef * balance.to(loss.device)
    return recipe.output(loss=loss, **results)


def _may_fuse(model: Any, labels: Tensor) -> bool:
    weight = bare_weight(model.lm_head, labels[:0])  # with no tokens, as the loss takes no FP8
    is_default = getattr(model.loss_function, "__name__", None) == DEFAULT_LOSS
    return is_default and weight is not None and are_ordinary(weight)


def _loss(
    model: Any, family: Family, states: Tensor, labels: Tensor, given: dict[str, Any]
) -> Tensor:
    """Each token predicts the next. A trainer that accumulates gradients gives the divisor."""
    ignored, count = given.get("ignore_index", -100), given.get("num_items_in_batch")
    if (target := given.get("shift_labels")) is None:
        target = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    loss = linear_cross_entropy(
        states.flatten(0, -2),
        model.lm_head.weight,
        target.flatten().to(states.device),
        linear_bias=model.lm_head.bias,
        reduction="mean" if count is None else "sum",
        ignore_index=ignored,
        softcap=getattr(model.config, family.softcap) if family.softcap else None,
    )
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
