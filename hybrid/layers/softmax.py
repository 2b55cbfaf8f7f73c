"""From a chunk of logits to its losses and, in its place, its gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.problem.formats import FLOAT_TYPES
from ..dispatch.runtime.steps import launch

SHORT_BLOCK, LONG_BLOCK = 1024, 8192  # logits at a time, 16 to a thread. Not fitted


class Loss(NamedTuple):
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    temperature: float
    z_loss: float


def cross_entropy_(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    factors: Tensor | None,
    losses: Tensor,
    loss: Loss,
) -> None:
    """Fill `losses`. With `factors`, the logits become the gradient of `factors @ losses`.

    The padding after each row of `logits` is scratch.
    """
    (rows, classes), pitch = logits.shape, logits.stride(0)
    block = SHORT_BLOCK if pitch < LONG_BLOCK else LONG_BLOCK
    integers = classes, 0 if factors is None else factors.stride(0), loss.ignore_index
    floats = loss.label_smoothing / classes, loss.softcap or 1.0, 1 / loss.temperature, loss.z_loss
    if logits.dtype not in FLOAT_TYPES or not launch(
        "steps.cross_entropy:cross_entropy",
        rows,
        block // 512,
        (logits, target, weight, factors, losses),
        (pitch,),
        (*integers, *floats),
        BLOCK=block,
        SMOOTHS=loss.label_smoothing > 0,
        CAPS=loss.softcap is not None,
    ):
        _by_torch(logits, target, weight, factors, losses, loss)


def _by_torch(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    factors: Tensor | None,
    losses: Tensor,
    loss: Loss,
) -> None:
    classes, scores, slope = logits.shape[1], logits.to(losses.dtype), 1 / loss.temperature
    slopes: Tensor | float = slope
    if loss.softcap is not None:
        tanh = (scores / loss.softcap).tanh()
        scores, slopes = loss.softcap * tanh, slope * (1 - tanh * tanh)
    scores = scores * slope
    weight = scores.new_ones(classes) if weight is None else weight
    column = target.clamp(0, classes - 1)[:, None]
    share = ((1 - loss.label_smoothing) * weight[column]).where(
        column == target[:, None], torch.nan
    )
    smoothed = loss.label_smoothing / classes * weight

    logs, normaliser = scores.log_softmax(1), scores.logsumexp(1, keepdim=True)
    total = loss.z_loss * normaliser * normaliser - share * logs.gather(1, column)
    if loss.label_smoothing:
        total -= (logs * smoothed).sum(1, keepdim=True)
    counts = target[:, None] != loss.ignore_index
    losses.copy_(total.where(counts, 0)[:, 0])
    if factors is not None:
        mass = share + smoothed.sum() + 2 * loss.z_loss * normaliser
        grad = logs.exp_().mul_(mass).sub_(smoothed).scatter_add_(1, column, -share)
        logits.copy_(grad.mul_(slopes).mul_(factors[:, None]).masked_fill_(~counts, 0))


def rescale_(x: Tensor, factor: Tensor) -> Tensor:
    """A contiguous tensor times a number on its device, rounded once."""
    count, step = x.numel(), "steps.cross_entropy:rescale"
    programs, is_ours = -(-count // LONG_BLOCK), x.dtype in FLOAT_TYPES
    if is_ours and launch(step, programs, 4, (x, factor), (count,), (), BLOCK=LONG_BLOCK):
        return x
    return x.mul_(factor.view(1))  # with a dimension, the factor keeps its own dtype
