"""Scales that change along K. They travel through the ring of stages beside their operand.

They may have any strides, which rules out TMA. So each lane of the producer copies single values
with `cp.async`, and reports to the stage's full barrier when they have landed.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from ..call import address_of
from ..scheduler import Work, select
from ..spec import MBARRIER_BYTES, WARP_THREADS
from .config import ScaleRing, Sm90Config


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
