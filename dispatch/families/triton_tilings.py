"""The Triton tilings that suit each kind of GPU, and what each would cost."""

import functools
import math
from collections.abc import Callable

from ...triton_kernels.config import Tiling
from ..arch import Arch
from ..plan import Choice
from ..problem import Problem
from ..workspace import PARTIAL_BYTES
from .accuracy import promotion_run

KIB = 1024

# Each menu starts with its largest tile. The second is the one of batch-invariant mode.
SMALL = Tiling(64, 128, 64, 4, 4), Tiling(64, 64, 64, 4, 4), Tiling(16, 64, 128, 4, 4)
LARGE_SMEM = Tiling(128, 256, 64, 8, 3), Tiling(128, 128, 64, 8, 3), *SMALL  # A100 and up
SMALL_SMEM = Tiling(128, 256, 32, 8, 3), Tiling(128, 128, 32, 8, 4), *SMALL  # 99 KiB
CONSERVATIVE = Tiling(128, 128, 32, 4, 2), Tiling(64, 64, 32, 4, 2), Tiling(16, 64, 64, 4, 2)
FLOAT32 = Tiling(128, 128, 32, 8, 3), Tiling(64, 64, 32, 4, 3), Tiling(16, 64, 32, 4, 3)

LAUNCH_US = 2.5
SM_BYTES_PER_US = 70e3
# Of the 16-bit tensor-core rate.
RELATIVE_RATE = {"float16": 0.95, "bfloat16": 0.95, "tf32": 0.25, "float32": 0.055}
# A smaller tile reads more shared memory for each product. This is the pace at 64 x 64, where that
# of 128 x 256 is 1. It is an estimate, which keeps a slightly fuller wave from outweighing size.
SMALL_TILE_PACE = 1.25


def tilings_for(problem: Problem, arch: Arch, batch_invariant: bool) -> tuple[Tiling, ...]:
    """One tiling for every M keeps one instruction, and so one rounding, for every M."""
    tilings = _fitting(problem.a.dtype.itemsize, arch)
    if batch_invariant:
        return tilings[1:2]
    # The largest tile leaves no registers for a second accumulator.
    return tilings[1:] if promotion_run(problem) else tilings


@functools.cache
def _fitting(element_bytes: int, arch: Arch) -> tuple[Tiling, ...]:
    menu: tuple[Tiling, ...]
    if element_bytes == 4 or not arch.has_tensor_core_code:
        menu = FLOAT32
    elif not arch.known:
        menu = CONSERVATIVE
    else:
        menu = LARGE_SMEM if arch.smem_bytes >= 160 * KIB else SMALL_SMEM
    return tuple(tiling for tiling in menu if tiling.smem_bytes(element_bytes) <= arch.smem_bytes)


def estimator(problem: Problem, arch: Arch, vector_share: float) -> Callable[[Choice, int], float]:
    """From a choice and its tile count to microseconds.

    `vector_share` is the width of the narrower operand's loads, over 16 bytes.
    """
    k, size, sm_count = problem.k, problem.a.dtype.itemsize, arch.sm_count
    flops_per_us = arch.tensor_flops_per_sm * RELATIVE_RATE[problem.dtype]
    # Narrow loads take more instructions, and below 4 bytes they cannot be asynchronous.
    elements_per_us = SM_BYTES_PER_US * vector_share / size
    memory_us = problem.traffic_bytes / arch.memory_bandwidth

    def estimate_us(choice: Choice, tiles: int) -> float:
        tiling, _, split, slices = choice
        elements = tiling.tile_m * tiling.tile_n
        multiply = 2 * elements * tiling.tile_k / flops_per_us * _pace(tiling)
        load = (tiling.tile_m + tiling.tile_n) * tiling.tile_k / elements_per_us
        steps = -(-k // (tiling.tile_k * slices))
        tile_us = steps * (multiply**4 + load**4) ** 0.25 + elements * size / SM_BYTES_PER_US
        total = LAUNCH_US + math.hypot(-(-tiles * slices // sm_count) * tile_us, memory_us)
        if split is not None:
            partial_us = 2 * elements * PARTIAL_BYTES / SM_BYTES_PER_US
            total += LAUNCH_US + partial_us * (slices if split == "serial" else 1)
        return total

    return estimate_us


def _pace(tiling: Tiling) -> float:
    large, small = 1 / 128 + 1 / 256, 2 / 64
    reads = 1 / tiling.tile_m + 1 / tiling.tile_n
    return 1 + (SMALL_TILE_PACE - 1) * (reads - large) / (small - large)
