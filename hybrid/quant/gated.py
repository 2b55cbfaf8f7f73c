"""Both layouts of a gate's result, or of its gradient, which are never stored in 16 bits."""

import functools

import torch
from torch import Tensor

from ..dispatch.problem.epilogue import derivatives
from ..dispatch.problem.epilogue.graph import Graph, Preset
from ..dispatch.problem.epilogue.presets import graph_of
from ..dispatch.problem.epilogue.program import program_of
from ..ops import reference
from ..ops.eager import is_eager
from ..ops.library import define
from ..triton_kernels.epilogue.constant import Constant, as_constant
from .kernels import fill_lines
from .layouts import Both, allocate, fill_by_torch, in_slots, without_padding
from .memory import empty_beside, empty_like


def quantize_gated(product: Tensor, grad: Tensor | None, activation: str, transposed: bool) -> Both:
    """`quantize_both` by lines of activation(gate) * up, for the halves of `product`.

    With `grad`, which is that result's gradient, it is of the product's gradient instead. Each half
    has whole blocks.
    """
    compute = _compute if is_eager(product, grad) else _quantize_gated_op
    found = compute(product, grad, activation, transposed)
    return without_padding(found, _shape(product, grad), True, transposed)


def _shape(product: Tensor, grad: Tensor | None) -> tuple[int, int]:
    rows, cols = product.shape
    return rows, cols // 2 if grad is None else cols


def _fake(product: Tensor, grad: Tensor | None, _name: str, transposed: bool) -> list[Tensor]:
    return allocate(empty_like(product), _shape(product, grad), False, True, transposed)


def _compute(
    product: Tensor, grad: Tensor | None, activation: str, transposed: bool
) -> list[Tensor]:
    tensors = allocate(empty_beside(product), _shape(product, grad), False, True, transposed)
    outputs, is_backward = in_slots(tensors, True, transposed), grad is not None
    if not fill_lines(product, grad, _epilogue(activation, is_backward), outputs):
        wide = product.float()
        inputs = [] if grad is None else [wide, grad.float()]
        (matrix,) = reference.results_of(
            _graph(activation, is_backward), wide, inputs, (), wide.dtype
        )
        fill_by_torch(matrix, False, outputs)
    return tensors


def _graph(activation: str, is_backward: bool) -> Graph:
    """The backward one's inputs are the product and the gradient."""
    graph = graph_of(Preset(activation=activation, gated=True))
    found = derivatives.backward(graph, (True,), ((torch.float32, None),))[0]
    assert found is not None
    return found if is_backward else graph


@functools.cache
def _epilogue(activation: str, is_backward: bool) -> Constant:
    """The kernel loads the gate, up and any gradient, in that order."""
    program = program_of(_graph(activation, is_backward))
    loads = [2 * load.input + load.half for load in program.loads]
    return as_constant(program.steps, loads, [(x.step, x.half) for x in program.stores])


_quantize_gated_op = define(
    "quantize_gated(Tensor product, Tensor? grad, str activation, bool transposed) -> Tensor[]",
    _compute,
    _fake,
)
