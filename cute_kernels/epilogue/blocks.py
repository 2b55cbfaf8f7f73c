"""The scales of FP8 results. A subtile is one block wide, and each of its rows lies in one warp."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from ..fragments import Origin, Step
from ..spec import SCALE_BLOCK
from .direct import store_each
from .primitives import PRIMITIVES


def row_peaks(
    steps: Sequence[Step], lanes: dict[int, Step], values: Sequence[Float32]
) -> list[Float32]:
    """For each of a thread's values, the largest magnitude in its row of the subtile."""
    larger, peaks = PRIMITIVES["maximum"], dict[int, Float32]()
    for (down, _), value in zip(steps, map(PRIMITIVES["abs"], values), strict=True):
        peaks[down] = larger(peaks[down], value) if down in peaks else value
    for bit in (bit for bit, (_, across) in lanes.items() if across):
        for down, peak in peaks.items():
            peaks[down] = larger(peak, Float32(cute.arch.shuffle_sync_bfly(peak, bit)))
    return [peaks[down] for down, _ in steps]


def store_scales(
    out: cute.Tensor,
    first: Origin,
    ends: Sequence[Int32],
    steps: Sequence[Step],
    values: cute.Tensor,
) -> None:
    """The lane that holds a row's first value stores its scale. `out` has a column per block."""
    scales = {step: values[index] for index, step in enumerate(steps) if step[1] == 0}
    blocks = Int32(first[1] % SCALE_BLOCK == 0) * (ends[1] // SCALE_BLOCK)
    start = first[0], first[1] // SCALE_BLOCK, first[2], first[3]
    store_each(out, start, (ends[0], blocks), list(scales), list(scales.values()))
