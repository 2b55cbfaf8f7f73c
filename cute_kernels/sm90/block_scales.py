"""Scales that change along K. They travel through the ring of stages beside their operand.

The spare warps of the producer's warpgroup load them. Every load that a thread makes from global
memory holds up the WGMMAs. So packed scales come in one bulk copy, and those that many rows share
are fetched for 32 steps at once. The rest are copied value by value, which takes any strides.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from ..call import VECTOR_BYTES, address_of
from ..fragments import to_registers
from ..load.predicated import copy_word_if, load_if
from ..schedule.groups import GroupWorklist
from ..schedule.scheduler import Work, Worklist, select
from ..spec import WARP_THREADS
from .config import ScaleRing, Sm90Config
from .pipeline import StageBarriers
from .placement import Placement
from .tiling import SCALE_LOADERS

SCALE_BYTES = 4


@dataclass(frozen=True)
class StagedScales:
    """One operand's."""

    ring: cutlass.Constexpr[ScaleRing]
    may_be_void: cutlass.Constexpr[bool]  # a tile's only step may lie past K
    source: cute.Tensor  # (rows or their blocks, blocks of K, inner, outer)
    staged: cute.Tensor  # (value, block of K, stage)

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        config: Sm90Config,
        sources: tuple[cute.Tensor, ...] | None,
    ) -> "tuple[StagedScales, ...]":
        """A's and B's, or none."""
        scales = []
        for ring, source in zip(config.scale_rings, sources or (), strict=True):
            layout = cute.make_layout((ring.values, ring.blocks, ring.depth))
            staged = smem.allocate_tensor(Float32, layout, VECTOR_BYTES)
            scales.append(StagedScales(ring, config.spec.ragged is not None, source, staged))
        return tuple(scales)

    def copy_values(
        self, row_at: Callable[[Int32], Int32], work: Work, k_step: Int32, stage: Int32
    ) -> None:
        """Rows past the edge, which are never stored, repeat the last. Blocks past K are zero."""
        ring, (rows, blocks, *_) = self.ring, self.source.shape
        for first, block in itertools.product(
            range(0, ring.values, WARP_THREADS), range(ring.blocks)
        ):
            value, column = first + cute.arch.lane_idx(), k_step * ring.blocks + block
            row = cutlass.min(row_at(value) // ring.sharing, rows - 1)
            place = row, cutlass.min(column, blocks - 1), work.inner, work.outer
            target = self.staged.iterator + self.staged.layout((value, block, stage))
            is_mine = value < ring.values if first + WARP_THREADS > ring.values else None
            copy_word_if(column < blocks, target, address_of(self.source, place), is_mine)

    def fetch_shared(self, first_row: Int32, work: Work, k_step: Int32) -> cute.Tensor:
        """The few scales of a step, if many rows share each. Every lane asks for another step."""
        ring, (rows, blocks, *_), words = self.ring, self.source.shape, []
        for block, value in itertools.product(range(ring.blocks), range(ring.values)):
            row = cutlass.min((first_row + value * ring.rows_each) // ring.sharing, rows - 1)
            column = k_step * ring.blocks + block
            address = address_of(self.source, (row, column, work.inner, work.outer))
            words += load_if(column < blocks, address, SCALE_BYTES)
        return to_registers([word.bitcast(Float32) for word in words], Float32)

    def put_shared(self, fetched: cute.Tensor, stage: Int32) -> None:
        for i in range(cute.size(fetched)):
            self.staged[None, None, stage][i] = fetched[i]

    def bulk_bytes(self, first_row: Int32, k_step: Int32) -> list[Int32]:
        """For each block of a step. There are none past the edge of the rows or of K."""
        ring, (rows, blocks, *_) = self.ring, self.source.shape
        size = cutlass.max(cutlass.min(rows - first_row, ring.rows), 0) * SCALE_BYTES
        size = (size + VECTOR_BYTES - 1) & -VECTOR_BYTES  # the last vector may end in padding
        return [select(k_step * ring.blocks + i < blocks, size, 0) for i in range(ring.blocks)]

    def copy_bulk(
        self, first_row: Int32, work: Work, k_step: Int32, stage: Int32, barrier: cute.Pointer
    ) -> None:
        """What this leaves out stays stale: rows that are never stored, and blocks past K."""
        for block, size in enumerate(self.bulk_bytes(first_row, k_step)):
            place = first_row, k_step * self.ring.blocks + block, work.inner, work.outer
            target = self.staged.iterator + self.staged.layout((0, block, stage))
            cute.arch.inline_ptx(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                "[{$r0}], [{$r1}], {$r2}, [{$r3}];",
                read_only_args=[
                    Int32(target.toint()),
                    address_of(self.source, place).toint(),
                    size,
                    Int32(barrier.toint()),
                ],
                predicate=size > 0,
            )

    def read(
        self, first: Int32, steps: Sequence[int], block: int, stage: Int32, k_step: Int32
    ) -> list[Float32]:
        """The scales of rows `first + step` of the tile. No step may carry into another scale."""
        each, staged = self.ring.rows_each, self.staged[None, block, stage]
        loaded = {index: staged[first // each + index] for index in {s // each for s in steps}}
        if self.ring.kind == "packed" and (block or self.may_be_void):
            is_inside = k_step * self.ring.blocks + block < self.source.shape[1]
            loaded = {
                i: Float32(cutlass.select_(is_inside, x, Float32(0))) for i, x in loaded.items()
            }
        return [loaded[step // each] for step in steps]


@dataclass(frozen=True)
class ScaleLoader:
    """One of the warps that take the steps in turn. Beside WGMMAs, one alone would be too slow."""

    config: cutlass.Constexpr[Sm90Config]
    placement: Placement
    barriers: StageBarriers
    scales: tuple[StagedScales, ...]

    @cute.jit
    def run(self, worklist: Worklist | GroupWorklist, turn: Int32) -> None:
        cute.arch.griddepcontrol_wait()
        state = self.barriers.producer_start().skip(turn)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            k = work.k_begin + turn
            while k < work.k_end:
                fetched = self.fetch_shared(work, k + cute.arch.lane_idx() * SCALE_LOADERS)
                turns = cutlass.min(cute.ceil_div(work.k_end - k, SCALE_LOADERS), WARP_THREADS)
                for lane in cutlass.range(turns, unroll=1):
                    self.barriers.wait_empty(state)
                    if cute.arch.lane_idx() == lane:
                        self.lead(work, k, state.stage, fetched)
                    self.copy_values(work, k, state.stage)
                    cute.arch.sync_warp()  # a lane that lagged by a lap would miss the phase
                    state, k = state.skip(SCALE_LOADERS), k + SCALE_LOADERS
            turn = k - work.k_end
        cute.arch.inline_ptx("cp.async.wait_all;")  # the lanes must outlive their arrivals

    def fetch_shared(self, work: Work, k_step: Int32) -> tuple[cute.Tensor, ...]:
        sides = self._sides(work, "shared")
        return tuple(side.fetch_shared(first, work, k_step) for side, first in sides)

    def lead(self, work: Work, k_step: Int32, stage: Int32, fetched: Sequence[cute.Tensor]) -> None:
        """The part of a step that one lane does."""
        for (side, _), values in zip(self._sides(work, "shared"), fetched, strict=True):
            side.put_shared(values, stage)
        barrier, packed = self.barriers.stage_full + stage, self._sides(work, "packed")
        expected = sum((sum(side.bulk_bytes(first, k_step)) for side, first in packed), Int32(0))
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, expected)
        for side, first in packed:
            side.copy_bulk(first, work, k_step, stage, barrier)

    def copy_values(self, work: Work, k_step: Int32, stage: Int32) -> None:
        if modes := [mode for mode, side in enumerate(self.scales) if side.ring.kind == "strided"]:
            for mode in modes:
                row_at = functools.partial(self.placement.row, work, mode)
                self.scales[mode].copy_values(row_at, work, k_step, stage)
            cute.arch.cp_async_mbarrier_arrive_noinc(self.barriers.stage_full + stage)

    def _sides(self, work: Work, kind: str) -> list[tuple[StagedScales, Int32]]:
        """Each operand whose scales are of this kind, with its tile's first row."""
        of_kind = ((mode, side) for mode, side in enumerate(self.scales) if side.ring.kind == kind)
        return [(side, self.placement.first(work, mode)) for mode, side in of_kind]
