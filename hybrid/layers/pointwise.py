"""An epilogue on its own, for tensors that no product of ours is about to make."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..dispatch.problem.call import Call
from ..dispatch.problem.epilogue.graph import Expr, Graph
from ..dispatch.problem.formats import FLOAT_TYPES
from ..dispatch.problem.options import current_options
from ..dispatch.runtime.steps import arch_for
from ..ops import routing
from ..ops.eager import is_eager
from ..ops.reference import widest
from ..ops.tracing.cache import traced


def pointwise(fn: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Tensor:
    """fn(first, *others) in float32, rounded to the dtype of `first`, to which all broadcast.

    `fn` is as for `fused_matmul`. Eagerly it is one kernel, and so is its derivative.
    """
    tensors = *others, first
    is_ours = is_eager(*tensors) and all(x.dtype in FLOAT_TYPES for x in tensors)
    if not (
        is_ours and first.ndim > 1 and first.numel() and arch_for(first.device, current_options())
    ):
        return fn(*(x.to(widest(first.dtype)) for x in (first, *others))).to(first.dtype)
    text, _, _ = traced(fn, first.ndim, tuple(x.dtype for x in others))
    a, b = first.new_empty(*first.shape[:-1], 0), first.new_empty(0, first.shape[-1])
    return routing.route(Call(_without_product(text, first.dtype)), (a, b, *tensors))[0]


@functools.lru_cache
def _without_product(text: str, dtype: torch.dtype) -> Graph:
    """One more input takes the product's place."""
    graph = Graph.parse(text)
    first = Expr("input", which=len(graph.inputs))
    outputs = graph.outputs(lambda x: first if x.op == "acc" else x)
    cast = ((nodes, result._replace(dtype=dtype)) for nodes, result in outputs)
    return Graph.of(cast, (*graph.inputs, "first"))
