"""From a weight's values to its codes and scales, by rounding each to the nearest."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...dispatch.problem.formats import E4M3, FORMATS
from ...dispatch.problem.weights import Scheme
from ..microscaled import LARGEST, encode_e2m1, in_blocks
from .packing import Unpacked

CHUNK_VALUES = 2**24  # are rounded at a time, which bounds the float32 temporaries


def round_to_nearest(weight: Tensor, scheme: Scheme) -> Unpacked:
    rows, stack = weight.detach().flatten(0, -2), weight.shape[:-1]
    round_rows = _microscaled if scheme.format.scale_block else _in_groups
    height = max(CHUNK_VALUES // rows.shape[1], 1)
    chunks = [round_rows(rows[i : i + height], scheme) for i in range(0, len(rows), height)]
    tensors = (
        None if parts[0] is None else torch.unflatten(torch.cat(parts), 0, stack)
        for parts in zip(*chunks, strict=True)
    )
    return Unpacked(scheme, weight.dtype, *tensors)  # type: ignore[arg-type]


def _in_groups(rows: Tensor, scheme: Scheme) -> tuple[Tensor | None, ...]:
    k, top = rows.shape[1], 2**scheme.format.bits - 1
    size, is_fp8 = scheme.group_size or k, scheme.format.mma == "float8_e4m3fn"
    groups = torch.unflatten(pad(rows, (0, -k % size)), -1, (-1, size)).float()
    if scheme.has_zeros:  # the range takes in zero, so that a zero point is a code
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        needed = high / top - low / top
    else:
        needed = groups.abs().amax(-1) / (LARGEST[E4M3] if is_fp8 else top / 2)
    # Codes are chosen for the scale as it is stored. It keeps a NaN or an infinity.
    scales = needed.clamp(min=_least(rows.dtype)).to(rows.dtype)
    ratios = (groups / scales.unsqueeze(-1)).nan_to_num(0.0)
    zeros = (-low / scales).nan_to_num(0.0).round().clamp(0, top) if scheme.has_zeros else None
    if is_fp8:
        codes = ratios.clamp(-LARGEST[E4M3], LARGEST[E4M3]).to(E4M3).view(torch.uint8)
    else:
        points = (top + 1) // 2 if zeros is None else zeros.unsqueeze(-1)
        codes = (ratios.round() + points).clamp(0, top).to(torch.uint8)
    return codes.flatten(-2)[:, :k], scales, None if zeros is None else zeros.to(torch.uint8)


def _microscaled(rows: Tensor, scheme: Scheme) -> tuple[Tensor | None, ...]:
    """Each row is taken as a matrix of its own, so NVFP4 gets a second scale for each."""
    least = _least(rows.dtype)  # the kernels convert a scale to the weight's dtype
    ratios, scales, of_rows = in_blocks(rows.unsqueeze(1), FORMATS[scheme.word], least)
    return encode_e2m1(ratios).squeeze(1), scales.view(torch.uint8).squeeze(1), None, of_rows


def _least(dtype: torch.dtype) -> float:
    """The least scale. float16 has so little range that it needs its subnormal values."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny
