"""Torch's own call for a plain product, on the arguments of a launch. Autotuning times it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..problem import Matrix, Problem
from ..problem.options import with_fallback_guard
from .executor import Scalars, Tensors


def torch_product(problem: Problem) -> Callable[..., Tensor]:
    """Of a normalised problem. The result has the problem's shape, with at most one batch."""
    batch, dtype = problem.batch, problem.out.dtype

    def viewed(tensor: Tensor, matrix: Matrix) -> Tensor:
        strides = *matrix.batch_strides, matrix.row_stride, matrix.col_stride
        view = tensor.as_strided((*batch, matrix.rows, matrix.cols), strides)
        return view.flatten(0, -3) if batch else view  # which may copy, as `torch.matmul` does

    def multiply(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensor:
        (a, b, *addends), (alpha, beta) = tensors, scalars or (1.0, 1.0)
        operands = viewed(a, problem.a.matrix), viewed(b, problem.b.matrix)
        keywords: dict[str, Any] = {} if dtype == a.dtype else {"out_dtype": dtype}
        if outputs is not None:
            keywords["out"] = viewed(outputs[0], problem.out)
        if not addends:
            return with_fallback_guard(torch.bmm if batch else torch.mm, *operands, **keywords)
        (matrix,) = problem.epilogue.inputs
        added = viewed(addends[0], matrix)
        if not batch and matrix.row_stride == 0:
            added = added[0]  # torch fuses a bias only if it is a vector
        add = torch.baddbmm if batch else torch.addmm
        return with_fallback_guard(add, added, *operands, alpha=alpha, beta=beta, **keywords)

    return multiply
