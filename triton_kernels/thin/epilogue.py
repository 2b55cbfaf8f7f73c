"""From sums to the output: all in float32, rounded once."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..numerics import narrow, widen
from ..runtime import loop
from .grid import locate, offset


# fmt: off
@triton.jit
def finish(
    sums: tl.tensor, inside: tl.tensor, out: tl.tensor, addend: tl.tensor | None,
    alpha: float, beta: float, SCALED: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """Store alpha * sums + beta * addend. `out` and `addend` hold an address for each sum."""
    if SCALED:
        sums *= alpha
    if addend is not None:
        sums = tl.fma(widen(tl.load(addend, inside), SOFT_BFLOAT16), beta, sums)
    tl.store(out, narrow(sums, out.dtype.element_ty, SOFT_BFLOAT16), inside)


# fmt: off
@triton.jit
def sum_slices(
    partials: tl.tensor, out: tl.tensor, addend: tl.tensor | None, alpha: float, beta: float,
    slices: int, elements: int, n: int, by_n: int, m: int, by_m: int, inners: int, by_inners: int,
    out_row: int, out_col: int, out_inner: int, out_outer: int,
    addend_row: int, addend_col: int, addend_inner: int, addend_outer: int,
    SLICES: tl.constexpr, ELEMENTS: tl.constexpr, SCALED: tl.constexpr, INDEX: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """The second kernel of a split. `partials` holds one contiguous result for each slice.

    There may be hundreds of slices of a few elements, so threads share out the slices too.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    element = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside, sums = element < elements, tl.zeros((SLICES, ELEMENTS), tl.float32)
    for first in loop(0, slices, SLICES):
        k_slice = first + tl.arange(0, SLICES)[:, None]
        places = partials + k_slice * elements + element[None, :]
        sums += tl.load(places, (k_slice < slices) & inside[None, :], other=0.0)
    grid = elements, n, by_n, m, by_m, inners, by_inners, 1, 0
    row, col, inner, outer, _ = locate(element, grid, False)
    place = row, col, inner, outer
    out += offset(place, (out_row, out_col, out_inner, out_outer), INDEX)
    if addend is not None:
        addend += offset(place, (addend_row, addend_col, addend_inner, addend_outer), INDEX)
    finish(tl.sum(sums, 0), inside, out, addend, alpha, beta, SCALED, SOFT_BFLOAT16)
