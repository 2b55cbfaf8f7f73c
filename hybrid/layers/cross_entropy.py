"""`linear_cross_entropy`: its arguments, its reductions and its autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..dispatch.problem.call import require_one_device
from ..ops import autocast, checks
from ..ops.eager import is_eager
from ..ops.reference import widest
from .chunks import losses_and_gradients, losses_and_gradients_op
from .softmax import Loss, rescale_
from .tensors import are_ordinary, require_shape

REDUCTIONS = "mean", "sum", "none"


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """The float32 cross-entropy of `input @ linear_weight.T + linear_bias`, in bounded memory.

    The logits are capped to `softcap * tanh(logits / softcap)`, and then divided by `temperature`.
    Each token's loss gains `z_loss * logsumexp(logits) ** 2`. The rest is as in `F.cross_entropy`.
    """
    optional = {"linear_bias": linear_bias, "weight": weight}
    checks.check_tensors(
        {"input": input, "linear_weight": linear_weight, "target": target}, optional
    )
    checks.check_name("reduction", reduction, REDUCTIONS)
    cap = None if softcap is None else float(softcap)
    loss = Loss(ignore_index, float(label_smoothing), cap, float(temperature), float(z_loss))
    _check_numbers(loss)
    x, linear_weight, bias = autocast.cast(input, linear_weight, linear_bias)
    _check_tensors(x, linear_weight, bias, target, weight)

    wide, flat = widest(x.dtype), target.reshape(-1).long()
    weight = None if weight is None else weight.to(wide)
    if reduction != "mean":
        divisor = x.new_ones((), dtype=wide)
    elif weight is None:
        divisor = (flat != ignore_index).sum().to(wide)
    else:
        divisor = (weight[flat.clamp(0, weight.shape[0] - 1)] * (flat != ignore_index)).sum()
    # A float16 gradient needs the loss's scale, which only the backward pass knows.
    is_early = reduction != "none" and x.dtype != torch.float16 and torch.is_grad_enabled()
    tensors = x.reshape(flat.shape[0], x.shape[-1]), linear_weight, bias, flat, weight, divisor
    result: Tensor = LinearCrossEntropy.apply(*tensors, reduction != "none", is_early, loss)
    return result.view(target.shape) if reduction == "none" else result


class LinearCrossEntropy(torch.autograd.Function):
    """A reduced loss finds its gradients early, while it has each chunk's logits, and the backward
    pass only scales them. Otherwise the backward pass computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
        divisor: Tensor,
        reduces: bool,
        is_early: bool,
        loss: Loss,
    ) -> Tensor:
        tensors = x, linear_weight, bias, target, weight
        needs = [is_early and need for need in ctx.needs_input_grad[:3]]
        losses, *grads = _compute(
            tensors, divisor.reciprocal() if any(needs) else None, needs, loss
        )
        # Eager code hands the gradients over as they are, where a saved tensor would need a copy.
        ctx.loss, ctx.early = loss, grads if is_eager(x) else []
        ctx.save_for_backward(*tensors, divisor, *([] if ctx.early else grads))
        return losses.sum() / divisor if reduces else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
        if ctx.early:
            grads, ctx.early = [rescale_(x, grad) for x in ctx.early], []
        elif saved[6:]:
            grads = [(x.to(grad.dtype) * grad).to(x.dtype) for x in saved[6:]]
        else:
            _, *grads = _compute(saved[:5], grad / saved[5], needs, ctx.loss)
        found = iter(grads)
        return *[next(found) if need else None for need in needs], *[None] * 6


def _compute(
    tensors: Sequence[Any], factors: Tensor | None, needs: list[bool], loss: Loss
) -> list[Tensor]:
    compute = losses_and_gradients if is_eager(*tensors, factors) else losses_and_gradients_op
    of_tokens = None if factors is None else factors.expand(tensors[0].shape[0])
    detached: list[Any] = [None if x is None else x.detach() for x in tensors]
    return compute(*detached, of_tokens, needs, *loss)


def _check_numbers(loss: Loss) -> None:
    if not 0 <= loss.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {loss.label_smoothing}")
    for name, value in ("softcap", loss.softcap), ("temperature", loss.temperature):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")
    if not 0 <= loss.z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, not {loss.z_loss}")
    if not isinstance(loss.ignore_index, int):
        raise TypeError(f"ignore_index must be an int, not {type(loss.ignore_index).__name__}")


def _check_tensors(
    x: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None
) -> None:
    if not are_ordinary(x, linear_weight, bias, target, weight):
        raise NotImplementedError(
            "linear_cross_entropy takes dense tensors, and no DTensor or other subclass"
        )
    if linear_weight.ndim != 2 or linear_weight.shape[0] == 0:
        shape = tuple(linear_weight.shape)
        raise RuntimeError(f"linear_weight must be a matrix with a row for each class, not {shape}")
    classes, width = linear_weight.shape
    require_shape("input", x, (*x.shape[:-1], width))
    require_shape("target", target, x.shape[:-1])
    require_shape("linear_bias", bias, (classes,))
    require_shape("weight", weight, (classes,))
    others = {"linear_weight": linear_weight, "linear_bias": bias}
    require_one_device(x, "input", **others, target=target, weight=weight)
    if not x.is_floating_point():
        raise RuntimeError(f"input must be floating-point, not {x.dtype}")
    for name, tensor in others.items():
        if tensor is not None and tensor.dtype != x.dtype:
            raise RuntimeError(f"{name} must have input's dtype, {x.dtype}, not {tensor.dtype}")
    if target.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"target must hold class numbers as int64 or int32, not {target.dtype}")
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("weight must not require a gradient, as the loss has none for it")
