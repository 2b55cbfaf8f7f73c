"""A TMA descriptor, and the boxes of global memory that it describes.

NVIDIA does not publish the layout. This is what the DSL's launch code writes, in 32-bit words:

    0, 1     the address
    2        from bit 4: the rank - 1; 7: the type; 11: interleave; 13: the swizzle;
             15: fill with NaN; 16: round to TF32; 17: a hint for the cache;
             19: the swizzle's atoms
    3 to 6   the strides of dimensions 1 to 4, in 16 bytes
    7        four more high bits for each of them
    8 to 12  the sizes - 1
    13, 14   from bit 0: element strides - 1; from bit 24: a byte for each size of the box - 1
"""

import functools
import math
import struct
from dataclasses import dataclass, replace

import numpy as np

from .errors import KernelError, UnmodelledError
from .formats import rounded_to_even
from .memory import CHUNK, GlobalMemory, Swizzle

DESCRIPTOR_BYTES = 64  # the rest of its 128 is unused
# By type: u8, u16, u32, s32, u64, s64, f16, f32, f32 flushed, f64, bf16, packed u4.
ELEMENT_BITS = 8, 16, 32, 32, 64, 64, 16, 32, 32, 64, 16, 4
UNMODELLED_FLAGS = 3 << 11 | 1 << 15 | 1 << 20


@dataclass(frozen=True)
class TensorMap:
    """Dimension 0 is the contiguous one. 4-bit values count as half as many bytes."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    swizzle: Swizzle
    rounds_to_tf32: bool
    packing: int  # how many of a kernel's coordinates make one along dimension 0

    @staticmethod
    @functools.lru_cache(64)
    def decode(descriptor: bytes) -> "TensorMap":
        address, flags, *words = struct.unpack_from("<QI11I", descriptor)
        if flags & UNMODELLED_FLAGS or words[10] & 0xFFFFFF:
            raise UnmodelledError("a tensor map with interleave, NaN fill, odd atoms or strides")
        rank, bits = (flags >> 4 & 7) + 1, ELEMENT_BITS[flags >> 7 & 15]
        element, packing = max(bits // 8, 1), max(8 // bits, 1)
        strides = [(words[i] | (words[4] >> 4 * i & 15) << 32) * CHUNK for i in range(rank - 1)]
        sizes = tuple(size + 1 for size in words[5 : 5 + rank])
        box = tuple(size + 1 for size in descriptor[55 : 55 + rank])
        sizes, box = ((first // packing, *rest) for first, *rest in (sizes, box))
        swizzle, row = CHUNK << (flags >> 13 & 3), box[0] * element
        if row % CHUNK or CHUNK < swizzle < row:
            raise KernelError(f"a box's rows of {row} bytes do not suit a swizzle of {swizzle}")
        if row < swizzle:
            raise UnmodelledError(f"a box's rows of {row} bytes, in a swizzle of {swizzle}")
        pattern = Swizzle(swizzle, CHUNK << (flags >> 19 & 1))
        return TensorMap(
            address, sizes, (element, *strides), box, pattern, bool(flags >> 16 & 1), packing
        )

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.strides[0]

    def read(self, memory: GlobalMemory, corner: tuple[int, ...]) -> np.ndarray:
        """A box's chunks, with zeros for what lies outside the tensor."""
        box = np.zeros(self.box[::-1], f"u{self.strides[0]}")
        if overlap := self._overlap(memory, corner):
            inside, elements = overlap
            box[inside] = elements
        return (rounded_to_even(box, 13) if self.rounds_to_tf32 else box).ravel().view(f"V{CHUNK}")

    def write(self, memory: GlobalMemory, corner: tuple[int, ...], chunks: np.ndarray) -> None:
        """A GPU clips a store only to whole chunks, and so overruns a line that ends in one."""
        line = self.sizes[0] + -self.sizes[0] % (CHUNK // self.strides[0])
        if overlap := replace(self, sizes=(line, *self.sizes[1:]))._overlap(memory, corner):
            inside, elements = overlap
            elements[...] = chunks.view(elements.dtype).reshape(self.box[::-1])[inside]

    def _overlap(self, memory: GlobalMemory, corner: tuple[int, ...]):
        """The part of a box that is inside the tensor: as an index, and as a view of memory."""
        start, extent, inside = self.address, self.strides[0], []
        for at, box, size, stride in zip(corner, self.box, self.sizes, self.strides, strict=True):
            first, end = max(at, 0), min(at + box, size)
            if first >= end:
                return None
            start, extent = start + first * stride, extent + (end - first - 1) * stride
            inside.insert(0, slice(first - at, end - at))
        memory.require_range(start, start + extent)
        shape, dtype = [part.stop - part.start for part in inside], f"u{self.strides[0]}"
        view = np.ndarray(shape, dtype, memory.bytes, start - memory.origin, self.strides[::-1])
        return tuple(inside), view
