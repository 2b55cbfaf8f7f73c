"""An epilogue's program as the constant that `evaluate` unrolls. Free of Triton."""

from collections.abc import Sequence
from typing import Any

OPERANDS = 3  # of a primitive. One that has fewer repeats its first

Constant = tuple[tuple[str, Any, tuple[Any, ...]], ...]


def as_constant(
    steps: Sequence[tuple[Any, ...]], loads: Sequence[Any], stores: Sequence[tuple[int, Any]]
) -> Constant:
    """A (primitive, its operands, the stores of its value) for each step.

    `loads` has what a kernel's `read` is told of each. `stores` pair a step with what `write` is.
    """

    def operands(op: str, first: int, *rest: int) -> Any:
        if op == "load":
            return loads[first]
        if op in ("acc", "scalar", "constant"):
            return first
        return (first, *rest, *[first] * OPERANDS)[:OPERANDS]

    return tuple(
        (step[0], operands(*step), tuple(store for stored, store in stores if stored == number))
        for number, step in enumerate(steps)
    )
