"""The graphs of the named functions, and of the steps that the dispatcher adds to any graph."""

import functools
import hashlib

from .derivatives import with_derivative
from .functions import fma
from .graph import HALVES, Expr, Graph, Half, Preset, Result

SCALES = "scale_a", "scale_b"


@functools.cache
def graph_of(preset: Preset) -> Graph:
    """Its inputs are the addend and the residual, and its scalars alpha and beta."""
    if preset.saves_derivative:
        return with_derivative(graph_of(preset._replace(saves_derivative=False)), preset)
    inputs = ("addend",) * preset.addend + ("residual",) * preset.residual
    alpha, beta = Expr("scalar", which=0), Expr("scalar", which=1)

    def affine(half: Half) -> Expr:
        acc, addend = Expr("acc", half=half), Expr("input", which=0, half=half)
        if preset.has_scalars:
            return fma(addend, beta, acc * alpha) if preset.addend else acc * alpha
        return acc + addend if preset.addend else acc

    result, *up = map(affine, HALVES if preset.gated else [None])
    if preset.activation:
        result = Expr(preset.activation, result)
    if up:
        result *= up[0]
    if preset.residual:
        result += Expr("input", which=len(inputs) - 1)
    return Graph.of([([result], Result(()))], inputs, 2 * preset.has_scalars, preset.gated, preset)


BARE = graph_of(Preset())


@functools.cache
def with_scales(graph: Graph) -> Graph:
    """The same of acc * scale_a * scale_b. The scales become its first two inputs."""

    def substitute(x: Expr) -> Expr:
        if x.op == "acc":
            return x * Expr("scale", which=0) * Expr("scale", which=1, half=x.half)
        if x.op == "input":
            return Expr("input", which=len(SCALES) + x.which, half=x.half)
        return x

    inputs = *SCALES, *graph.inputs
    return Graph.of(graph.outputs(substitute), inputs, graph.scalars, graph.gated, graph.preset)


@functools.cache
def with_factor(graph: Graph, factor: float) -> Graph:
    """The same of acc * factor."""
    return graph.with_outputs(graph.outputs(lambda x: x * factor if x.op == "acc" else x))


@functools.cache
def with_column_scales(graph: Graph) -> Graph:
    """The same of the accumulator times a weight's scales, which become its first input."""

    def substitute(x: Expr) -> Expr:
        if x.op == "acc":
            return x * Expr("input", which=0, half=x.half)
        return Expr("input", which=1 + x.which, half=x.half) if x.op == "input" else x

    inputs = SCALES[1], *graph.inputs
    return Graph.of(graph.outputs(substitute), inputs, graph.scalars, graph.gated, graph.preset)


def words_for(graph: Graph) -> str:
    """What a graph does beyond scales, alpha and an addend. A user's own goes by its digest."""
    if (preset := graph.preset) is None:
        return f"fused {hashlib.sha256(graph.text.encode()).hexdigest()[:8]}"
    words = preset.gated and "gated", preset.activation, preset.saves_derivative and "slopes"
    return " ".join(word for word in words if word)


@functools.cache
def label_of(graph: Graph) -> str:
    """All that a graph does, for the name of a kernel."""
    preset, scales = graph.preset or Preset(), graph.inputs[: len(SCALES)] == SCALES
    words = scales and "scales", preset.has_scalars and "alpha", preset.addend and "addend"
    return " ".join(x for x in (*words, words_for(graph), preset.residual and "residual") if x)
