"""The plain cross-entropy in bfloat16, which reads its logits once and never rewrites them.

The product stores exp(logit), for which bfloat16 has the range. A row of those is the softmax times
a number. So once the target's entry is changed, it is the row's gradient but for a scale, and the
two products that follow can apply that to their small tensors.
"""

import torch
from torch import Tensor

from ..dispatch.problem.call import Call
from ..dispatch.problem.epilogue.functions import exp, where
from ..dispatch.problem.epilogue.graph import Expr, Graph, Result
from ..dispatch.runtime.gemm import run
from ..dispatch.runtime.steps import launch
from ..triton_kernels.steps.config import FOLD, FOLDED, POWER_RANGE
from .softmax import Loss

BLOCK, WARPS = 2048, 4  # the best of a few on an H100


def _powers(logit: Expr) -> Expr:
    folded = Expr("maximum", logit * FOLD, -FOLDED)
    return where(abs(logit) < POWER_RANGE, exp(logit), -Expr("maximum", logit, -folded))


POWERS = Call(Graph.of([([_powers(Expr("acc"))], Result(()))]))


def suits_powers(x: Tensor, bias: Tensor | None, weight: Tensor | None, loss: Loss) -> bool:
    is_plain = loss == Loss(loss.ignore_index, 0, None, 1, 0) and bias is None and weight is None
    return is_plain and x.dtype == torch.bfloat16


def by_powers(
    x: Tensor,
    linear_weight: Tensor,
    out: Tensor,
    target: Tensor,
    factors: Tensor | None,
    losses: Tensor,
    ignore_index: int,
) -> Tensor | None:
    """As a product into `out` and `cross_entropy_`, but for the column of scales that it returns.

    None says that no kernel took it.
    """
    if run(POWERS, (x, linear_weight.T), (), out) is None:
        return None
    (rows, classes), pitch = out.shape, out.stride(0)
    scales = losses.new_empty(rows, 1)
    tensors = out, target, factors, losses, scales
    numbers = classes, 0 if factors is None else factors.stride(0), ignore_index
    step = "steps.powers:cross_entropy_of_powers"
    is_done = launch(step, rows, WARPS, tensors, (pitch,), numbers, BLOCK=BLOCK)
    return scales if is_done else None
