"""Random operands of MXFP8, MXFP4 and NVFP4. An operand `x` is seen with K last."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...dispatch.planning.op_names import SWIZZLED
from ...dispatch.planning.shape import Shape
from ...dispatch.problem.microscaling import TILE_BLOCKS, TILE_LINES, swizzled_shape
from ...ops.scales import TwoLevelScale
from ...quant.microscaled import quantize_microscaled


def empty_scale(shape: Shape, x: Tensor, is_b: bool) -> Tensor | TwoLevelScale:
    own, scaling = shape.microscaled, shape.work.scaling
    assert own is not None
    assert own.scale_block is not None
    assert scaling is not None
    size = *x.shape[:-1], -(-shape.k // own.scale_block)
    if scaling.a == SWIZZLED:
        blocks = x.new_empty(swizzled_shape(*size), dtype=own.scale_dtype).view(-1)
    else:
        blocks = x.new_empty(size, dtype=own.scale_dtype)
        blocks = blocks.mT if is_b else blocks
    outer = x.new_empty(x.shape[:-2], dtype=torch.float32)
    return TwoLevelScale(blocks, outer) if scaling.has_outer else blocks


def fill(shape: Shape, x: Tensor, scale: Any, is_b: bool) -> None:
    """With normal values."""
    assert shape.microscaled is not None
    name, dense = shape.microscaled.name[:5], torch.randn(*x.shape[:-1], shape.k, device=x.device)
    values, found = quantize_microscaled(dense, name, x.dtype)
    blocks, outer = found if isinstance(found, TwoLevelScale) else (found, dense.new_ones(()))
    if isinstance(scale, TwoLevelScale):
        scale.tensor.copy_(outer)
        scale = scale.blocks
    else:
        blocks = (blocks.float() * outer[..., None, None]).to(blocks.dtype)
    codes = blocks.view(torch.uint8)
    x.view(torch.uint8).copy_(values.view(torch.uint8))
    scale.view(torch.uint8).copy_(
        _swizzled(codes) if scale.ndim == 1 else codes.mT if is_b else codes
    )


def _swizzled(codes: Tensor) -> Tensor:
    lines, blocks = codes.shape
    whole = pad(codes, (0, -blocks % TILE_BLOCKS, 0, -lines % TILE_LINES))
    tiles = whole.view(len(whole) // TILE_LINES, TILE_LINES // 32, 32, -1, TILE_BLOCKS)
    return tiles.transpose(1, 3).flatten()
