"""`convert`: choosing each module's replacement."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module

from ..dispatch.problem.formats import FLOAT_TYPES
from ..layers.float8 import FrozenWeight, fewest_tokens
from ..layers.tensors import are_ordinary
from ..nn import Float8Linear, Linear
from ..ops.plain.subclasses import name_of
from ..quant.weights.tensor import QuantizedWeight
from . import blocks, causal_lm, experts, known
from .classes import original_class, replace_forward
from .report import Report
from .weights import Quantizer, Shrinker

# A class with such a name does work that `convert` could fuse, so the report says that it did not.
LOOKS_FUSABLE = re.compile(r"(MLP|Mlp|RMSNorm|Experts|ForCausalLM)$")
NO_LOGITS = (
    "In training mode, a call with labels returns logits=None. Call eval(), leave out the labels, "
    "or pass skip=['lm_head'] to get them."
)
NEEDS_16_BITS = (
    "The kernels for quantised weights take 16-bit activations. In float32, each call multiplies "
    "a temporary dequantised copy, which is slow."
)


class LeftAloneError(Exception):
    """Why a module stays as it is."""


def convert(
    model: Module,
    *,
    fp8: bool = False,
    weights: str | Quantizer | None = None,
    skip: Iterable[str] = (),
) -> Report:
    """Fuse a model's linear layers, MLPs, experts, norms and loss, in place.

    With `fp8`, large linear layers train in FP8. `weights` is a format of `quantize_weight`, or a
    function that makes such a weight, and freezes and quantises the layers and experts. Otherwise
    the parameters stay as they are. `skip` holds the names, or patterns of names, of modules to
    leave alone with all inside them.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if fp8 and weights is not None:
        raise ValueError("fp8 trains the weights and weights= freezes them, so give only one")
    shrinker = None if weights is None else Shrinker(model, weights)
    modules, report = dict(model.named_modules()), Report()
    skipped, heads = _skipped(modules, skip), _heads(model)
    # Children come first, as a block asks what became of its layers.
    for name, module in reversed(modules.items()):
        if name in skipped:
            if name.rpartition(".")[0] not in skipped or not name:
                report.left[name] = "it matches skip"
            continue
        try:
            if change := _convert(module, fp8, shrinker, module in heads):
                report.changed[name] = change
        except LeftAloneError as reason:
            report.left[name] = str(reason)
    report.changed, report.left = (dict(reversed(x.items())) for x in (report.changed, report.left))
    if any(name_of(type(modules[name])) in known.CAUSAL_LMS for name in report.changed):
        report.notes.append(NO_LOGITS)
    if any(isinstance(x, QuantizedWeight) and x.dtype == torch.float32 for x in model.parameters()):
        report.notes.append(NEEDS_16_BITS)
    return report


def _convert(module: Any, fp8: bool, shrinker: Shrinker | None, is_head: bool) -> str | None:
    """What the module now does. None says that it is of no concern."""
    kind = original_class(module)
    name = name_of(kind)
    if isinstance(module, torch.nn.Linear) or name == known.CONV1D:
        _require_own_forward(module)
        change = _convert_linear(module, fp8, is_head)
        if shrinker is None:
            return change
        if is_head:
            return f"{change}, unquantised as it is the output layer"
        return f"{change}, {shrinker.shrink(module, 'weight', name == known.CONV1D)}"
    if name in known.GATED_MLPS:
        activation = _activation(module, module.act_fn)
        replace_forward(module, blocks.gated_mlp, activation)
        return f"fuses its {activation} gate"
    if names := known.PLAIN_MLPS.get(name):
        activation = _activation(module, getattr(module, names[1]))
        replace_forward(module, blocks.plain_mlp, names, activation)
        return f"fuses its {activation}"
    if family := known.NORMS.get(name):
        _require_own_forward(module)
        replace_forward(module, blocks.norm_plus_one if family.norm_adds_one else blocks.norm)
        return "runs torch's rms_norm"
    if family := known.CAUSAL_LMS.get(name):
        _require_own_forward(module)
        if type(module.lm_head) is not Linear:
            raise LeftAloneError("its loss needs an lm_head that was converted")
        replace_forward(module, causal_lm.causal_lm, causal_lm.recipe_of(kind, family))
        return "runs linear_cross_entropy when it trains with labels"
    if experts.has_interface(module):
        return _convert_experts(module, fp8, shrinker)
    if LOOKS_FUSABLE.search(kind.__name__) and not _is_covered(module):
        raise LeftAloneError(f"{kind.__name__} is not a class that hybrid knows")
    return None


def _convert_linear(layer: Any, fp8: bool, is_head: bool) -> str:
    kind = original_class(layer)
    is_conv1d = name_of(kind) == known.CONV1D
    if kind is Float8Linear or (kind is Linear and layer.activation):
        raise LeftAloneError("it is already hybrid's")
    if not (is_conv1d or kind in (torch.nn.Linear, Linear)):
        raise LeftAloneError(f"{kind.__name__} may do more than a linear layer")
    _require_known(layer.weight)
    if layer.weight.dtype not in FLOAT_TYPES:
        raise LeftAloneError(f"no kernel takes {layer.weight.dtype}")
    if fp8 and isinstance(layer.weight, QuantizedWeight):
        raise LeftAloneError("its weight is already quantised")
    takes_fp8 = fp8 and not is_head
    if takes_fp8:
        layer.min_tokens = None
    if is_conv1d:
        replace_forward(layer, blocks.conv1d)
    elif takes_fp8:
        layer.__class__, layer.frozen = Float8Linear, FrozenWeight()
    else:
        layer.__class__, layer.activation = Linear, None
    if not takes_fp8:
        return "runs hybrid.linear" + ", without FP8 as it is the output layer" * fp8
    if not layer.weight.is_cuda:
        return "runs in FP8 where a GPU would gain by it"
    tokens = fewest_tokens(layer.weight.shape[1], layer.weight.shape[0], layer.weight.device)
    if tokens is None:
        return "runs hybrid.linear, as FP8 would be slower at its size on this GPU"
    return f"runs in FP8 from {tokens:,} tokens"


def _convert_experts(module: Any, fp8: bool, shrinker: Shrinker | None) -> str:
    _require_own_forward(module)
    if reason := experts.why_unfit(module):
        raise LeftAloneError(reason)
    _require_known(module.down_proj)
    replace_forward(module, experts.converted)
    gate = "" if experts.gate_of(module) else " with its own gate"
    if shrinker is None:
        return f"runs hybrid.moe{gate}" + ", without FP8" * fp8
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    forms = dict.fromkeys(shrinker.shrink(module, name, module.is_transposed) for name in names)
    return f"runs hybrid.moe{gate}, {' and '.join(forms)}"


def _activation(module: Module, activation: Any) -> str:
    _require_own_forward(module)
    if (name := known.activation_of(activation)) is None:
        raise LeftAloneError(f"no epilogue has its activation, {type(activation).__name__}")
    return name


def _require_own_forward(module: Module) -> None:
    if "forward" in vars(module):
        raise LeftAloneError("something else has replaced its forward")


def _require_known(weight: torch.Tensor) -> None:
    if not (are_ordinary(weight) or isinstance(weight, QuantizedWeight)):
        raise LeftAloneError("its weight is a tensor subclass, or is not dense")


def _is_covered(module: Module) -> bool:
    """Torch's own norm is fused already, and a block of experts only routes to them."""
    return isinstance(module, torch.nn.RMSNorm) or any(
        map(experts.has_interface, module.children())
    )


def _heads(model: Module) -> set[Module]:
    """The output layers, which transformers and timm each have a method to name."""
    methods = "get_output_embeddings", "get_classifier"
    found = (getattr(x, name)() for x in model.modules() for name in methods if hasattr(x, name))
    return {head for head in found if isinstance(head, Module)}


def _skipped(modules: dict[str, Module], skip: Iterable[str]) -> set[str]:
    """A pattern matches a whole name, or its last parts."""
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names, not {type(pattern).__name__}")
        matches = {x for x in modules if fnmatchcase(x, pattern) or fnmatchcase(x, f"*.{pattern}")}
        if not matches:
            raise ValueError(f"skip: no module of the model is named {pattern!r}")
        skipped |= matches
    for name in modules:  # parents come first
        if name.rpartition(".")[0] in skipped:
            skipped.add(name)
    return skipped
