"""Showing eager calls to torch's profiler, which sees only what passes through its dispatcher."""

from typing import Any

from torch import Tensor

from ..dispatch.internals import Function, never_compiled, profiler_range


def profiled(name: str, function: Function) -> Function:
    """`function` inside a range that has its tensors as inputs, for `record_shapes=True`.

    The name is that of the operator which compiled code would call in its place.
    """

    @never_compiled
    def in_range(*arguments: Any) -> Any:
        with profiler_range(name, [x for x in arguments if isinstance(x, Tensor)]):
            return function(*arguments)

    return in_range  # type: ignore[return-value]
