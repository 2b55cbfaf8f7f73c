"""Scales that change along K. They travel through the ring of stages beside their operand.

The spare warps of the producer's warpgroup load them: in one bulk copy if they are packed, and
otherwise value by value, which takes any strides but holds up the WGMMAs by about a tenth.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from ..call import VECTOR_BYTES, address_of
from ..groups import GroupWorklist
from ..scheduler import Work, Worklist, select
from ..spec import WARP_THREADS
from .config import SCALE_LOADERS, ScaleRing, Sm90Config
from .pipeline import StageBarriers
from .placement import Placement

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

    def copy_values(self, first_row: Int32, work: Work, k_step: Int32, stage: Int32) -> None:
        """Rows past the edge, which are never stored, repeat the last. Blocks past K are zero."""
        ring, (rows, blocks, *_) = self.ring, self.source.shape
        for first, block in itertools.product(
            range(0, ring.values, WARP_THREADS), range(ring.blocks)
        ):
            value, column = first + cute.arch.lane_idx(), k_step * ring.blocks + block
            row = cutlass.min((first_row + value * ring.rows_each) // ring.sharing, rows - 1)
            place = row, cutlass.min(column, blocks - 1), work.inner, work.outer
            target = self.staged.iterator + self.staged.layout((value, block, stage))
            cute.arch.inline_ptx(
                "cp.async.ca.shared.global [{$r0}], [{$r1}], 4, {$r2};",
                read_only_args=[
                    Int32(target.toint()),
                    address_of(self.source, place).toint(),
                    select(column < blocks, 4, 0),  # the bytes to read. Zeros make up the rest
                ],
                predicate=value < ring.values if first + WARP_THREADS > ring.values else None,
            )

    def bulk_bytes(self, first_row: Int32, k_step: Int32) -> list[Int32]:
        """For each block of a step. There are none past the edge of the rows or of K."""
        ring, (rows, blocks, *_) = self.ring, self.source.shape
        size = cutlass.max(cutlass.min(rows - first_row, ring.rows), 0) * SCALE_BYTES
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
                predicate=(cute.arch.lane_idx() == 0) & (size > 0),
            )

    def read(
        self, first: Int32, steps: Sequence[int], block: int, stage: Int32, k_step: Int32
    ) -> list[Float32]:
        """The scales of rows `first + step` of the tile. No step may carry into another scale."""
        each, staged = self.ring.rows_each, self.staged[None, block, stage]
        loaded = {index: staged[first // each + index] for index in {s // each for s in steps}}
        if self.ring.is_packed and (block or self.may_be_void):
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
        cursor = self.barriers.producer_start().skip(turn)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            k = work.k_begin + turn
            while k < work.k_end:
                self.barriers.wait_empty(cursor)
                self.load(work, k, cursor.stage)
                cursor, k = cursor.skip(SCALE_LOADERS), k + SCALE_LOADERS
            turn = k - work.k_end
        cute.arch.inline_ptx("cp.async.wait_all;")  # the lanes must outlive their arrivals

    def load(self, work: Work, k_step: Int32, stage: Int32) -> None:
        barrier, lane = self.barriers.scales_full + stage, cute.arch.lane_idx()
        sides = [(side, self.placement.first(work, mode)) for mode, side in enumerate(self.scales)]
        packed = [(side, first) for side, first in sides if side.ring.is_packed]
        expected = sum((sum(side.bulk_bytes(first, k_step)) for side, first in packed), Int32(0))
        cute.arch.inline_ptx(
            "mbarrier.arrive.expect_tx.shared.b64 _, [{$r0}], {$r1};",
            read_only_args=[Int32(barrier.toint()), expected],
            predicate=lane == 0,
        )
        for side, first in sides:
            if side.ring.is_packed:
                side.copy_bulk(first, work, k_step, stage, barrier)
            else:
                side.copy_values(first, work, k_step, stage)
        if lanes := self.config.copying_lanes:
            cute.arch.inline_ptx(
                "cp.async.mbarrier.arrive.noinc.shared.b64 [{$r0}];",
                read_only_args=[Int32(barrier.toint())],
                predicate=lane < lanes if lanes < WARP_THREADS else None,
            )
