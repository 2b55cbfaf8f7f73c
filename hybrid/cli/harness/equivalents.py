"""What torch offers in place of a shape's call. Its 8-bit and grouped kernels refuse much."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...dispatch.internals import grouped_mm, int_mm, scaled_grouped_mm, scaled_mm
from ...dispatch.planning.op_names import ROW, SQUARE, SWIZZLED, TENSOR, Scaling
from ...dispatch.planning.shape import Shape
from ...dispatch.planning.torch_kernels import (
    FEWEST_INT8_ROWS,
    GROUPED_KERNEL_GPUS,
    SCALES_IN_A_VECTOR,
)
from ...dispatch.problem import VECTOR_BYTES, round_up
from ...dispatch.problem.formats import SCALE_BLOCK
from . import unfused
from .samples import Arguments, group_sizes
from .timing import Call

AS_GIVEN, PADDED, LOOPED = "torch", "torch, on padded copies", "torch, in a loop over the groups"


class Equivalent(NamedTuple):
    label: str
    calls: list[Call]  # the first is the most accurate, and the fastest counts


def equivalents(shape: Shape, device: torch.device) -> Iterator[Equivalent]:
    """Best first. Each may still raise, for a rule of torch's or of this GPU's."""
    if shape.work.weight:
        yield from _with_dense_weight(shape, device)
    elif shape.microscaled:
        # Torch's first operator takes one level of swizzled scales, and only on Blackwell.
        if shape.work.scaling == Scaling(SWIZZLED, SWIZZLED):
            yield Equivalent(AS_GIVEN, [_eight_bits(shape)])
    elif shape.is_grouped:
        yield from _grouped(shape, device)
    elif shape.operand_type.itemsize > 1:
        yield Equivalent(AS_GIVEN, unfused.ways(shape, device))
    else:
        scaling = shape.work.scaling
        fits_blocks = not (scaling and scaling.blocked) or _padded_sizes(shape) == shape.sizes
        if shape.batch > 1 or (fits_blocks and not (shape.align_a or shape.align_b)):
            yield Equivalent(AS_GIVEN, [_eight_bits(shape)])
        if shape.batch == 1:
            yield Equivalent(PADDED, [functools.partial(_on_padded_copies, shape)])


def by_groups(shape: Shape, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """One `mm` for each of a ragged shape's groups, whose sizes are known here on the host."""
    widening = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    ends = itertools.accumulate(group_sizes(shape), initial=0)
    for group, (start, end) in enumerate(itertools.pairwise(ends)):
        match shape.work.ragged:
            case "m":
                left, right, result = a[start:end], b[group], out[start:end]
            case "n":
                left, right, result = a[group], b[:, start:end], out[:, start:end]
            case _:
                left, right, result = a[:, start:end], b[start:end], out[group]
        torch.mm(left, right, out=result, **widening)
    return out


def _with_dense_weight(shape: Shape, device: torch.device) -> Iterator[Equivalent]:
    dense = replace(shape, op=str(shape.work._replace(weight=None)))
    count = None if dense.is_grouped else 3 + shape.work.residual

    def on_its_operands(call: Call) -> Call:
        return lambda *operands: call(*operands[:count])

    for label, calls in equivalents(dense, device):
        yield Equivalent(f"{label}, with 16-bit weights", list(map(on_its_operands, calls)))


def _grouped(shape: Shape, device: torch.device) -> Iterator[Equivalent]:
    def one_kernel(*operands: Tensor) -> Tensor:
        a, b, _, _, scale_a, scale_b, offs = operands
        if scaling is None:
            return grouped_mm(a, b, offs, out_dtype=dtype)
        return scaled_grouped_mm(
            a, b, scale_a, scale_b, offs, out_dtype=dtype, use_fast_accum=scaling.fast_accum
        )

    def looped(a: Tensor, b: Tensor, *_: object) -> Tensor:
        return by_groups(shape, a, b, a.new_empty(shape.result_size, dtype=dtype))

    scaling, dtype = shape.work.scaling, shape.result_type
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None
    has_kernel = scaling or (shape.dtype == "bfloat16" and major in (None, *GROUPED_KERNEL_GPUS))
    # A group with no K would stop the GPU.
    if has_kernel and (shape.work.ragged != "k" or all(group_sizes(shape))):
        yield Equivalent(AS_GIVEN, [one_kernel])
    if not scaling:
        yield Equivalent(LOOPED, [looped])


def _eight_bits(shape: Shape) -> Callable[..., Tensor]:
    """The shape is read here, as a call's host time must be torch's alone."""
    scaling, dtype, is_int8 = shape.work.scaling, shape.result_type, shape.dtype == "int8"

    def call(
        a: Tensor,
        b: Tensor,
        bias: Any,
        old: Any = None,
        scale_a: Any = None,
        scale_b: Any = None,
        *_: object,
    ) -> Tensor:
        if scaling is None:
            return int_mm(a, b)
        if is_int8:
            out: Tensor = (int_mm(a, b) * scale_a).mul_(scale_b)
        else:
            if scaling.a != scaling.b and not scaling.blocked:
                scale_a = scale_a.expand(len(a), 1).contiguous()
                scale_b = scale_b.expand(1, b.shape[1]).contiguous()
            # It adds a bias only to 16 bits.
            fused, bias = (None, bias) if dtype == torch.float32 else (bias, None)
            out = scaled_mm(
                a, b, scale_a, scale_b, fused, out_dtype=dtype, use_fast_accum=scaling.fast_accum
            )
        for term in bias, old:
            if term is not None:
                out += term
        return out.to(dtype)

    return call


def _on_padded_copies(shape: Shape, *operands: Tensor) -> Tensor:
    """What a user has to write around torch's call, and so a part of its time."""
    a, b, bias, old, scale_a, scale_b, _ = Arguments(*operands)
    (m, n, k), scaling = _padded_sizes(shape), shape.work.scaling
    a, b = (_padded(x.view(torch.uint8), s, k).view(x.dtype) for x, s in ((a, m), (b.mT, n)))
    if scaling:
        scale_a = _padded_scale(scale_a, scaling.a, m, k)
        scale_b = _padded_scale(scale_b.t(), scaling.b, n, k).t()
    bias = None if bias is None else pad(bias, (0, n - shape.n))
    old = None if old is None else _padded(old, m, n)
    return _eight_bits(shape)(a, b.mT, bias, old, scale_a, scale_b)[: shape.m, : shape.n]


def _padded_sizes(shape: Shape) -> tuple[int, int, int]:
    (m, n, k), scaling = shape.sizes, shape.work.scaling
    if shape.dtype == "int8":
        m = max(m, round_up(FEWEST_INT8_ROWS, VECTOR_BYTES))
    elif scaling and scaling.blocked:
        m, k = round_up(m, SCALES_IN_A_VECTOR), round_up(k, SCALES_IN_A_VECTOR * SCALE_BLOCK)
    return m, round_up(n, VECTOR_BYTES), round_up(k, VECTOR_BYTES)


def _padded_scale(scale: Tensor, granularity: str, lines: int, k: int) -> Tensor:
    """Of an operand that is seen with K last, as `scale` is."""
    if granularity == TENSOR:
        return scale
    if granularity == ROW:
        return _padded(scale, lines, 1)
    if granularity == SQUARE:
        return _padded(scale, -(-lines // SCALE_BLOCK), k // SCALE_BLOCK)
    return _padded(scale.T, k // SCALE_BLOCK, lines).T


def _padded(x: Tensor, rows: int, cols: int) -> Tensor:
    """Row-major and aligned, with zeros up to this size."""
    if x.shape == (rows, cols) and x.is_contiguous() and not x.storage_offset():
        return x
    padded = x.new_empty(rows, cols)
    padded[: len(x), : x.shape[1]] = x
    padded[len(x) :].zero_()
    padded[:, x.shape[1] :].zero_()
    return padded
