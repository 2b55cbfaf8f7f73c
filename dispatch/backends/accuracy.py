"""When a tensor core's own sums are too coarse for the result."""

import functools
import math

import torch

from ..problem import Problem, bf16x3
from ..problem.formats import SCALE_BLOCK

# A tensor core truncates each addition, so its error grows with K and not with the root of K. Up to
# this K it is within float32's usual error.
LONGEST_PLAIN_K = 2048
# A coarser result hides it for longer. Sums of one sign lose about 6e-9 for each unit of K, which
# reaches the result's own rounding error at this K, times the spacing of its values at 1.
K_PER_EPS = 2**25
TF32_EPS = 2**-10
PROMOTED_RUN = 1024
FLOAT32_RUN = 256  # where the error must be as small as that of float32's own sums
FP8_RUN = SCALE_BLOCK  # the FP8 tensor cores of Ada and Hopper keep only about 14 bits of a sum
LONGEST_INT8_K = 2**17 - 1  # more products of -128 and -128 overflow int32
INT8_RUN = 2**16


def promotion_run(problem: Problem) -> int | None:
    """After how much K the sums must move to a properly rounded accumulator, if they must."""
    if problem.whole is not None:
        return bf16x3.PARTS * bf16x3.BLOCK if problem.is_bf16x3 else FLOAT32_RUN
    if problem.is_quantised and not problem.is_microscaled:
        if problem.a.scales is None:  # the result is int32 too
            return None
        if not problem.is_fp8:
            return INT8_RUN if problem.k > LONGEST_INT8_K else None
        return None if problem.fast_accum else FP8_RUN
    return _float_run(problem)


def _float_run(problem: Problem) -> int | None:
    return PROMOTED_RUN if problem.k > _longest_plain_k(problem) else None


def _longest_plain_k(problem: Problem) -> float:
    if problem.tf32:
        coarseness = TF32_EPS / 2  # twice as many instructions truncate
    elif problem.b.format.kind == "single":
        return math.inf  # FMA rounds to nearest
    elif (finest := problem.epilogue.finest) == torch.float32:
        return LONGEST_PLAIN_K
    else:
        coarseness = _eps(finest)
    # K is the groups' total, and torch's grouped kernels neither split nor promote.
    return math.inf if problem.ragged else K_PER_EPS * coarseness


@functools.cache
def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def tcgen05_run(problem: Problem) -> int | None:
    """The same for Blackwell's tensor cores, which sum FP8 as finely as they do 16-bit values."""
    if not problem.is_fp8 or problem.block_scales:
        return promotion_run(problem)
    return None if problem.fast_accum else _float_run(problem)
