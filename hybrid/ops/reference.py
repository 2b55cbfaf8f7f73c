"""Every call in torch's operators, for when no kernel takes it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..dispatch.problem.call import Call
from ..dispatch.problem.epilogue.graph import Graph
from ..dispatch.problem.epilogue.presets import BARE
from ..dispatch.problem.epilogue.reference import evaluate, unfused
from ..dispatch.runtime.executor import Tensors
from .rows import on_rows
from .scales import dequantize, group_ends

Plain = Callable[..., Tensor]  # as `hybrid::gemm`
Other = Callable[..., Sequence[Tensor]]  # a call with scales or groups, its tensors and any scalars


def composed(
    call: Call, tensors: Tensors, scalars: Sequence[Any], plain: Plain, other: Other
) -> list[Tensor]:
    """As a plainer product, which may be a kernel's, and further steps that autograd can see."""
    if call.gathered:
        return list(other(*on_rows(call, tensors), scalars))
    (a, b, scales, inputs, offs), graph = call.unpack(tensors), call.graph
    if call.row_sums:
        product = plain(a.to(b.dtype), b, None, 1.0, 1.0, call.out_dtype, call.backend)
        return [product, row_sums(a, call.row_sums)]
    if (preset := graph.preset) and not preset.saves_derivative:  # torch's own steps, in 16 bits
        addend = inputs[0] if preset.addend else None
        product = plain(a, b, addend, 1.0, 1.0, None, call.backend)
        residual = inputs[-1] if preset.residual else None
        return [unfused(product, residual, preset.activation, preset.gated)]
    wide = widest(a.dtype)
    if call.scaled or call.grouped:
        operands = a, b, *scales, *([] if offs is None else [offs])
        (product,) = other(call._replace(graph=BARE, out_dtype=wide), operands)
    else:
        product = plain(a, b, None, 1.0, 1.0, None if wide == a.dtype else wide, call.backend)
    return results_of(graph, product, inputs, scalars, call.dtype(a, b))


def results_of(
    graph: Graph, product: Tensor, inputs: Sequence[Tensor], scalars: Any, dtype: torch.dtype
) -> list[Tensor]:
    """Computed in the product's dtype, and rounded once."""
    values = evaluate(graph, product, [x.to(product.dtype) for x in inputs], scalars)
    pairs = zip(values, graph.results, strict=True)
    return [x if kind.reduction else x.to(kind.dtype or dtype) for x, kind in pairs]


def widest(dtype: torch.dtype) -> torch.dtype:
    """That in which the epilogue of such operands is computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def row_sums(a: Tensor, op: str) -> Tensor:
    dtype = widest(a.dtype)
    return (a.to(dtype).square() if op == "sumsq" else a).sum(-1, dtype=dtype).float()


def scaled_or_grouped(call: Call, tensors: Tensors, out: Tensor | None) -> Tensor:
    """With nothing after the product but additions."""
    a, b, scales, inputs, offs = call.unpack(tensors)
    dtype, shape = call.dtype(a, b), call.product_shape(a, b, offs)
    if scales:
        a, b = [dequantize(a, b, scales, offs, side) for side in (0, 1)]
    elif dtype != a.dtype:
        a, b = a.to(dtype), b.to(dtype)
    result = a @ b if offs is None else _by_groups(a, b, offs, a.new_zeros(shape))
    for term in inputs:
        result = result.add_(term)
    return result.to(dtype).contiguous() if out is None else out.copy_(result)


def _by_groups(a: Tensor, b: Tensor, offs: Tensor, out: Tensor) -> Tensor:
    """One product for each group, which needs the offsets on the host."""
    if a.is_meta:
        return out
    total = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1]
    for group, (start, end) in enumerate(pairwise([0, *group_ends(offs, total).tolist()])):
        if b.ndim == 3:
            out[start:end] = a[start:end] @ b[group]
        elif a.ndim == 3:
            out[:, start:end] = a[group] @ b[:, start:end]
        else:
            out[group] = a[:, start:end] @ b[start:end]
    return out
