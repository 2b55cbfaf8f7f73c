"""Other libraries' kernels for 4-bit weights, as contenders. Each packs outside the timing."""

import functools
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from hybrid.cli.harness.contest import Contender
from hybrid.cli.harness.samples import Arguments, Operands
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.shape import Shape

WHOLE = 128  # their tiles need N and K to be multiples of this
INNER_K_TILES = 8
HUMMING_FORMATS = {
    "int4_g128": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def quack(shape: Shape) -> Iterator[Contender]:
    if _format_of(shape) == "int4_g128":
        yield Contender("QuACK", "gemm_w4a16", _call_quack, _for_quack)


def humming(shape: Shape) -> Iterator[Contender]:
    """It quantises the weight for itself, so its result is not judged against ours."""
    if settings := HUMMING_FORMATS.get(_format_of(shape)):
        repack = functools.partial(_for_humming, settings)
        yield Contender("Humming", "its own choice", _call_layer, repack, is_yardstick=True)


def int4pack(shape: Shape) -> Iterator[Contender]:
    if _format_of(shape) == "int4_g128":
        yield Contender("int4pack", "_weight_int4pack_mm", _call_int4pack, _for_int4pack)


def _format_of(shape: Shape) -> str:
    """That of a bare product which they all can take, or else nothing."""
    weight = shape.work.weight
    is_bare = weight and shape.work == Op(weight=weight) and shape.batch == 1
    is_usual = shape.dtype == "bfloat16" and not (shape.out_dtype or shape.align_a)
    return str(weight) if is_bare and is_usual and not (shape.n % WHOLE or shape.k % WHOLE) else ""


def _saved(operands: Operands) -> tuple[Tensor, Tensor]:
    saved = Arguments(*operands).scale_b.mT.state_dict()
    return saved["codes"], saved["scales"]


def _for_quack(*operands: Tensor) -> Operands:
    return operands[0], *import_module("quack.gemm_w4").prepare_w4_weight(*_saved(operands), "int4")


def _call_quack(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    out: Tensor = import_module("quack.gemm_w4").gemm_w4a16(a, codes, scales, wformat="int4")
    return out


def _for_humming(settings: dict[str, Any], a: Tensor, b: Tensor, *_rest: object) -> Operands:
    (k, n), kind = b.shape, import_module("humming.layer").HummingLayer
    layer = kind(shape_n=n, shape_k=k, weight_config=dict(settings), torch_dtype=a.dtype)
    layer.to(a.device).load_from_unquantized(b.mT)
    layer.transform()
    return a, layer


def _call_layer(a: Tensor, layer: torch.nn.Module) -> Tensor:
    out: Tensor = layer(a)
    return out


def _for_int4pack(*operands: Tensor) -> Operands:
    """It has the first of two codes in the high bits, and adds an offset after the scale."""
    codes, scales = _saved(operands)
    packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, INNER_K_TILES)
    return operands[0], packed, torch.stack((scales.T, torch.zeros_like(scales.T)), -1)


def _call_int4pack(a: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(a, packed, WHOLE, scales)
