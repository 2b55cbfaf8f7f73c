"""Graphs that end in FP8 values, with a scale for each 128 columns of a row.

The scales' output is their transpose, as `scaled_mm` is fastest when a block's lie together.
"""

import functools

import torch

from .functions import equal, where
from .graph import BLOCK, Expr, Graph, Output, Result

TINY = torch.finfo(torch.float32).tiny


def quantized(x: Expr, dtype: torch.dtype) -> list[Output]:
    """The values and the scale, as `quantize` makes them."""
    peak = Expr("block_peak", x)
    scale = where(equal(peak, 0), 1, Expr("maximum", peak / torch.finfo(dtype).max, TINY))
    values = [Expr("div_by_scale", x, scale)], Result((), dtype, is_coarse=True)
    return [values, ([scale], Result((), None, BLOCK))]


@functools.cache
def in_two_steps(graph: Graph) -> tuple[Graph, Graph]:
    """One that stops at the float32 values, and one without a product that quantises those."""
    (values,) = (x.args[0] for x in graph.expressions() if x.op == "block_peak")
    wide, dtype = Result((), torch.float32, is_coarse=True), graph.results[0].dtype
    assert dtype is not None
    second = Graph.of(quantized(Expr("input"), dtype), ("values",))
    return graph.with_outputs([([values], wide)]), second
