"""A shape's call as a program makes it, through the public functions."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ... import functional
from ...dispatch.planning.shape import Shape
from .samples import Arguments, Operands
from .timing import Call, Result


class PublicCall(NamedTuple):
    call: Call
    arguments: Callable[[Arguments], Operands]  # any views are made here, outside the timing


def public_call(shape: Shape) -> PublicCall | None:
    """None for what only autograd or the dispatcher's own callers can ask for."""
    if shape.work.weight:
        return _with_weight(shape)
    if shape.is_grouped:
        return None if shape.out_dtype or shape.fast_accum else PublicCall(_grouped_mm, tuple)
    if shape.work.scaling:
        return PublicCall(_scaled_mm(shape), tuple)
    if shape.work.is_fused:
        return _fused(shape)
    dtype = shape.result_type if shape.result_type != shape.operand_type else None
    if shape.bias:
        add = functional.baddbmm if shape.batch > 1 else functional.addmm
        return PublicCall(add, lambda given: (given.bias, given.a, given.b, dtype))
    multiply = functional.bmm if shape.batch > 1 else functional.mm
    return PublicCall(multiply, lambda given: (given.a, given.b, dtype))


def _with_weight(shape: Shape) -> PublicCall | None:
    dense = replace(shape, op=str(shape.work._replace(weight=None)))
    if shape.is_grouped:
        found = None if shape.out_dtype else PublicCall(_grouped_mm, tuple)
    else:
        found = _fused(dense)
    if found is None:
        return None
    return found._replace(
        arguments=lambda given: found.arguments(given._replace(b=given.scale_b, scale_b=None))
    )


def _fused(shape: Shape) -> PublicCall | None:
    work = shape.work
    if work.row_sums:
        if work.bias or work.residual or work.activation or work.gated:
            return None
        dtype = shape.result_type if shape.out_dtype else None
        reduce = functools.partial(functional.matmul_reduce, out_dtype=dtype)
        return PublicCall(reduce, lambda given: (given.a, given.b, work.row_sums))
    if work.saves_derivative or shape.batch > 1 or shape.out_dtype:
        return None
    if work.gated:
        if work.residual or not work.activation:
            return None
        gated = functools.partial(functional.gated_linear, activation=work.activation)
        return PublicCall(gated, lambda given: (given.a, given.b.mT, given.bias))

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Result:
        return functional.linear(x, weight, bias, activation=work.activation, residual=residual)

    return PublicCall(linear, lambda given: (given.a, given.b.mT, given.bias, given.residual))


def _scaled_mm(shape: Shape) -> Call:
    scaled_mm = functools.partial(
        functional.scaled_mm,
        out_dtype=shape.result_type,
        accumulate=shape.work.accumulate,
        fast_accum=shape.fast_accum,
    )

    def call(*operands: Tensor) -> Result:
        a, b, bias, out, scale_a, scale_b, _ = operands
        return scaled_mm(a, b, scale_a, scale_b, bias=bias, out=out)

    return call


def _grouped_mm(*operands: Tensor) -> Result:
    a, b, _, _, scale_a, scale_b, offs = operands
    return functional.grouped_mm(a, b, offs, scale_a=scale_a, scale_b=scale_b)
