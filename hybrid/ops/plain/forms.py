"""What sets each of torch's GEMM functions apart: the shapes that it takes, and how to call it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...dispatch.internals import disable_autocast
from ...dispatch.problem.call import result_dtype
from ...dispatch.problem.options import with_fallback_guard
from ...dispatch.problem.symbolic import surely
from ...dispatch.runtime.gemm import Admit


@dataclass(frozen=True, eq=False)
class Form:
    """A function as a case of alpha * a @ b + beta * addend."""

    admit: Admit
    by_torch: Callable[..., Tensor]  # (a, b, addend, alpha, beta, out, out_dtype)


def anything(_a: Tensor, b: Tensor, _addend: Tensor | None) -> Tensor | None:
    return b


def matrices(a: Tensor, b: Tensor, _addend: Tensor | None) -> Tensor | None:
    return b if a.ndim == 2 and b.ndim == 2 else None


def batches(a: Tensor, b: Tensor, _addend: Tensor | None) -> Tensor | None:
    return b if a.ndim == 3 and b.ndim == 3 and a.shape[0] == b.shape[0] else None


def matrix_and_vector(a: Tensor, b: Tensor, _addend: Tensor | None) -> Tensor | None:
    return b if a.ndim == 2 and b.ndim == 1 else None


def vectors(a: Tensor, b: Tensor, _addend: Tensor | None) -> Tensor | None:
    return b if a.ndim == 1 and b.ndim == 1 else None


def input_and_weight(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return weight.t() if weight.ndim <= 2 else None
    return weight.t() if weight.ndim == 2 and (x.ndim == 2 or is_one_row(bias, x)) else None


def is_one_row(bias: Tensor, x: Tensor) -> bool:
    """Whether a bias means the same however the leading dimensions of `x` are arranged."""
    return bias.ndim <= 1 or (bias.ndim == 2 and bias.shape[0] == 1 and x.ndim >= 2)


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    if len(shape) > len(full):
        return False
    sizes = zip(shape, full[len(full) - len(shape) :], strict=True)
    return all(surely(size == 1) or size == whole for size, whole in sizes)


def without_kernels(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Make a call that was left to torch from its operators, which autocast leaves alone."""
    with disable_autocast():
        return with_fallback_guard(function, *arguments)


def _calling(function: Callable[..., Tensor], adds: bool = False) -> Callable[..., Tensor]:
    def by_torch(
        a: Tensor,
        b: Tensor,
        addend: Tensor | None,
        alpha: Any,
        beta: Any,
        out: Tensor | None,
        out_dtype: torch.dtype | None,
    ) -> Tensor:
        operands = (addend, a, b) if adds else (a, b)
        if out is None and out_dtype is None and alpha == 1 and beta == 1:
            return function(*operands)
        # A subclass may not expect keywords that its user never gave.
        keywords = {name: x for name, x in (("alpha", alpha), ("beta", beta)) if x != 1}
        if out is not None:
            keywords["out"] = out
        if out_dtype is None:
            return function(*operands, **keywords)
        if (a.dtype, b.dtype, out_dtype) == (torch.int8, torch.int8, torch.int32) and not adds:
            return _of_integers(function, a, b, out)
        if a.is_cuda and function is not torch.matmul:
            return function(*operands, out_dtype, **keywords)
        with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
            return function(*_widened(operands, a.dtype, out_dtype), **keywords)

    return by_torch


def _of_integers(
    function: Callable[..., Tensor], a: Tensor, b: Tensor, out: Tensor | None
) -> Tensor:
    """int8 by int8 in int32, where torch's kernel refuses. float64 holds any such sum."""
    result = function(a.double(), b.double()).long().int()
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise RuntimeError(f"out must have dtype {result.dtype}, not {out.dtype}")
    return store(result, out)


def store(result: Tensor, out: Tensor) -> Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _widened(operands: tuple[Any, ...], dtype: torch.dtype, out_dtype: torch.dtype) -> list[Tensor]:
    """For `out_dtype` where torch lacks it. Operands of another dtype stay, and so are refused."""
    if operands[-1].dtype != dtype:
        raise RuntimeError(f"b must have a's dtype, {dtype}, not {operands[-1].dtype}")
    wide = result_dtype(dtype, out_dtype)
    return [x.to(wide) if x.dtype == dtype else x for x in operands]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_unused: Any) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def _general(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: float,
    beta: float,
    _out: None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Prefers a single function of torch's, which rounds once."""
    if addend is not None or alpha == 1:
        for form in (MM, BMM) if addend is None else (ADDMM, BADDBMM):
            if form.admit(a, b, addend) is not None:
                return form.by_torch(a, b, addend, alpha, beta, None, out_dtype)
    is_bias = addend is not None and addend.ndim == 1 and alpha == beta == 1
    if is_bias and b.ndim == 2 and out_dtype is None:
        return _linear(a, b.t(), addend)
    result = MATMUL.by_torch(a, b, None, 1, 1, None, out_dtype)
    result = result if alpha == 1 else result * alpha
    return result if addend is None or beta == 0 else result.add(addend, alpha=beta)


MATMUL = Form(anything, _calling(torch.matmul))
MM = Form(matrices, _calling(torch.mm))
BMM = Form(batches, _calling(torch.bmm))
ADDMM = Form(matrices, _calling(torch.addmm, adds=True))
BADDBMM = Form(batches, _calling(torch.baddbmm, adds=True))
LINEAR = Form(input_and_weight, _linear)
GENERAL = Form(anything, _general)  # what `hybrid::gemm` and the derivatives compute
