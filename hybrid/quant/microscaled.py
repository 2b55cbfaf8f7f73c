"""Quantising to MXFP8, MXFP4 and NVFP4, whose blocks run along the last dimension."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dispatch.problem.formats import E2M1_PAIR, E4M3, E5M2, E8M0, FORMATS, Format
from ..dispatch.problem.symbolic import surely
from ..ops.eager import is_transforming
from ..ops.scales import TwoLevelScale
from ..ops.straight_through import link_scale_op

MICROSCALINGS = "mxfp8", "mxfp4", "nvfp4"
LARGEST = {E4M3: 448.0, E5M2: 57344.0, E2M1_PAIR: 6.0}
FRACTION_BITS = 23  # of float32, whose exponent is all that e8m0 has
E8M0_NAN = 255
LEAST_E4M3 = 2.0**-9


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
    ratios, scale, outer = in_blocks(x.detach(), own)
    if own.dtype == E2M1_PAIR:
        codes = encode_e2m1(ratios)
        values = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(E2M1_PAIR)
    else:
        values = ratios.to(own.dtype).contiguous()
    if (x.requires_grad and torch.is_grad_enabled()) or is_transforming():
        scale = link_scale_op(x, values, scale)
    return values, scale if outer is None else TwoLevelScale(scale, outer)


def in_blocks(
    x: Tensor, own: Format, least_power: float = torch.finfo(torch.float32).tiny
) -> tuple[Tensor, Tensor, Tensor | None]:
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
    """Each matrix's scale makes the largest of its blocks' the largest e4m3 value."""
    peaks = pad(needed, (0, 1, 0, 1)).amax((-2, -1))  # an empty matrix has no maximum
    tiny = torch.finfo(torch.float32).tiny / LEAST_E4M3
    outer = (peaks / LARGEST[E4M3]).clamp(min=tiny).masked_fill(peaks == 0, 1)
    each = outer[..., None, None]
    scale = (needed / each).clamp(LEAST_E4M3, LARGEST[E4M3]).to(E4M3).contiguous()
    return scale, scale.float() * each, outer
