"""The mainloop of operands that registers decode to 16 bits before the tensor cores see them."""

import triton
import triton.language as tl

from ..numerics import awaited
from ..runtime import loop
from .microscaled import microscaled_step
from .weights import locate_weight, weight_step


# fmt: off
@triton.jit
def multiply_decoded(
    addresses: tl.tuple, strides: tl.tuple, lines: tl.tuple, place: tl.tuple, sizes: tl.tuple,
    k_begin: int, k_end: int, run_steps: int | None, TILE_K: tl.constexpr, MASK_LAST: tl.constexpr,
    DECODE: tl.constexpr, INDEX: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """`lines` are pointers to the tile's rows of A and columns of B, and which of each are inside.

    `place` is their numbers, and the inner and outer batch. `sizes` is (M, N, K) of the product.
    DECODE describes the operands, and ends in whether the GPU has WGMMA.
    """
    if DECODE[0] == "weight":
        rows, cols, inner, outer = place
        codes = addresses[1] + inner * strides[1][2] + outer * strides[1][3]
        scales = addresses[2] + inner * strides[2][2] + outer * strides[2][3]
        weight = locate_weight(codes, scales, cols, strides[1][1], strides[2][0], sizes[2], DECODE)
        tile = lines[0], strides[0][1], lines[2], weight, sizes[2]
        acc = tl.zeros((cols.shape[0], rows.shape[0]), tl.float32)
    else:
        tile = addresses, strides, lines, place, sizes
        acc = tl.zeros((place[0].shape[0], place[1].shape[0]), tl.float32)
    total = acc
    if k_begin < k_end - MASK_LAST:  # as in `mainloop._whole_steps`
        for step in loop(k_begin, k_end - MASK_LAST):
            acc = _step(tile, step, acc, TILE_K, False, DECODE, INDEX, SOFT_BFLOAT16)
            if run_steps is not None:  # noqa: SIM102 (decided when compiling)
                if (step + 1 - k_begin) % run_steps == 0:
                    total, acc = total + acc, tl.zeros_like(acc)
    if MASK_LAST:
        acc = _step(tile, k_end - 1, acc, TILE_K, True, DECODE, INDEX, SOFT_BFLOAT16)
    if run_steps is not None:
        acc += total
    if DECODE[0] == "weight":
        acc = tl.trans(acc)
    return acc


# fmt: off
@triton.jit
def _step(
    tile: tl.tuple, step: int, acc: tl.tensor, TILE_K: tl.constexpr, MASKED: tl.constexpr,
    DECODE: tl.constexpr, INDEX: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    if DECODE[0] == "weight":
        acc = weight_step(tile, step, acc, TILE_K, MASKED, DECODE, INDEX, SOFT_BFLOAT16)
    else:
        acc = microscaled_step(tile, step, acc, TILE_K, MASKED, DECODE, INDEX, SOFT_BFLOAT16)
    if DECODE[len(DECODE) - 1]:  # WGMMA reads the decoded registers as it runs
        acc = awaited(acc)
    return acc
