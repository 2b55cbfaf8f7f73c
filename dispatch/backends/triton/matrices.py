"""What the Triton kernels are told about a problem's matrices and its epilogue."""

from collections.abc import Callable
from dataclasses import replace

from ....triton_kernels.config import Access, EpilogueConfig
from ...problem import Matrix, Problem, kernel_strides
from ...problem.epilogue.presets import label_of
from ...problem.epilogue.program import program_of
from ...problem.formats import dtype_name
from ...problem.validation import needs_wide_offsets, vector_width, whole_vector_width
from ..base import one_half, oriented, slot_matrices


def access(matrix: Matrix) -> Access:
    """What a kernel may assume about a matrix."""
    vector, line = vector_width(matrix), matrix.cols if matrix.row_major else matrix.rows
    whole_vectors = vector > 1 and line % vector == 0
    return Access(dtype_name(matrix.dtype), matrix.unit_stride, vector, whole_vectors)


def whole_access(matrix: Matrix) -> Access:
    """For a kernel in which no vector may reach past the end of a line."""
    vector = whole_vector_width(matrix)
    return Access(dtype_name(matrix.dtype), matrix.unit_stride, vector, vector > 1)


def by_elements(matrix: Matrix) -> Access:
    return Access(dtype_name(matrix.dtype))


def epilogue_config(
    problem: Problem, swapped: bool = False, describe: Callable[[Matrix], Access] = access
) -> EpilogueConfig:
    """With `swapped`, it is that of `problem.T`."""
    graph, inputs, outputs = oriented(problem, swapped)[1]
    program = program_of(graph)
    scales = {load.input for load in program.loads if load.is_scale}

    def of_input(index: int, matrix: Matrix) -> Access:
        if index in scales:  # one kernel serves a tensor's scale and a line's
            return replace(by_elements(matrix), along="mn"[index != swapped])
        along = "n" if matrix.row_stride == 0 else "m" if matrix.col_stride == 0 else "mn"
        is_wide = index in graph.product_wide_inputs
        return replace(describe(one_half(matrix, swapped) if is_wide else matrix), along=along)

    of_outputs = (
        by_elements(x)
        if kind.reduction
        else describe(one_half(x, swapped) if kind.nodes[1:] else x)
        for x, kind in zip(outputs, graph.results, strict=True)
    )
    return EpilogueConfig(
        tuple(of_outputs),
        tuple(of_input(*pair) for pair in enumerate(inputs)),
        graph.scalars,
        program.steps,
        tuple(load[:] for load in program.loads),  # plain tuples, which need no torch to unpickle
        tuple(
            (*x, graph.results[x.output].reduction, graph.results[x.output].axis)
            for x in program.stores
        ),
        graph.gated,
        label_of(graph),
    )


def slot_strides(problem: Problem, swapped: bool = False) -> tuple[tuple[int, ...], ...]:
    return tuple(map(kernel_strides, slot_matrices(problem, swapped)))


def has_wide_offsets(problem: Problem) -> bool:
    return needs_wide_offsets(problem.batch, *problem.matrices.values())
