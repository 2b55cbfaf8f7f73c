"""WGMMA. Each warp computes its own 16 of the 64 rows.

A WGMMA reads its operands at the wait that covers it. Until the last WGMMA on a set of accumulators
has finished, their registers hold garbage.
"""

import operator
from typing import NamedTuple

import numpy as np

from ..errors import KernelError
from ..formats import DTYPES, GARBAGE, LANES
from ..machine import Delay, Warp
from ..matrices import Operand
from .mma import FORMAT, rows_of
from .table import decodes

WARPS, WARP_ROWS = 4, 16


class Rows(Operand):
    def values(self, warp: Warp) -> np.ndarray:
        return self.decode(self.fetch(warp.cluster.shared, warp.cta.rank))


class Fragment(NamedTuple):
    """An A in registers, which must not be written until the WGMMA has finished."""

    slots: list[int]
    registers: list[np.ndarray]
    format: str

    def values(self, warp: Warp) -> np.ndarray:
        if not all(map(operator.is_, (warp.registers[i] for i in self.slots), self.registers)):
            raise KernelError("a register of A was written while its WGMMA was in flight")
        return rows_of(self.registers, WARP_ROWS, self.format)


class Accumulator:
    """Registers with WGMMAs in flight.

    Its `registers` are filled in place at the end. So a copy of one, which a compiler makes freely
    and ptxas removes, gets the result too, and any other use sees garbage.
    """

    def __init__(self, initial: tuple[np.ndarray, ...], dtype: np.dtype):
        self.block = np.full((len(initial), LANES * 4), GARBAGE, np.uint8).view(np.uint32)
        self.registers, self.in_flight = tuple(self.block), 0
        # Register 4 j + 2 h + i of lane 4 r + q is row 8 h + r, column 8 j + 2 q + i.
        fragments = np.array(initial).view(dtype).reshape(-1, 2, 2, 8, 4)
        self.sums = fragments.transpose(1, 3, 0, 4, 2).reshape(WARP_ROWS, -1)

    def publish(self) -> None:
        fragments = self.sums.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3)
        self.block[:] = fragments.reshape(-1, LANES).view(np.uint32)


class Wgmma(NamedTuple):
    accumulator: Accumulator
    a: Rows | Fragment
    b: Rows
    accumulates: bool
    sign: int

    def finish(self, warp: Warp) -> None:
        accumulator, product = self.accumulator, self.a.values(warp) @ self.b.values(warp).T
        if self.sign < 0:
            product = -product
        accumulator.sums = accumulator.sums + product if self.accumulates else product
        accumulator.in_flight -= 1
        if not accumulator.in_flight:
            accumulator.publish()
            warp.accumulators.remove(accumulator)


@decodes(
    r"wgmma.mma_async.sync.aligned.m64n(?P<n>\d+)k\d+(.satfinite)?.(?P<kind>f32|s32)"
    rf".(?P<a_format>{FORMAT}).(?P<b_format>{FORMAT})"
)
def multiply(slots, targets, a, b, scale_d, *immediates, n, kind, a_format, b_format):
    a_slots = [slots(register) for register in a] if isinstance(a, tuple) else []
    numbers = [slots(target) for target in targets]
    gather = operator.itemgetter(*numbers)
    a_slot = None if a_slots else slots(a, "b64")
    b_slot, accumulates = slots(b, "b64"), slots(scale_d, "pred")
    if a_slots:  # then only B can be transposed
        immediates = *immediates[:2], *[0] * (len(immediates) > 2), *immediates[2:]
    a_sign, b_sign, a_transposed, b_transposed = (
        *map(int, immediates),
        *(1, 1, 0, 0)[len(immediates) :],
    )

    def accumulator_of(warp):
        current = gather(warp.registers)
        for accumulator in warp.accumulators:
            if all(map(operator.is_, current, accumulator.registers)):
                return accumulator
        warp.accumulators.append(accumulator := Accumulator(current, DTYPES[kind]))
        for slot, register in zip(numbers, accumulator.registers, strict=True):
            warp.registers[slot] = register
        return accumulator

    def run(warp, mask):
        if mask is not None:
            raise KernelError("a WGMMA needs all 32 lanes")
        first_row, accumulator = warp.index % WARPS * WARP_ROWS, accumulator_of(warp)
        if a_slots:
            rows = Fragment(a_slots, [warp.registers[slot] for slot in a_slots], a_format)
        else:
            rows = Rows(warp.uniform(a_slot), first_row, WARP_ROWS, not a_transposed, a_format)
        cols = Rows(warp.uniform(b_slot), 0, int(n), not b_transposed, b_format)
        accumulator.in_flight += 1
        warp.wgmmas.append(
            Wgmma(accumulator, rows, cols, warp.uniform(accumulates), a_sign * b_sign)
        )

    return run


@decodes(r"wgmma.commit_group.sync.aligned")
def commit(slots):
    def run(warp, mask):
        warp.wgmma_groups.append(warp.wgmmas)
        warp.wgmmas = []

    return run


@decodes(r"wgmma.wait_group.sync.aligned")
def wait(slots, allowed):
    def finish(warp):
        while len(warp.wgmma_groups) > int(allowed):
            for wgmma in warp.wgmma_groups.popleft():
                wgmma.finish(warp)

    return lambda warp, mask: Delay(lambda: finish(warp))
