"""The products around a cross-entropy, a chunk of tokens at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.internals import disable_autocast
from ..functional import addmm, fused_matmul, mm
from ..ops.library import define
from ..ops.reference import widest
from .softmax import Loss, cross_entropy_

# Each chunk reads and writes the weight's float32 gradient, so short chunks starve its product.
LOGIT_BYTES = 2**30
TOKEN_MULTIPLE, CLASS_MULTIPLE = 128, 64  # whole tiles, and rows that start on a cache line


def losses_and_gradients(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    factors: Tensor | None,
    needs: Sequence[bool],
    *settings: Any,
) -> list[Tensor]:
    """Each token's loss, and then those gradients of `factors @ losses` that are needed.

    `needs` is for `x`, `linear_weight` and `bias`, and `settings` are the fields of `Loss`.
    """
    (tokens, _), classes, wide = x.shape, linear_weight.shape[0], widest(x.dtype)
    pitch = -(-classes // CLASS_MULTIPLE) * CLASS_MULTIPLE
    step = chunk_tokens(tokens, pitch * x.itemsize)
    buffer, losses = x.new_empty(min(step, tokens), pitch), x.new_empty(tokens, dtype=wide)
    of_x = x.new_empty(x.shape) if needs[0] else None
    of_weight = x.new_zeros(linear_weight.shape) if needs[1] and not tokens else None
    of_bias = x.new_zeros(classes, dtype=wide) if needs[2] else None
    target, weight = target.contiguous(), None if weight is None else weight.contiguous()
    with disable_autocast(), torch.no_grad():
        for start in range(0, tokens, step):
            rows, logits = slice(start, start + step), buffer[: tokens - start, :classes]
            if bias is None:
                mm(x[rows], linear_weight.T, out=logits)
            else:
                addmm(bias, x[rows], linear_weight.T, out=logits)
            of_rows = None if factors is None else factors[rows]
            cross_entropy_(logits, target[rows], weight, of_rows, losses[rows], Loss(*settings))
            if of_x is not None:
                mm(logits, linear_weight, out=of_x[rows])
            if needs[1]:
                of_weight = _add_product(of_weight, logits.T, x[rows], rows.stop >= tokens)
            if of_bias is not None:
                of_bias += logits.sum(0, dtype=wide)
    return [losses, *(grad for grad in (of_x, of_weight, of_bias) if grad is not None)]


def chunk_tokens(tokens: int, row_bytes: int) -> int:
    """As few chunks as fit in `LOGIT_BYTES`, of about equal length."""
    most = max(LOGIT_BYTES // row_bytes // TOKEN_MULTIPLE, 1)
    tiles = max(-(-tokens // TOKEN_MULTIPLE), 1)
    return -(-tiles // -(-tiles // most)) * TOKEN_MULTIPLE


def _add_product(total: Tensor | None, a: Tensor, b: Tensor, is_last: bool) -> Tensor:
    """The sum stays in float32, and the last product's epilogue rounds it."""
    wide = widest(a.dtype)
    out_dtype = None if wide == a.dtype else wide
    if total is None:
        return mm(a, b, None if is_last else out_dtype)
    if is_last and out_dtype:
        return fused_matmul(a, b, torch.add, total)  # type: ignore[no-any-return]
    return addmm(total, a, b, out_dtype, out=total)


def _fake(x: Tensor, linear_weight: Tensor, *rest: Any) -> list[Tensor]:
    wide, needs = widest(x.dtype), rest[4]
    kinds = (x.shape, x.dtype), (linear_weight.shape, x.dtype), (linear_weight.shape[:1], wide)
    needed = [(x.shape[:1], wide), *(kind for kind, need in zip(kinds, needs, strict=True) if need)]
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in needed]


# A tracer cannot unroll a loop over a symbolic number of tokens.
losses_and_gradients_op = define(
    "losses_and_gradients(Tensor x, Tensor linear_weight, Tensor? bias, Tensor target, "
    "Tensor? weight, Tensor? factors, bool[] needs, int ignore_index, float label_smoothing, "
    "float? softcap, float temperature, float z_loss) -> Tensor[]",
    losses_and_gradients,
    _fake,
)
