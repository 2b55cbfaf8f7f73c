"""The least time that a card's data sheet allows for a shape."""

import math
from typing import NamedTuple

from hybrid.cli.harness.samples import group_sizes
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem import bf16x3
from hybrid.dispatch.problem.arch import Arch
from hybrid.dispatch.problem.validation import FP8_DTYPES

MAX_FLOP = 3e11  # beyond this every good tiling runs at the same rate


class Limits(NamedTuple):
    """Dense rates."""

    int8_tops: float
    fp8_tflops: float  # with no FP8 units, the rate of the 16 bits that it is widened to
    half_tflops: float
    tf32_tflops: float
    float32_tflops: float  # without tensor cores
    terabytes_per_s: float

    def floor_us(self, shape: Shape) -> float:
        """Of the arithmetic, or of moving each matrix once, whichever takes longer."""
        products = bf16x3.PARTS if shape.work.a_dtype else len(bf16x3.PRODUCTS)
        float32 = max(self.float32_tflops, self.half_tflops / products)  # by FMA, or in parts
        rates = {"tf32": self.tf32_tflops, "float32": float32, "int8": self.int8_tops}
        rates |= dict.fromkeys(FP8_DTYPES, self.fp8_tflops)
        flops = shape.flops / 2 if shape.work.symmetric else shape.flops  # one triangle will do
        arithmetic = flops / rates.get(shape.dtype, self.half_tflops)
        traffic = (
            shape.input_bytes + shape.result_bytes - _unread_bytes(shape)
        ) / self.terabytes_per_s
        return max(arithmetic, traffic) / 1e6


DATA_SHEETS = {
    "NVIDIA H100 80GB HBM3": Limits(1979, 1979, 989, 494, 67, 3.35),
    "NVIDIA H200": Limits(1979, 1979, 989, 494, 67, 4.8),
    "NVIDIA A100-SXM4-80GB": Limits(624, 312, 312, 156, 19.5, 2.04),
}


def _unread_bytes(shape: Shape) -> int:
    """Those of the matrices of empty groups."""
    if shape.work.ragged not in ("m", "n"):
        return 0
    stack = shape.b_size if shape.work.ragged == "m" else shape.a_size
    return group_sizes(shape).count(0) * math.prod(stack[1:]) * shape.operand_type.itemsize


def limits_of(arch: Arch) -> Limits | None:
    return DATA_SHEETS.get(str(arch.device_name))
