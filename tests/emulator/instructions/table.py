"""From an opcode to its decoder, which returns the function that runs the instruction.

A decoder's pattern spells out every modifier that it honours, so that any other is an error.
"""

import functools
import re
from collections.abc import Callable

from ..errors import UnmodelledError
from ..machine import Delay, Mask, Wait, Warp
from ..operands import Slots
from ..parser import Instruction

Run = Callable[[Warp, Mask], Wait | Delay | None]

_DECODERS: list[tuple[re.Pattern, Callable[..., Run]]] = []


def decodes(pattern: str):
    """Registers `decoder(slots, *operands, **groups)`. A dot in the pattern is only a dot."""

    def register(decoder):
        _DECODERS.append((re.compile(pattern.replace(".", r"\.")), decoder))
        return decoder

    return register


def decode(instruction: Instruction, slots: Slots) -> Run:
    if (decoder := _decoder_of(instruction.opcode)) is None:
        raise UnmodelledError(f"unknown instruction: {instruction.text}")
    return decoder(slots, *instruction.operands)


def is_collective(instruction: Instruction) -> bool:
    """Whether the lanes of a warp must run it together."""
    words = instruction.words
    return words[0] in ("bar", "barrier") or "sync" in words


@functools.cache
def _decoder_of(opcode: str) -> Callable[..., Run] | None:
    for pattern, decoder in _DECODERS:
        if match := pattern.fullmatch(opcode):
            return functools.partial(decoder, **match.groupdict())
    return None


@decodes(r"(fence|membar|prefetch|cp.async.bulk.prefetch|griddepcontrol|setmaxnreg).\S+")
@decodes(r"wgmma.fence.sync.aligned|bar.warp.sync|nanosleep.u32")
@decodes(r"tcgen05.fence::(before|after)_thread_sync")
def no_effect(slots, *operands):
    """Memory order, caches, time and the register budget are not modelled."""
    return lambda warp, mask: None
