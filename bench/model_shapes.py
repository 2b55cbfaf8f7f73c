"""GEMMs drawn from the sizes of published models, on which the cost model is fitted and judged."""

import random
from collections.abc import Collection
from typing import NamedTuple

# (hidden, feed-forward, query + key + value)
MODELS = {
    "BERT-base": (768, 3072, 2304),
    "BERT-large": (1024, 4096, 3072),
    "GPT-2 large": (1280, 5120, 3840),
    "GPT-2 XL": (1600, 6400, 4800),
    "Qwen2.5-0.5B": (896, 4864, 1152),
    "Qwen2.5-1.5B": (1536, 8960, 2048),
    "Qwen2.5-7B": (3584, 18944, 4608),
    "Qwen2.5-14B": (5120, 13824, 7168),
    "Llama-3.2-1B": (2048, 8192, 3072),
    "Llama-3.2-3B": (3072, 8192, 5120),
    "Llama-2-7B": (4096, 11008, 12288),
    "Llama-3-70B": (8192, 28672, 10240),
    "Gemma-2-2B": (2304, 9216, 4096),
    "Phi-2": (2560, 10240, 7680),
    "DeepSeek-V3 expert": (7168, 2048, 2112),
}
MAX_FLOP = 3e11  # beyond this every good tiling runs at the same rate


class Gemm(NamedTuple):
    layout: str
    m: int
    n: int
    k: int
    batch: int = 1


def draw(count: int, seed: int, exclude: Collection[Gemm] = ()) -> list[Gemm]:
    """Forward and backward GEMMs of linear layers, adapters and attention."""
    rng, drawn = random.Random(seed), dict[Gemm, None]()
    while len(drawn) < count:
        gemm = rng.choices([_forward, _backward, _attention], weights=[13, 6, 1])[0](rng)
        if 2 * gemm.batch * gemm.m * gemm.n * gemm.k <= MAX_FLOP and gemm not in exclude:
            drawn[gemm] = None
    return list(drawn)


def _layer(rng: random.Random) -> tuple[int, int]:
    """A weight's (outputs, inputs), whole or as one rank of a tensor-parallel group holds it."""
    hidden, ffn, qkv = rng.choice(list(MODELS.values()))
    ranks = rng.choice([1, 1, 1, 2, 4])
    ffn, qkv = ffn // ranks, qkv // ranks
    layers = (qkv, hidden), (hidden, hidden // ranks), (ffn, hidden), (2 * ffn, hidden)
    narrow = rng.choice([16, 64, 128, 256]), hidden  # a router or a low-rank adapter
    return rng.choice([*layers, (hidden, ffn), (hidden, ffn), narrow])


def _tokens(rng: random.Random, fewest_bits: int) -> int:
    tokens = round(2 ** rng.uniform(fewest_bits, 15))
    step = max(2 ** (tokens.bit_length() - rng.choice([1, 2, 4])), 1) if tokens > 8 else 1
    return int(tokens // step * step)


def _forward(rng: random.Random) -> Gemm:
    return Gemm("nt", _tokens(rng, rng.choice([0, 5])), *_layer(rng))


def _backward(rng: random.Random) -> Gemm:
    (outputs, inputs), tokens = _layer(rng), _tokens(rng, 8)
    return rng.choice([Gemm("nn", tokens, inputs, outputs), Gemm("tn", outputs, inputs, tokens)])


def _attention(rng: random.Random) -> Gemm:
    heads, length = rng.choice([12, 32, 96, 256]), rng.choice([64, 128, 256, 512])
    width = rng.choice([64, 128])
    return rng.choice(
        [Gemm("nt", length, length, width, heads), Gemm("nn", length, width, length, heads)]
    )
