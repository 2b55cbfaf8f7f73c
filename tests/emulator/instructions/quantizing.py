"""What the kernels of `quantize` and of the layers use and no GEMM does."""

import numpy as np

from ..machine import lanes_of
from .moves import memory_of
from .table import decodes


def _reduce(slots, space, combine, place, source):
    address, read = slots.address(place), slots.reader(source, "s32")

    def run(warp, mask):
        addresses, values = address(warp.registers), read(warp.registers)
        for lane in lanes_of(mask):
            one = addresses[lane : lane + 1]
            memory = memory_of(warp, space, one)
            memory.write(one, 4, combine(memory.read(one, 4).view(np.int32), values[lane]))

    return run


@decodes(r"red.global.gpu.relaxed.max.s32")
def reduce_to_maximum(slots, place, source):
    return _reduce(slots, "global", np.maximum, place, source)


@decodes(r"atom.(?:relaxed.sys.)?shared.add.u32")
def count_in_histogram(slots, _target, place, source):
    return _reduce(slots, "shared", np.add, place, source)


@decodes(r"atom.global.gpu.relaxed.max.s32")
def atomic_maximum(slots, _target, place, source):
    """As Triton 3.6 spells it. The target keeps its garbage, since no kernel here reads it."""
    return reduce_to_maximum(slots, place, source)
