"""The state of mbarriers, and of the barriers at which warps meet."""

from collections.abc import Callable

from .errors import KernelError
from .memory import OFFSET_MASK, RANK_SHIFT, SHARED_START, SharedMemory

MBARRIER_BYTES = 8
MBARRIER_LIMIT = 2**20 - 1  # of its counts
MBARRIER_MARK = b"mbarrier"


class Mbarrier:
    def __init__(self, address: int, count: int):
        if not 1 <= count <= MBARRIER_LIMIT:
            raise KernelError(f"an mbarrier cannot count {count} arrivals")
        self.address, self.count = address, count
        self.phase, self.pending, self.pending_bytes = 0, count, 0

    def arrive(self, count: int) -> None:
        if count > self.pending:
            raise KernelError(f"{count} more arrivals at the {self}")
        self.pending -= count
        self._advance()

    def expect_bytes(self, count: int) -> None:
        """Bytes that land count as negative, and may come before they are expected."""
        self.pending_bytes += count
        if abs(self.pending_bytes) > MBARRIER_LIMIT:
            raise KernelError(f"too many bytes at the {self}")
        self._advance()

    def has_completed(self, parity: int) -> bool:
        return self.phase & 1 != parity

    def _advance(self) -> None:
        if self.pending == self.pending_bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count

    def __str__(self) -> str:
        rank, offset = self.address >> RANK_SHIFT, (self.address & OFFSET_MASK) - SHARED_START
        return (
            f"mbarrier at byte {offset} of CTA {rank}, whose phase {self.phase} lacks "
            f"{self.pending} of {self.count} arrivals and {self.pending_bytes} bytes"
        )


class Mbarriers:
    """A cluster's. Each leaves a mark in shared memory, so that overwriting it shows."""

    def __init__(self, shared: SharedMemory):
        self.shared, self.data, self.by_address = shared, shared.bytes.data, {}

    def initialise(self, address: int, count: int) -> None:
        self.shared.require_aligned(address, MBARRIER_BYTES)
        self.shared.require_range(address, address + MBARRIER_BYTES)
        self.data[address : address + MBARRIER_BYTES] = MBARRIER_MARK
        self.by_address[address] = Mbarrier(address, count)

    def __getitem__(self, address: int) -> Mbarrier:
        self.shared.require_range(address, address + MBARRIER_BYTES)
        if address not in self.by_address:
            raise KernelError(f"no mbarrier has been initialised at shared address {address:#x}")
        if self.data[address : address + MBARRIER_BYTES] != MBARRIER_MARK:
            raise KernelError(f"something has overwritten the {self.by_address[address]}")
        return self.by_address[address]

    def __delitem__(self, address: int) -> None:
        del self.by_address[self[address].address]


class WarpBarrier:
    """A CTA's named barrier or a cluster's barrier. With no count, it takes every live warp."""

    def __init__(self, name: str, live_warps: Callable[[], int]):
        self.name, self.live_warps = name, live_warps
        self.phase, self.arrived, self.count = 0, set(), None

    def arrive(self, warp: object, count: int | None = None) -> int:
        """Returns the phase in which the warp arrived."""
        if warp in self.arrived:
            raise KernelError(f"a second arrival in one phase of {self}")
        if self.arrived and (count or self.live_warps()) != self._expected():
            raise KernelError(f"an arrival that expects {count or 'all'} warps at {self}")
        phase, self.count = self.phase, count
        self.arrived.add(warp)
        self._advance()
        return phase

    def forget(self, warp: object) -> None:
        """The warp has exited."""
        if self.count is None:
            self.arrived.discard(warp)
            self._advance()

    def _expected(self) -> int:
        return self.count or self.live_warps()

    def _advance(self) -> None:
        if self.arrived and len(self.arrived) == self._expected():
            self.phase, self.arrived = self.phase + 1, set()

    def __str__(self) -> str:
        return f"{self.name}, which {len(self.arrived)} of {self._expected()} warps have reached"
