"""WGMMA. Each warp computes its own 16 of the 64 rows.

A WGMMA reads its operands at the wait that covers it. Until the last WGMMA on a set of accumulators
has finished, their registers hold garbage.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..errors import KernelError, UnmodelledError
from ..formats import DTYPES, GARBAGE, LANES, TF32_DROPPED_BITS, byte_values, from_bfloat16
from ..machine import Delay, Warp
from ..memory import CHUNK, RANK_SHIFT, swizzled_chunks
from .table import decodes

WARPS, WARP_ROWS, K_BYTES = 4, 16, 32
CORE = 8  # a core matrix has this many rows, each of one chunk
SWIZZLES = CHUNK, 128, 64, 32  # by a descriptor's last two bits

# From an operand's bytes to its values.
FORMATS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "f16": lambda data: data.view(np.float16).astype(np.float32),
    "bf16": lambda data: from_bfloat16(data.view(np.uint16)),
    "tf32": lambda data: (data.view(np.uint32) & ~TF32_DROPPED_BITS).view(np.float32),
    "e4m3": byte_values(torch.float8_e4m3fn).take,
    "e5m2": byte_values(torch.float8_e5m2).take,
    "s8": lambda data: data.view(np.int8).astype(np.int32),
    "u8": lambda data: data.astype(np.int32),
}
FORMAT = "|".join(FORMATS)


class Operand(NamedTuple):
    """Some rows (of M or N) of the matrix that a descriptor describes."""

    descriptor: int
    first_row: int
    rows: int
    is_k_major: bool
    format: str

    def values(self, warp: Warp) -> np.ndarray:
        """(row, K)"""
        shared = warp.cluster.shared
        chunks, start, end = _chunks(self, warp.cta.rank)
        shared.require_range(start, end)
        values = FORMATS[self.format](shared.chunks.take(chunks).view(np.uint8))
        return values if self.is_k_major else values.T


@functools.lru_cache(4096)
def _chunks(operand: Operand, rank: int) -> tuple[np.ndarray, int, int]:
    """Where an operand lies, by the manual's canonical layouts, and the bounds of that."""
    descriptor, first, rows = operand[:3]
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    span = SWIZZLES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise UnmodelledError("a matrix descriptor with a base offset")
    # A line runs along the contiguous mode, and `along` counts its chunks.
    if operand.is_k_major:
        line, along = np.ogrid[first : first + rows, : K_BYTES // CHUNK]
        line_step = stride
        along_offset = along * (leading if span == CHUNK else CHUNK)
    else:
        line, along = np.ogrid[: K_BYTES // 2, first // CORE : (first + rows) // CORE]
        line_step, atom_step = (leading, stride) if span == CHUNK else (stride, leading)
        along_offset = along * CHUNK // span * atom_step + along * CHUNK % span
    addresses = start + line // CORE * line_step + line % CORE * span + along_offset
    chunks = swizzled_chunks(addresses + (rank << RANK_SHIFT), span)
    return chunks, int(chunks.min()) * CHUNK, int(chunks.max() + 1) * CHUNK


class Fragment(NamedTuple):
    """A TF32 A in registers, which must not be written until the WGMMA has finished."""

    slots: list[int]
    registers: list[np.ndarray]

    def values(self, warp: Warp) -> np.ndarray:
        if not all(map(operator.is_, (warp.registers[i] for i in self.slots), self.registers)):
            raise KernelError("a register of A was written while its WGMMA was in flight")
        # Register 2 j + h of lane 4 r + q is row 8 h + r, and 4 j + q along K.
        words = np.array(self.registers).view(np.uint32).reshape(2, 2, 8, 4)
        return FORMATS["tf32"](words.transpose(1, 2, 0, 3).reshape(WARP_ROWS, -1).view(np.uint8))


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
    a: Operand | Fragment
    b: Operand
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
    if a_slots and a_format != "tf32":
        raise UnmodelledError(f"a WGMMA whose {a_format} A is in registers")
    numbers = [slots(target) for target in targets]
    gather = operator.itemgetter(*numbers)
    a_slot = None if a_slots else slots(a, "b64")
    b_slot, accumulates = slots(b, "b64"), slots(scale_d, "pred")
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
            rows = Fragment(a_slots, [warp.registers[slot] for slot in a_slots])
        else:
            rows = Operand(warp.uniform(a_slot), first_row, WARP_ROWS, not a_transposed, a_format)
        cols = Operand(warp.uniform(b_slot), 0, int(n), not b_transposed, b_format)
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
