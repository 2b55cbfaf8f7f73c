"""Scales that change along K. They travel through the ring of stages beside their operand.

They may have any strides, which rules out TMA. So the spare warps of the producer's warpgroup copy
them value by value, and each lane reports to a barrier of theirs when its own have landed.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from ..call import address_of
from ..groups import GroupWorklist
from ..scheduler import Work, Worklist, select
from ..spec import MBARRIER_BYTES, WARP_THREADS
from .config import SCALE_LOADERS, ScaleRing, Sm90Config
from .pipeline import StageBarriers
from .placement import Placement


@dataclass(frozen=True)
class StagedScales:
    """One operand's."""

    ring: cutlass.Constexpr[ScaleRing]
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
            staged = smem.allocate_tensor(Float32, layout, MBARRIER_BYTES)
            scales.append(StagedScales(ring, source, staged))
        return tuple(scales)

    def load(self, first_row: Int32, work: Work, k_step: Int32, stage: Int32) -> None:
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

    def read(self, first: Int32, steps: Sequence[int], block: int, stage: Int32) -> list[Float32]:
        """The scales of rows `first + step` of the tile. No step may carry into another scale."""
        each, staged = self.ring.rows_each, self.staged[None, block, stage]
        loaded = {index: staged[first // each + index] for index in {s // each for s in steps}}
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
        for mode, scales in enumerate(self.scales):
            scales.load(self.placement.first(work, mode), work, k_step, stage)
        cute.arch.cp_async_mbarrier_arrive_noinc(self.barriers.scales_full + stage)
