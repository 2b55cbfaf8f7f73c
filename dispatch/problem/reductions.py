"""An epilogue's sums and maxima. The kernel writes partial results, and a repack finishes them.

No atomics are used, and no order of addition depends on the tiling, so the bits never vary.
"""

from typing import cast

import torch

from ...triton_kernels.config import REDUCED_RUN
from . import Matrix, Problem
from .epilogue.graph import Axis, Result
from .repack import Action, Packing, Repack, by_rows, transposed

WHOLE = Result((), torch.float32, is_saved=True)


def with_partials(problem: Problem, in_kernel: bool) -> tuple[Problem, tuple[Repack, ...]]:
    """`in_kernel`, each run of neighbours has one partial result. Otherwise each value is one."""
    graph, repacks = problem.graph, []
    for name, result, output in zip(
        graph.output_names, graph.results, problem.epilogue.outputs, strict=True
    ):
        if result.axis is not None:
            reason = f"its {result.reduction} is finished in a fixed order"
            packing = _by_runs(result.axis) if in_kernel else by_rows
            action = cast(Action, result.reduction)
            repack = Repack.of(name, reason, problem.batch, output, packing, action)
            repacks.append(repack._replace(axis=result.axis))
    if not in_kernel:
        outputs = ((xs, WHOLE if result.axis else result) for xs, result in graph.outputs())
        problem = problem.with_graph(graph.with_outputs(outputs))
    return problem.with_matrices({x.operand: x.packed for x in repacks}), tuple(repacks)


def _by_runs(axis: Axis) -> Packing:
    """One run's results for neighbouring lines are neighbours, so that their stores coalesce."""

    def pack(matrix: Matrix, batch: tuple[int, ...]) -> Matrix:
        return by_rows(matrix._replace(rows=-(-matrix.rows // REDUCED_RUN)), batch)

    return pack if axis == "m" else transposed(pack)
