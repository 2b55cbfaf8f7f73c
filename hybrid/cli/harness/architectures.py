"""The sizes of published models' weights."""

from typing import NamedTuple


class Weight(NamedTuple):
    model: str
    layer: str
    outputs: int
    inputs: int

    def __str__(self) -> str:
        return f"{self.model} {self.layer}"


# (hidden, feed-forward, query + key + value)
DENSE = {
    "SmolLM2-135M": (576, 1536, 960),
    "GPT-2": (768, 3072, 2304),
    "Qwen2.5-0.5B": (896, 4864, 1152),
    "Qwen3-0.6B": (1024, 3072, 4096),
    "BERT-large": (1024, 4096, 3072),
    "Gemma-3-1B": (1152, 6912, 1536),
    "GPT-2 large": (1280, 5120, 3840),
    "Qwen2.5-1.5B": (1536, 8960, 2048),
    "GPT-2 XL": (1600, 6400, 4800),
    "Llama-3.2-1B": (2048, 8192, 3072),
    "Gemma-2-2B": (2304, 9216, 4096),
    "Qwen3-4B": (2560, 9728, 6144),
    "Llama-3.2-3B": (3072, 8192, 5120),
    "Qwen2.5-7B": (3584, 18944, 4608),
    "Llama-2-7B": (4096, 11008, 12288),
    "Llama-3-8B": (4096, 14336, 6144),
    "Qwen2.5-14B": (5120, 13824, 7168),
    "Qwen3-32B": (5120, 25600, 10240),
    "Gemma-3-27B": (5376, 21504, 8192),
    "Llama-3-70B": (8192, 28672, 10240),
}
# (experts, hidden, an expert's feed-forward)
MIXTURES = {
    "Mixtral-8x7B": (8, 4096, 14336),
    "Phi-3.5-MoE": (16, 4096, 6400),
    "Granite-3.0-1B-A400M": (32, 1024, 512),
    "gpt-oss-20b": (32, 2880, 2880),
    "Qwen1.5-MoE-A2.7B": (60, 2048, 1408),
    "OLMoE-1B-7B": (64, 2048, 1024),
    "Qwen3-30B-A3B": (128, 2048, 768),
}

WEIGHTS = [
    Weight(model, *layer)
    for model, (hidden, ffn, qkv) in DENSE.items()
    for layer in (
        ("qkv", qkv, hidden),
        ("attention out", hidden, hidden),
        ("up", ffn, hidden),
        ("down", hidden, ffn),
    )
]
