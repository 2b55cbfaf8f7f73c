"""The producer: TMA loads from global memory into the ring of stages."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from ..load.tma import TileRow, TmaChannel
from ..schedule.groups import GroupWorklist
from ..schedule.scheduler import Work, Worklist
from .config import Sm90Config
from .pipeline import PipelineState, StageBarriers
from .placement import Placement

STEPS_PER_SLAB = 8  # between the prefetches of a staged term


@dataclass(frozen=True)
class Producer:
    """One warp that keeps the ring of stages full."""

    config: cutlass.Constexpr[Sm90Config]
    placement: Placement
    barriers: StageBarriers
    a: TmaChannel
    b: TmaChannel
    term: TmaChannel | None  # the epilogue's staged one
    weight_scales: TmaChannel | None

    @cute.jit
    def run(self, worklist: Worklist | GroupWorklist) -> None:
        if cutlass.const_expr(self.config.tiling.prefetch and not self.config.spec.ragged):
            self.warm_l2(worklist)
        cute.arch.griddepcontrol_wait()
        state, each = self.barriers.producer_start(), self.config.stages_per_step
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            a_tiles, b_tiles = self.operands(work)
            scale_tiles = self.scale_tiles(work)
            for k in cutlass.range(work.k_begin * each, work.k_end * each, unroll=1):
                stage_full = self.barriers.acquire(state, self.config.tma_bytes)
                if cutlass.const_expr(self.config.spec.gathered_mode != "m"):
                    a_tiles.load(k, state.stage, stage_full, self.config.tiling.streams_a)
                if cutlass.const_expr(self.config.spec.gathered_mode != "n"):
                    b_tiles.load(k, state.stage, stage_full)
                if cutlass.const_expr(scale_tiles is not None):
                    scale_tiles.load(self.scale_column(k), state.stage, stage_full)  # type: ignore[union-attr]
                state = state.next()
                self.prefetch_term(work, k)
            state = self.load_term(state, work)
        # Started early, a parallel split's reduction would crowd onto the few SMs that are free.
        if cutlass.const_expr(self.config.spec.split != "parallel"):
            cute.arch.griddepcontrol_launch_dependents()
        self.barriers.outlast_peers(state)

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
            if cutlass.const_expr(self.weight_scales is not None):
                self.scale_tiles(work).prefetch(self.scale_column(k))  # type: ignore[union-attr]
        for k in cutlass.range(k_begin + work.row, k_end, order.rows, unroll=1):
            b_tiles.prefetch(k)

    @cute.jit
    def prefetch_term(self, work: Work, k_step: Int32) -> None:
        """A slab at a time. All at once, every SM's requests would hold up the operands."""
        if cutlass.const_expr(self.term is not None):
            slab = k_step // STEPS_PER_SLAB - 1
            if (k_step % STEPS_PER_SLAB == 0) & (slab >= 0) & (slab < self.config.tiling.consumers):
                self._slab(work, slab).prefetch(self.placement.coord.tile(work)[1])

    def load_term(self, state: PipelineState, work: Work) -> PipelineState:
        for slab in range(self.config.tiling.consumers if self.term else 0):
            stage_full = self.barriers.acquire(state, self.config.term_ring.tile_bytes)
            self._slab(work, slab).load(self.placement.coord.tile(work)[1], state.stage, stage_full)
            state = state.next()
        return state

    def _slab(self, work: Work, slab: Int32 | int) -> TileRow:
        assert self.term is not None
        row = self.placement.coord.tile(work)[0] * self.config.tiling.consumers + slab
        return self.term.tile_row(row, work.inner, work.outer)

    def operands(self, work: Work) -> tuple[TileRow, TileRow]:
        (row, col), (m, n, k) = self.placement.coord.tile(work), self.placement.shift(work)
        return (
            self.a.shifted(m, k).tile_row(row, work.inner, work.outer),
            self.b.shifted(n, k).tile_row(col, work.inner, work.outer),
        )

    def scale_tiles(self, work: Work) -> TileRow | None:
        if self.weight_scales is None:
            return None
        row, down = self.placement.coord.tile(work)[0], self.placement.shift(work)[0]
        return self.weight_scales.shifted(down, 0).tile_row(row, work.inner, work.outer)

    def scale_column(self, k_step: Int32) -> Int32:
        """A group that is longer than a step has its scales loaded again for each."""
        assert self.config.spec.weight is not None
        group = self.config.spec.weight.group
        return k_step // max(group // self.config.tiling.tile_k, 1) if group else Int32(0)
