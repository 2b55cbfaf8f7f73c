"""The kernel that finishes an epilogue's sums and maxima from their partial results."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..runtime import loop


# fmt: off
@triton.jit
def reduce_lines(
    partials: tl.tensor, out: tl.tensor, lines: int, parts: int,
    batch_stride: int, row: int, col: int,
    LINES: tl.constexpr, LANES: tl.constexpr, REDUCTION: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """Each matrix has a row for each result. The order of addition depends only on `parts`."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    blocks = tl.cdiv(lines, LINES)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    mine = (tl.program_id(0) % blocks * LINES + tl.arange(0, LINES)).to(tl.int64)
    starts = partials + batch * batch_stride + mine[:, None] * row
    totals = tl.full((LINES, LANES), identity(REDUCTION), tl.float32)
    for first in loop(0, parts, LANES):
        part = (first + tl.arange(0, LANES)).to(tl.int64)[None, :]
        inside = (mine < lines)[:, None] & (part < parts)
        values = tl.load(starts + part * col, inside, other=identity(REDUCTION))
        if REDUCTION == "sum":
            totals += values
        else:
            totals = tl.where((totals < values) | (values != values), values, totals)
    results = tl.sum(totals, 1) if REDUCTION == "sum" else largest(totals, 1)
    tl.store(out + batch * lines + mine, results, mine < lines)


@triton.constexpr_function
def identity(reduction: str) -> float:
    return 0.0 if reduction == "sum" else -float("inf")


@triton.jit
def largest(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`tl.max` passes over NaN, which torch does not."""
    return tl.max(values, AXIS) + tl.sum(tl.where(values != values, values, 0.0), AXIS)
