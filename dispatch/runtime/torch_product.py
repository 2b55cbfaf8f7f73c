"""Torch's own way to make a call, on the arguments of a launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..internals import addmm_activation, grouped_mm, int_mm, scaled_grouped_mm, scaled_mm
from ..planning.torch_kernels import TorchKernel
from ..problem import Matrix, Problem
from ..problem.epilogue.reference import unfused
from ..problem.options import with_fallback_guard
from .executor import Scalars, Tensors

Multiply = Callable[[Tensors, Scalars, Tensors | None], Tensor]


def torch_product(problem: Problem, kernel: TorchKernel | None = None) -> Multiply:
    """Of a normalised problem with a preset. The result has at most one batch dimension.

    A saved derivative is left out, since torch keeps the product in its place.
    """
    multiply = (_KERNELS[kernel] if kernel else _plain)(problem)
    preset, inputs = problem.graph.preset, problem.epilogue.inputs
    assert preset is not None
    activation = None if kernel == "activating" else preset.activation

    def finished(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensor:
        residual = _viewed(tensors[-1], inputs[-1], problem) if preset.residual else None
        return unfused(multiply(tensors, scalars, None), residual, activation, preset.gated)

    whole = finished if preset.is_fused else multiply
    return lambda *arguments: with_fallback_guard(whole, *arguments)


def _plain(problem: Problem) -> Multiply:
    batch, dtype, preset = problem.batch, problem.out.dtype, problem.graph.preset
    assert preset is not None
    is_wider = dtype != problem.a.matrix.dtype and not preset.is_fused

    def multiply(tensors: Tensors, scalars: Scalars, outputs: Tensors | None) -> Tensor:
        operands, (alpha, beta) = _operands(tensors, problem), scalars or (1.0, 1.0)
        keywords: dict[str, Any] = {"out_dtype": dtype} if is_wider else {}
        if outputs is not None:
            keywords["out"] = _viewed(outputs[0], problem.out, problem)
        if not preset.addend:
            return (torch.bmm if batch else torch.mm)(*operands, **keywords)
        add = torch.baddbmm if batch else torch.addmm
        return add(_addend(tensors[2], problem), *operands, alpha=alpha, beta=beta, **keywords)

    return multiply


def _activating(problem: Problem) -> Multiply:
    preset = problem.graph.preset
    use_gelu = preset is not None and preset.activation != "relu"
    return lambda tensors, *_: addmm_activation(
        _addend(tensors[2], problem), *_operands(tensors, problem), use_gelu=use_gelu
    )


def _int8(problem: Problem) -> Multiply:
    return lambda tensors, *_: int_mm(*_operands(tensors, problem))


def _scaled(problem: Problem) -> Multiply:
    of_a, of_b = (problem.matrices[name] for name in ("scale_a", "scale_b"))
    if problem.block_scales:
        layouts = [((x.rows, x.cols), (1, x.rows)) for x in (of_a, of_b)]
    else:
        rows, cols = (problem.m, problem.n) if of_b.col_stride else (1, 1)
        layouts = [((rows, 1), (1, 1)), ((1, cols), (cols, 1))]
    settings = None, problem.out.dtype, problem.fast_accum

    def multiply(tensors: Tensors, *_: object) -> Tensor:
        scales = (x.as_strided(*layout) for x, layout in zip(tensors[2:4], layouts, strict=True))
        bias = _addend(tensors[4], problem) if len(tensors) > 4 else None
        return scaled_mm(*_operands(tensors, problem), *scales, bias, *settings)

    return multiply


def _grouped(problem: Problem) -> Multiply:
    """These are the tensors that torch's operator was given."""
    if not problem.a.scales:
        return lambda tensors, *_: grouped_mm(*tensors)
    settings = None, None, problem.out.dtype, problem.fast_accum
    return lambda tensors, *_: scaled_grouped_mm(*tensors, *settings)


def _operands(tensors: Tensors, problem: Problem) -> tuple[Tensor, Tensor]:
    a, b = problem.a.matrix, problem.b.matrix
    return _viewed(tensors[0], a, problem), _viewed(tensors[1], b, problem)


def _addend(tensor: Tensor, problem: Problem) -> Tensor:
    """Torch fuses a bias only if it is a vector."""
    matrix = problem.epilogue.inputs[0]
    added = _viewed(tensor, matrix, problem)
    return added[0] if not problem.batch and matrix.row_stride == 0 else added


def _viewed(tensor: Tensor, matrix: Matrix, problem: Problem) -> Tensor:
    strides = *matrix.batch_strides, matrix.row_stride, matrix.col_stride
    view = tensor.as_strided((*problem.batch, matrix.rows, matrix.cols), strides)
    return view.flatten(0, -3) if problem.batch else view  # which may copy, as `torch.matmul` does


_KERNELS = {"activating": _activating, "int8": _int8, "scaled": _scaled, "grouped": _grouped}
