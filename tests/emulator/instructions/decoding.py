"""What the kernels that decode 4-bit and 8-bit codes use, and no other does."""

import numpy as np
import torch

from ..formats import byte_values
from .arithmetic import lanewise
from .table import decodes


@decodes(r"add.[su]16x2")
def add_halves(slots, target, *sources):
    def function(first, second):
        return first.view(np.uint16) + second.view(np.uint16)

    return lanewise(slots, function, target, sources, ["b32", "b32"])


@decodes(r"lop3.b32")
def three_input_logic(slots, target, first, second, third, table):
    """Bit `4 a + 2 b + c` of the table is the result for the bits a, b and c."""
    rows = [row for row in range(8) if int(table, 0) >> row & 1]

    def function(a, b, c):
        result = np.zeros_like(a)
        for row in rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return lanewise(slots, function, target, (first, second, third), ["b32"] * 3)


@decodes(r"cvt.rn.f16x2.e4m3x2")
def from_e4m3(slots, target, source):
    values = byte_values(torch.float8_e4m3fn).astype(np.float16)
    return lanewise(slots, lambda pairs: values[pairs.view(np.uint8)], target, [source], ["b16"])
