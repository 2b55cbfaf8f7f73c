"""Conversions that Triton does not do as torch does, on some target or on any."""

import triton
import triton.language as tl


@triton.jit
def widen(values: tl.tensor, SOFT_BFLOAT16: tl.constexpr) -> tl.tensor:
    """To float32. SOFT_BFLOAT16 is for Turing and the interpreter, which lack the conversion."""
    if SOFT_BFLOAT16 and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        wide = bits.to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr, SOFT_BFLOAT16: tl.constexpr) -> tl.tensor:
    """From float32, to nearest with ties to even."""
    if SOFT_BFLOAT16 and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(dtype)
    return rounded


@triton.jit
def round_to_tf32(values: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low 13 bits. Rounding first cuts the error by more than half."""
    bits = values.to(tl.uint32, bitcast=True)
    bits = tl.where(values == values, (bits + 0x1000) >> 13 << 13, 0x7FC00000)
    return bits.to(tl.float32, bitcast=True)
