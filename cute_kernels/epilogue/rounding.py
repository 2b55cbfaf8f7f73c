"""Arithmetic whose roundings are stated, so that every kernel gives the same bits.

A compiler may contract a plain multiplication with a plain addition that uses it, and where it
does differs from one kernel to the next. So no product meets an addition except through these.
"""

from collections.abc import Callable
from typing import TypeAlias

from cutlass import Float32, cute
from cutlass.cute import TensorSSA

Values: TypeAlias = TensorSSA | Float32 | float


def fma(x: TensorSSA, y: Values, z: Values) -> TensorSSA:
    """x * y + z, rounded once."""
    return elementwise(cute.math.fma, x, y, z)


def add(x: TensorSSA, y: Values) -> TensorSSA:
    """x + y, of operands that have been rounded."""
    return elementwise(cute.math.add, x, y, rounding=cute.math.RoundingMode.NEAREST_EVEN)


def elementwise(
    function: Callable[..., Float32], first: TensorSSA, *others: Values, **modifiers: object
) -> TensorSSA:
    """One instruction for each value. The DSL offers modifiers only for scalars."""
    results = cute.make_rmem_tensor(first.shape, Float32)
    for i in range(cute.size(results)):
        rest = (x[i] if isinstance(x, TensorSSA) else Float32(x) for x in others)
        results[i] = function(first[i], *rest, **modifiers)
    return results.load()
