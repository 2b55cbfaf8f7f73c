"""A weight's codes and scales, one by one and packed for the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...dispatch.problem import VECTOR_BYTES, round_up
from ...dispatch.problem.formats import E4M3
from ...dispatch.problem.weights import Scheme
from ...ops.scales import decode_e2m1

FIELDS = VECTOR_BYTES // 2  # of 16 bits, in one run


class Unpacked(NamedTuple):
    """What every format and every file comes to. Each tensor may have experts in front."""

    scheme: Scheme
    dtype: torch.dtype  # of the weight that it stands for
    codes: Tensor  # uint8 (N, K)
    scales: Tensor  # (N, groups), of `dtype` or, if they have 8 bits, as uint8
    zeros: Tensor | None = None  # uint8 (N, groups)
    row_scales: Tensor | None = None  # float32 (N,)


class Packed(NamedTuple):
    """As `dispatch.problem.weights` describes."""

    scheme: Scheme
    dtype: torch.dtype
    k: int
    tensors: tuple[Tensor, ...]  # the codes, the scales, and any rows' scales

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.tensors[0].shape[:-1], self.k


def pack(weight: Unpacked) -> Packed:
    scheme, dtype, codes, scales, zeros, row_scales = weight
    (n, k), pair = codes.shape[-2:], [scales] if zeros is None else [scales, zeros.to(dtype)]
    runs = torch.unflatten(pad(codes, (0, -k % scheme.run)), -1, (-(-k // scheme.run), scheme.run))
    layers = torch.unflatten(runs, -1, (scheme.run // FIELDS, FIELDS)).mT
    in_bytes = join_nibbles(layers) if scheme.format.bits == 4 else layers
    words = in_bytes.contiguous().flatten(-3).view(torch.int32)
    # Each group's scales start on 16 bytes, as TMA needs.
    by_groups = pad(
        torch.stack(pair, -1).transpose(-2, -3), (0, 0, 0, round_up(n, VECTOR_BYTES) - n)
    )
    tensors = words, by_groups, *([] if row_scales is None else [row_scales])
    return Packed(scheme, dtype, k, tuple(map(_fresh, tensors)))


def empty(scheme: Scheme, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> Packed:
    *stack, n, k = shape
    of_groups = scheme.groups(k), round_up(n, VECTOR_BYTES), 1 + scheme.has_zeros
    sizes = [(n, scheme.words(k)), of_groups, (n,)][: 2 + scheme.has_row_scales]
    pairs = zip(sizes, dtypes_of(scheme, dtype), strict=False)
    tensors = (torch.empty(*stack, *size, dtype=kind, device=device) for size, kind in pairs)
    return Packed(scheme, dtype, k, tuple(tensors))


def dtypes_of(scheme: Scheme, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """Of the codes, the scales and the rows' scales."""
    return torch.int32, torch.uint8 if scheme.format.microscale_dtype else dtype, torch.float32


def unpack(weight: Packed) -> Unpacked:
    scheme, dtype, k, (words, by_groups, *row_scales) = weight
    runs = words.shape[-1] * words.itemsize // VECTOR_BYTES
    in_bytes = torch.unflatten(words.view(torch.uint8), -1, (runs, FIELDS, 2))
    layers = split_nibbles(in_bytes) if scheme.format.bits == 4 else in_bytes
    scales, *zeros = by_groups[..., : words.shape[-2], :].transpose(-2, -3).unbind(-1)
    points = zeros[0].to(torch.uint8) if zeros else None
    return Unpacked(scheme, dtype, layers.mT.flatten(-3)[..., :k], scales, points, *row_scales)


def decode(weight: Unpacked) -> Tensor:
    """The values that the kernels multiply: a code's value times its scale, rounded once."""
    scheme, dtype, codes, scales, zeros, row_scales = weight
    own, k = scheme.format, codes.shape[-1]
    groups = torch.arange(k, device=codes.device) // (scheme.group_size or max(k, 1))
    if own.mma == "float4_e2m1fn":
        values = decode_e2m1(codes)
    elif own.mma == "float8_e4m3fn":
        values = codes.view(E4M3).float()
    else:
        values = codes.float() - (2 ** (own.bits - 1) if zeros is None else zeros[..., groups])
    if own.microscale_dtype:
        scales = scales.view(own.microscale_dtype).float().to(dtype)
    values = values.mul_(scales[..., groups])
    return (values if row_scales is None else values.mul_(row_scales.unsqueeze(-1))).to(dtype)


def join_nibbles(codes: Tensor) -> Tensor:
    """Two to a byte along the last dimension, with the first in the low bits."""
    codes = pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def _fresh(x: Tensor) -> Tensor:
    """With the usual strides even along sizes of 1, and no memory shared with the caller."""
    return x.clone(memory_format=torch.contiguous_format)
