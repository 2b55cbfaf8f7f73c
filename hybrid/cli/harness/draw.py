"""Cases that nobody picked: drawn from a seed, out of the kinds of calls that programs make."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import NamedTuple

from ...dispatch.planning.shape import Shape
from ...dispatch.planning.torch_kernels import SCALES_IN_A_VECTOR
from ...dispatch.problem.formats import SCALE_BLOCK
from .architectures import MIXTURES, WEIGHTS, Weight

Drawn = tuple[Shape, str]  # with a note on where it is from
FP8 = "float8_e4m3fn"


class Case(NamedTuple):
    group: str
    shape: Shape
    note: str


class Group(NamedTuple):
    share: int  # its cases in a draw of 250
    sample: Callable[[Random], Drawn]


def draw(count: int, seed: int, weights: bool = False) -> list[Case]:
    """Distinct cases. The groups take turns, so the start of a draw is the smaller draw."""
    groups = WEIGHT_GROUPS if weights else GROUPS
    streams = {name: Random(f"{seed} {name}") for name in groups}
    drawn: dict[Shape, Case] = {}
    dealt: Counter[str] = Counter()
    while len(drawn) < count:
        name = min(groups, key=lambda name: (dealt[name] + 0.5) / groups[name].share)
        shape, note = groups[name].sample(streams[name])
        dealt[name] += shape not in drawn
        drawn.setdefault(shape, Case(name, shape, note))
    return list(drawn.values())


def _size(rng: Random, least: int, most: int, step: int = 1) -> int:
    """Log-uniform."""
    return step * round(math.exp(rng.uniform(math.log(least), math.log(most))) / step)


def _one_in(rng: Random, count: int) -> bool:
    return rng.randrange(count) == 0


def _forward(tokens: int, weight: Weight) -> Shape:
    return Shape(tokens, weight.outputs, weight.inputs, layout="nt")


def _training(rng: Random, tokens: int, weight: Weight) -> Drawn:
    """One of a linear layer's three products."""
    products = {
        "forward": _forward(tokens, weight),
        "input gradient": Shape(tokens, weight.inputs, weight.outputs, layout="nn"),
        "weight gradient": Shape(weight.outputs, weight.inputs, tokens, layout="tn"),
    }
    name, shape = rng.choice(list(products.items()))
    return shape, f"{weight}, {name}"


def _serve(least: int, most: int, rng: Random) -> Drawn:
    weight = rng.choice(WEIGHTS)
    return replace(_forward(_size(rng, least, most), weight), bias=_one_in(rng, 3)), str(weight)


def _train(rng: Random) -> Drawn:
    return _training(rng, _size(rng, 1024, 16384, 8), rng.choice(WEIGHTS))


def _lora(rng: Random) -> Drawn:
    weight, rank = rng.choice(WEIGHTS), rng.choice([8, 16, 32, 64])
    lora_a = weight._replace(layer=f"{weight.layer} LoRA A", outputs=rank)
    lora_b = weight._replace(layer=f"{weight.layer} LoRA B", inputs=rank)
    return _training(rng, _size(rng, 512, 16384, 8), rng.choice([lora_a, lora_b]))


def _attention(rng: Random) -> Drawn:
    heads, keys, width = _size(rng, 16, 256, 4), _size(rng, 49, 1500), rng.choice([32, 64, 80, 128])
    queries, dtype = 1 if _one_in(rng, 3) else keys, "float32" if _one_in(rng, 3) else "bfloat16"
    scores = Shape(queries, keys, width, heads, dtype, "nt")
    values = Shape(queries, width, keys, heads, dtype, "nn")
    return rng.choice([(scores, "scores"), (values, "values")])


def _tall(rng: Random) -> Drawn:
    rows, (left, right) = _size(rng, 20_000, 10**6), (_size(rng, 3, 256) for _ in range(2))
    dtype, layout = "float16" if _one_in(rng, 3) else "float32", _layout(rng)
    if layout == "tn":
        return Shape(left, right, rows, dtype=dtype, layout=layout), "summed over the rows"
    return Shape(rows, left, right, dtype=dtype, layout=layout), ""


def _small(rng: Random) -> Drawn:
    m, n, k = (_size(rng, 8, 1024, step) for step in (1, 2, 2))
    dtype = "bfloat16" if _one_in(rng, 3) else "float32"
    return Shape(m, n, k, dtype=dtype, layout="nt", bias=_one_in(rng, 3)), ""


def _four_bytes(dtype: str, row_step: int, rng: Random) -> Drawn:
    m, (n, k) = _size(rng, row_step, 8192, row_step), (_size(rng, 256, 4096, 64) for _ in range(2))
    return Shape(m, n, k, dtype=dtype, layout=_layout(rng)), ""


def _layout(rng: Random) -> str:
    return rng.choice(["nt", "nt", "nn", "tn"])


def _fp8(op: str, weights: list[Weight], rng: Random) -> Drawn:
    weight = rng.choice(weights)
    return replace(_forward(_size(rng, 1, 8192), weight), dtype=FP8, op=op), str(weight)


def _experts(rng: Random) -> Drawn:
    model, (experts, hidden, ffn) = rng.choice(list(MIXTURES.items()))
    weight = rng.choice([Weight(model, "up", ffn, hidden), Weight(model, "down", hidden, ffn)])
    shape = _forward(_size(rng, 64, 32768, 8), weight)
    return replace(shape, batch=experts, op="grouped"), str(weight)


def _vector(rng: Random) -> Drawn:
    dtype = rng.choice(["bfloat16", "float16", "float32"])
    if _one_in(rng, 4):
        rows, width = _size(rng, 1000, 200_000), _size(rng, 8, 1024, 8)
        return Shape(1, 1, width, rows, dtype, "nt"), "row-wise dot products"
    (m, k), layout = (_size(rng, 256, 16384, 8) for _ in range(2)), rng.choice(["nn", "tn"])
    return Shape(m, 1, k, dtype=dtype, layout=layout), "matrix by vector"


def _tiny_batch(rng: Random) -> Drawn:
    batch, (m, n, k) = _size(rng, 1000, 200_000), (_size(rng, 2, 40) for _ in range(3))
    dtype = "bfloat16" if _one_in(rng, 3) else "float32"
    return Shape(m, 1 if _one_in(rng, 4) else n, k, batch, dtype, _layout(rng)), ""


def _fused(rng: Random) -> Drawn:
    weight, tokens = rng.choice([w for w in WEIGHTS if w.layer != "qkv"]), _size(rng, 1, 16384)
    if weight.layer != "up":
        op = "residual"
    elif _one_in(rng, 2):
        op = "bias_gelu_tanh"
    else:
        op, weight = "swiglu", weight._replace(layer="gate and up", outputs=2 * weight.outputs)
    return replace(_forward(tokens, weight), op=op), str(weight)


def _quantised(word: str, least: int, most: int, rng: Random) -> Drawn:
    weight = rng.choice(_IN_WHOLE_BLOCKS)
    return replace(_forward(_size(rng, least, most), weight), op=f"weights_{word}"), str(weight)


# Other libraries' kernels for quantised weights take no others.
_IN_WHOLE_BLOCKS = [x for x in WEIGHTS if not (x.outputs % SCALE_BLOCK or x.inputs % SCALE_BLOCK)]
# torch would have to pad any other weight in each call, which would flatter us.
_BLOCK_SCALED = [x for x in _IN_WHOLE_BLOCKS if x.inputs % (SCALES_IN_A_VECTOR * SCALE_BLOCK) == 0]

GROUPS = {
    "serve_1_64": Group(24, functools.partial(_serve, 1, 64)),
    "serve_65_2k": Group(30, functools.partial(_serve, 65, 2048)),
    "train": Group(24, _train),
    "lora": Group(14, _lora),
    "attention": Group(20, _attention),
    "tall": Group(16, _tall),
    "small": Group(20, _small),
    "float32": Group(16, functools.partial(_four_bytes, "float32", 1)),
    "tf32": Group(12, functools.partial(_four_bytes, "tf32", 8)),
    "fp8": Group(16, functools.partial(_fp8, "scaled_row", WEIGHTS)),
    "experts": Group(8, _experts),
    "vector": Group(12, _vector),
    "tiny_batch": Group(12, _tiny_batch),
    "fused": Group(14, _fused),
    "fp8_block": Group(12, functools.partial(_fp8, "scaled_block", _BLOCK_SCALED)),
}
WEIGHT_GROUPS = {
    "int4_1_16": Group(75, functools.partial(_quantised, "int4_g128", 1, 16)),
    "int4_17_256": Group(75, functools.partial(_quantised, "int4_g128", 17, 256)),
    "int4_257_8k": Group(50, functools.partial(_quantised, "int4_g128", 257, 8192)),
    "mxfp4": Group(50, functools.partial(_quantised, "mxfp4", 1, 2048)),
}
