"""Running a user's function once, and making a graph of what it returns."""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...dispatch.problem.epilogue.graph import BLOCK, HALVES, Expr, Graph, Output, Result
from ...dispatch.problem.epilogue.quantizing import quantized
from .values import CASTS, Traced, UnfusableError, at_half

NUMBER = "number"  # an argument's kind is this, a tensor's dtype, or a None or bool as it is
LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[2]

# All of a trace is plain data, which Dynamo takes as a constant.
# How a result is finished: (whether it takes the operands' dtype, the reduction that torch has to
# complete or None, its dimensions, the one that the kernel reduces, keepdim, halves to a column).
Ending = tuple[bool, str | None, tuple[int, ...], int, bool, int]
Trace = tuple[str, tuple[Ending, ...], bool]  # the graph's text, endings, whether it is a sequence


def trace(fn: Callable[..., Any], rank: int, kinds: Sequence[Any]) -> Trace:
    """`rank` counts the product's dimensions."""
    names: list[str] = []
    arguments, scalars = list[Any](), 0
    for index, kind in enumerate(kinds):
        if isinstance(kind, torch.dtype):
            arguments.append(Traced(Expr("input", which=len(names)), dtype=kind))
            names.append(f"args[{index}]")
        elif kind == NUMBER:
            arguments.append(Traced(Expr("scalar", which=scalars)))
            scalars += 1
        else:
            arguments.append(kind)
    try:
        returned = fn(Traced(Expr("acc"), "whole", has_product=True), *arguments)
    except UnfusableError as error:
        raise UnfusableError(f"fused_matmul cannot fuse {error}{_place_of(error)}") from None

    is_sequence = isinstance(returned, tuple | list)
    values = returned if is_sequence else [returned]
    if not values or not all(isinstance(x, Traced) and x.has_product for x in values):
        raise UnfusableError("fn must return one or more values, each computed from the product")
    gated = any(x.width == "half" for x in values)
    if any(x.reduced and x.reduced.op == BLOCK for x in values):
        pairs = _quantized_outputs(values, rank)
    else:
        pairs = [_output(x, rank, gated) for x in values]
    outputs, endings = zip(*pairs, strict=True)
    return Graph.of(outputs, names, scalars, gated).text, endings, is_sequence


def _quantized_outputs(values: Sequence[Traced], rank: int) -> list[tuple[Output, Ending]]:
    first, last = values[0], values[-1]
    is_pair = len(values) == 2 and first.reduced is last.reduced
    if not (is_pair and first.dtype != last.dtype == torch.float32):
        raise UnfusableError("an fn that quantises must return just the values and their scale")
    if rank != 2:
        raise UnfusableError(f"fused_matmul quantises a product of 2 dimensions, not of {rank}")
    endings = [(False, op, (), -1, False, 1) for op in (None, BLOCK)]
    return list(zip(quantized(first.expr, first.dtype), endings, strict=True))


def _output(value: Traced, rank: int, gated: bool) -> tuple[Output, Ending]:
    expr, is_wide = value.expr, gated and value.width == "whole"
    if value.is_cast and expr.op == CASTS.get(value.dtype):  # the store rounds it
        (expr,) = expr.args
    halves = [at_half(expr, half) for half in HALVES] if is_wide else [expr]
    if value.reduced is None:
        result = Result((), value.dtype if value.is_cast else None)
        return (halves, result), (not value.is_cast, None, (), -1, False, 1)

    _, op, given, keepdim = value.reduced
    if not all(isinstance(dim, int) and -rank <= dim < rank for dim in given or ()):
        raise IndexError(f"{op} over {given} is out of range for a product of {rank} dimensions")
    dims = tuple(sorted({dim % rank - rank for dim in given or range(rank)}))
    if dims[-1] < -2:
        raise UnfusableError(f"fused_matmul cannot fuse {op} over the batch alone")
    reduction = "sum" if op in ("sum", "mean") else "amax"
    halves = [-x for x in halves] if op == "amin" else halves
    if is_wide and dims[-1] == -1:
        halves = [Expr("add" if reduction == "sum" else "maximum", *halves)]
    result = Result((), None, reduction, "n" if dims[-1] == -1 else "m")
    is_complete = op == reduction and len(dims) == 1 and not keepdim
    ending = (
        False,
        None if is_complete else op,
        dims,
        dims[-1],
        keepdim,
        1 + (value.width == "half"),
    )
    return (halves, result), ending


def _place_of(error: Exception) -> str:
    """The innermost line that is the user's own."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not any(map(Path(x.filename).is_relative_to, LIBRARIES))]
    if not own:
        return ""
    return f'\n  File "{own[-1].filename}", line {own[-1].lineno}\n    {own[-1].line}'
