"""The products around a cross-entropy, a chunk of tokens at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.internals import disable_autocast
from ..functional import addmm, fused_matmul, mm
from ..ops.library import define
from ..ops.reference import widest
from .pointwise import pointwise
from .powers import by_powers, suits_powers
from .softmax import Loss, cross_entropy_

LOGIT_BYTES = 2**30
# Each chunk reads and writes the weight's float32 gradient, so short chunks starve its product.
ALLOWED_TOKENS = 4096  # in a chunk, whatever their logits take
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
    step = chunk_tokens(
        tokens, pitch * x.itemsize, needs[1] * linear_weight.numel() * wide.itemsize
    )
    buffer, losses = x.new_empty(min(step, tokens), pitch), x.new_empty(tokens, dtype=wide)
    of_x = x.new_empty(x.shape) if needs[0] else None
    of_weight = x.new_zeros(linear_weight.shape) if needs[1] and not tokens else None
    of_bias = x.new_zeros(classes, dtype=wide) if needs[2] else None
    target, weight = target.contiguous(), None if weight is None else weight.contiguous()
    loss = Loss(*settings)
    with disable_autocast(), torch.no_grad():
        for start in range(0, tokens, step):
            rows, logits = slice(start, start + step), buffer[: tokens - start, :classes]
            chunk, scales = x[rows], None
            of_rows = None if factors is None else factors[rows], losses[rows]
            if suits_powers(x, bias, weight, loss):
                given = chunk, linear_weight, logits, target[rows], *of_rows
                scales = by_powers(*given, loss.ignore_index)
            if scales is None:
                if bias is None:
                    mm(chunk, linear_weight.T, out=logits)
                else:
                    addmm(bias, chunk, linear_weight.T, out=logits)
                cross_entropy_(logits, target[rows], weight, *of_rows, loss)
            if of_x is not None and scales is None:
                mm(logits, linear_weight, out=of_x[rows])
            elif of_x is not None:
                of_x[rows] = fused_matmul(logits, linear_weight, torch.mul, scales)
            if needs[1]:
                chunk = chunk if scales is None else pointwise(torch.mul, chunk, scales)
                of_weight = _add_product(of_weight, logits.T, chunk, rows.stop >= tokens)
            if of_bias is not None:
                of_bias += logits.sum(0, dtype=wide)
    return [losses, *(grad for grad in (of_x, of_weight, of_bias) if grad is not None)]


def chunk_tokens(tokens: int, row_bytes: int, sum_bytes: int) -> int:
    """As few chunks as the limits allow, of about equal length.

    A lone chunk needs no sum of the weight's gradients, and so may have those bytes too.
    """
    tiles = max(-(-tokens // TOKEN_MULTIPLE), 1)
    is_lone = tokens * row_bytes <= LOGIT_BYTES + sum_bytes
    most = tiles if is_lone else max(LOGIT_BYTES // row_bytes, ALLOWED_TOKENS) // TOKEN_MULTIPLE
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
