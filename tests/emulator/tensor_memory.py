"""A CTA's tensor memory (TMEM): who holds its columns, and what is in flight on its cells."""

from typing import NamedTuple

import numpy as np

from .errors import KernelError
from .formats import GARBAGE

TMEM_LANES, TMEM_COLUMNS = 128, 512
ALLOCATIONS = 32, 64, 128, 256, 512
# The columns that another kernel holds when a cluster starts. Successive clusters take turns.
NEIGHBOURS = 32, 0, 256

# Each kind of asynchronous access, and the kinds that must have finished before it starts. MMAs
# and copies run in the order of their issue, so they may follow one another.
MMA_READ, MMA_WRITE = "an MMA's read", "an MMA's or a copy's write"
LOAD, STORE = "a tcgen05.ld", "a tcgen05.st"
CONFLICTS = {
    MMA_READ: (STORE,),
    MMA_WRITE: (LOAD, STORE),
    LOAD: (MMA_WRITE, STORE),
    STORE: (MMA_READ, MMA_WRITE, LOAD),
}


class Block(NamedTuple):
    """Some columns of some lanes."""

    lanes: int  # a bit for each
    first: int
    end: int

    def overlaps(self, other: "Block") -> bool:
        return bool(self.lanes & other.lanes) and self.first < other.end and other.first < self.end

    def __str__(self) -> str:
        return f"TMEM columns {self.first} to {self.end}"


def lane_bits(first: int, count: int) -> int:
    return (1 << count) - 1 << first


ALL_TMEM_LANES = lane_bits(0, TMEM_LANES)


def lane_and_column(address: int) -> tuple[int, int]:
    return address >> 16, address & 0xFFFF


class TensorMemory:
    def __init__(self, neighbour: int):
        self.neighbour = neighbour  # it holds the columns below this one
        self.cells: np.ndarray | None = None  # (lane, column), from the first allocation on
        self.held: dict[int, int] = {}  # the columns of each allocation, by its base
        self.most = TMEM_COLUMNS  # that it may ask for
        self.in_flight: dict[str, list[Block]] = {kind: [] for kind in CONFLICTS}

    def allocate(self, columns: int) -> int:
        """The lowest base that is free. A CTA that needs the neighbour's columns waits for them."""
        if columns not in ALLOCATIONS:
            raise KernelError(f"an allocation cannot have {columns} columns of TMEM")
        if columns > self.most:
            raise KernelError("an allocation after a smaller one, or after giving up the permit")
        base = max((base + size for base, size in self.held.items()), default=self.neighbour)
        if base + columns > TMEM_COLUMNS:
            if self.held:
                raise KernelError(f"{columns} more columns of TMEM will never be free")
            base = self.neighbour = 0
        if self.cells is None:
            self.cells = np.full((TMEM_LANES, 4 * TMEM_COLUMNS), GARBAGE, np.uint8).view(np.uint32)
        self.held[base], self.most = columns, columns
        return base

    def free(self, base: int, columns: int) -> None:
        if self.held.get(base) != columns:
            raise KernelError(f"{columns} columns at {base} are not among those held: {self.held}")
        # Not loads: one whose registers have been used is over, and kernels rely on that here.
        block = Block(ALL_TMEM_LANES, base, base + columns)
        self._require_finished("freeing", block, (MMA_READ, MMA_WRITE, STORE))
        del self.held[base]

    def start(self, kind: str, block: Block) -> None:
        """Begin an asynchronous access, which lasts until `finish`."""
        if not any(at <= block.first and block.end <= at + n for at, n in self.held.items()):
            whose = "another kernel's" if block.first < self.neighbour else "not allocated"
            raise KernelError(f"{kind} of {block}, which are {whose}")
        self._require_finished(f"{kind} of", block, CONFLICTS[kind])
        self.in_flight[kind].append(block)

    def finish(self, kind: str, block: Block) -> None:
        self.in_flight[kind].remove(block)

    def _require_finished(self, action: str, block: Block, kinds) -> None:
        for kind in kinds:
            if any(map(block.overlaps, self.in_flight[kind])):
                raise KernelError(f"{action} {block}, while {kind} of them is in flight")
