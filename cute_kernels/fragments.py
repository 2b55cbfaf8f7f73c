"""A thread's values in registers, and the places in a matrix that they stand for."""

from collections.abc import Sequence

import cutlass
from cutlass import Float16, Float32, Int16, Int32, cute

Origin = tuple[Int32, Int32, Int32, Int32]  # an element's (row, column, inner, outer)
# Rows and columns from a thread's first value. Only the place of that is a run-time value.
Step = tuple[int, int]


def constant_steps(places: cute.Tensor) -> list[Step]:
    """One for each of a thread's values. A layout leaves out trailing zeros."""
    steps = ([*cute.flatten_to_tuple(places.layout(i)), 0] for i in range(cute.size(places)))
    return [(down, across) for down, across, *_ in steps]


def first_place(origin: Origin, places: cute.Tensor) -> Origin:
    """Of a thread whose `places` are counted from `origin`."""
    return origin[0] + places[0][0], origin[1] + places[0][1], origin[2], origin[3]


def to_registers(values: Sequence[cutlass.Numeric], dtype: type[cutlass.Numeric]) -> cute.Tensor:
    registers = cute.make_rmem_tensor(len(values), dtype)
    fill(registers, values)
    return registers


def fill(registers: cute.Tensor, values: Sequence[cutlass.Numeric]) -> None:
    for i, value in enumerate(values):
        registers[i] = value


def widen(word: Int32, dtype: str, is_upper: bool = False) -> Float32:
    """A register's float32 value, or one of its two 16-bit values, in one instruction."""
    if dtype == "float16":
        return Int16(word >> 16 if is_upper else word).bitcast(Float16).to(Float32)
    if dtype == "bool":
        return word.to(Float32)
    if dtype == "bfloat16":
        word = word & -0x10000 if is_upper else word << 16
    return word.bitcast(Float32)
