"""From float32 values to scales and 8-bit codes, with the bits that torch's operators give."""

import triton
import triton.language as tl

TINY = tl.constexpr(2.0**-126)
CONVERT = """{{
    .reg .b16 low, high;
    cvt.rn.satfinite.{0}x2.f32 low, $2, $1;
    cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
    mov.b32 $0, {{low, high}};
}}"""
TO_E4M3, TO_E5M2 = (tl.constexpr(CONVERT.format(name)) for name in ("e4m3", "e5m2"))


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """As integers, which have the order of the floats, and put NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_of(peaks: tl.tensor, LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr) -> tl.tensor:
    """On a GPU, torch divides by a number by multiplying by its reciprocal."""
    peak = peaks.to(tl.float32, bitcast=True)
    if BY_RECIPROCAL:
        scale = peak * (1.0 / LARGEST)
    else:
        scale = tl.div_rn(peak, tl.full(peak.shape, LARGEST, tl.float32))
    return tl.where(peaks == 0, 1.0, tl.where(scale < TINY, TINY, scale))


@triton.jit
def divide(values: tl.tensor, scale: tl.tensor, SOFT_FMA: tl.constexpr) -> tl.tensor:
    """Correctly rounded, in four instructions for each value where `div.rn` takes ten and a branch.

    A product with the correctly rounded reciprocal needs one correction by its remainder. Both
    sides first lose the scale's exponent, so that no remainder that matters underflows. The signs
    are placed so that a zero keeps its own.
    """
    bits = scale.to(tl.int32, bitcast=True)
    divisor = (bits & 0x007FFFFF | 0x3F800000).to(tl.float32, bitcast=True)
    power = (0x7F000000 - (bits & 0x7F800000)).to(tl.float32, bitcast=True)
    power = tl.where(bits < 0x7F800000, power, tl.where(bits == 0x7F800000, 0.0, scale))
    minus_reciprocal = tl.div_rn(tl.full(scale.shape, -1.0, tl.float32), divisor)
    minus_values = values * (power * -1.0)
    estimate = minus_values * minus_reciprocal
    excess = _fma(estimate, divisor, minus_values, SOFT_FMA)
    return _fma(excess, minus_reciprocal, estimate, SOFT_FMA)


@triton.jit
def encode(ratios: tl.tensor, FORMAT: tl.constexpr, SOFT_FP8: tl.constexpr) -> tl.tensor:
    """To the nearest code, with ties to even. No ratio rounds past the format's largest value."""
    if FORMAT == "int8":
        whole = (ratios + 1.5 * 2.0**23).to(tl.int32, bitcast=True)
        codes = tl.where(ratios == ratios, whole, 0).to(tl.uint8)
    elif SOFT_FP8:
        MANTISSA: tl.constexpr = 3 if FORMAT == "float8_e4m3fn" else 2
        codes = _soft_fp8(ratios, MANTISSA)
    else:  # Triton's own conversion rounds twice on Ada, by way of float16
        PTX: tl.constexpr = TO_E4M3 if FORMAT == "float8_e4m3fn" else TO_E5M2
        codes = tl.inline_asm_elementwise(PTX, "=r,f,f,f,f", [ratios], tl.uint8, True, 4)
    return codes


@triton.jit
def _soft_fp8(ratios: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    BIAS: tl.constexpr = 2 ** (6 - MANTISSA) - 1
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = magnitudes(ratios)
    rounded = (bits + (2 ** (DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    normal = rounded - (127 - BIAS) * 2**MANTISSA
    # The last place of this sum is the format's smallest step.
    subnormal = (tl.abs(ratios) + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True)
    codes = tl.where(bits < (128 - BIAS) * 2**23, subnormal, normal)
    sign = ratios.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(bits > 0x7F800000, 0x7F, codes) | sign).to(tl.uint8)


@triton.jit
def _fma(x: tl.tensor, y: tl.tensor, z: tl.tensor, SOFT_FMA: tl.constexpr) -> tl.tensor:
    """The interpreter's own rounds the product."""
    if SOFT_FMA:
        result = (x.to(tl.float64) * y.to(tl.float64) + z.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(x, y, z)
    return result
