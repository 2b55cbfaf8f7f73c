"""Showing eager calls to torch's profiler, which sees only what passes through its dispatcher."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..dispatch.internals import Function, never_compiled, profiler_range
from ..dispatch.problem.call import Call


def in_range(name: str, arguments: Iterable[Any]) -> Any:
    """A range that has the tensors as its inputs, for `record_shapes=True`.

    The name is that of the operator which compiled code would call in its place.
    """
    return profiler_range(f"hybrid::{name}", [x for x in arguments if isinstance(x, Tensor)])


def profiled(name: str, function: Function) -> Function:
    @never_compiled
    def ranged(*arguments: Any) -> Any:
        with in_range(name, arguments):
            return function(*arguments)

    return ranged  # type: ignore[return-value]


def operator_name(call: Call) -> str:
    if call.gathered:
        return "gathered_matmul"
    if call.graph.preset is None:
        return "fused_matmul"
    if call.is_composed:
        return "gemm_reduce" if call.row_sums else "fused_gemm"
    return f"{'scaled_' * call.scaled}{'grouped_' * call.grouped}gemm"
