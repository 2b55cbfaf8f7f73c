"""The producer: TMA loads from global memory into the ring of stages."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from ..scheduler import Work, Worklist
from ..tma import TileRow, TmaChannel
from .config import Sm90Config
from .pipeline import ClusterSeat, StageBarriers


@dataclass(frozen=True)
class Producer:
    """One warp that keeps the ring of stages full."""

    config: cutlass.Constexpr[Sm90Config]
    seat: ClusterSeat
    barriers: StageBarriers
    a: TmaChannel
    b: TmaChannel

    @cute.jit
    def run(self, worklist: Worklist) -> None:
        if cutlass.const_expr(self.config.tiling.prefetch):
            self.warm_l2(worklist[Int32(0)])
        cute.arch.griddepcontrol_wait()
        cursor = self.barriers.producer_start()
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            a_tiles, b_tiles = self.operands(work)
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                stage_full = self.barriers.acquire(cursor)
                a_tiles.load(k, cursor.stage, stage_full)
                b_tiles.load(k, cursor.stage, stage_full)
                cursor = cursor.next()
        cute.arch.griddepcontrol_launch_dependents()
        self.barriers.outlast_peers(cursor)

    @cute.jit
    def warm_l2(self, work: Work) -> None:
        """Fetch the first stages while the previous kernel ends. L2 is never stale."""
        a_tiles, b_tiles = self.operands(work)
        k_end = cutlass.min(work.k_begin + self.config.tiling.prefetch, work.k_end)
        for k in cutlass.range(work.k_begin, k_end, unroll=1):
            a_tiles.prefetch(k)
            b_tiles.prefetch(k)

    def operands(self, work: Work) -> tuple[TileRow, TileRow]:
        row, col = self.seat.tile(work)
        return (
            self.a.tile_row(row, work.inner, work.outer),
            self.b.tile_row(col, work.inner, work.outer),
        )
