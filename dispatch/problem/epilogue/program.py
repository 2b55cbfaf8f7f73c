"""A graph as the kernels take it: primitives alone, in plain tuples."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .activations import EVERY_FUNCTION
from .graph import HALVES, Expr, Graph, Node

MODIFIERS = "neg", "abs"  # an instruction applies these to its operands for nothing

Step = tuple[Any, ...]


class Load(NamedTuple):
    input: int
    half: int  # 0 too for an input that has no halves
    is_scale: bool


class Store(NamedTuple):
    output: int
    half: int
    step: int


class Program(NamedTuple):
    """A step is a primitive and the numbers of earlier steps, or else one of these.

    ("acc", half), ("load", its index), ("scalar", its index), ("constant", its float32 bits)
    """

    steps: tuple[Step, ...]
    loads: tuple[Load, ...]
    stores: tuple[Store, ...]
    instructions: int  # for each result


@functools.cache
def program_of(graph: Graph) -> Program:
    # Saved results come last and depend on the least. Stored first, they free their registers.
    graph = graph.with_outputs(reversed(graph.outputs(_expanded)))
    loads = sorted({_load(node) for node in graph.nodes if node.op in ("input", "scale")})
    stores = tuple(
        Store(output, half, step)
        for output, result in enumerate(reversed(graph.results))
        for half, step in zip(HALVES, result.nodes, strict=False)
    )
    steps = tuple(_step(x, loads) for x in graph.nodes)
    return Program(steps, tuple(loads), stores, _instructions(graph))


def _instructions(graph: Graph) -> int:
    """What follows from a block's peak alone is computed once for the block, and not counted."""
    shared, count = set[int](), 0
    for number, node in enumerate(graph.nodes):
        is_shared = bool(node.args) and shared.issuperset(node.args)
        if is_shared or node.op in ("block_peak", "constant"):
            shared.add(number)
        count += bool(node.args) and node.op not in MODIFIERS and not is_shared
    return count


def _expanded(x: Expr) -> Expr:
    """Of a function whose arguments are primitives already."""
    formula = EVERY_FUNCTION[x.op].formula if x.args else None
    if formula is None:
        return x

    @functools.cache
    def expand(y: Expr) -> Expr:
        return y if y in x.args or not y.args else _expanded(Expr(y.op, *map(expand, y.args)))

    return expand(formula(*x.args))


def _load(node: Node) -> Load:
    return Load(node.which, node.half or 0, node.op == "scale")


def _step(node: Node, loads: list[Load]) -> Step:
    if node.args:
        return node.op, *node.args
    if node.op == "constant":
        with np.errstate(over="ignore"):
            return node.op, int(np.float32(float(node.text)).view(np.uint32))
    if node.op in ("input", "scale"):
        return "load", loads.index(_load(node))
    return node.op, (node.half or 0) if node.op == "acc" else node.which
