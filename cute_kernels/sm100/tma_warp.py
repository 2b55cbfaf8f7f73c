"""The TMA warp: TMA loads from global memory into the ring of stages."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute
from cutlass.pipeline import PipelineTmaUmma

from ..load.tma import TileRow, TmaChannel
from ..schedule.groups import AnyWorklist, group_origin
from ..schedule.scheduler import Work
from .config import Sm100Config
from .microscales import ScaleChannels
from .pipeline import producer_start


@dataclass(frozen=True)
class TmaWarp:
    """One warp in each CTA, which keeps its ring of stages full."""

    config: cutlass.Constexpr[Sm100Config]
    rank: Int32
    stages: PipelineTmaUmma
    a: TmaChannel
    b: TmaChannel
    microscales: ScaleChannels

    @cute.jit
    def run(self, worklist: AnyWorklist) -> None:
        stage = producer_start(self.config.stages)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            a_tiles, b_tiles = self.operands(work)
            scales = self.microscales.of_tile(work, self.rank)
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                self.stages.producer_acquire(stage)
                stage_full = self.stages.producer_get_barrier(stage)
                a_tiles.load(k, stage.index, stage_full)
                b_tiles.load(k, stage.index, stage_full)
                scales.load(k, stage.index, stage_full)
                stage.advance()
        cute.arch.griddepcontrol_launch_dependents()
        self.stages.producer_tail(stage)  # the last commits must still find these barriers

    def operands(self, work: Work) -> tuple[TileRow, TileRow]:
        ctas, (m, n, k) = self.config.ctas, group_origin(self.config.spec, work)
        a, b = self.a.shifted(m, k), self.b.shifted(n, k)
        a_tiles = a.tile_row(work.row * ctas + self.rank, work.inner, work.outer)
        if self.config.spec.gated:
            # A lone CTA's ring takes both halves. A pair takes one each, as B's inner batch.
            batch = (self.rank, work.inner) if ctas > 1 else (work.inner, work.outer)
            return a_tiles, b.tile_row(work.col, *batch)
        return a_tiles, b.tile_row(work.col * ctas + self.rank, work.inner, work.outer)
