"""The MMA warp: tcgen05 MMAs from the stages into the accumulators."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute
from cutlass.pipeline import PipelineState, PipelineTmaUmma, PipelineUmmaAsync

from ..schedule.groups import AnyWorklist
from ..schedule.scheduler import Work
from .config import Sm100Config
from .group_edges import GroupEdges
from .mma import TensorCore
from .pipeline import accumulator_of, consumer_start, producer_start
from .tmem import fence_after_sync


@dataclass(frozen=True)
class MmaWarp:
    """One warp in the leader CTA. It waits for no MMA: each commit signals when they are done."""

    config: cutlass.Constexpr[Sm100Config]
    stages: PipelineTmaUmma
    accs: PipelineUmmaAsync
    tensor_core: TensorCore
    edges: GroupEdges | None

    @cute.jit
    def run(self, worklist: AnyWorklist) -> None:
        stage, acc = consumer_start(self.config.stages), producer_start(self.config.acc_stages)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            if cutlass.const_expr(self.config.spec.promote_every):
                for k in cutlass.range(work.k_begin, work.k_end, self.config.run_steps, unroll=1):
                    run_end = cutlass.min(k + self.config.run_steps, work.k_end)
                    stage, acc = self.fill(stage, acc, work, k, run_end)
            else:
                stage, acc = self.fill(stage, acc, work, work.k_begin, work.k_end)

    @cute.jit
    def fill(
        self, stage: PipelineState, acc: PipelineState, work: Work, k_begin: Int32, k_end: Int32
    ) -> tuple[PipelineState, PipelineState]:
        """Sum some K steps in the next accumulator, and hand it to the epilogue warps."""
        self.accs.producer_acquire(acc)
        for k in cutlass.range(k_begin, k_end, unroll=1):
            self.stages.consumer_wait(stage)
            if cutlass.const_expr(self.edges is not None):
                assert self.edges is not None
                self.edges.lead(work, k, stage.index)
            fence_after_sync()
            self.tensor_core.multiply(
                stage.index, accumulator_of(acc), work.col, accumulate=k > k_begin
            )
            self.stages.consumer_release(stage)
            stage.advance()
        self.accs.producer_commit(acc)
        acc.advance()
        return stage, acc
