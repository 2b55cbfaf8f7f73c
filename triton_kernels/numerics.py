"""Conversions that Triton does not do as torch does, on some target or on any."""

import triton
import triton.language as tl

# What `decode_fp8` does to e4m3, on two values in each register. A selector of 8 or more makes
# `prmt` repeat a byte's sign, and `lop3`'s table is x | y & z.
DECODE_E4M3 = tl.constexpr("""{
    .reg .b32 low, high, carry;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xB3A2;
    shl.b32 low, low, 7;
    shl.b32 high, high, 7;
    and.b32 low, low, 0xBF80BF80;
    and.b32 high, high, 0xBF80BF80;
    add.u32 carry, low, 0x00800080;
    lop3.b32 $0, low, carry, 0x40004000, 0xF8;
    add.u32 carry, high, 0x00800080;
    lop3.b32 $1, high, carry, 0x40004000, 0xF8;
}""")
# Triton 3.6's own conversion keeps to the instructions of the first GPU that it compiled for.
DECODE_E5M2 = tl.constexpr("prmt.b32 $0, $2, 0, 0x1404; prmt.b32 $1, $2, 0, 0x3424;")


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


@triton.jit
def decode_fp8(values: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """To float16, exactly. e4m3 comes as uint8, as Triton has that type only beside FP8 units."""
    if values.dtype == tl.uint8:
        # Under float16's own fields, the bits are worth 2^-8 of their value. Only NaN has all
        # seven set, and adding one to them then carries into the exponent's top bit.
        if PTX:
            small = tl.inline_asm_elementwise(
                DECODE_E4M3, "=&r,=&r,r", [values], tl.float16, True, 4
            )
        else:
            bits = values.to(tl.int8, bitcast=True).to(tl.int32) << 7 & 0xBF80
            small = (bits | bits + 0x80 & 0x4000).to(tl.uint16).to(tl.float16, bitcast=True)
        wide = small * 256.0
    else:  # e5m2 is the upper half of a float16
        upper = values.to(tl.uint8, bitcast=True)
        if PTX:
            wide = tl.inline_asm_elementwise(DECODE_E5M2, "=&r,=&r,r", [upper], tl.float16, True, 4)
        else:
            wide = (upper.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return wide
