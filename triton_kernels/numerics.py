"""Conversions and sums that Triton would not do as torch does, on some target or on any."""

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
def nudge_for_tf32(values: tl.tensor) -> tl.tensor:
    """Add half of TF32's last place to each magnitude, which makes dropping the low bits round.

    Tensor cores drop them, and rounding instead cuts the error by more than half. A float
    addition keeps Inf and NaN as they are, which an integer one would need a test for.
    """
    power = (values.to(tl.uint32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    return tl.fma(power, 2.0**-11, values)


@triton.jit
def round_to_tf32(values: tl.tensor) -> tl.tensor:
    bits = nudge_for_tf32(values).to(tl.uint32, bitcast=True) >> 13 << 13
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


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """From the low four bits to float32. Under float16's fields, they are worth 2^-14 as much."""
    bits = codes.to(tl.uint16)
    small = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True)
    return small.to(tl.float32) * 16384.0


@triton.jit
def decode_scale(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """From the bytes of e8m0 or e4m3 to float32."""
    if TYPE == "float8_e8m0fnu":
        # The top bit of the fraction makes 2^-127 of the least code, and NaN of the greatest.
        bits = codes.to(tl.uint32) << 23 | tl.where((codes == 0) | (codes == 255), 0x400000, 0)
        scales = bits.to(tl.float32, bitcast=True)
    else:
        scales = decode_fp8(codes, False).to(tl.float32)
    return scales


@triton.jit
def split_in_three(values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The high, middle and low bfloat16 parts of float32 values.

    Cutting off, unlike rounding, leaves exactly eight bits for each part, so they add up exactly.
    """
    rest = _trailing_bits(values)
    return leading_bits(values), leading_bits(rest), leading_bits(_trailing_bits(rest))


@triton.jit
def leading_bits(values: tl.tensor) -> tl.tensor:
    """From float32 to bfloat16, towards zero."""
    bits = values.to(tl.uint32, bitcast=True) >> 16
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _trailing_bits(values: tl.tensor) -> tl.tensor:
    return values - (values.to(tl.uint32, bitcast=True) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def awaited(sums: tl.tensor) -> tl.tensor:
    """A dot's sums, through an operation that outlives Triton's passes and that LLVM removes.

    The dot then ends within its step, so no tile is overwritten under a running WGMMA. Nor can a
    later addition become the dot's first term, which the tensor cores would truncate.
    """
    minus_zero = tl.full((), 0x80000000, tl.uint32).to(tl.float32, bitcast=True)
    return tl.fma(sums, 1.0, minus_zero)
