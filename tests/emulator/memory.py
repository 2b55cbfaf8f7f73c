"""Global and shared memory, with the checks that a GPU would make."""

import bisect
import ctypes
import mmap
from typing import NamedTuple

import numpy as np

from .errors import KernelError
from .formats import GARBAGE

CHUNK = 16  # bytes: what TMA, the MMAs and the matrix moves keep together
RANK_SHIFT = 24  # a shared address holds its CTA's rank in the cluster from this bit up
OFFSET_MASK = (1 << RANK_SHIFT) - 1
SHARED_START = 1024  # the system keeps the bytes below


class Memory:
    """Bytes, of which the first has the address `origin`."""

    name: str

    def __init__(self, data: np.ndarray, origin: int = 0):
        self.bytes, self.origin = data, origin
        self.units = {size: data.view(f"V{size}") for size in (1, 2, 4, 8, CHUNK)}

    def require_range(self, start: int, end: int) -> None:
        raise NotImplementedError

    def require_aligned(self, address: int, alignment: int) -> None:
        if address % alignment:
            raise KernelError(f"{self.name} address {address:#x} is not {alignment}-byte aligned")

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """`size` bytes from each address, in one flat array."""
        return self.units[size].take(self._indices(addresses, size)).view(np.uint8)

    def write(self, addresses: np.ndarray, size: int, data: np.ndarray) -> None:
        self.units[size][self._indices(addresses, size)] = data.ravel().view(f"V{size}")

    def _indices(self, addresses: np.ndarray, size: int) -> np.ndarray:
        listed = addresses.tolist()
        if np.count_nonzero(addresses & size - 1):
            self.require_aligned(next(address for address in listed if address % size), size)
        try:
            self.require_range(min(listed), max(listed) + size)
        except KernelError:  # lanes may be in different regions
            for address in listed:
                self.require_range(address, address + size)
        return (addresses.astype(np.intp) - self.origin) // size


class GlobalMemory(Memory):
    """This process's address space, as it is mapped now."""

    name = "global"

    def __init__(self):
        self.starts, self.ends = [], []
        with open("/proc/self/maps") as regions:
            for span, permissions, _ in (line.split(maxsplit=2) for line in regions):
                if permissions.startswith("rw"):
                    self._add_region(*(int(bound, 16) for bound in span.split("-")))
        everything = (ctypes.c_char * (self.ends[-1] - self.starts[0])).from_address(self.starts[0])
        super().__init__(np.frombuffer(everything, np.uint8), self.starts[0])

    def _add_region(self, start: int, end: int) -> None:
        if self.ends and self.ends[-1] == start:
            self.ends[-1] = end
        else:
            self.starts.append(start)
            self.ends.append(end)

    def require_range(self, start: int, end: int) -> None:
        region = bisect.bisect(self.starts, start) - 1
        if region < 0 or end > self.ends[region]:
            raise KernelError(f"global addresses {start:#x} to {end:#x} are not mapped")


class SharedMemory(Memory):
    """That of every CTA in a cluster."""

    name = "shared"

    def __init__(self, ctas: int, size: int):
        pages = mmap.mmap(-1, ctas << RANK_SHIFT, mmap.MAP_PRIVATE)  # free until they are touched
        super().__init__(np.frombuffer(pages, np.uint8))
        self.ctas, self.size, self.exited = ctas, size, set()
        self.chunks = self.units[CHUNK]
        self.bytes.reshape(ctas, -1)[:, : SHARED_START + size] = GARBAGE

    def require_range(self, start: int, end: int) -> None:
        rank, offset = start >> RANK_SHIFT, (start & OFFSET_MASK) - SHARED_START
        if rank >= self.ctas:
            raise KernelError(f"shared memory of CTA {rank}, in a cluster of {self.ctas}")
        if rank in self.exited:
            raise KernelError(f"shared memory of CTA {rank}, which has exited")
        if offset < 0 or offset + end - start > self.size:
            span = f"{offset} to {offset + end - start}"
            raise KernelError(f"shared bytes {span} are outside the {self.size} of the launch")


def in_cta(address, rank):
    """The same shared address in another CTA of the cluster."""
    return address & OFFSET_MASK | rank << RANK_SHIFT


def ranks_in(mask: int) -> list[int]:
    """The CTAs that a multicast reaches."""
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]


class Swizzle(NamedTuple):
    """It permutes atoms of so many bytes within each span."""

    span: int
    atom: int = CHUNK

    def chunks(self, addresses: np.ndarray) -> np.ndarray:
        """The chunks at which it puts these addresses."""
        turn = addresses >> 7 & self.span // self.atom - 1
        return (addresses ^ turn * self.atom) // CHUNK


NO_SWIZZLE = Swizzle(CHUNK)
