"""A graph in torch's operators, for calls that no kernel takes. Autograd sees every step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import SCALE_BLOCK
from .activations import ACTIVATIONS, EVERY_FUNCTION
from .graph import BLOCK, Graph, Node, Result


def evaluate(
    graph: Graph, product: Tensor, inputs: Sequence[Tensor], scalars: Sequence[Any] = ()
) -> list[Tensor]:
    """Each result, in the dtype that torch's arithmetic on these tensors gives."""

    def leaf(node: Node) -> Tensor:
        if node.op in ("constant", "scalar"):
            return product.new_ones(()) * (float(node.text) if node.text else scalars[node.which])
        tensor = product if node.op == "acc" else inputs[node.which]
        is_whole = node.half is None or tensor.ndim == 0 or tensor.shape[-1] == 1
        return tensor if is_whole else tensor.chunk(2, -1)[node.half or 0]

    values: list[Tensor] = []
    for node in graph.nodes:
        arguments = [values[i] for i in node.args]
        values.append(EVERY_FUNCTION[node.op].by_torch(*arguments) if arguments else leaf(node))
    shape = (*product.shape[:-1], product.shape[-1] // 2) if graph.gated else tuple(product.shape)
    return [_joined([values[i] for i in x.nodes], shape, x) for x in graph.results]


def unfused(
    product: Tensor, residual: Tensor | None, activation: str | None, gated: bool
) -> Tensor:
    """What a layer does after its product and its bias."""
    result, up = product.chunk(2, -1) if gated else (product, None)
    result = result if activation is None else ACTIVATIONS[activation].by_torch(result)
    result = result if up is None else result * up
    return result if residual is None else result + residual


def _joined(halves: list[Tensor], shape: tuple[int, ...], result: Result) -> Tensor:
    halves = [x if x.shape == shape else x.expand(shape) for x in halves]
    matrix = halves[0] if len(halves) == 1 else torch.cat(halves, -1)
    if result.reduction is None:
        return matrix
    if result.reduction == BLOCK:
        return matrix[:, ::SCALE_BLOCK].T.contiguous()
    reduce = torch.sum if result.reduction == "sum" else torch.amax
    return reduce(matrix, -1 if result.axis == "n" else -2)
