"""Torch's own call for a plain product, on the arguments of a launch. Autotuning times it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..problem import Matrix, Problem
from ..problem.options import with_fallback_guard


def torch_product(problem: Problem) -> Callable[..., Tensor]:
    """Of a normalised problem. The result has the problem's shape, with at most one batch."""
    batch, dtype = problem.batch, problem.out.dtype

    def viewed(tensor: Tensor, matrix: Matrix) -> Tensor:
        strides = *matrix.batch_strides, matrix.row_stride, matrix.col_stride
        view = tensor.as_strided((*batch, matrix.rows, matrix.cols), strides)
        return view.flatten(0, -3) if batch else view  # which may copy, as `torch.matmul` does

    def multiply(
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        alpha: float,
        beta: float,
        out: Tensor | None,
        *_extras: Any,
    ) -> Tensor:
        operands = viewed(a, problem.a), viewed(b, problem.b)
        keywords: dict[str, Any] = {} if dtype == a.dtype else {"out_dtype": dtype}
        if out is not None:
            keywords["out"] = viewed(out, problem.out)
        if addend is None or problem.addend is None:
            return with_fallback_guard(torch.bmm if batch else torch.mm, *operands, **keywords)
        added = viewed(addend, problem.addend)
        if not batch and problem.addend.row_stride == 0:
            added = added[0]  # torch fuses a bias only if it is a vector
        add = torch.baddbmm if batch else torch.addmm
        return with_fallback_guard(add, added, *operands, alpha=alpha, beta=beta, **keywords)

    return multiply
