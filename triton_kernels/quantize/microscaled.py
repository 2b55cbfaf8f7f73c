"""Quantising to MXFP8, MXFP4 and NVFP4 in one pass, with the bits that torch's operators give."""

import triton
import triton.language as tl

from ..numerics import decode_scale, widen
from .encode import TINY, divide, encode, magnitudes


# fmt: off
@triton.jit
def quantize_blocks(
    x: tl.tensor, outer: tl.tensor | None, values: tl.tensor, scales: tl.tensor,
    n: int, pitch: int, value_pitch: int, blocks: int, m: int, matrix_rows: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, BLOCK: tl.constexpr, FORMAT: tl.constexpr,
    LARGEST: tl.constexpr, BY_RECIPROCAL: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, SOFT_FMA: tl.constexpr, SOFT_FP8: tl.constexpr,
) -> None:
    # fmt: on
    """`m` counts the rows of all matrices. With an `outer` scale for each, `scales` are e4m3."""
    BLOCKS: tl.constexpr = COLS // BLOCK
    strip, step = tl.program_id(0) // tl.cdiv(n, COLS), tl.program_id(0) % tl.cdiv(n, COLS)
    rows = (strip.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    cols = step * COLS + tl.arange(0, COLS)[None, :]
    wide = widen(tl.load(x + rows * pitch + cols, (rows < m) & (cols < n), 0.0), SOFT_BFLOAT16)
    wide = tl.reshape(wide, (ROWS, BLOCKS, BLOCK))
    peaks = tl.max(magnitudes(wide), 2).to(tl.float32, bitcast=True)
    if BY_RECIPROCAL:  # as in `scale_of`
        needed = peaks * (1.0 / LARGEST)
    else:
        needed = tl.div_rn(peaks, tl.full(peaks.shape, LARGEST, tl.float32))

    if outer is None:
        bits = tl.where(needed < TINY, 0x800000, magnitudes(needed))
        exponents = tl.where(bits < 0x7F800000, bits + 0x7FFFFF >> 23, 255)
        codes, powers = exponents.to(tl.uint8), tl.maximum(254 - exponents, 0) << 23
        ratios = wide * powers.to(tl.float32, bitcast=True)[:, :, None]
    else:
        each = tl.load(outer + rows // matrix_rows, rows < m, 1.0)
        shares = _clamped(tl.div_rn(needed, tl.broadcast_to(each, needed.shape)), 2.0**-9, 448.0)
        codes = encode(shares, "float8_e4m3fn", SOFT_FP8)
        ratios = divide(wide, (decode_scale(codes, "float8_e4m3fn") * each)[:, :, None], SOFT_FMA)
    own = step * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    tl.store(scales + rows * blocks + own, codes, (rows < m) & (own < blocks))

    ratios = tl.reshape(tl.where(ratios == ratios, ratios, 0.0), (ROWS, COLS))
    ratios = _clamped(ratios, -LARGEST, LARGEST)
    if FORMAT == "float4_e2m1fn_x2":
        even, odd = tl.split(tl.reshape(_encode_e2m1(ratios), (ROWS, COLS // 2, 2)))
        stored = (even | odd << 4).to(tl.uint8)
    else:
        stored = encode(ratios, FORMAT, SOFT_FP8)
    places = step * stored.shape[1] + tl.arange(0, stored.shape[1])[None, :]
    tl.store(values + rows * value_pitch + places, stored, (rows < m) & (places < value_pitch))


@triton.jit
def _clamped(values: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """A NaN stays."""
    return tl.where(values < LEAST, LEAST, tl.where(values > MOST, MOST, values))


@triton.jit
def _encode_e2m1(ratios: tl.tensor) -> tl.tensor:
    """Values are 0.5, 1 and then 2 apart. Adding 2^23 rounds to a whole number, ties to even."""
    size = tl.abs(ratios)
    steps = tl.where(size < 2, size * 2, tl.where(size < 4, size, size * 0.5))
    first = tl.where(size < 2, 2.0**23, tl.where(size < 4, 2.0**23 + 2, 2.0**23 + 4))
    sign = ratios.to(tl.int32, bitcast=True) >> 28 & 8
    return (steps + first).to(tl.int32, bitcast=True) & 7 | sign
