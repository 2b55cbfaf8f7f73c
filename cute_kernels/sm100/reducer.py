"""The reducer: each row's sum over K, from the stages of A that the MMAs read."""

from dataclasses import dataclass

import cutlass
from cutlass import cute
from cutlass.pipeline import PipelineState, PipelineTmaUmma

from ..row_sums import RowSums
from ..schedule.scheduler import Worklist
from .config import TMEM_LANES, Sm100Config
from .pipeline import consumer_start


@dataclass(frozen=True)
class Reducer:
    """Four further warps. A barrier's count is fixed, so they release even stages they skip."""

    config: cutlass.Constexpr[Sm100Config]
    stages: PipelineTmaUmma
    row_sums: RowSums

    @cute.jit
    def run(self, worklist: Worklist) -> None:
        stage = consumer_start(self.config.stages)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            self.row_sums.start(work.col)
            for _ in cutlass.range(work.k_begin, work.k_end, unroll=1):
                self.stages.consumer_wait(stage)
                cute.arch.sync_warp()  # ldmatrix needs the whole warp
                self.row_sums.load(stage.index)
                for piece in cutlass.range_constexpr(self.row_sums.pieces):
                    self.row_sums.add(piece)
                # TMA refills the stage through the async proxy, which must not overtake the loads.
                cute.arch.fence_proxy("async.shared", space="cta")
                self.release(stage)
                stage.advance()
            self.row_sums.store(work.row * TMEM_LANES, work, worklist.k_slice)

    @cute.jit
    def release(self, stage: PipelineState) -> None:
        """A plain arrival. The pipeline's own release is a commit, which tracks only MMAs."""
        cute.arch.sync_warp()  # one lane arrives for all 32
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.stages.sync_object_empty.get_barrier(stage.index))
