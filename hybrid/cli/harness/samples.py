"""Random arguments for a listed shape. On the "meta" device they cost nothing."""

import functools
import itertools
import math
import random
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...dispatch.planning.op_names import ROW, SQUARE, STRIP, TENSOR
from ...dispatch.planning.shape import Shape
from ...dispatch.problem import VECTOR_BYTES, round_up
from ...dispatch.problem.formats import SCALE_BLOCK
from ...ops.scales import by_levels, dequantize
from ...quant.weights.tensor import quantize_weight
from . import microscaled

Device = torch.device | str
Operands = tuple[Any, ...]  # the fields of `Arguments`: the first three, and any more that are used

POPULARITY_SPREAD = 0.3  # the standard deviation of the logarithm of an expert's share


class Arguments(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Any = None
    residual: Any = None  # or the `out` that a call accumulates into
    scale_a: Any = None
    scale_b: Any = None  # or the `QuantizedWeight`, transposed, of which `b` is a dense copy
    offs: Any = None


def operands(shape: Shape, device: Device) -> Operands:
    """Normal values, quantised if they have 8 bits. Scales lie as `torch._scaled_mm` needs."""
    work, scaling = shape.work, shape.work.scaling
    a = _empty(shape.a_size, shape.a_type, device, shape.layout[0], shape.align_a)
    if work.symmetric:
        b = a.mT
    else:
        b = _empty(shape.b_size, shape.operand_type, device, shape.layout[1], shape.align_b)
    bias_type = shape.result_type if scaling else shape.operand_type
    adds_matrix = work.residual or work.accumulate
    made = Arguments(
        a,
        b,
        _empty((shape.n,), bias_type, device) if shape.bias else None,
        _empty(shape.result_size, shape.result_type, device) if adds_matrix else None,
        _empty_scale(shape, scaling.a, a, is_b=False) if scaling else None,
        _empty_scale(shape, scaling.b, b.mT, is_b=True) if scaling else None,
        _empty((shape.batch,), torch.int32, device) if work.ragged else None,
    )
    if not a.is_meta:  # filling one would import torch's compiler stack, which takes seconds
        _fill(shape, made)
    if work.weight:
        weight = quantize_weight(b.mT, **work.weight.keywords).mT
        return made._replace(b=b if b.is_meta else b.copy_(weight.dequantize()), scale_b=weight)
    return made if scaling or work.ragged else made[: 3 + adds_matrix]


def dequantised(shape: Shape, given: Arguments) -> tuple[Tensor, Tensor]:
    """The float64 values that `a` and `b` stand for."""
    if shape.work.weight and shape.work.weight.has_row_scales:  # the kernels do not round by them
        return given.a.double(), given.scale_b.float().dequantize().double()
    if shape.work.scaling is None:
        return given.a.double(), given.b.double()
    if shape.microscaled:
        arguments = given.a, given.b, by_levels(given.scale_a, given.scale_b), given.offs
        return dequantize(*arguments, 0).double(), dequantize(*arguments, 1).double()
    sides = _sides(shape, given)
    a, b = (x.double() * _spread(shape, x, granularity, scale) for x, granularity, scale in sides)
    return a, b.mT


@functools.lru_cache
def group_sizes(shape: Shape) -> tuple[int, ...]:
    """Uneven, as a router deals tokens to experts of unequal popularity, and always the same."""
    ragged = shape.work.ragged
    assert ragged is not None
    total, groups, router = getattr(shape, ragged), range(shape.batch), random.Random(0)
    # torch's kernels stop the GPU unless every group starts on a 16-byte boundary.
    unit = 1 if (ragged, shape.layout[0]) == ("m", "n") else VECTOR_BYTES
    if (ragged, shape.layout) == ("k", "tn") and shape.work.scaling is None:
        unit = 1
    # Nor can they take a group with no K.
    dealt = Counter(groups if ragged == "k" and total // unit >= shape.batch else ())
    popularity = [router.lognormvariate(0, POPULARITY_SPREAD) for _ in groups]
    dealt.update(router.choices(groups, popularity, k=total // unit - dealt.total()))
    sizes = [dealt[group] * unit for group in groups]
    return *sizes[:-1], sizes[-1] + total % unit


def _fill(shape: Shape, made: Arguments) -> None:
    if shape.microscaled:
        microscaled.fill(shape, made.a, made.scale_a, is_b=False)
        microscaled.fill(shape, made.b.mT, made.scale_b, is_b=True)
    elif shape.operand_type.itemsize == 1:
        for side in _sides(shape, made):
            _quantise(shape, *side)
    else:
        # Products near 1 are where activations bend, and two of them cannot overflow float16.
        made.a.normal_()
        made.b.normal_(std=shape.k**-0.5 if shape.work.activation or shape.work.gated else 1.0)
    for term in made.bias, made.residual:
        if term is not None:
            term.normal_()
    if made.offs is not None:
        made.offs.copy_(torch.tensor(list(itertools.accumulate(group_sizes(shape)))))


def _empty(
    size: tuple[int, ...],
    dtype: torch.dtype,
    device: Device,
    layout: str = "n",
    alignment: int | None = None,
) -> Tensor:
    if layout == "t":
        return _empty((*size[:-2], size[-1], size[-2]), dtype, device, "n", alignment).mT
    start, pitch = 0, size[-1]
    if alignment is not None:
        start = alignment % VECTOR_BYTES // dtype.itemsize
        pitch = round_up(start + pitch, VECTOR_BYTES // dtype.itemsize)
    return torch.empty(*size[:-1], pitch, dtype=dtype, device=device)[..., start : start + size[-1]]


# From here on, an operand `x` and its block scales are seen with K last, so `b`'s are transposed.


def _sides(shape: Shape, given: Arguments) -> list[tuple[Tensor, str, Any]]:
    """Each operand with its granularity and its scales."""
    scaling = shape.work.scaling
    of_a, of_b = scaling[:2] if scaling else (TENSOR, TENSOR)
    scale_b = given.scale_b.mT if of_b in (STRIP, SQUARE) else given.scale_b
    return [(given.a, of_a, given.scale_a), (given.b.mT, of_b, scale_b)]


def _block_rows(granularity: str) -> int:
    return SCALE_BLOCK if granularity == SQUARE else 1


def _empty_scale(shape: Shape, granularity: str, x: Tensor, is_b: bool) -> Any:
    if shape.microscaled:
        return microscaled.empty_scale(shape, x, is_b)
    *groups, rows, k = x.shape
    if granularity == TENSOR:
        return torch.empty((), device=x.device)
    if granularity == ROW:
        if shape.is_grouped:  # along a ragged K, each group has its own
            rows *= shape.batch if shape.work.ragged == "k" else 1
            return torch.empty(*groups, rows, device=x.device)
        return torch.empty((1, rows) if is_b else (rows, 1), device=x.device)
    size = *groups, math.ceil(rows / _block_rows(granularity)), math.ceil(k / SCALE_BLOCK)
    scale = _empty(size, torch.float32, x.device, "t" if granularity == STRIP else "n")
    return scale.mT if is_b else scale


def _quantise(shape: Shape, x: Tensor, granularity: str, scale: Tensor | None) -> None:
    """Fill both, so that the largest value under each scale becomes the dtype's largest."""
    values = torch.randn(x.shape, device=x.device)
    largest = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype).max
    found = _peaks(shape, granularity, values.abs()) / largest
    scale = found if scale is None else scale.copy_(found.reshape(scale.shape))
    values /= _spread(shape, x, granularity, scale)
    x.copy_(values if x.is_floating_point() else values.round_())


def _peaks(shape: Shape, granularity: str, magnitudes: Tensor) -> Tensor:
    if granularity == TENSOR:
        return magnitudes.amax()
    if granularity == ROW and shape.work.ragged == "k":
        groups = magnitudes.split(list(group_sizes(shape)), -1)  # type: ignore[no-untyped-call]
        return torch.stack([pad(group, (0, 1)).amax(-1) for group in groups])  # one may be empty
    if granularity == ROW:
        return magnitudes.amax(-1)
    (rows, k), height = magnitudes.shape[-2:], _block_rows(granularity)
    whole = pad(magnitudes, (0, -k % SCALE_BLOCK, 0, -rows % height))
    blocks = whole.reshape(*whole.shape[:-2], -1, height, math.ceil(k / SCALE_BLOCK), SCALE_BLOCK)
    return blocks.amax((-3, -1))


def _spread(shape: Shape, x: Tensor, granularity: str, scale: Tensor) -> Tensor:
    """The scale of each element of `x`, or something that broadcasts to that."""
    if granularity == TENSOR:
        return scale
    if granularity == ROW and shape.work.ragged == "k":
        sizes = torch.tensor(group_sizes(shape), device=x.device)
        return scale.view(shape.batch, -1).T.repeat_interleave(sizes, -1)
    if granularity == ROW:
        return scale.reshape(*x.shape[:-1], 1)
    blocks = scale.repeat_interleave(_block_rows(granularity), -2).repeat_interleave(
        SCALE_BLOCK, -1
    )
    return blocks[..., : x.shape[-2], : x.shape[-1]]
