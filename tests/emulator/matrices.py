"""The operands that WGMMA and tcgen05 read from shared memory, through matrix descriptors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .errors import KernelError, UnmodelledError
from .formats import TF32_DROPPED_BITS, byte_values, from_bfloat16
from .memory import CHUNK, NO_SWIZZLE, RANK_SHIFT, SharedMemory, Swizzle

K_BYTES = 32  # of each row, for one instruction
CORE = 8  # a core matrix has this many rows, each of one chunk
# By a descriptor's last three bits.
SWIZZLES = {0: NO_SWIZZLE, 1: Swizzle(128, 32), 2: Swizzle(128), 4: Swizzle(64), 6: Swizzle(32)}

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)


class Format(NamedTuple):
    bits: int
    decode: Callable[[np.ndarray], np.ndarray]  # from rows of bytes to rows of values


def _nibbles(data: np.ndarray) -> np.ndarray:
    return np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)


FORMATS = {
    "f16": Format(16, lambda data: data.view(np.float16).astype(np.float32)),
    "bf16": Format(16, lambda data: from_bfloat16(data.view(np.uint16))),
    "tf32": Format(32, lambda data: (data.view(np.uint32) & ~TF32_DROPPED_BITS).view(np.float32)),
    "e4m3": Format(8, byte_values(torch.float8_e4m3fn).take),
    "e5m2": Format(8, byte_values(torch.float8_e5m2).take),
    "e2m1": Format(4, lambda data: E2M1.take(_nibbles(data))),
    "s8": Format(8, lambda data: data.view(np.int8).astype(np.int32)),
    "u8": Format(8, lambda data: data.astype(np.int32)),
}


class Operand(NamedTuple):
    """Some rows (of M or N) of the matrix that a descriptor describes."""

    descriptor: int
    first_row: int
    rows: int
    is_k_major: bool
    format: str
    k_bytes: int = K_BYTES

    def fetch(self, shared: SharedMemory, rank: int) -> np.ndarray:
        """Its bytes in one CTA, with a row for each line of the contiguous mode."""
        chunks, start, end = _chunks(self, rank)
        shared.require_range(start, end)
        return shared.chunks.take(chunks).view(np.uint8)

    def decode(self, data: np.ndarray) -> np.ndarray:
        """(row, K)"""
        values = FORMATS[self.format].decode(data)
        return values if self.is_k_major else values.T


@functools.lru_cache(4096)
def _chunks(operand: Operand, rank: int) -> tuple[np.ndarray, int, int]:
    """Where an operand lies, by the manual's canonical layouts, and the bounds of that."""
    descriptor, first, rows = operand[:3]
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    swizzle, bits = _swizzle_of(operand), FORMATS[operand.format].bits
    span, core = swizzle.span, CORE * CHUNK // swizzle.atom
    # A line runs along the contiguous mode, and `along` counts its chunks.
    if operand.is_k_major:
        line, along = np.ogrid[first : first + rows, : operand.k_bytes // CHUNK]
        line_step = stride
        along_offset = along * (leading if span == CHUNK else CHUNK)
    else:
        per_chunk = 8 * CHUNK // bits
        if rows % per_chunk:
            raise KernelError(f"{rows} rows of a transposed {operand.format} operand")
        depth = 8 * operand.k_bytes // bits
        line, along = np.ogrid[:depth, first // per_chunk : (first + rows) // per_chunk]
        line_step, atom_step = (leading, stride) if span == CHUNK else (stride, leading)
        along_offset = along * CHUNK // span * atom_step + along * CHUNK % span
    addresses = start + line // core * line_step + line % core * span + along_offset
    chunks = swizzle.chunks(addresses + (rank << RANK_SHIFT))
    return chunks, int(chunks.min()) * CHUNK, int(chunks.max() + 1) * CHUNK


def _swizzle_of(operand: Operand) -> Swizzle:
    if operand.descriptor >> 49 & 15:
        raise UnmodelledError("a matrix descriptor with a base offset or an absolute stride")
    swizzle = SWIZZLES.get(operand.descriptor >> 61)
    transposes_words = not operand.is_k_major and FORMATS[operand.format].bits == 32
    if swizzle is None or transposes_words != (swizzle.atom > CHUNK):
        major = "K" if operand.is_k_major else "MN"
        raise KernelError(f"{swizzle} does not suit {major}-major {operand.format}")
    return swizzle
