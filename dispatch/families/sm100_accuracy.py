"""When Blackwell's tensor cores need promotion. They sum FP8 as finely as they do 16-bit values."""

import torch

from ..problem import Problem
from .accuracy import promotion_run


def tcgen05_run(problem: Problem) -> int | None:
    """`promotion_run` for tcgen05."""
    if problem.scales is None:
        return promotion_run(problem)
    if problem.scales.fast_accum:
        return None
    a, b = (operand._replace(dtype=torch.bfloat16) for operand in (problem.a, problem.b))
    return promotion_run(problem._replace(a=a, b=b, scales=None))
