"""`mma.sync`, which one warp computes from its own registers."""

import numpy as np

from ..formats import DTYPES, LANES
from ..matrices import FORMATS
from .table import decodes

FORMAT = "|".join(FORMATS)


def rows_of(registers: list[np.ndarray], count: int, format: str) -> np.ndarray:
    """(row, K). Each register holds 8 rows of 4 words, and they go down before they go along."""
    words = np.array(registers).view(np.uint32).reshape(-1, count // 8, 8, 4)
    rows = np.ascontiguousarray(words.transpose(1, 2, 0, 3)).reshape(count, -1)
    return FORMATS[format].decode(rows.view(np.uint8))


@decodes(
    r"mma.sync.aligned.m16n8k\d+.row.col(.satfinite)?.(?P<kind>f32|s32)"
    rf".(?P<a_format>{FORMAT}).(?P<b_format>{FORMAT}).(?P=kind)"
)
def multiply(slots, targets, *sources, kind, a_format, b_format):
    results, *operands = ([slots(name) for name in names] for names in (targets, *sources))

    def run(warp, mask):
        a, b, c = ([warp.registers[slot] for slot in numbers] for numbers in operands)
        product = rows_of(a, 16, a_format) @ rows_of(b, 8, b_format).T
        # Register 2 h + i of lane 4 r + q is row 8 h + r, column 2 q + i.
        fragments = product.reshape(2, 8, 4, 2).transpose(0, 3, 1, 2).reshape(-1, LANES)
        sums = np.array(c).view(DTYPES[kind]) + fragments
        for slot, values in zip(results, sums.view(np.uint32), strict=True):
            warp.set(slot, values, mask)

    return run
