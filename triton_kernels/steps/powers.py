"""Cross-entropy over rows that hold exp(logit), which stay as they are but for the target's."""

import triton
import triton.language as tl

from ..numerics import narrow, widen
from ..runtime import loop
from .config import FOLD, FOLDED
from .cross_entropy import cross_entropy

UNFOLD, LEAST_FOLDED = tl.constexpr(1 / FOLD), tl.constexpr(-FOLDED)
LEAST_SCALE = tl.constexpr(2.0**-90)  # which leaves room for the activations that it multiplies


# fmt: off
@triton.jit
def cross_entropy_of_powers(
    powers: tl.tensor, targets: tl.tensor, factors: tl.tensor | None, losses: tl.tensor,
    scales: tl.tensor,
    pitch: int,
    classes: int, factor_stride: int, ignore_index: int,
    BLOCK: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """As `cross_entropy`, but a row's gradient is what the row then holds, times its scale.

    A row that this way does not suit is turned back into logits, and gets a scale of 1.
    """
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, target = powers + index * pitch, tl.load(targets + index)
    counts, exists = target != ignore_index, (target >= 0) & (target < classes)
    column, length = tl.where(exists, target, 0).to(tl.int32), tl.where(counts, pitch, 0)
    chosen = widen(tl.load(row + column), SOFT_BFLOAT16)

    others = tl.zeros((BLOCK,), tl.float32)
    for start in loop(0, length, BLOCK):
        cols = tl.multiple_of(start, BLOCK) + lanes
        block = widen(tl.load(row + cols, cols < pitch), SOFT_BFLOAT16)
        is_other = (cols < classes) & (cols != column)
        others += tl.where(is_other, tl.where(block < 0, float("nan"), block), 0.0)
    rest = tl.sum(others)
    total = rest + chosen
    suits = exists & (rest > 0) & (chosen > 0)
    if factors is not None:
        scale = tl.load(factors + index * factor_stride) / total
        suits &= tl.abs(scale) > LEAST_SCALE

    tl.debug_barrier()  # every thread has read the row
    if suits:
        tl.store(losses + index, tl.log(total) - tl.log(chosen))
        if factors is not None:
            # The target's term is the largest, so the scale makes up for its rounding.
            rounded = narrow(-rest, powers.dtype.element_ty, SOFT_BFLOAT16)
            tl.store(row + column, rounded)
            tl.store(scales + index, scale * (-rest / widen(rounded, SOFT_BFLOAT16)))
    else:
        for start in loop(0, length, BLOCK):
            cols = tl.multiple_of(start, BLOCK) + lanes
            codes = tl.load(row + cols, cols < pitch)
            logits = _logits(widen(codes, SOFT_BFLOAT16))
            tl.store(row + cols, narrow(logits, codes.dtype, SOFT_BFLOAT16), cols < pitch)
        tl.debug_barrier()
        cross_entropy(
            powers, targets, None, factors, losses, pitch, classes, factor_stride, ignore_index,
            0.0, 1.0, 1.0, 0.0, BLOCK, False, False, SOFT_BFLOAT16,
        )  # fmt: skip
        tl.store(scales + index, 1.0)


@triton.jit
def _logits(codes: tl.tensor) -> tl.tensor:
    extreme = tl.where(codes < LEAST_FOLDED, -codes, codes * UNFOLD)
    return tl.where(codes < 0, extreme, tl.log(tl.abs(codes)))
