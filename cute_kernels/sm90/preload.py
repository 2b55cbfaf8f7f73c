"""Loading the epilogue's terms before a tile's mainloop, which hides their latency.

A load that queues behind the producer's takes over a microsecond, and the epilogue would wait that
long for each subtile.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from ..fragments import Origin, Step, constant_steps, first_place, to_registers
from ..spec import WARP_THREADS
from ..terms import Loaded, TermReader
from .wgmma import fragment_places


@dataclass(frozen=True)
class SpreadRow:
    """A term that is the same in every row. Each lane keeps every 32nd column, for all to use."""

    loaded: Loaded
    first_col: Int32  # of this thread's accumulators, all of which lie a multiple of 8 further on

    def at(self, steps: Sequence[Step]) -> cute.TensorSSA:
        values = {across: self._value(across) for across in {across for _, across in steps}}
        return to_registers([values[across] for _, across in steps], Float32).load()

    def _value(self, across: int) -> Float32:
        lane = across % WARP_THREADS
        kept = self.loaded.value((0, across - lane))
        return Float32(cute.arch.shuffle_sync(kept, self.first_col + lane))


Preloaded = Loaded | SpreadRow


def preload(term: TermReader, origin: Origin, rows: int, cols: int) -> Preloaded:
    """For the block of a warpgroup that starts at `origin`."""
    places = fragment_places(rows, cols)
    if term.spec.along_m or not term.spec.along_n:
        return term.load(first_place(origin, places), constant_steps(places))
    first = origin[0], origin[1] + cute.arch.lane_idx(), origin[2], origin[3]
    steps = [(0, across) for across in range(0, cols, WARP_THREADS)]
    return SpreadRow(term.load(first, steps), places[0][1])
