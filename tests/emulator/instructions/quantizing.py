"""What the kernels of `quantize` use and no GEMM does."""

import numpy as np

from ..machine import lanes_of
from .moves import memory_of
from .table import decodes


@decodes(r"red.global.gpu.relaxed.max.s32")
def reduce_to_maximum(slots, place, source):
    address, read = slots.address(place), slots.reader(source, "s32")

    def run(warp, mask):
        addresses, values = address(warp.registers), read(warp.registers)
        for lane in lanes_of(mask):
            one = addresses[lane : lane + 1]
            memory = memory_of(warp, "global", one)
            memory.write(one, 4, np.maximum(memory.read(one, 4).view(np.int32), values[lane]))

    return run


@decodes(r"atom.global.gpu.relaxed.max.s32")
def atomic_maximum(slots, _target, place, source):
    """As Triton 3.6 spells it. The target keeps its garbage, since no kernel here reads it."""
    return reduce_to_maximum(slots, place, source)
