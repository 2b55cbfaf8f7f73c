"""From an operand's scales to the values that it stands for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.problem.formats import E2M1_PAIR, MICROSCALED, SCALE_BLOCK
from ..dispatch.problem.microscaling import TILE_BLOCKS, TILE_LINES, are_microscales, swizzled_shape
from ..dispatch.problem.symbolic import surely


class TwoLevelScale(NamedTuple):
    """NVFP4's: a scale for each block, and a float32 one for the tensor over those."""

    blocks: Tensor
    tensor: Tensor

    @property
    def mT(self) -> "TwoLevelScale":
        return TwoLevelScale(self.blocks.mT, self.tensor)

    @property
    def T(self) -> "TwoLevelScale":
        return TwoLevelScale(self.blocks.T, self.tensor)


Scale = Tensor | Sequence[Tensor]
_PAIRS = tuple, list


def by_levels(scale_a: Any, scale_b: Any) -> tuple[Any, ...]:
    """The scales in the order of a call's tensors."""
    if not (isinstance(scale_a, _PAIRS) or isinstance(scale_b, _PAIRS)):
        return scale_a, scale_b
    are_pairs = isinstance(scale_a, _PAIRS) and isinstance(scale_b, _PAIRS)
    if not (are_pairs and len(scale_a) == len(scale_b) == 2):
        raise TypeError(
            "scale_a and scale_b must each be a Tensor, or each be a pair of the blocks' scales "
            "and the tensor's"
        )
    return scale_a[0], scale_b[0], scale_a[1], scale_b[1]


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


def dequantize(
    a: Tensor, b: Tensor, scales: Sequence[Tensor], offs: Tensor | None, side: int
) -> Tensor:
    """In float32, `a` for side 0 and `b` for 1, with any scales that a product has accepted."""
    values, (scale, *outer) = (a, b)[side], scales[side::2]
    if side:
        values, scale = values.mT, scale.mT if scale.ndim == values.ndim else scale
    if are_microscales(scales):
        wide = _widened(values) * _by_blocks(values, scale)
        wide = wide * _by_rows(values, outer[0], None) if outer else wide
    else:
        wide = values.float() * _by_rows(values, scale, offs if a.ndim == b.ndim == 2 else None)
    return wide.mT if side else wide


def group_ends(offs: Tensor, total: int) -> Tensor:
    """The offsets as the kernels read them: never decreasing, and inside the tensor."""
    return offs.clamp(0, total).cummax(0).values


def decode_e2m1(codes: Tensor) -> Tensor:
    """To float32. Under float16's fields, the bits are worth 2^-14 of their value."""
    bits = codes.to(torch.int16)
    return ((bits & 7) << 9 | (bits & 8) << 12).view(torch.float16).float() * 2.0**14


def _widened(values: Tensor) -> Tensor:
    if values.dtype != E2M1_PAIR:
        return values.float()
    pairs = values.view(torch.uint8)
    return decode_e2m1(torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2))


def _by_blocks(values: Tensor, scale: Tensor) -> Tensor:
    """For an operand whose last dimension is K, and its 8-bit scales."""
    own = MICROSCALED[values.dtype, scale.dtype]
    lines, k, block = values.shape[-2], values.shape[-1] * own.packing, own.scale_block
    assert block is not None
    wide = scale.float()
    if scale.ndim == 1:
        rows, cols = swizzled_shape(lines, (k + block - 1) // block)
        tiles = cols // (TILE_LINES * TILE_BLOCKS)
        wide = wide.view(rows, tiles, 32, TILE_LINES // 32, TILE_BLOCKS).transpose(1, 3)
        wide = wide.reshape(rows * TILE_LINES, tiles * TILE_BLOCKS)[:lines]
    return wide.index_select(-1, torch.arange(k, device=scale.device) // block)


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
