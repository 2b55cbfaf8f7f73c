"""Decoding a packed weight, and one step of its product.

Each word holds pairs of neighbours along K, one in each half. All arithmetic is on such pairs, as
uint32, so it is two values to an instruction whatever layout Triton picks. The weight is the dot's
first operand, which is the one that every tensor core can take from registers.
"""

import triton
import triton.language as tl

from ..numerics import decode_scale, narrow, widen
from .mainloop import multiply_add

BOTH = tl.constexpr(0x10001)  # times a 16-bit field, it gives that field in each half


# fmt: off
@triton.jit
def locate_weight(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, row_stride: int, group_stride: int,
    k: int, WEIGHT: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """What `decode_weight` needs of some rows of one matrix. WEIGHT is `config.Weight.constant`.

    Only a load of a whole word can be asynchronous, so each scale is read with its neighbours.
    """
    SCALE_BITS: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
    EACH: tl.constexpr = 32 // SCALE_BITS
    words = scales.to(tl.pointer_type(tl.uint32), bitcast=True)
    of_fields = _as_loaded(tl.arange(0, 16 // WEIGHT[1]) * WEIGHT[1], words, k)
    of_scales = _as_loaded(rows % EACH * SCALE_BITS, words, k)[:, None] if EACH > 1 else 0
    pointers = codes + rows * row_stride, words + rows // EACH
    return pointers, group_stride // EACH, of_fields[None, None, :, None], of_scales


@triton.jit
def _as_loaded(values: tl.tensor, words: tl.tensor, k: int) -> tl.tensor:
    """The same as uint32, by way of a load that reads nothing.

    Triton computes a dot's operand in the tensor cores' own layout only if all of it comes from
    loads and constants. Otherwise each decoded tile takes a detour through shared memory.
    """
    return tl.load(words + values, values + k < 0, other=values.to(tl.uint32))


# fmt: off
@triton.jit
def weight_step(
    tile: tl.tuple, step: int, acc: tl.tensor, TILE_K: tl.constexpr, MASKED: tl.constexpr,
    WEIGHT: tl.constexpr, INDEX: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """`acc` is the transpose of the tile's sums."""
    a_rows, a_col, rows_inside, weight, k = tile
    ks = (tl.arange(0, TILE_K) + step * TILE_K).to(INDEX)
    # Every program reads the same few rows, so copies of them would queue at L2.
    inside = rows_inside[:, None]
    if MASKED:
        inside &= (ks < k)[None, :]
    a = tl.load(a_rows + ks[None, :] * a_col, inside, other=0.0)
    b = decode_weight(weight, step, k, a.dtype, TILE_K, MASKED, WEIGHT, INDEX)
    return multiply_add(b, tl.trans(a), acc, None, SOFT_BFLOAT16)


# fmt: off
@triton.jit
def decode_weight(
    weight: tl.tuple, step: int, k: int, DTYPE: tl.constexpr, TILE_K: tl.constexpr,
    MASKED: tl.constexpr, WEIGHT: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """(rows, TILE_K). What lies past K is finite if the scales are."""
    pointers, group_stride, field_shifts, scale_shifts = weight
    codes, scales = pointers
    SOFT: tl.constexpr = not WEIGHT[5]
    ROWS: tl.constexpr = codes.shape[0]
    FIELDS: tl.constexpr = 16 // WEIGHT[1]  # how many pairs a word holds
    RUNS: tl.constexpr = TILE_K // (8 * FIELDS)
    places = (tl.arange(0, 4 * RUNS) + step * (4 * RUNS)).to(INDEX)
    if MASKED:
        inside = places < tl.cdiv(k, 8 * FIELDS) * 4
        words = tl.load(codes[:, None] + places[None, :], inside[None, :], other=0)
    else:
        words = tl.load(codes[:, None] + places[None, :])
    words = tl.reshape(words.to(tl.uint32, bitcast=True), (ROWS, RUNS, 1, 4))
    pairs = tl.reshape(words >> field_shifts, (ROWS, TILE_K // 2))

    groups = _groups(step, k, TILE_K, MASKED, WEIGHT[4]).to(INDEX)
    stored = tl.load(scales[:, None] + groups[None, :] * group_stride) >> scale_shifts
    if WEIGHT[3] == "float8_e8m0fnu" or WEIGHT[3] == "float8_e4m3fn":
        wide = decode_scale(stored.to(tl.uint8), WEIGHT[3])
        stored = narrow(wide, DTYPE, SOFT).to(tl.uint16, bitcast=True).to(tl.uint32)
    factors = (stored & 0xFFFF) * BOTH
    zeros = (stored >> 16) * BOTH if WEIGHT[2] == "uint" else None
    if WEIGHT[2] == "int" or WEIGHT[2] == "uint":
        values = _integers(pairs, zeros, WEIGHT[1], DTYPE, SOFT)
    else:
        values = _floats(pairs, WEIGHT[1], DTYPE, SOFT)
    factors = _for_each_pair(factors, TILE_K // 2)
    values = _fma(values, factors, _pair(0, DTYPE), DTYPE, SOFT)
    halves = tl.join(values.to(tl.uint16), (values >> 16).to(tl.uint16))
    return tl.reshape(halves, (ROWS, TILE_K)).to(DTYPE, bitcast=True)


@triton.jit
def _groups(
    step: int, k: int, TILE_K: tl.constexpr, MASKED: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Those that a step touches. One past K repeats the last."""
    if GROUP == 0:
        groups = tl.zeros((1,), tl.int32)
    else:
        groups = tl.arange(0, (TILE_K + GROUP - 1) // GROUP) + step * TILE_K // GROUP
        if MASKED:
            groups = tl.minimum(groups, (k - 1) // GROUP)
    return groups


@triton.jit
def _for_each_pair(of_groups: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = of_groups.shape[0]
    GROUPS: tl.constexpr = of_groups.shape[1]
    spread = tl.broadcast_to(of_groups[:, :, None], (ROWS, GROUPS, PAIRS // GROUPS))
    return tl.reshape(spread, (ROWS, PAIRS))


# fmt: off
@triton.jit
def _integers(
    pairs: tl.tensor, zeros: tl.tensor | None,
    BITS: tl.constexpr, DTYPE: tl.constexpr, SOFT: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Each code less its zero point, exactly. Under BASE's exponent, a fraction counts in ones."""
    BASE: tl.constexpr = 128 if DTYPE.is_bf16() else 1024
    base, minus_one = _pair(BASE, DTYPE), _pair(-1, DTYPE)
    if BITS == 8 and DTYPE.is_bf16():
        # Its fraction has seven bits. The eighth picks 128 or 256 to subtract, leaving code - 128.
        top = pairs & 0x80 * BOTH ^ _pair(256, DTYPE)
        values = _fma(top, minus_one, _under(base, pairs, 0x7F, SOFT), DTYPE, SOFT)
        if zeros is not None:
            offsets = _for_each_pair(_fma(zeros, minus_one, base, DTYPE, SOFT), pairs.shape[1])
            values = _fma(values, _pair(1, DTYPE), offsets, DTYPE, SOFT)
    else:
        if zeros is None:
            offsets = _pair(-BASE - 2 ** (BITS - 1), DTYPE)
        else:
            offsets = _fma(zeros, minus_one, _pair(-BASE, DTYPE), DTYPE, SOFT)
            offsets = _for_each_pair(offsets, pairs.shape[1])
        raised = _under(base, pairs, 2**BITS - 1, SOFT)
        values = _fma(raised, _pair(1, DTYPE), offsets, DTYPE, SOFT)
    return values


@triton.jit
def _under(base: tl.tensor, pairs: tl.tensor, MASK: tl.constexpr, SOFT: tl.constexpr) -> tl.tensor:
    """pairs & MASK | base. With two constants, ptxas would make two instructions of it."""
    mask = tl.full((), MASK * BOTH, tl.uint32)
    if SOFT:
        result = pairs & mask | base
    else:
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [pairs, mask, base], tl.uint32, True, 1
        )
    return result


@triton.jit
def _floats(
    pairs: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr, SOFT: tl.constexpr
) -> tl.tensor:
    """e2m1 or e4m3. Their fields go under the wider type's, and a power of two mends the bias."""
    FRACTION: tl.constexpr = BITS // 2 - 1
    BIAS: tl.constexpr = 2 ** (BITS // 2 - 1) - 1
    signs = pairs << 16 - BITS & 0x8000 * BOTH
    small = (pairs & (2 ** (BITS - 1) - 1) * BOTH) << DTYPE.fp_mantissa_width - FRACTION | signs
    power = _pair(2 ** (DTYPE.exponent_bias - BIAS), DTYPE)
    return _fma(small, power, _pair(0, DTYPE), DTYPE, SOFT)


@triton.constexpr_function
def _bits(value: int, fraction_bits: int, bias: int) -> int:
    size = -value if value < 0 else value
    power = size.bit_length() - 1
    # The leading one carries into the exponent.
    magnitude = size and (power + bias - 1 << fraction_bits) + (size << fraction_bits >> power)
    return (value <= 0) << 15 | magnitude


@triton.jit
def _pair(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """An integer in each half. 0 is -0.0, which changes nothing that it is added to."""
    return tl.full((), _bits(VALUE, DTYPE.fp_mantissa_width, DTYPE.exponent_bias) * BOTH, tl.uint32)


@triton.jit
def _fma(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, DTYPE: tl.constexpr, SOFT: tl.constexpr
) -> tl.tensor:
    """Of each half, rounded once. With SOFT it goes by float32, which holds these results."""
    if SOFT:
        result = _fma_of_low(x, y, z, DTYPE) | _fma_of_low(x >> 16, y >> 16, z >> 16, DTYPE) << 16
    else:
        TYPE: tl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
        result = tl.inline_asm_elementwise(
            "fma.rn." + TYPE + " $0, $1, $2, $3;", "=r,r,r,r", [x, y, z], tl.uint32, True, 1
        )
    return result


@triton.jit
def _fma_of_low(x: tl.tensor, y: tl.tensor, z: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    total = _low(x, DTYPE) * _low(y, DTYPE) + _low(z, DTYPE)
    return narrow(total, DTYPE, True).to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def _low(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return widen(pairs.to(tl.uint16).to(DTYPE, bitcast=True), True)
