"""A kernel that does nothing but read: every block of a vector is summed, apart from the others."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192  # eight 16-byte loads in flight for each thread
WARPS = 8


@triton.jit  # type: ignore[untyped-decorator]
def _sum_blocks(values: tl.tensor, sums: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(values + offsets, offsets < count, other=0.0)))


def block_sums(values: Tensor) -> Tensor:
    sums = torch.empty(triton.cdiv(len(values), BLOCK), dtype=values.dtype, device=values.device)
    _sum_blocks[(len(sums),)](values, sums, len(values), BLOCK, num_warps=WARPS)
    return sums
