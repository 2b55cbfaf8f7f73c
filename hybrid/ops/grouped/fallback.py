"""A grouped product in torch's operators, for calls that no kernel takes."""

from itertools import pairwise

import torch
from torch import Tensor


def grouped_shape(a: Tensor, b: Tensor, offs: Tensor | None) -> tuple[int, ...]:
    """Also for symbolic sizes. The dispatcher checks them when the call runs."""
    if a.ndim not in (2, 3) or b.ndim not in (2, 3):
        raise RuntimeError(f"a and b must have 2 or 3 dimensions, not {a.ndim} and {b.ndim}")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError("offs must be None exactly when a and b both have 3 dimensions")
    groups = (a if offs is None else offs).shape[:1] if a.ndim == b.ndim else ()
    return *groups, a.shape[-2], b.shape[-1]


def group_ends(offs: Tensor, total: int) -> Tensor:
    """The offsets as the kernels read them: never decreasing, and inside the tensor."""
    return offs.clamp(0, total).cummax(0).values


def product(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    """One product for each group, which needs the offsets on the host."""
    if offs is None:
        return torch.bmm(a, b).contiguous()
    out = a.new_zeros(grouped_shape(a, b, offs))
    if a.is_meta:
        return out
    total = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1]
    for group, (start, end) in enumerate(pairwise([0, *group_ends(offs, total).tolist()])):
        if b.ndim == 3:
            out[start:end] = a[start:end] @ b[group]
        elif a.ndim == 3:
            out[:, start:end] = a[group] @ b[:, start:end]
        else:
            out[group] = a[:, start:end] @ b[start:end]
    return out
