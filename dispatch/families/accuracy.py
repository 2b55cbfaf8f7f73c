"""When a tensor core's own sums are too coarse for the result."""

import torch

from ..problem import Problem

# A tensor core truncates each addition, so its error grows with K and not with the root of K. Up to
# this K it is within float32's usual error, and a 16-bit result never shows it.
LONGEST_PLAIN_K = 2048
PROMOTED_RUN = 1024


def promotion_run(problem: Problem) -> int | None:
    """After how much K the sums must move to a properly rounded accumulator, if they must."""
    widens = problem.out.dtype == torch.float32 and problem.a.dtype != torch.float32
    return PROMOTED_RUN if widens and problem.k > LONGEST_PLAIN_K else None
