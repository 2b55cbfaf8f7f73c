"""Cross-entropy over rows of logits, which their gradients then overwrite."""

import triton
import triton.language as tl

from ..numerics import narrow, widen
from ..runtime import loop

LOWEST = tl.constexpr(-3.0e38)  # not -inf, whose difference from a masked logit would be NaN


# fmt: off
@triton.jit
def cross_entropy(
    logits: tl.tensor, targets: tl.tensor, class_weights: tl.tensor | None,
    factors: tl.tensor | None, losses: tl.tensor,
    pitch: int,
    classes: int, factor_stride: int, ignore_index: int,
    smoothing: float, softcap: float, coldness: float, z_loss: float,
    BLOCK: tl.constexpr, SMOOTHS: tl.constexpr, CAPS: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """One row to a program. With `factors`, it becomes the gradient of its factor times its loss.

    Rows are padded up to `pitch`, so that every access is a whole vector. `smoothing` is each
    class's share, and `coldness` the reciprocal of the temperature.
    """
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * pitch
    target = tl.load(targets + row)
    counts, exists = target != ignore_index, (target >= 0) & (target < classes)
    column = tl.where(exists, target, 0).to(tl.int32)
    chosen = _score(tl.load(logits + column), softcap, coldness, CAPS, SOFT_BFLOAT16)[0]
    share = 1.0 - smoothing * classes
    if class_weights is not None:
        share *= tl.load(class_weights + column)
    share = tl.where(exists, share, float("nan"))

    peak = tl.full((), LOWEST, tl.float32)
    powers, weighted, weights = tl.zeros((), tl.float32), 0.0, 0.0
    for start in loop(0, tl.where(counts, pitch, 0), BLOCK):
        cols = tl.multiple_of(start, BLOCK) + lanes
        block = tl.load(logits + cols, cols < pitch)
        scores = _score(block, softcap, coldness, CAPS, SOFT_BFLOAT16)[0]
        if SMOOTHS:
            of_classes = _weights(class_weights, cols, classes)
            # Measured from the target's score, so that large scores do not cancel.
            weighted += tl.sum(tl.where(cols < classes, of_classes * (scores - chosen), 0.0))
            weights += tl.sum(of_classes)
        scores = tl.where(cols < classes, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        powers = powers * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
        peak = higher

    log_sum = tl.log(powers)
    mass, normaliser = share + smoothing * weights, peak + log_sum
    loss = mass * (peak - chosen + log_sum) - smoothing * weighted
    loss += z_loss * normaliser * normaliser
    tl.store(losses + row, tl.where(counts, loss, 0.0))

    if factors is not None:
        factor = tl.load(factors + row * factor_stride) * coldness
        of_power = (mass + 2 * z_loss * normaliser) / powers
        tl.debug_barrier()  # every thread has read the target's logit
        blocks = tl.cdiv(pitch, BLOCK)
        for done in loop(0, blocks):
            cols = (blocks - 1 - done) * BLOCK + lanes  # backwards, as L2 holds the latest reads
            block = tl.load(logits + cols, cols < pitch)
            scores, slope = _score(block, softcap, coldness, CAPS, SOFT_BFLOAT16)
            grad = tl.exp(scores - peak) * of_power - tl.where(cols == column, share, 0.0)
            if SMOOTHS:
                grad -= smoothing * _weights(class_weights, cols, classes)
            grad = tl.where(counts, grad * slope * factor, 0.0)
            tl.store(logits + cols, narrow(grad, block.dtype, SOFT_BFLOAT16), cols < pitch)


# fmt: off
@triton.jit
def _score(
    logits: tl.tensor, softcap: float, coldness: float,
    CAPS: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    """What the softmax sees, and the derivative of the cap."""
    scores, slope = widen(logits, SOFT_BFLOAT16), 1.0
    if CAPS:
        tanh = 1.0 - 2.0 / (1.0 + tl.exp(scores * (2.0 / softcap)))
        scores, slope = softcap * tanh, 1.0 - tanh * tanh
    return scores * coldness, slope


@triton.jit
def _weights(class_weights: tl.tensor | None, cols: tl.tensor, classes: int) -> tl.tensor:
    if class_weights is None:
        weights = tl.where(cols < classes, 1.0, 0.0)
    else:
        weights = tl.load(class_weights + cols, cols < classes, other=0.0)
    return weights


# fmt: off
@triton.jit
def rescale(
    x: tl.tensor, factor: tl.tensor, count: int, BLOCK: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """In place. A loss's own gradient is mostly 1, which only the GPU can see without a wait."""
    by = tl.load(factor)
    if by != 1.0:
        places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + places, places < count)
        scaled = narrow(widen(values, SOFT_BFLOAT16) * by, values.dtype, SOFT_BFLOAT16)
        tl.store(x + places, scaled, places < count)
