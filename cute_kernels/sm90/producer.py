"""The producer: TMA loads from global memory into the ring of stages."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from ..groups import GroupWorklist, k_origin
from ..scheduler import Work, Worklist
from ..tma import TileRow, TmaChannel
from .block_scales import StagedScales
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
    scales: tuple[StagedScales, ...]

    @cute.jit
    def run(self, worklist: Worklist | GroupWorklist) -> None:
        if cutlass.const_expr(self.config.tiling.prefetch and not self.config.spec.ragged):
            self.warm_l2(worklist)
        cute.arch.griddepcontrol_wait()
        cursor, each = self.barriers.producer_start(), self.config.stages_per_step
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            a_tiles, b_tiles = self.operands(work)
            for k in cutlass.range(work.k_begin * each, work.k_end * each, unroll=1):
                stage_full = self.barriers.acquire(cursor)
                a_tiles.load(k, cursor.stage, stage_full)
                b_tiles.load(k, cursor.stage, stage_full)
                self.load_scales(work, k, cursor.stage, stage_full)
                cursor = cursor.next()
        if cutlass.const_expr(self.config.starts_next_kernel):
            cute.arch.griddepcontrol_launch_dependents()
        self.barriers.outlast_peers(cursor)
        if cutlass.const_expr(len(self.scales) > 0):
            cute.arch.inline_ptx("cp.async.wait_all;")  # the lanes outlive the arrivals they owe

    @cute.jit
    def warm_l2(self, worklist: Worklist) -> None:
        """Fetch the first stages while the previous kernel ends. L2 is never stale.

        The workers that read the same rows of an operand take its steps in turn.
        """
        work, order, each = worklist[Int32(0)], worklist.schedule.order, self.config.stages_per_step
        a_tiles, b_tiles = self.operands(work)
        k_begin = work.k_begin * each
        k_end = cutlass.min(k_begin + self.config.tiling.prefetch, work.k_end * each)
        for k in cutlass.range(k_begin + work.col, k_end, order.columns, unroll=1):
            a_tiles.prefetch(k)
        for k in cutlass.range(k_begin + work.row, k_end, order.rows, unroll=1):
            b_tiles.prefetch(k)

    def operands(self, work: Work) -> tuple[TileRow, TileRow]:
        (row, col), (m, n, k) = self.seat.tile(work), self.origin(work)
        return (
            self.a.shifted(m, k).tile_row(row, work.inner, work.outer),
            self.b.shifted(n, k).tile_row(col, work.inner, work.outer),
        )

    def load_scales(
        self, work: Work, k_step: Int32, stage: Int32, stage_full: cute.Pointer
    ) -> None:
        if not self.scales:
            return
        for scales, tile, start in zip(
            self.scales, self.seat.tile(work), self.origin(work)[:2], strict=True
        ):
            scales.load(start + tile * scales.ring.rows, work, k_step, stage)
        cute.arch.cp_async_mbarrier_arrive_noinc(stage_full)

    def origin(self, work: Work) -> list[Int32 | int]:
        """The (M, N, K) element from which a tile's place and its steps are counted."""
        spec, origin = self.config.spec, [0, 0, 0]
        if spec.ragged and work.span:
            start = k_origin(spec, work.span.start) if spec.ragged == "k" else work.span.start
            origin["mnk".index(spec.ragged)] = start
        return origin
