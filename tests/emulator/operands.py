"""Slots in a warp's list of registers. Constants and symbols get one too, so all read alike."""

from collections.abc import Callable

import numpy as np

from .errors import UnmodelledError
from .formats import DTYPES, GARBAGE, LANES, bits_of
from .machine import Warp
from .parser import Address, Kernel

SINK = "_"


class Slots:
    def __init__(self, kernel: Kernel):
        self.kernel, self.numbers, self.initial, self.symbols = kernel, {}, [], {}

    def __call__(self, operand: str, kind: str = "b32") -> int:
        """An operand's slot. `kind` is its type if it is no register, which has its own."""
        dtype = bits_of(self.kernel.registers.get(operand, kind))
        if (operand, dtype) not in self.numbers:
            self.numbers[operand, dtype] = len(self.initial)
            self.initial.append(self._first_value(operand, dtype))
        return self.numbers[operand, dtype]

    def dtype(self, slot: int) -> np.dtype:
        return self.initial[slot].dtype

    def reader(self, operand: str, kind: str) -> Callable[[list], np.ndarray]:
        """Reads an operand as a `kind`, from a register that may be wider."""
        slot, bits, dtype = self(operand.lstrip("!"), kind), bits_of(kind), DTYPES[kind]
        if operand.startswith("!"):
            return lambda registers: ~registers[slot]
        if self.dtype(slot) != bits:
            return lambda registers: registers[slot].astype(bits).view(dtype)
        if dtype != bits:
            return lambda registers: registers[slot].view(dtype)
        return lambda registers: registers[slot]

    def address(self, operand: Address, kind: str = "b32") -> Callable[[list], np.ndarray]:
        slot = self(operand.base, kind)
        if not operand.offset:
            return lambda registers: registers[slot]
        offset = np.full(LANES, operand.offset).astype(self.dtype(slot))
        return lambda registers: registers[slot] + offset

    def registers_of(self, warp: Warp) -> list[np.ndarray]:
        """As they are when the warp starts."""
        parameters = warp.cluster.launch.parameters
        values = warp.special_registers()
        values.update(dict.fromkeys(self.kernel.dynamic_shared, warp.cta.shared_start))
        registers = self.initial.copy()
        for slot, name in self.symbols.items():
            if name not in values and name not in parameters:
                raise UnmodelledError(f"unknown operand: {name}")
            value = values[name] if name in values else parameters[name].ctypes.data
            registers[slot] = np.full(LANES, value).astype(self.dtype(slot))
        return registers

    def _first_value(self, operand: str, dtype: np.dtype) -> np.ndarray:
        if operand[0] in "-0123456789":
            is_float = operand[:2].lower() in ("0f", "0d")
            value = int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0)
            return np.full(LANES, value % 2**64, np.uint64).astype(dtype)
        if operand not in self.kernel.registers and operand != SINK:
            self.symbols[len(self.initial)] = operand
        if dtype.kind == "b":
            return np.ones(LANES, bool)
        return np.full(LANES * dtype.itemsize, GARBAGE, np.uint8).view(dtype)
