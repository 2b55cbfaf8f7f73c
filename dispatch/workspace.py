"""Scratch memory for split-K. This is the one place that sizes and initialises it."""

from typing import NamedTuple

import torch

from .problem import round_up

WORKSPACE_LIMIT = 64 * 2**20
FLAG_BYTES = 4
PARTIAL_BYTES = 4


class Workspace(NamedTuple):
    """Flags, which must start at zero, then float32 partial sums, which are written before read."""

    flags: int = 0
    partials: int = 0

    @property
    def flag_bytes(self) -> int:
        return round_up(self.flags * FLAG_BYTES, 128)

    @property
    def bytes(self) -> int:
        return self.flag_bytes + self.partials * PARTIAL_BYTES

    @property
    def fits(self) -> bool:
        return self.bytes <= WORKSPACE_LIMIT

    def allocate(self, device: torch.device) -> torch.Tensor:
        """A buffer for one call. torch's allocator ties it to the current stream."""
        buffer = torch.empty(self.bytes, dtype=torch.uint8, device=device)
        if self.flags:
            buffer[: self.flag_bytes].zero_()
        return buffer
