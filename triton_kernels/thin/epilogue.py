"""The epilogue of sums that lie anywhere, each with a place of its own."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..epilogue.evaluator import evaluate, store
from ..runtime import loop
from .grid import locate, offset


# fmt: off
@triton.jit
def finish(
    sums: tl.tensor, place: tl.tuple, inside: tl.tensor,
    addresses: tl.tuple, strides: tl.tuple, scalars: tl.tuple,
    EPILOGUE: tl.constexpr, INDEX: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """`place` holds each sum's row, column, inner batch and outer batch."""
    tile = places_in(addresses, strides, place, INDEX), inside
    evaluate((sums,), scalars, tile, _read, _write, EPILOGUE, SOFT_BFLOAT16)


@triton.jit
def places_in(
    addresses: tl.tuple, strides: tl.tuple, place: tl.tuple, INDEX: tl.constexpr
) -> tl.tuple:
    """By slot, the address of `place` in each of the epilogue's matrices."""
    places: tl.tuple = (0, 0)  # for A and B
    for slot in tl.static_range(2, len(addresses)):
        places += (addresses[slot] + offset(place, strides[slot], INDEX),)
    return places


@triton.jit
def _read(tile: tl.tuple, LOAD: tl.constexpr) -> tl.tensor:
    return tl.load(tile[0][LOAD[0]], tile[1])


@triton.jit
def _write(
    tile: tl.tuple, values: tl.tensor, STORE: tl.constexpr, SOFT_BFLOAT16: tl.constexpr
) -> None:
    store(tile[0][STORE[0]], values, tile[1], SOFT_BFLOAT16)


# fmt: off
@triton.jit
def sum_slices(
    partials: tl.tensor, addresses: tl.tuple, scalars: tl.tuple,
    slices: int, elements: int, n: int, by_n: int, m: int, by_m: int, inners: int, by_inners: int,
    strides: tl.tuple,
    SLICES: tl.constexpr, ELEMENTS: tl.constexpr, EPILOGUE: tl.constexpr, INDEX: tl.constexpr,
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
    place, totals = (row, col, inner, outer), tl.sum(sums, 0)
    finish(totals, place, inside, addresses, strides, scalars, EPILOGUE, INDEX, SOFT_BFLOAT16)
