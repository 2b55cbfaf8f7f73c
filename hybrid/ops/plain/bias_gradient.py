"""A layer's weight and bias gradients together, from one kernel where that is the faster way."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...dispatch.internals import FunctionalTensor, is_profiling, never_compiled
from ...dispatch.planning.request import Request
from ...dispatch.problem.call import Call
from ...dispatch.problem.lowering import Layout
from ...dispatch.problem.options import with_fallback_guard
from ...dispatch.problem.validation import UnusableError
from ...dispatch.runtime.gemm import gemm, run
from ..eager import is_eager, is_transforming
from ..library import define
from ..profiling import profiled

# (x, grad, column_major, backend) -> (x.T @ grad in that layout, grad.sum(0)), for matrices
Gradients = Callable[[Tensor, Tensor, bool, str | None], tuple[Tensor, Tensor]]


def way(x: Tensor, grad: Tensor) -> Gradients | None:
    """None where more than the values is needed: a graph, a transform or a subclass's rules."""
    if torch.is_grad_enabled():
        return None
    if is_eager(x, grad):
        return _profiled if is_profiling() else _compute
    # Plans depend on sizes and options, so a compiled graph has to choose as it runs.
    is_compiling = isinstance(x, FunctionalTensor) and isinstance(grad, FunctionalTensor)
    return layer_gradients_op if is_compiling and not is_transforming() else None


@never_compiled
def _compute(
    x: Tensor, grad: Tensor, column_major: bool, backend: str | None
) -> tuple[Tensor, Tensor]:
    call = Call(backend=backend, row_sums="sum")
    if (both := run(call, (grad, x), request_of=_REQUESTS[column_major])) is not None:
        return both[0], both[1].to(grad.dtype)
    a, b = (grad.mT, x) if column_major else (x.mT, grad)
    product = gemm(a, b, backend=backend)
    if product is None:
        product = with_fallback_guard(torch.mm, a, b)
    return product.mT if column_major else product, grad.sum(0, dtype=grad.dtype)


def _request(
    column_major: bool, grad: Tensor, x: Tensor, *, call: Call, out: Tensor | None
) -> Request | None:
    """A kernel sums its left operand's rows, so it computes grad.T @ x into a view of the result.

    None unless the plain product's back end can make both. Another would lose more on the product
    than a second pass over `grad` costs.
    """
    k, n = x.shape[1], grad.shape[1]
    result = x.new_empty(n, k).T if column_major else x.new_empty(k, n)
    fused = Request.of(grad.T, x, call=call, out=result.T)
    operands = (grad.T, x) if column_major else (x.T, grad)
    plain = Request.of(*operands, call=Call(backend=call.backend))
    try:
        if fused.plan().backend != plain.plan().backend:
            return None
    except UnusableError:  # a forced back end may yet have the plain product
        return None
    return replace(fused, outputs=(Layout.of(result), *fused.outputs[1:]), has_out=False)


_REQUESTS = [functools.partial(_request, column_major) for column_major in (False, True)]
_profiled = profiled("layer_gradients", _compute)


def _fake(
    x: Tensor, grad: Tensor, column_major: bool, _backend: str | None
) -> tuple[Tensor, Tensor]:
    k, n = x.shape[1], grad.shape[1]
    return x.new_empty(n, k).mT if column_major else x.new_empty(k, n), grad.new_empty(n)


layer_gradients_op: Gradients = define(
    "layer_gradients(Tensor x, Tensor grad, bool column_major, str? backend) -> (Tensor, Tensor)",
    _compute,
    _fake,
)
