"""Quantising to MXFP8, MXFP4 and NVFP4, whose blocks run along the last dimension."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dispatch.problem.formats import E2M1_PAIR, E4M3, E5M2, E8M0, FORMATS, Format, dtype_name
from ..dispatch.problem.options import current_options
from ..dispatch.problem.symbolic import surely
from ..dispatch.runtime.steps import arch_for, launch
from ..ops.eager import is_eager, is_transforming
from ..ops.scales import TwoLevelScale
from ..ops.straight_through import link_scale_op

MICROSCALINGS = "mxfp8", "mxfp4", "nvfp4"
LARGEST = {E4M3: 448.0, E5M2: 57344.0, E2M1_PAIR: 6.0}
FRACTION_BITS = 23  # of float32, whose exponent is all that e8m0 has
E8M0_NAN = 255
LEAST_E4M3 = 2.0**-9
KERNEL = "quantize.microscaled:quantize_blocks"
TILE_ROWS, TILE_COLS = 16, 256  # which give a thread 32 values. They were not fitted on a GPU

Quantized = tuple[Tensor, Tensor, Tensor | None]  # values, the blocks' scales, the matrices'


def quantize_microscaled(
    x: Tensor, scaling: str, dtype: torch.dtype = E4M3
) -> tuple[Tensor, Tensor | TwoLevelScale]:
    """`quantize` for one of `MICROSCALINGS`. `dtype` chooses between the two kinds of MXFP8."""
    own = _format(scaling, dtype)
    if surely(x.shape[-1] % own.packing != 0):
        raise RuntimeError(
            f"{scaling} holds two values in a byte, so x must end in an even size, "
            f"not {x.shape[-1]}"
        )
    # A tracer sees torch's operators, which Inductor fuses with whatever made `x`.
    found = _by_kernel(x.detach(), own) if is_eager(x) else None
    values, scale, outer = found or by_torch(x.detach(), own)
    if (x.requires_grad and torch.is_grad_enabled()) or is_transforming():
        scale = link_scale_op(x, values, scale)
    return values, scale if outer is None else TwoLevelScale(scale, outer)


def by_torch(x: Tensor, own: Format) -> Quantized:
    """The same bits as the kernel gives, in several passes."""
    ratios, scale, outer = in_blocks(x, own)
    if own.dtype != E2M1_PAIR:
        return ratios.to(own.dtype).contiguous(), scale, outer
    codes = encode_e2m1(ratios)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(E2M1_PAIR), scale, outer


def _by_kernel(x: Tensor, own: Format) -> Quantized | None:
    if not x.numel() or arch_for(x.device, current_options()) is None:
        return None
    (*stack, n), block, largest = x.shape, own.scale_block, LARGEST[own.dtype]
    assert block is not None
    rows, outer = x.reshape(-1, n), None
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    if own.scale_dtype == E4M3:
        peaks = torch.linalg.vector_norm(x, math.inf, (-2, -1)).float()
        outer = _tensor_scale(peaks / largest).contiguous()
    values = x.new_empty(*stack, n // own.packing, dtype=own.dtype)
    scale = x.new_empty(*stack, -(-n // block), dtype=own.scale_dtype)
    programs = -(-len(rows) // TILE_ROWS) * -(-n // TILE_COLS)
    tensors = rows, outer, values.view(torch.uint8), scale.view(torch.uint8)
    pitches = n, rows.stride(0), values.shape[-1], scale.shape[-1]
    constants: dict[str, Any] = {"ROWS": TILE_ROWS, "COLS": TILE_COLS, "BLOCK": block}
    constants |= {"FORMAT": dtype_name(own.dtype), "LARGEST": largest, "BY_RECIPROCAL": x.is_cuda}
    is_done = launch(KERNEL, programs, 4, tensors, pitches, (len(rows), stack[-1]), **constants)
    return (values, scale, outer) if is_done else None


def in_blocks(
    x: Tensor, own: Format, least_power: float = torch.finfo(torch.float32).tiny
) -> Quantized:
    """The float32 values that are left to round, the blocks' scales, and any matrix's scale."""
    size, block, largest = x.shape[-1], own.scale_block, LARGEST[own.dtype]
    assert block is not None
    count = (size + block - 1) // block
    blocks = torch.unflatten(pad(x, (0, count * block - size)), -1, (count, block)).float()
    needed, outer = blocks.abs().amax(-1) / largest, None
    if own.scale_dtype == E8M0:
        scale, factors = _powers_of_two(needed.clamp(min=least_power))
    else:
        scale, factors, outer = _two_levels(needed)
    # A NaN or an infinity stays in the scale, as FP4 has no code for either.
    ratios = (blocks / factors.unsqueeze(-1)).nan_to_num(0.0).clamp(-largest, largest)
    return ratios.flatten(-2)[..., :size], scale, outer


def encode_e2m1(values: Tensor) -> Tensor:
    """The uint8 code of the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie takes the even code."""
    size = values.abs()
    above_one = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = torch.where(size < 2, (2 * size).round(), above_one)
    return (codes + 8 * values.signbit()).to(torch.uint8)


def _format(scaling: str, dtype: torch.dtype) -> Format:
    if scaling == "mxfp8" and dtype == E5M2:
        return FORMATS["mxfp8_e5m2"]
    if dtype not in (E4M3, FORMATS[scaling].dtype):
        raise ValueError(f"{scaling} cannot hold values of {dtype}")
    return FORMATS[scaling]


def _powers_of_two(needed: Tensor) -> tuple[Tensor, Tensor]:
    """The least that is not below each, so that no value saturates: as e8m0, and as float32."""
    bits = needed.view(torch.int32)
    exponent = (bits + (1 << FRACTION_BITS) - 1) >> FRACTION_BITS
    exponent = torch.where(needed.isfinite(), exponent, E8M0_NAN)
    scale = exponent.to(torch.uint8).contiguous().view(E8M0)
    return scale, (exponent << FRACTION_BITS).view(torch.float32)


def _two_levels(needed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # An empty matrix has no maximum.
    outer = _tensor_scale(pad(needed, (0, 1, 0, 1)).amax((-2, -1)))
    each = outer[..., None, None]
    scale = (needed / each).clamp(LEAST_E4M3, LARGEST[E4M3]).to(E4M3).contiguous()
    return scale, scale.float() * each, outer


def _tensor_scale(needed: Tensor) -> Tensor:
    """It makes the largest scale that a matrix's blocks need the largest e4m3 value."""
    tiny = torch.finfo(torch.float32).tiny / LEAST_E4M3
    return (needed / LARGEST[E4M3]).clamp(min=tiny).masked_fill(needed == 0, 1)
