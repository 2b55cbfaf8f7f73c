"""The least time that a card's data sheet allows for a shape."""

from typing import NamedTuple

from hybrid.dispatch import parts
from hybrid.dispatch.arch import Arch
from hybrid.dispatch.shape import Shape


class Limits(NamedTuple):
    """Dense rates."""

    half_tflops: float
    tf32_tflops: float
    float32_tflops: float  # without tensor cores
    terabytes_per_s: float

    def floor_us(self, shape: Shape) -> float:
        """Of the arithmetic, or of moving each matrix once, whichever takes longer."""
        products = parts.PARTS if shape.work.a_dtype else len(parts.PRODUCTS)
        float32 = max(self.float32_tflops, self.half_tflops / products)  # by FMA, or in parts
        rates = {"tf32": self.tf32_tflops, "float32": float32}
        arithmetic = shape.flops / rates.get(shape.dtype, self.half_tflops)
        traffic = (shape.input_bytes + shape.result_bytes) / self.terabytes_per_s
        return max(arithmetic, traffic) / 1e6


DATA_SHEETS = {
    "NVIDIA H100 80GB HBM3": Limits(989, 494, 67, 3.35),
    "NVIDIA H200": Limits(989, 494, 67, 4.8),
    "NVIDIA A100-SXM4-80GB": Limits(312, 156, 19.5, 2.04),
}


def limits_of(arch: Arch) -> Limits | None:
    return DATA_SHEETS.get(str(arch.device_name))
