"""Moving tokens to their experts' rows and back, with no atomics and no wait for the host.

A **row** is one token at one of its experts. Rows are sorted by expert, and skipped ones come last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.runtime.steps import launch
from ..ops.eager import is_eager
from ..ops.rows import Gather, Sum
from ..quant.memory import empty_beside

COUNTED, PLACED, WARPS = 4096, 128, 16  # the choices at a time, in each of the kernel's two steps
MOST_PROGRAMS = 128  # each of which reads all the choices
# Beyond these, torch's dozen kernels take the GPU less time.
MOST_CHOICES, MOST_EXPERTS = 2**17, 1022


class Routing(NamedTuple):
    offs: Tensor  # where each expert's rows end
    experts: Tensor  # each row's, or the number of experts if it is skipped
    slots: Tensor  # each row's place in the flattened `expert_index`
    tokens: Tensor  # each row's
    places: Tensor  # each token's rows, in the shape of `expert_index`


def route(expert_index: Tensor, count: int) -> Routing:
    """An expert number outside [0, count) is skipped."""
    is_direct = is_eager(expert_index) and 0 < expert_index.numel() <= MOST_CHOICES
    found = _by_kernel(expert_index, count) if is_direct and count <= MOST_EXPERTS else None
    return found or _by_torch(expert_index, count)


def _by_kernel(expert_index: Tensor, count: int) -> Routing | None:
    choices, shape, length = expert_index.contiguous(), expert_index.shape, expert_index.numel()
    empty = empty_beside(choices)
    of_rows = [empty((length,), (1,), torch.int64) for _ in range(3)]
    places = empty(tuple(shape), (shape[1], 1), torch.int64)
    routing = Routing._make((empty((count,), (1,), torch.int32), *of_rows, places))
    share = -(-length // (MOST_PROGRAMS * PLACED)) * PLACED
    is_done = launch(
        "steps.routing:sort_choices",
        -(-length // share),
        WARPS,
        (choices, *routing),
        (),
        (length, share, shape[1], count),
        BINS=max(1 << (count + 1).bit_length(), 64),
        COUNTED=COUNTED,
        PLACED=PLACED,
    )
    return routing if is_done else None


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
