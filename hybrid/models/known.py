"""The classes whose arithmetic is known for certain. A new family is one row of `FAMILIES`."""

from typing import Any, NamedTuple

import torch

from ..ops.plain.subclasses import name_of


class Family(NamedTuple):
    """The classes of one of transformers' models, by what follows its prefix in their names."""

    prefix: str
    gated_mlp: str | None = "MLP"
    norm: str | None = "RMSNorm"
    norm_adds_one: bool = False  # it multiplies by 1 + weight
    causal_lm: str = "ForCausalLM"
    backbone: str = "model"
    output: str = "CausalLMOutputWithPast"
    softcap: str | None = None  # the config's field


MOE_OUTPUT, SOFTCAP = "MoeCausalLMOutputWithPast", "final_logit_softcapping"
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe", output=MOE_OUTPUT),
    "mixtral": Family("Mixtral", gated_mlp=None, output=MOE_OUTPUT),
    "gpt_oss": Family("GptOss", gated_mlp=None, output=MOE_OUTPUT),
    "gemma": Family("Gemma", norm_adds_one=True),
    "gemma2": Family("Gemma2", norm_adds_one=True, softcap=SOFTCAP),
    "gemma3": Family("Gemma3", norm_adds_one=True, softcap=SOFTCAP),
    "gpt2": Family(
        "GPT2",
        gated_mlp=None,
        norm=None,
        causal_lm="LMHeadModel",
        backbone="transformer",
        output="CausalLMOutputWithCrossAttentions",
    ),
}


def _classes(role: str) -> dict[str, Family]:
    return {
        f"transformers.models.{folder}.modeling_{folder}.{family.prefix}{suffix}": family
        for folder, family in FAMILIES.items()
        if (suffix := getattr(family, role))
    }


GATED_MLPS, NORMS, CAUSAL_LMS = map(_classes, ("gated_mlp", "norm", "causal_lm"))
# The first layer, the activation, and the modules that follow it, in order.
PLAIN_MLPS = {
    "transformers.models.gpt2.modeling_gpt2.GPT2MLP": ("c_fc", "act", ("c_proj", "dropout")),
    "timm.layers.mlp.Mlp": ("fc1", "act", ("drop1", "norm", "fc2", "drop2")),
}
CONV1D = "transformers.pytorch_utils.Conv1D"  # GPT-2's linear layer, whose weight is transposed
GPT_OSS_EXPERTS = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts"
DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"

ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
}


def activation_of(module: Any) -> str | None:
    """Its name here, if it is a module that the epilogues can stand in for."""
    if type(module) is torch.nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return ACTIVATIONS.get(name_of(type(module)))
