"""One step of MXFP8, MXFP4 or NVFP4. A value times its block's scale is exact in bfloat16."""

import triton
import triton.language as tl

from ..numerics import decode_e2m1, decode_fp8, decode_scale, leading_bits
from .mainloop import multiply_add


# fmt: off
@triton.jit
def microscaled_step(
    tile: tl.tuple, step: int, acc: tl.tensor, TILE_K: tl.constexpr, MASKED: tl.constexpr,
    DECODE: tl.constexpr, INDEX: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """DECODE starts: A's type, B's, the scales', their block, whether swizzled, whether PTX."""
    _, strides, lines, _, sizes = tile
    a_rows, b_cols, rows_inside, cols_inside = lines
    PACKING: tl.constexpr = 2 if DECODE[0] == "float4_e2m1fn_x2" else 1
    BYTES: tl.constexpr = TILE_K // PACKING
    ks = (tl.arange(0, BYTES) + step * BYTES).to(INDEX)
    of_a, of_b = a_rows + ks[None, :] * strides[0][1], b_cols + ks[:, None] * strides[1][0]
    if MASKED:
        inside = ks < sizes[2] // PACKING
        a = tl.load(of_a, rows_inside[:, None] & inside[None, :], other=0)
        b = tl.load(of_b, inside[:, None] & cols_inside[None, :], other=0)
    else:
        a, b = tl.load(of_a), tl.load(of_b)
    a_scales = _scales(tile, step, 0, TILE_K, BYTES, MASKED, DECODE, INDEX)
    b_scales = tl.trans(_scales(tile, step, 1, TILE_K, BYTES, MASKED, DECODE, INDEX))
    # Both operands pair their values alike, so the even ks can meet apart from the odd ones.
    for half in tl.static_range(PACKING):
        left = leading_bits(_values(a, half, DECODE[0], DECODE[5]) * a_scales)
        right = leading_bits(_values(b, half, DECODE[1], DECODE[5]) * b_scales)
        acc = multiply_add(left, right, acc, None, SOFT_BFLOAT16)
    return acc


@triton.jit
def _values(
    codes: tl.tensor, HALF: tl.constexpr, TYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    if TYPE == "float4_e2m1fn_x2":
        values = decode_e2m1(codes >> 4 * HALF)
    elif TYPE == "float8_e5m2":
        values = decode_fp8(codes.to(tl.int8, bitcast=True), PTX).to(tl.float32)
    else:
        values = decode_fp8(codes, PTX).to(tl.float32)
    return values


# fmt: off
@triton.jit
def _scales(
    tile: tl.tuple, step: int, SIDE: tl.constexpr, TILE_K: tl.constexpr, BYTES: tl.constexpr,
    MASKED: tl.constexpr, DECODE: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """For each line of one operand, the float32 scale of each of a step's bytes."""
    addresses, strides, _, place, sizes = tile
    BLOCKS: tl.constexpr = TILE_K // DECODE[3]
    own = strides[2 + SIDE]
    first = addresses[2 + SIDE] + place[2] * own[2] + place[3] * own[3]
    lines = tl.minimum(place[SIDE], sizes[SIDE] - 1)
    blocks = (tl.arange(0, BLOCKS) + step * BLOCKS).to(INDEX)
    if DECODE[4]:
        of_lines = lines // 128 * own[SIDE] + lines % 32 * 16 + lines % 128 // 32 * 4
        of_blocks = blocks // 4 * 512 + blocks % 4
    else:
        of_lines, of_blocks = lines * own[SIDE], blocks * own[1 - SIDE]
    places = first + of_lines[:, None] + of_blocks[None, :]
    if MASKED:
        codes = tl.load(places, (blocks * DECODE[3] < sizes[2])[None, :], other=0)
    else:
        codes = tl.load(places)
    scales = decode_scale(codes, DECODE[2])[:, :, None]
    spread = tl.broadcast_to(scales, (lines.shape[0], BLOCKS, BYTES // BLOCKS))
    return tl.reshape(spread, (lines.shape[0], BYTES))
