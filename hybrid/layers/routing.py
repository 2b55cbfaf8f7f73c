"""Moving tokens to their experts' rows and back, with no atomics and no wait for the host.

A **row** is one token at one of its experts. Rows are sorted by expert, and skipped ones come last.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.problem.formats import FLOAT_TYPES
from ..dispatch.runtime.steps import launch
from ..ops.eager import is_eager

BLOCK = 1024  # columns to a program, one vector to a thread
MOST_UNROLLED = 32  # experts to a token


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
    """Each row's token. This copy is all that a product that gathers its own rows would save."""
    return Gather.apply(x, routing.tokens, routing.places)  # type: ignore[no-any-return]


def sum_rows(rows: Tensor, routing: Routing) -> Tensor:
    """Each token's sum over its rows."""
    return Sum.apply(rows, routing.tokens, routing.places)  # type: ignore[no-any-return]


class Gather(torch.autograd.Function):
    """It and `Sum` are each other's derivatives. Torch's own derivative would add with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Sum.apply(grad, *ctx.saved_tensors), None, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        (count, top_k), width = places.shape, rows.shape[1]
        if is_eager(rows, places) and rows.dtype in FLOAT_TYPES and top_k <= MOST_UNROLLED:
            tensors = rows.contiguous(), places, rows.new_empty(count, width)
            programs, constants = count * -(-width // BLOCK), {"COUNT": top_k, "BLOCK": BLOCK}
            if launch("steps.rows:sum_rows", programs, 4, tensors, (width,), (), **constants):
                return tensors[2]
        return rows[places].sum(1, dtype=rows.dtype)  # which adds in float32, and Inductor fuses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Gather.apply(grad, *ctx.saved_tensors), None, None
