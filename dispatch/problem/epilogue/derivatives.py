"""The derivatives of a graph, as further graphs."""

import functools
from collections.abc import Iterable, Sequence

import torch

from .activations import EVERY_FUNCTION
from .graph import HALVES, Axis, Expr, Graph, Half, Output, Preset, Result, lift

Gradients = dict[tuple[str, int, Half], Expr]  # by each leaf's op, index and half
Target = tuple[torch.dtype, Axis | None]  # a gradient's dtype, and the mode that it is summed over


def with_derivative(graph: Graph, preset: Preset) -> Graph:
    """A graph of one matrix, with that result's derivative by the product as a second."""
    ((_, kind),) = outputs = graph.outputs()
    gradients = _pull_back(graph, [(kind.nodes[0], lift(1))], graph.expressions())
    saved = _of_leaf(gradients, "acc", 0, graph.gated), Result((), is_saved=True)
    return Graph.of([*outputs, saved], graph.inputs, graph.scalars, graph.gated, preset)


@functools.cache
def with_product(graph: Graph, dtype: torch.dtype) -> Graph:
    """A graph with the product itself as its last result."""
    halves = [Expr("acc", half=half) for half in _halves(graph.gated)]
    return graph.with_outputs([*graph.outputs(), (halves, Result((), dtype, is_saved=True))])


@functools.cache
def is_tame(graph: Graph) -> bool:
    """Whether a product that is rounded to bfloat16 will do for the graph's derivatives."""
    functions = (EVERY_FUNCTION[node.op] for node in graph.nodes if node.args)
    return not has_maximum(graph) and all(function.is_tame for function in functions)


def has_maximum(graph: Graph) -> bool:
    """Its gradient is shared among the ties of a whole line, which no single pass can count."""
    return any(result.reduction == "amax" for result in graph.results)


@functools.cache
def backward_reads(graph: Graph) -> tuple[bool, ...]:
    """For each input, and then for the product, whether any gradient depends on its values."""
    count = len(graph.inputs)
    if has_maximum(graph):
        return (True,) * (count + 1)
    gradients = _of_cotangents(graph, (True,) * len(graph.results))
    leaves = Graph.of([([x], Result(())) for x in gradients.values()]).nodes
    read = {node.which for node in leaves if node.op == "input"}
    return tuple(i in read for i in range(count + 1))


@functools.cache
def backward(
    graph: Graph, given: tuple[bool, ...], targets: tuple[Target | None, ...]
) -> tuple[Graph | None, tuple[int, ...], tuple[int | None, ...]]:
    """The graph of the gradients, the tensors that it reads, and where each gradient is found.

    Tensors are numbered: the graph's inputs, the product, the results' gradients (of which only
    those that are `given` exist), and then the new graph's outputs. `targets` is for the inputs
    and then the product. A gradient that is zero, or has no target, is found nowhere.
    """
    gradients, count = _of_cotangents(graph, given), len(graph.inputs)
    first_output = count + 1 + len(given)
    outputs: list[Output] = []
    places: list[int | None] = []
    for index, target in enumerate(targets):
        leaf = ("acc", 0) if index == count else ("input", index)
        found = [x for key, x in gradients.items() if key[:2] == leaf]
        if target is None or not found:
            places.append(None)
            continue
        dtype, axis = target
        is_wide = graph.gated if index == count else index in graph.product_wide_inputs
        halves = [sum(found[1:], found[0])] if axis == "n" else _of_leaf(gradients, *leaf, is_wide)
        if axis is None and (cotangent := _cotangent_in(halves, count)) is not None:
            places.append(cotangent)
        else:
            places.append(first_output + len(outputs))
            outputs.append((halves, Result((), None if axis else dtype, axis and "sum", axis)))
    if not outputs:
        return None, (), tuple(places)
    return *_with_only_read_inputs(Graph.of(outputs, (), graph.scalars, graph.gated)), tuple(places)


def _of_cotangents(graph: Graph, given: Sequence[bool]) -> Gradients:
    """With the product and the results' gradients as further inputs."""
    count = len(graph.inputs)

    def from_memory(x: Expr) -> Expr:
        return Expr("input", which=count, half=x.half) if x.op == "acc" else x

    seeds = (
        (node, Expr("input", which=count + 1 + index, half=half))
        for index, result in enumerate(graph.results)
        if given[index]
        for node, half in zip(result.nodes, _halves(len(result.nodes) > 1), strict=True)
    )
    return _pull_back(graph, seeds, graph.expressions(from_memory))


def _pull_back(graph: Graph, seeds: Iterable[tuple[int, Expr]], values: list[Expr]) -> Gradients:
    """Reverse-mode differentiation, from the gradients of some nodes to those of the leaves."""
    totals: dict[int, Expr] = {}

    def add(node: int, gradient: Expr | None) -> None:
        if gradient is not None:
            totals[node] = totals[node] + gradient if node in totals else gradient

    for seed in seeds:
        add(*seed)
    leaves: Gradients = {}
    for index, (op, args, which, half, _) in reversed(list(enumerate(graph.nodes))):
        if index not in totals:
            continue
        if op in ("acc", "input"):
            leaves[op, which, half] = totals[index]
        elif args and (rule := EVERY_FUNCTION[op].pull_back):
            each = rule(totals[index], values[index], *(values[i] for i in args))
            for argument, gradient in zip(args, each, strict=True):
                add(argument, gradient)
    return leaves


def _of_leaf(gradients: Gradients, op: str, which: int, is_wide: bool) -> list[Expr]:
    return [gradients.get((op, which, half), lift(0)) for half in _halves(is_wide)]


def _halves(is_wide: bool) -> Sequence[Half]:
    return HALVES if is_wide else [None]


def _cotangent_in(halves: list[Expr], product: int) -> int | None:
    """The number of the result's gradient that these halves merely repeat, if they do."""
    number = halves[0].which
    whole = [("input", number, half) for half in _halves(len(halves) > 1)]
    is_same = [(x.op, x.which, x.half) for x in halves] == whole
    return number if is_same and number > product else None


def _with_only_read_inputs(graph: Graph) -> tuple[Graph, tuple[int, ...]]:
    read = sorted({node.which for node in graph.nodes if node.op == "input"})

    def renumber(x: Expr) -> Expr:
        if x.op != "input":
            return x
        return Expr("input", which=read.index(x.which), half=x.half)

    names = (f"inputs[{i}]" for i in range(len(read)))
    return Graph.of(graph.outputs(renumber), names, graph.scalars, graph.gated), tuple(read)
