"""torch.matmul's shape rules: from the layouts of tensors to a `Problem`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import VECTOR_BYTES, Epilogue, Matrix, Operand, Problem
from .epilogue.graph import BLOCK, Graph, Result
from .epilogue.presets import BARE
from .formats import SCALE_BLOCK
from .symbolic import surely


class Layout(NamedTuple):
    """A tensor without its data."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = VECTOR_BYTES

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        # A meta tensor has no address, and is taken to start a fresh allocation.
        address = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
        alignment = math.gcd(address, VECTOR_BYTES)
        return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), alignment)

    @staticmethod
    def contiguous(dtype: torch.dtype, shape: Sequence[int]) -> "Layout":
        return Layout(dtype, tuple(shape), contiguous_strides(shape))

    @property
    def matrix(self) -> Matrix:
        dtype, shape, strides, alignment = self
        return Matrix(
            dtype, shape[-2], shape[-1], strides[-2], strides[-1], strides[:-2], alignment
        )

    def unsqueeze(self, from_end: int) -> "Layout":
        at = len(self.shape) - from_end
        shape = *self.shape[:at], 1, *self.shape[at:]
        return self._replace(shape=shape, strides=(*self.strides[:at], 0, *self.strides[at:]))


def contiguous_strides(shape: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(unit)
        unit *= max(size, 1)
    return tuple(reversed(strides))


def result_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape of a @ b. Raises RuntimeError, as torch does, for shapes that have no product."""
    if not a or not b:
        raise RuntimeError(f"a and b must have at least 1 dimension, not {len(a)} and {len(b)}")
    k = b[-2] if len(b) > 1 else b[0]
    if a[-1] != k:
        raise RuntimeError(
            f"a and b cannot be multiplied: a {tuple(a)} has K = {a[-1]}, "
            f"and b {tuple(b)} has K = {k}"
        )
    if len(b) == 2:
        return *a[:-1], b[1]
    if len(b) == 1:
        return tuple(a[:-1])
    rank = max(len(a), len(b)) - 2
    a_batch, b_batch = ((1,) * (rank - len(s[:-2])) + tuple(s[:-2]) for s in (a, b))
    batch = []
    for x, y in zip(a_batch, b_batch, strict=True):
        if surely(x != y) and surely(x != 1) and surely(y != 1):
            raise RuntimeError(
                f"the batch dimensions of a {tuple(a)} and b {tuple(b)} do not broadcast"
            )
        batch.append(y if surely(x == 1) else x)
    return *batch, *a[-2:-1], b[-1]


def output_shape(result: Result, gated: bool, product: Sequence[int]) -> tuple[int, ...]:
    """That of one of a graph's results, from that of a @ b."""
    shape = (*product[:-1], product[-1] // 2) if gated and len(result.nodes) == 1 else product
    if result.reduction == BLOCK:
        return (shape[-1] + SCALE_BLOCK - 1) // SCALE_BLOCK, shape[0]
    if result.axis is None:
        return tuple(shape)
    return tuple(shape[:-1]) if result.axis == "n" else (*shape[:-2], shape[-1])


def input_shape(index: int, graph: Graph, product: Sequence[int]) -> tuple[int, ...]:
    """What one of a graph's inputs broadcasts to."""
    if graph.gated and index not in graph.product_wide_inputs:
        return *product[:-1], product[-1] // 2
    return tuple(product)


def spread(
    graph: Graph, product: tuple[int, ...], inputs: Sequence[Layout], outputs: Sequence[Layout]
) -> list[Layout]:
    """A graph's inputs and then its outputs, each with every dimension of the product."""
    layouts = [
        broadcast(graph.inputs[i], x, input_shape(i, graph, product)) for i, x in enumerate(inputs)
    ]
    for node in graph.nodes if graph.gated else ():
        if node.op == "input" and node.half is None:  # it may be read by halves as well
            broadcast(
                graph.inputs[node.which], inputs[node.which], (*product[:-1], product[-1] // 2)
            )
    for result, layout in zip(graph.results, outputs, strict=True):
        if result.axis is not None:
            shape = output_shape(result._replace(axis=None), graph.gated, product)
            layout = layout.unsqueeze("nm".index(result.axis))._replace(shape=shape)
        elif result.reduction == BLOCK:
            layout = layout._replace(shape=layout.shape[::-1], strides=layout.strides[::-1])
        layouts.append(layout)
    return layouts


def lower(
    a: Layout,
    b: Layout,
    *outputs: Layout,
    graph: Graph = BARE,
    inputs: Sequence[Layout] = (),
) -> Problem:
    """The problem for outputs of the shapes that `output_shape` gives."""
    product = outputs[0].shape if graph is BARE else result_shape(a.shape, b.shape)
    others = spread(graph, product, inputs, outputs)
    if len(b.shape) == 1:  # a column, whose dimension the result lacks
        b, others = b.unsqueeze(0), [x.unsqueeze(0) for x in others]
    if len(a.shape) == 1:  # a row, likewise
        a, others = a.unsqueeze(1), [x.unsqueeze(1) for x in others]
    if batch := others[0].shape[:-2]:
        a, b = broadcast("a", a, batch + a.shape[-2:]), broadcast("b", b, batch + b.shape[-2:])
    problem = assemble(batch, graph, [x.matrix for x in (a, b, *others)])
    return _fold_batch_into_rows(merge_batches(problem)) if batch else problem


def lower_groups(
    groups: int, a: Layout, b: Layout, others: Sequence[Layout], graph: Graph
) -> Problem:
    """`others` are from `spread`. A matrix that the groups share, or cut up, has no batch."""

    def per_group(layout: Layout) -> Matrix:
        is_stacked = len(layout.shape) == 3 and groups > 1
        return layout.matrix._replace(batch_strides=(layout.strides[0] if is_stacked else 0,))

    return assemble((groups,), graph, [per_group(x) for x in (a, b, *others)])


def assemble(batch: tuple[int, ...], graph: Graph, matrices: Sequence[Matrix]) -> Problem:
    """From a, b, the inputs and the outputs."""
    a, b, *others = matrices
    epilogue = Epilogue(
        graph, tuple(others[: len(graph.inputs)]), tuple(others[len(graph.inputs) :])
    )
    return Problem(batch, Operand.of(a), Operand.of(b), epilogue)


def with_symmetry(problem: Problem, a: torch.Tensor, b: torch.Tensor) -> Problem:
    """Mark the product of a matrix with its own transpose, or a multiple of that."""
    graph, is_square = problem.graph, problem.m == problem.n != 1
    if not (is_square and graph.preset and graph.preset.is_multiple) or problem.row_sums:
        return problem
    if a.is_meta:
        is_same = a.untyped_storage() is b.untyped_storage()
        is_same &= bool(a.storage_offset() == b.storage_offset())
    else:
        is_same = a.data_ptr() == b.data_ptr()
    left, right = problem.a.matrix, problem.b.matrix.T
    if problem.k == 1:  # the stride along K means nothing
        right = right._replace(col_stride=left.col_stride)
    return problem._replace(symmetric=is_same and left == right)


def merge_batches(problem: Problem) -> Problem:
    """Drop batch dimensions of size 1, and join neighbours that every matrix walks as one."""
    if not problem.batch:
        return problem
    matrices = problem.matrices
    sizes: list[int] = []
    strides: list[tuple[int, ...]] = []
    per_dimension = zip(*(matrix.batch_strides for matrix in matrices.values()), strict=True)
    for size, steps in zip(problem.batch, per_dimension, strict=True):
        if size == 1:
            continue
        if sizes and strides[-1] == tuple(size * step for step in steps):
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(steps)
    merged = {
        name: matrix._replace(batch_strides=tuple(steps[i] for steps in strides))
        for i, (name, matrix) in enumerate(matrices.items())
    }
    return problem._replace(batch=tuple(sizes)).with_matrices(merged)


def _fold_batch_into_rows(problem: Problem) -> Problem:
    """Where matrices of `a` follow one another and share `b`, they are one taller matrix."""
    b = problem.b.matrix
    if (
        not problem.batch
        or b.batch_strides[-1]
        or any(x.axis == "m" for x in problem.graph.results)
    ):
        return problem
    folded = {"b": b._replace(batch_strides=b.batch_strides[:-1])}
    for name, matrix in problem.matrices.items():
        if name == "b":
            continue
        *outer, step = matrix.batch_strides
        row_stride = step if matrix.rows == 1 else matrix.row_stride
        if step != matrix.rows * row_stride:
            return problem
        rows = matrix.rows * problem.batch[-1]
        folded[name] = matrix._replace(rows=rows, row_stride=row_stride, batch_strides=tuple(outer))
    return problem._replace(batch=problem.batch[:-1]).with_matrices(folded)


def broadcast(name: str, layout: Layout, shape: tuple[int, ...]) -> Layout:
    if layout.shape == shape:
        return layout
    missing = len(shape) - len(layout.shape)
    if missing > 0 and layout.shape == shape[missing:] and 1 not in layout.shape:  # as a bias is
        return Layout(layout.dtype, shape, (0,) * missing + layout.strides, layout.alignment)
    sizes, strides = (1,) * missing + layout.shape, (0,) * missing + layout.strides
    if missing < 0 or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True)):
        raise RuntimeError(f"{name} {layout.shape} does not broadcast to {shape}")
    strides = tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))
    return layout._replace(shape=shape, strides=strides)
