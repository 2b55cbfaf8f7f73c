"""A stable counting sort of a router's choices by expert, in one launch."""

import triton
import triton.language as tl

from ..runtime import loop


# fmt: off
@triton.jit
def sort_choices(
    choices: tl.tensor, offs: tl.tensor, experts: tl.tensor, slots: tl.tensor, tokens: tl.tensor,
    places: tl.tensor, length: int, top_k: int, count: int, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    """One program for each expert, and a last for the skipped choices. The rest are a `Routing`.

    Each reads all the choices twice, so none waits for another.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in loop(0, length, BLOCK):
        earlier += _experts_of(choices, start + lanes, length, count) < expert
    first = tl.sum(earlier)
    for start in loop(0, length, BLOCK):
        slot = start + lanes
        is_mine = _experts_of(choices, slot, length, count) == expert
        row = first + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(experts + row, expert, is_mine)
        tl.store(slots + row, slot, is_mine)
        tl.store(tokens + row, slot // top_k, is_mine)
        tl.store(places + slot, row, is_mine)
        first += tl.sum(is_mine.to(tl.int32))
    tl.store(offs + expert, first, expert < count)


@triton.jit
def _experts_of(choices: tl.tensor, slot: tl.tensor, length: int, count: int) -> tl.tensor:
    """A skipped choice gives `count`, and a place past the end a number that no program has."""
    chosen = tl.load(choices + slot, slot < length)
    expert = tl.where((chosen >= 0) & (chosen < count), chosen, count).to(tl.int32)
    return tl.where(slot < length, expert, count + 1)
