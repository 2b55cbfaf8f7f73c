"""A stable counting sort of a router's choices by expert, in one launch."""

import triton
import triton.language as tl

from ..runtime import loop


# fmt: off
@triton.jit
def sort_choices(
    choices: tl.tensor, offs: tl.tensor, experts: tl.tensor, slots: tl.tensor, tokens: tl.tensor,
    places: tl.tensor, length: int, share: int, top_k: int, count: int,
    BINS: tl.constexpr, COUNTED: tl.constexpr, PLACED: tl.constexpr,
) -> None:
    # fmt: on
    """Each program places a `share` of the choices. The other tensors are a `Routing`.

    It first counts all the choices by expert, so that none waits for another.
    """
    first, bins, lanes = tl.program_id(0) * share, tl.arange(0, BINS), tl.arange(0, PLACED)
    earlier = _counts(choices, 0, first, count, BINS, COUNTED)
    totals = earlier + _counts(choices, first, length, count, BINS, COUNTED)
    ends = tl.cumsum(totals, 0)
    if first == 0:
        tl.store(offs + bins, ends, bins < count)
    free = ends - totals + earlier
    for start in loop(first, tl.minimum(first + share, length), PLACED):
        slot = start + lanes
        expert, exists = _experts_of(choices, slot, length, count), slot < length
        is_ahead = (expert[:, None] == expert[None, :]) & (lanes[:, None] < lanes[None, :])
        row = tl.gather(free, expert, 0) + tl.sum(is_ahead.to(tl.int32), 0)
        tl.store(experts + row, expert, exists)
        tl.store(slots + row, slot, exists)
        tl.store(tokens + row, slot // top_k, exists)
        tl.store(places + slot, row, exists)
        free += tl.histogram(expert, BINS)


# fmt: off
@triton.jit
def _counts(
    choices: tl.tensor, first: int, end: int, count: int, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    counts = tl.zeros((BINS,), tl.int32)
    for start in loop(first, end, BLOCK):
        counts += tl.histogram(_experts_of(choices, start + tl.arange(0, BLOCK), end, count), BINS)
    return counts


@triton.jit
def _experts_of(choices: tl.tensor, slot: tl.tensor, length: int, count: int) -> tl.tensor:
    """A skipped choice gives `count`, and a place past the end the number after that."""
    chosen = tl.load(choices + slot, slot < length)
    expert = tl.where((chosen >= 0) & (chosen < count), chosen, count).to(tl.int32)
    return tl.where(slot < length, expert, count + 1)
