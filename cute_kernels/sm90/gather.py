"""The rows of an operand that an index picks, which TMA cannot load on Hopper.

Two spare warps of the producer's warpgroup copy them with `cp.async`. Eight lanes take one 128-byte
line, so the two warps fill one swizzle atom of eight rows at a time. A thread then has the same
place in every atom, and applies the swizzle once.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ..call import VECTOR_BYTES, Call
from ..fragments import to_registers
from ..load.predicated import copy_vector
from ..schedule.groups import GroupWorklist
from ..schedule.scheduler import Work, select
from ..spec import ELEMENT_BYTES, SWIZZLE_ALIGNMENT
from .config import Sm90Config
from .pipeline import StageBarriers
from .placement import Placement

ATOM_ROWS = 8
LINE_BYTES = SWIZZLE_ALIGNMENT // ATOM_ROWS
LINE_LANES = LINE_BYTES // VECTOR_BYTES


@dataclass(frozen=True)
class IndexedRows:
    """The gathered operand, in bytes."""

    index: cute.Pointer
    address: Int64
    pitch: Uint32
    length: Int32

    @staticmethod
    def create(call: Call) -> "IndexedRows | None":
        if (mode := call.spec.gathered_mode) is None:
            return None
        slot, size = "mn".index(mode), ELEMENT_BYTES[call.spec.dtype]
        pitch, length = call.geometry.strides[slot][0] * size, call.geometry.sizes.k * size
        return IndexedRows(call.row_index, call.addresses[slot], Uint32(pitch), length)


@dataclass(frozen=True)
class RowLoader:
    """One thread of the two warps."""

    config: cutlass.Constexpr[Sm90Config]
    placement: Placement
    barriers: StageBarriers
    source: IndexedRows
    stages: cute.Tensor
    thread: Int32

    @cute.jit
    def run(self, worklist: GroupWorklist) -> None:
        state = self.barriers.producer_start()
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            rows = self.fetch_rows(work)
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                self.barriers.wait_empty(state)
                self.copy_step(rows, k, state.stage)
                cute.arch.cp_async_mbarrier_arrive_noinc(self.barriers.stage_full + state.stage)
                state = state.next()
        cute.arch.inline_ptx("cp.async.wait_all;")  # the lanes must outlive their arrivals

    def fetch_rows(self, work: Work) -> cute.Tensor:
        """A line's lanes hold its rows of eight atoms between them, as registers are scarce.

        Places past the group's end, whose results are never stored, repeat its last row.
        """
        assert work.span is not None
        mode = 0 if self.config.spec.ragged == "m" else 1
        mine = self.thread % LINE_LANES * ATOM_ROWS + self.thread // LINE_LANES
        first, last = self.placement.first(work, mode) + mine, work.span.end - 1
        offsets = range(0, self.config.gathered_ring.rows, LINE_LANES * ATOM_ROWS)
        places = (cutlass.max(cutlass.min(first + offset, last), 0) for offset in offsets)
        return to_registers([Int32(self.source.index[place]) for place in places], Int32)

    def copy_step(self, rows: cute.Tensor, k_step: Int32, stage: Int32) -> None:
        """What lies past K becomes zeros."""
        ring, step_bytes = self.config.gathered_ring, self.config.tiling.step_bytes
        source = self.source
        row, vector = self.thread // LINE_LANES, self.thread % LINE_LANES
        target = Int32(self.stages.iterator.toint()) + stage * ring.tile_bytes
        target += row * LINE_BYTES + (vector ^ row) * VECTOR_BYTES
        first_lane = cute.arch.lane_idx() & -LINE_LANES
        for line in range(0, step_bytes, LINE_BYTES):
            start = k_step * step_bytes + line + vector * VECTOR_BYTES
            size = cutlass.max(cutlass.min(source.length - start, VECTOR_BYTES), 0)
            address = source.address + Int64(select(size > 0, start, 0))
            for atom in range(ring.rows // ATOM_ROWS):
                held, lane = rows[atom // LINE_LANES], first_lane + atom % LINE_LANES
                picked = Uint32(cute.arch.shuffle_sync(held, lane))
                place = target + line * ring.rows + atom * SWIZZLE_ALIGNMENT
                copy_vector(place, address + Int64(picked) * Int64(source.pitch), size)
