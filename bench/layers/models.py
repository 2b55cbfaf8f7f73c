"""A Llama's forward and backward passes in bfloat16, as it is and converted."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import hybrid

from .contest import Case, Contenders, Step, differentiated

SHARED = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LAYERS_OF_8B = SHARED | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
LLAMA_1B = SHARED | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"tie_word_embeddings": True}

Change = Callable[[Any], Any]  # of a model. A dict that it returns is patched into Llama's module


def torchao(recipe: str, model: Any) -> None:
    float8: Any = pkgutil.resolve_name("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model.model.layers, config=config)


def liger(model: Any) -> dict[str, Any]:
    """It also replaces names in transformers' module, which the other contenders must not see."""
    names = vars(pkgutil.resolve_name(type(model).__module__))
    before = dict(names)
    pkgutil.resolve_name("liger_kernel.transformers:apply_liger_kernel_to_llama")(model=model)
    changed = {name: x for name, x in names.items() if x is not before.get(name)}
    names.update(before)
    return changed


def llama(
    device: torch.device,
    sizes: dict[str, Any],
    batch: tuple[int, int],
    has_loss: bool,
    compiles: bool,
) -> Contenders:
    """Without `has_loss`, only the layers run, on given embeddings. Each layer compiles alone."""
    from transformers import LlamaConfig

    from examples.models import build

    config = sizes if has_loss else sizes | {"vocab_size": 8}
    tokens = torch.randint(sizes["vocab_size"], batch, device=device)
    states, grad = torch.randn(2, *batch, sizes["hidden_size"], dtype=torch.bfloat16, device=device)
    states.requires_grad_()

    def step(change: Change) -> Step:
        model = build(LlamaConfig(**config), torch.bfloat16, str(device)).train()
        patches = change(model)
        for layer in model.model.layers if compiles else ():
            layer.compile(dynamic=False)

        def forward() -> Tensor:
            with contextlib.ExitStack() as stack:
                if isinstance(patches, dict) and patches:
                    stack.enter_context(mock.patch.multiple(type(model).__module__, **patches))
                if has_loss:
                    return model(tokens, labels=tokens, use_cache=False).loss  # type: ignore[no-any-return]
                return model.model(inputs_embeds=states, use_cache=False)[0]  # type: ignore[no-any-return]

        if has_loss:
            return differentiated(forward, [*model.parameters()])
        return differentiated(forward, [states, *model.model.layers.parameters()], grad)

    changes: dict[str, Change] = {
        "torch": lambda _model: None,
        "hybrid": hybrid.convert,
        "hybrid, FP8": functools.partial(hybrid.convert, fp8=True),
    }
    if compiles:
        changes |= {
            f"torchao, {x}": functools.partial(torchao, x) for x in ("tensorwise", "rowwise")
        }
    else:
        changes["Liger"] = liger
    return {name: functools.partial(step, change) for name, change in changes.items()}


MODELS = [
    Case("Two layers of Llama 3 8B", llama, (LAYERS_OF_8B, (4, 2048), False, False), "FP8: 1.30"),
    Case(
        "The same, compiled",
        llama,
        (LAYERS_OF_8B, (4, 2048), False, True),
        "FP8: 1.35, and torchao",
    ),
    Case(
        "Llama 3.2 1B",
        llama,
        (LLAMA_1B, (2, 2048), True, False),
        "1.25 in 0.6 of the peak; FP8: 1.40",
    ),
]
