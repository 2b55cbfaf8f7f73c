"""From a scale to the factor of each element of its operand."""

import torch
from torch import Tensor

from ..dispatch.problem.formats import SCALE_BLOCK
from ..dispatch.problem.symbolic import surely


def spread(scale: Tensor, values: Tensor) -> Tensor:
    """Repeats each block's factor, so that the scale broadcasts to `values`."""
    for dim in (-2, -1) if scale.ndim >= 2 else ():
        count, size = scale.shape[dim], values.shape[dim]
        if surely(count == 1) or surely(count == size):
            continue
        if surely(count == (size + SCALE_BLOCK - 1) // SCALE_BLOCK):
            scale = scale.index_select(dim, torch.arange(size, device=scale.device) // SCALE_BLOCK)
        else:  # both depend on data. They are taken to be equal, and a graph asserts it as it runs
            scale = scale.expand(*scale.shape[:dim], size, *scale.shape[scale.ndim + dim + 1 :])
    return scale


def factors(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Of a and of b, for any scales that `scaled_mm` or `grouped_mm` has accepted."""
    cuts_k = offs if a.ndim == b.ndim == 2 else None
    scale_b = scale_b.mT if scale_b.ndim == b.ndim else scale_b
    return _by_rows(a, scale_a, cuts_k), _by_rows(b.mT, scale_b, cuts_k).mT


def group_ends(offs: Tensor, total: int) -> Tensor:
    """The offsets as the kernels read them: never decreasing, and inside the tensor."""
    return offs.clamp(0, total).cummax(0).values


def dequantize(values: Tensor, factors: Tensor) -> Tensor:
    return values.float() * factors


def _by_rows(values: Tensor, scale: Tensor, cuts_k: Tensor | None) -> Tensor:
    """For an operand whose last dimension is K."""
    if surely(scale.numel() == 1):
        return scale.reshape(1, 1)
    if scale.ndim == values.ndim:
        return spread(scale, values)
    if cuts_k is None:  # one for each row, or for each matrix of a stack
        return scale.reshape(*scale.shape, *[1] * (values.ndim - scale.ndim))
    # Each group has its own factor for every row. Columns past the last end are never read.
    (rows, k), groups = values.shape, cuts_k.shape[0]
    columns = torch.arange(k, device=scale.device, dtype=cuts_k.dtype)
    group = torch.searchsorted(group_ends(cuts_k, k), columns, right=True).clamp(max=groups - 1)
    return scale.reshape(groups, rows).mT.index_select(1, group) if groups else scale.new_ones(1, 1)
