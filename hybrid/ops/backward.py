"""The gradients of an epilogue: from those of its results to those of its inputs and its product.

A named activation saves its derivative, which a backward pass only has to multiply by. A user's
own epilogue saves the product, and one kernel then runs the derivative of its graph.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.internals import any_requires_grad
from ..dispatch.problem.call import Call
from ..dispatch.problem.epilogue import derivatives
from ..dispatch.problem.epilogue.graph import Graph, Preset
from ..dispatch.problem.epilogue.presets import graph_of
from ..dispatch.problem.lowering import input_shape
from ..dispatch.runtime.executor import Scalars, Tensors
from ..dispatch.runtime.gemm import run
from . import reference
from .eager import is_eager

Gradients = list[Tensor | None]  # the inputs', and then the product's
Maybe = Sequence[Tensor | None]


class Like(NamedTuple):
    """An input or the product, of which a backward pass may keep no more than this."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # of its gradient
    needs_grad: bool


class Keeps(NamedTuple):
    """What a forward pass keeps for the backward pass, and how many results the caller gets."""

    a: bool
    b: bool
    inputs: tuple[bool, ...]
    result: int | None
    product_shape: bool  # if it will be needed, and the operands will not tell
    has_addend: bool
    returned: int


def saving(call: Call, tensors: Tensors) -> Call:
    """The call that also writes what its backward pass will read."""
    preset = call.graph.preset
    if preset and preset.residual and not any_requires_grad(*tensors[:-1]):
        return call
    return _saving(call, tensors[0].dtype)


@functools.lru_cache(1024)
def _saving(call: Call, dtype: torch.dtype) -> Call:
    graph = call.graph
    if (preset := graph.preset) is not None:
        saving = graph_of(preset._replace(saves_derivative=True))
        return call._replace(graph=saving) if _saves_derivative(preset) else call
    if not derivatives.backward_reads(graph)[-1]:
        return call
    # float16 could overflow where the results do not.
    is_narrow = (call.scaled or dtype == torch.bfloat16) and derivatives.is_tame(graph)
    kept = torch.bfloat16 if is_narrow else reference.widest(dtype)
    return call._replace(graph=derivatives.with_product(graph, kept))


@functools.lru_cache(1024)
def keeps(call: Call, needs_grad: tuple[bool, ...], results: int) -> Keeps:
    """`needs_grad` is for a, b and the inputs. `results` counts those of `saving(call)`."""
    (of_a, of_b, *of_inputs), graph, preset = needs_grad, call.graph, call.graph.preset
    returned = len(graph.results) + bool(call.row_sums)
    result = returned if results > returned else None
    # A second derivative needs all that the first depends on.
    keeps_all = result is not None and (preset is None or is_curved(preset))
    if preset and preset.activation and (of_a or of_b or any(of_inputs[: preset.addend])):
        result = result or 0
    by_graph = keeps_all or preset is None
    inputs = derivatives.backward_reads(graph)[:-1] if by_graph else [False] * len(of_inputs)
    a, b = keeps_all or of_b or call.row_sums == "sumsq", keeps_all or of_a
    shape, has_addend = by_graph and not (a and b), bool(preset and preset.addend)
    return Keeps(a, b, tuple(inputs), result, shape, has_addend, returned)


def is_curved(preset: Preset) -> bool:
    """Whether it has a second derivative."""
    return preset.gated or preset.activation not in (None, "relu")


def _saves_derivative(preset: Preset) -> bool:
    """A bare relu's result has the signs of its derivative, and so will do."""
    return is_curved(preset) or (preset.activation is not None and preset.residual)


def by_derivative(preset: Preset, grad: Tensor, saved: Tensor | None) -> Tensor:
    """The product's gradient."""
    if saved is None:
        return grad
    if preset.gated:
        halves = saved.view(*grad.shape[:-1], 2, grad.shape[-1])
        return (halves * grad.unsqueeze(-2)).reshape(saved.shape)
    if preset.activation == "relu":
        return torch.ops.aten.threshold_backward(grad, saved, 0)  # type: ignore[no-any-return]
    return saved * grad


def by_kernel(
    call: Call, values: Maybe, likes: Sequence[Like], scalars: Scalars, grads: Maybe
) -> Gradients | None:
    """`values` are the inputs and the product, where they were kept. None leaves it to torch."""
    graph, product = call.graph, likes[-1].shape
    given = [x for x in (*values, *grads) if x is not None]
    if torch.is_grad_enabled() or derivatives.has_maximum(graph) or not is_eager(*given):
        return None
    shapes = [*(input_shape(i, graph, product) for i in range(len(graph.inputs))), product]
    targets = tuple(map(_target, likes, shapes))
    are_given = tuple(grad is not None for grad in grads)
    backward, read, places = derivatives.backward(graph, are_given, targets)
    pairs = zip(grads, graph.results, strict=True)
    tensors = [*values, *(_with_axis(grad, result.axis) for grad, result in pairs)]
    if backward is not None:
        a = given[0].new_empty(*product[:-1], 0, dtype=torch.bfloat16)
        inputs = (x for x in map(tensors.__getitem__, read) if x is not None)
        operands = a, a.new_empty(0, product[-1]), *inputs
        if (outputs := run(Call(backward, backend=call.backend), operands, scalars)) is None:
            return None
        tensors += (_with_axis(x, y.axis) for x, y in zip(outputs, backward.results, strict=True))
    found = (None if place is None else tensors[place] for place in places)
    pairs_found = zip(found, likes, strict=True)
    return [x if x is None else x.sum_to_size(like.shape).to(like.dtype) for x, like in pairs_found]


def by_autograd(
    graph: Graph, values: Maybe, likes: Sequence[Like], scalars: Scalars, grads: Maybe
) -> Gradients:
    """The same from torch's own rules, which can be traced and differentiated again."""
    is_nested = torch.is_grad_enabled()
    any_grad = next(grad for grad in grads if grad is not None)
    wide = reference.widest(likes[-1].dtype)

    def leaf(x: Tensor | None, like: Like) -> Tensor:
        if x is None:  # no gradient depends on its values
            x = torch.zeros((), dtype=wide, device=any_grad.device).expand(like.shape)
        if is_nested and x.requires_grad:
            return x.view_as(x).to(wide)  # a node of its own, as one tensor may be two inputs
        return x.detach().to(wide).requires_grad_(like.needs_grad)

    with torch.enable_grad():
        *inputs, product = leaves = list(map(leaf, values, likes))
        results = reference.results_of(graph, product, inputs, scalars, wide)
    pairs = [
        (x, g) for x, g in zip(results, grads, strict=True) if g is not None and x.requires_grad
    ]
    wanted = [i for i, like in enumerate(likes) if like.needs_grad]
    gradients: Gradients = [None] * len(likes)
    if pairs:
        found = torch.autograd.grad(
            [x for x, _ in pairs],
            [leaves[i] for i in wanted],
            [grad.to(x.dtype) for x, grad in pairs],
            create_graph=is_nested,
            allow_unused=True,
        )
        for i, gradient in zip(wanted, found, strict=True):
            gradients[i] = None if gradient is None else gradient.to(likes[i].dtype)
    return gradients


def _target(like: Like, full: tuple[int, ...]) -> derivatives.Target | None:
    """The kernel sums a gradient along one mode that repeats its tensor, and torch any others."""
    if not like.needs_grad:
        return None
    *_, rows, cols = 1, 1, *like.shape
    if cols != full[-1]:
        return torch.float32, "n"
    if len(full) > 1 and rows != full[-2]:
        return torch.float32, "m"
    return like.dtype if math.prod(like.shape) == math.prod(full) else torch.float32, None


def _with_axis(x: Tensor | None, axis: str | None) -> Tensor | None:
    return x if x is None or axis is None else x.unsqueeze(-1 if axis == "n" else -2)
