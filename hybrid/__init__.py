"""A drop-in replacement for `torch.matmul` that picks the right kernel for the GPU."""

from . import nn
from .dispatch.stats import stats
from .dropin import disable, enable, is_enabled, override
from .explain import explain
from .functional import (
    addmm,
    baddbmm,
    bmm,
    fused_matmul,
    gated_linear,
    grouped_mm,
    linear,
    matmul,
    matmul_reduce,
    mm,
    scaled_mm,
)
from .layers.cross_entropy import linear_cross_entropy
from .layers.moe import moe
from .models.convert import convert
from .models.experts import register_experts
from .models.loading import load_quantized
from .ops import flops
from .quant.quantization import quantize
from .quant.weights.state_dicts import flatten_weights, unflatten_weights
from .quant.weights.tensor import QuantizedWeight, quantize_weight
from .scope import options

flops.register()

__all__ = [
    "QuantizedWeight",
    "addmm",
    "baddbmm",
    "bmm",
    "convert",
    "disable",
    "enable",
    "explain",
    "flatten_weights",
    "fused_matmul",
    "gated_linear",
    "grouped_mm",
    "is_enabled",
    "linear",
    "linear_cross_entropy",
    "load_quantized",
    "matmul",
    "matmul_reduce",
    "mm",
    "moe",
    "nn",
    "options",
    "override",
    "quantize",
    "quantize_weight",
    "register_experts",
    "scaled_mm",
    "stats",
    "unflatten_weights",
]
