"""Moving tokens to their experts' rows and back, with no atomics and no wait for the host.

A **row** is one token at one of its experts. Rows are sorted by expert, and skipped ones come last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.rows import Gather, Sum


class Routing(NamedTuple):
    offs: Tensor  # where each expert's rows end
    experts: Tensor  # each row's, or the number of experts if it is skipped
    slots: Tensor  # each row's place in the flattened `expert_index`
    tokens: Tensor  # each row's
    places: Tensor  # each token's rows, in the shape of `expert_index`


def route(expert_index: Tensor, count: int) -> Routing:
    """An expert number outside [0, count) is skipped."""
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
