"""Scratch memory for split-K. This is the one place that sizes and initialises it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from . import Problem, round_up

WORKSPACE_LIMIT = 64 * 2**20
FLAG_BYTES = 4
PARTIAL_BYTES = 4


def row_sums_of(problem: Problem, slices: int) -> int:
    """How many a workspace holds. Without a split they go straight to the caller."""
    return problem.row_sum_count * slices if slices > 1 else 0


class Workspace(NamedTuple):
    """Flags, which must start at zero, then float32 partial sums, which are written before read."""

    flags: int = 0
    partials: int = 0
    row_sums: int = 0  # each slice's own, after the partial sums

    @property
    def flag_bytes(self) -> int:
        return round_up(self.flags * FLAG_BYTES, 128)

    @property
    def bytes(self) -> int:
        return self.flag_bytes + (self.partials + self.row_sums) * PARTIAL_BYTES

    @property
    def fits(self) -> bool:
        return self.bytes <= WORKSPACE_LIMIT

    def row_sums_in(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.bytes - self.row_sums * PARTIAL_BYTES :].view(torch.float32)

    def allocator(self, empty_strided: Callable[..., torch.Tensor]) -> Callable[[], torch.Tensor]:
        """It makes a buffer for one call. torch's allocator ties that to the current stream."""
        allocate = functools.partial(empty_strided, (self.bytes,), (1,), torch.uint8)
        flag_bytes = self.flag_bytes

        def allocate_and_zero() -> torch.Tensor:
            buffer = allocate()
            buffer[:flag_bytes].zero_()
            return buffer

        return allocate_and_zero if self.flags else allocate
