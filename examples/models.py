"""GPT-2 and a Llama-shaped model, built from configs with random weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

NAMES = "gpt2", "llama"


def config_of(name: str, layers: int) -> Any:
    if name == "gpt2":
        # Its vocabulary of 50257 makes the three largest GEMMs of a step unaligned.
        return GPT2Config(n_layer=layers, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=32000,
    )


def build(config: Any, dtype: torch.dtype, device: str = "cuda") -> Any:
    """The same weights every time."""
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def sample_tokens(model: Any, batch: int, length: int, seed: int = 0) -> torch.Tensor:
    """Text that can be learnt: each row counts upwards through 256 words of the vocabulary."""
    starts = torch.randint(256, (batch, 1), generator=torch.Generator().manual_seed(seed))
    words = (starts + torch.arange(length)) % 256
    last_word: int = model.config.vocab_size - 1
    return (words * last_word // 255).to(model.device)
