"""Results that leave straight from registers: matrices of another type, and reductions."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from ..call import address_of
from ..fragments import Origin, Step
from ..load.predicated import store_if
from ..spec import REDUCED_RUN, WARP_THREADS, Store
from .primitives import PRIMITIVES, where

# How each reduction combines two values, and the value that changes nothing.
REDUCTIONS = {"sum": (PRIMITIVES["add"], 0.0), "amax": (PRIMITIVES["maximum"], -float("inf"))}


def store_each(
    out: cute.Tensor,
    first: Origin,
    ends: Sequence[Int32],
    steps: Sequence[Step],
    values: Sequence[cute.Tensor],
) -> None:
    """Those that lie before the row and the column of `ends`."""
    address, last = address_of(out, first), (0, 0)
    rows_left, cols_left = Int32(ends[0] - first[0]), Int32(ends[1] - first[1])
    for (down, across), index in sorted((step, i) for i, step in enumerate(steps)):
        address += (down - last[0]) * out.stride[0] + (across - last[1]) * out.stride[1]
        last = down, across
        store_if((rows_left > down) & (cols_left > across), address, values[index])


def lane_steps(layout: cute.TiledCopy, subtile: tuple[int, int]) -> dict[int, Step]:
    """For each bit of a lane's number, how far it moves that lane's values."""
    places = cute.make_identity_tensor(subtile)
    bits = (1 << shift for shift in range(WARP_THREADS.bit_length() - 1))
    return {bit: tuple(layout.get_slice(bit).partition_S(places)[0]) for bit in bits}


def store_runs(
    store: Store,
    partials: cute.Tensor,
    first: Origin,
    steps: Sequence[Step],
    lanes: dict[int, Step],
    values: cute.Tensor,
) -> None:
    """Reduce each aligned run along the store's axis: within a thread, and then across lanes.

    A run lies within a warp and within a subtile, so no tiling changes the order.
    """
    assert store.reduction is not None
    (combine, neutral), axis = REDUCTIONS[store.reduction], 0 if store.axis == "m" else 1
    left = Int32(partials.shape[axis] - first[axis])
    totals: dict[Step, Float32] = {}
    for step, index in sorted((step, i) for i, step in enumerate(steps)):
        value = where(left > step[axis], values[index], neutral)
        run = (step[0] // REDUCED_RUN, step[1]) if axis == 0 else (step[0], step[1] // REDUCED_RUN)
        totals[run] = combine(totals[run], value) if run in totals else value
    for bit in (bit for bit, step in lanes.items() if 0 < step[axis] < REDUCED_RUN):
        for run, total in totals.items():
            totals[run] = combine(total, Float32(cute.arch.shuffle_sync_bfly(total, bit)))

    # The lane that holds a run's first value stores its total.
    start, ends = list(first), list(partials.shape[:2])
    is_leader = first[axis] % REDUCED_RUN == 0
    start[axis] = first[axis] // REDUCED_RUN
    ends[axis] = Int32(is_leader) * cute.ceil_div(ends[axis], REDUCED_RUN)
    store_each(partials, (start[0], start[1], *first[2:]), ends, list(totals), [*totals.values()])
