"""Moving tokens to their experts' rows and back, with no atomics and no wait for the host.

A **row** is one token at one of its experts. Rows are sorted by expert, and skipped ones come last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.runtime.steps import launch
from ..ops.eager import is_eager
from ..ops.rows import Gather, Sum

BLOCK, WARPS = 4096, 16
MOST_READS = 2**21  # experts times choices. Beyond it, torch's dozen kernels take the GPU less time


class Routing(NamedTuple):
    offs: Tensor  # where each expert's rows end
    experts: Tensor  # each row's, or the number of experts if it is skipped
    slots: Tensor  # each row's place in the flattened `expert_index`
    tokens: Tensor  # each row's
    places: Tensor  # each token's rows, in the shape of `expert_index`


def route(expert_index: Tensor, count: int) -> Routing:
    """An expert number outside [0, count) is skipped."""
    is_direct = is_eager(expert_index) and 0 < expert_index.numel() * count <= MOST_READS
    return (is_direct and _by_kernel(expert_index, count)) or _by_torch(expert_index, count)


def _by_kernel(expert_index: Tensor, count: int) -> Routing | None:
    choices, shape, length = expert_index.contiguous(), expert_index.shape, expert_index.numel()
    of_rows = (choices.new_empty(size, dtype=torch.int64) for size in (*[(length,)] * 3, shape))
    routing = Routing(choices.new_empty(count, dtype=torch.int32), *of_rows)
    tensors, numbers = (choices, *routing), (length, shape[1], count)
    step = "steps.routing:sort_choices"
    return routing if launch(step, count + 1, WARPS, tensors, (), numbers, BLOCK=BLOCK) else None


def _by_torch(expert_index: Tensor, count: int) -> Routing:
    flat = expert_index.reshape(-1)
    # A radix sort makes a pass for each byte of its keys.
    narrow = torch.uint8 if count < 2**8 else torch.int16 if count < 2**15 else torch.int32
    experts, slots = (flat.clamp(-1, count) % (count + 1)).to(narrow).sort(stable=True)
    numbers = torch.arange(count, dtype=narrow, device=flat.device)
    offs = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    rows = torch.arange(flat.shape[0], device=flat.device)
    places = torch.empty_like(rows).scatter_(0, slots, rows).view(expert_index.shape)
    return Routing(offs, experts, slots, slots // max(expert_index.shape[1], 1), places)


def gather_rows(x: Tensor, routing: Routing) -> Tensor:
    """A copy of each row's token."""
    return Gather.apply(x, routing.tokens, routing.places)  # type: ignore[no-any-return]


def sum_rows(rows: Tensor, routing: Routing) -> Tensor:
    """Each token's sum over its rows."""
    return Sum.apply(rows, routing.tokens, routing.places)  # type: ignore[no-any-return]
