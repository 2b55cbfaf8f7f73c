"""The Triton tilings that suit each kind of GPU, and what each would cost."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from ...triton_kernels.config import Tiling
from .. import parts
from ..arch import Arch
from ..plan import Choice
from ..problem import SCALE_BLOCK, Problem
from ..workspace import PARTIAL_BYTES
from .accuracy import promotion_run

KIB = 1024

# Each menu starts with its largest tile. The second is the one of batch-invariant mode.
SMALL = Tiling(64, 128, 64, 4, 4), Tiling(64, 64, 64, 4, 4), Tiling(16, 64, 128, 4, 4)
LARGE_SMEM = Tiling(128, 256, 64, 8, 3), Tiling(128, 128, 64, 8, 3), *SMALL  # A100 and up
SMALL_SMEM = Tiling(128, 256, 32, 8, 3), Tiling(128, 128, 32, 8, 4), *SMALL  # 99 KiB
CONSERVATIVE = Tiling(128, 128, 32, 4, 2), Tiling(64, 64, 32, 4, 2), Tiling(16, 64, 64, 4, 2)
FLOAT32 = Tiling(128, 128, 32, 8, 3), Tiling(64, 64, 32, 4, 3), Tiling(16, 64, 32, 4, 3)
# A step holds three parts of each operand, and its six products hide the loads of the next.
IN_PARTS = (
    Tiling(128, 128, 32, 8, 3),
    Tiling(128, 64, 32, 8, 2),
    Tiling(64, 64, 32, 4, 2),
    Tiling(16, 64, 32, 4, 3),
)

LAUNCH_US = 2.5
SM_BYTES_PER_US = 70e3
HALF_RATE, TF32_RATE = 0.95, 0.45  # of the tensor cores' 16-bit rate
# Where the tensor cores read shared memory, rounding takes a detour through registers, and so
# does transposing.
ROUNDING_RATE, TRANSPOSING_RATE = 0.25, 0.08
# 8-bit values: as they are, with each step promoted, and as FP8 decoded to float16. An operand that
# does not run along K is gathered from shared memory byte by byte.
BYTE_RATE, PROMOTED_RATE, DECODED_RATE, GATHERED_RATE = 1.6, 1.2, 0.5, 0.2
# A smaller tile reads more shared memory for each product. This is the pace at 64 x 64, where that
# of 128 x 256 is 1. It is an estimate, which keeps a slightly fuller wave from outweighing size.
SMALL_TILE_PACE = 1.25


def tilings_for(problem: Problem, arch: Arch, batch_invariant: bool) -> tuple[Tiling, ...]:
    """One tiling for every M keeps one instruction, and so one rounding, for every M."""
    if problem.in_parts:
        # Triton 3.6 gives each of the six products its own TMEM, which the largest tile overflows.
        return _fitting(IN_PARTS[arch.has_tmem :], parts.PARTS * 2, arch)
    size = problem.b.dtype.itemsize
    menu = _menu(size, arch)
    if size == 1 and arch.has_tensor_core_code and not decodes(problem, arch):
        menu = _deepened(menu)
    tilings = _fitting(menu, size, arch)
    if batch_invariant:
        return tilings[1:2]
    # The largest tile leaves no registers for a second set of sums or of results.
    has_head = problem.ragged == "k" and problem.layout != "tn"
    fusion = problem.fusion
    is_doubled = run_on(problem, arch) or has_head or fusion.reduction or fusion.saves_slopes
    return tilings[1:] if is_doubled else tilings


def decodes(problem: Problem, arch: Arch) -> bool:
    """Whether the operands are FP8, on a GPU that multiplies them as float16."""
    return problem.is_fp8 and not arch.has_fp8


def run_on(problem: Problem, arch: Arch) -> int | None:
    """`promotion_run`, less what only the short FP8 accumulators of some GPUs need."""
    scales = problem.scales
    is_plain_fp8 = scales is not None and not scales.blocked and problem.is_fp8
    return None if is_plain_fp8 and (arch.has_tmem or not arch.has_fp8) else promotion_run(problem)


def depth(problem: Problem) -> int:
    """The K that the kernel walks. One step takes in every part."""
    return problem.k // parts.PARTS if problem.in_parts else problem.k


def _menu(element_bytes: int, arch: Arch) -> tuple[Tiling, ...]:
    if element_bytes == 4 or not arch.has_tensor_core_code:
        return FLOAT32
    if not arch.known:
        return CONSERVATIVE
    return LARGE_SMEM if arch.smem_bytes >= 160 * KIB else SMALL_SMEM


@functools.cache
def _deepened(menu: tuple[Tiling, ...]) -> tuple[Tiling, ...]:
    """For 8-bit values: steps of as many bytes, but within one block of the scales."""
    return tuple(replace(tiling, tile_k=min(2 * tiling.tile_k, SCALE_BLOCK)) for tiling in menu)


@functools.cache
def _fitting(menu: tuple[Tiling, ...], element_bytes: int, arch: Arch) -> tuple[Tiling, ...]:
    return tuple(tiling for tiling in menu if tiling.smem_bytes(element_bytes) <= arch.smem_bytes)


def estimator(problem: Problem, arch: Arch, vector_share: float) -> Callable[[Choice, int], float]:
    """From a choice and its tile count to microseconds.

    `vector_share` is the width of the narrower operand's loads, over 16 bytes.
    """
    k, sm_count, flops_per_us = depth(problem), arch.sm_count, _flops_per_us(problem, arch)
    size = problem.b.dtype.itemsize * (problem.k // k)
    # Narrow loads take more instructions, and below 4 bytes they cannot be asynchronous.
    elements_per_us = SM_BYTES_PER_US * vector_share / size
    memory_us = problem.traffic_bytes / arch.memory_bandwidth
    if problem.ragged == "k":
        k = -(-k // problem.batch_count)

    def estimate_us(choice: Choice, tiles: int) -> float:
        tiling, split, slices = choice.tiling, choice.split, choice.slices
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


def _flops_per_us(problem: Problem, arch: Arch) -> float:
    if problem.is_quantised:
        return arch.tensor_flops_per_sm * _byte_rate(problem, arch)
    if problem.b.dtype.itemsize == 2:
        products = len(parts.PRODUCTS) if problem.in_parts else 1
        return arch.tensor_flops_per_sm * HALF_RATE / products
    if not problem.tf32:
        return arch.fma_flops_per_sm
    if problem.rounded or not arch.multiplies_from_smem:
        return arch.tensor_flops_per_sm * TF32_RATE
    return arch.tensor_flops_per_sm * (TRANSPOSING_RATE if problem.b.row_major else ROUNDING_RATE)


def _byte_rate(problem: Problem, arch: Arch) -> float:
    if problem.layout != "nt":
        return GATHERED_RATE
    if decodes(problem, arch):
        return DECODED_RATE
    return PROMOTED_RATE if run_on(problem, arch) else BYTE_RATE


def _pace(tiling: Tiling) -> float:
    large, small = 1 / 128 + 1 / 256, 2 / 64
    reads = 1 / tiling.tile_m + 1 / tiling.tile_n
    return 1 + (SMALL_TILE_PACE - 1) * (reads - large) / (small - large)
