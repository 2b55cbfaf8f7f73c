"""The Blackwell GEMM: persistent and warp-specialised.

    TMA warp --> ring of stages --MMA warp--> two accumulators in TMEM --epilogue warps--> output

While the epilogue empties one accumulator, the next tile's MMAs fill the other. A worker is one CTA
or a pair. Each CTA of a pair loads its 128 rows of A and half of B, and keeps its 128 rows of the
result; the leader issues the MMAs of both.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from cutlass.pipeline import PipelineState, PipelineTmaUmma, PipelineUmmaAsync

from ..call import Call
from ..output import Output, Subtile, SubtileWriter
from ..reduce import launch_reduction
from ..scheduler import Schedule, Work, Worklist
from ..split_k import Relay
from ..tma import TmaChannel, TmaMatrix, allocate_ring
from .config import ACC_STAGES, EPILOGUE_WARPS, MMA_WARP, THREADS, TMA_WARP, Sm100Config
from .mma import TensorCore, accumulators, cta_group
from .pipeline import acc_pipeline, consumer_start, producer_start, stage_pipeline
from .readout import Readout
from .tmem import fence_after_sync, fence_before_sync, tensor_memory

STAGING_BARRIER = 1  # number 0 is `sync_threads`
LEADER = 0


def launch(config: Sm100Config, call: Call, stream: CUstream) -> None:
    """Host side: build the descriptors and the schedule, and start the kernel."""
    split, sizes, partition = config.spec.split, call.geometry.sizes, call.geometry.partition
    blackwell_gemm(
        config,
        TmaMatrix.for_load(call.a, config.a_ring, cta_group=cta_group(config)),
        TmaMatrix.for_load(call.b, config.b_ring, cta_group=cta_group(config)),
        Output.create(call, config.out_ring),
        Schedule.create(sizes, partition, config.worker_tile, cuts_k=split is not None),
        Relay.create(call),
    ).launch(
        grid=(partition.workers * config.ctas, 1, 1),
        cluster=(config.ctas, 1, 1),
        block=(THREADS, 1, 1),
        smem=config.smem_bytes,
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
    if split == "parallel":
        launch_reduction(call, stream)


@cute.kernel
def blackwell_gemm(
    config: cutlass.Constexpr[Sm100Config],
    a: TmaMatrix,
    b: TmaMatrix,
    output: Output,
    schedule: Schedule,
    relay: Relay | None,
) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    worklist, rank = schedule.worklist(block // config.ctas), block % config.ctas

    if warp == TMA_WARP:
        a.prefetch_descriptor()
        b.prefetch_descriptor()
    smem = cutlass.memory.SmemAllocator()
    smem_a = allocate_ring(smem, config.a_ring)
    smem_b = allocate_ring(smem, config.b_ring)
    staging = allocate_ring(smem, config.out_ring)
    stages, accs = stage_pipeline(smem, config), acc_pipeline(smem, config)
    cute.arch.mbarrier_init_fence()
    # Before TMEM is taken: the kernel that this one waits for may have yet to allocate its own.
    cute.arch.griddepcontrol_wait()

    with tensor_memory(smem, config.tmem_columns, config.ctas) as tmem_base:
        acc = accumulators(config, tmem_base)
        if warp == TMA_WARP:
            Loader(config, rank, stages, a.connect(smem_a), b.connect(smem_b)).run(worklist)
        elif warp == MMA_WARP:
            if rank == LEADER:
                tensor_core = TensorCore.create(config, smem_a, smem_b, acc)
                Multiplier(config, stages, accs, tensor_core).run(worklist)
        else:
            readout = Readout.create(config, acc, thread)
            writer = output.writer(staging, readout.to_shared, thread, STAGING_BARRIER)
            Finisher(config, rank, accs, readout, writer, relay).run(worklist)


@dataclass(frozen=True)
class Loader:
    """One warp in each CTA, which keeps its ring of stages full."""

    config: cutlass.Constexpr[Sm100Config]
    rank: Int32
    stages: PipelineTmaUmma
    a: TmaChannel
    b: TmaChannel

    @cute.jit
    def run(self, worklist: Worklist) -> None:
        ctas, stage = self.config.ctas, producer_start(self.config.stages)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            a_tiles = self.a.tile_row(work.row * ctas + self.rank, work.inner, work.outer)
            b_tiles = self.b.tile_row(work.col * ctas + self.rank, work.inner, work.outer)
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                self.stages.producer_acquire(stage)
                stage_full = self.stages.producer_get_barrier(stage)
                a_tiles.load(k, stage.index, stage_full)
                b_tiles.load(k, stage.index, stage_full)
                stage.advance()
        cute.arch.griddepcontrol_launch_dependents()
        self.stages.producer_tail(stage)  # the last commits must still find these barriers


@dataclass(frozen=True)
class Multiplier:
    """One warp in the leader CTA. It waits for no MMA: each commit signals when they are done."""

    config: cutlass.Constexpr[Sm100Config]
    stages: PipelineTmaUmma
    accs: PipelineUmmaAsync
    tensor_core: TensorCore

    @cute.jit
    def run(self, worklist: Worklist) -> None:
        stage, acc = consumer_start(self.config.stages), producer_start(ACC_STAGES)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            self.accs.producer_acquire(acc)
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                self.stages.consumer_wait(stage)
                fence_after_sync()
                self.tensor_core.multiply(stage.index, acc.index, accumulate=k > work.k_begin)
                self.stages.consumer_release(stage)
                stage.advance()
            self.accs.producer_commit(acc)
            acc.advance()


@dataclass(frozen=True)
class Finisher:
    """One warpgroup in each CTA, which empties the accumulators into the output."""

    config: cutlass.Constexpr[Sm100Config]
    rank: Int32
    accs: PipelineUmmaAsync
    readout: Readout
    writer: SubtileWriter
    relay: Relay | None

    @cute.jit
    def run(self, worklist: Worklist) -> None:
        acc = consumer_start(ACC_STAGES)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            self.accs.consumer_wait(acc)
            fence_after_sync()
            if cutlass.const_expr(self.relay is None):
                for index in cutlass.range(self.config.subtiles, unroll=1):
                    self.writer.write([self.take(acc, index)], self.place(worklist, work, index))
            else:
                self.finish_in_turn(worklist, work, acc)
            acc.advance()
        self.writer.close()

    @cute.jit
    def finish_in_turn(self, worklist: Worklist, work: Work, acc: PipelineState) -> None:
        assert self.relay is not None
        config, is_last = self.config, work.k_end == worklist.schedule.k_steps
        warp = self.rank * EPILOGUE_WARPS + self.writer.warp
        baton = self.relay.baton(work, warp, config.relay_warps, config.tiling.tile_n)
        if work.k_begin > 0:
            baton.wait(work.k_begin)
        for index in cutlass.range(config.subtiles, unroll=1):
            sums = self.take(acc, index)
            if work.k_begin > 0:
                baton.add_to(sums, index)
            if is_last:
                self.writer.write([sums], self.place(worklist, work, index))
            else:
                baton.put(sums, index)
        if not is_last:
            baton.pass_on(work.k_end)

    @cute.jit
    def take(self, acc: PipelineState, index: Int32) -> cute.Tensor:
        """One subtile's sums. Taking the last frees the accumulator, before that one is stored."""
        cute.arch.sync_warp()  # a TMEM load needs the whole warp
        sums = self.readout.load(acc.index, index)
        if index == self.config.subtiles - 1:
            fence_before_sync()
            cute.arch.sync_warp()  # one lane arrives for all 32
            with cute.arch.elect_one():
                self.accs.consumer_release(acc)
        return sums

    def place(self, worklist: Worklist, work: Work, index: Int32) -> Subtile:
        return Subtile(
            row=work.row * self.config.ctas + self.rank,
            col=work.col * self.config.subtiles + index,
            inner=work.inner,
            outer=self.writer.output.outer_batch(worklist, work),
        )
