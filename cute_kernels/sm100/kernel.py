"""The Blackwell GEMM: persistent and warp-specialised.

    TMA warp --> ring of stages --MMA warp--> two accumulators in TMEM --epilogue warps--> output
                        `--reducer--> row sums, if they are asked for
    scale warp --> ring of float32 block scales, if there are any --> epilogue warps

While the epilogue empties one accumulator, the next MMAs fill the other. A worker is one CTA or a
pair. Each CTA of a pair loads its 128 rows of A and half of B, and keeps its 128 rows of the
result; the leader issues the MMAs of both.

This file is the outline. Each role has its own, and the barriers between them are in `pipeline`.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from ..call import Call
from ..epilogue.output import Output
from ..epilogue.slices import launch_reduction
from ..load.tma import TmaMatrix, allocate_ring
from ..row_sums import RowSums
from ..schedule.groups import GroupSchedule, make_schedule
from ..schedule.scheduler import Schedule
from ..schedule.split_k import SerialSplitK
from ..spec import WARP_THREADS
from .block_scales import ScaleSources, StagedScales
from .config import FIRST_EXTRA_WARP, LEADER, MMA_WARP, TMA_WARP, Sm100Config
from .epilogue_warps import EpilogueWarps
from .group_edges import GroupEdges
from .microscales import ScaleChannels, allocate_scales
from .mma import TensorCore, accumulators, cta_group
from .mma_warp import MmaWarp
from .pipeline import acc_pipeline, stage_pipeline
from .readout import Readout
from .reducer import Reducer
from .tma_warp import TmaWarp
from .tmem import tensor_memory

STAGING_BARRIER = 1  # number 0 is `sync_threads`


def launch(config: Sm100Config, call: Call, stream: CUstream) -> None:
    """Host side: build the descriptors and the schedule, and start the kernel."""
    group, microscales = cta_group(config), zip("mn", config.microscale_rings, strict=False)
    blackwell_gemm(
        config,
        TmaMatrix.for_load(call.a, config.a_ring, cta_group=group),
        TmaMatrix.for_load(call.b, config.b_ring, cta_group=group),
        tuple(TmaMatrix.for_load(call.microscales(x), ring, 1, group) for x, ring in microscales),
        Output.create(call, config.out_ring),
        make_schedule(call, config.worker_tile),
        SerialSplitK.create(call),
        call.row_sums,
        ScaleSources.create(call),
    ).launch(
        grid=(call.geometry.partition.workers * config.ctas, 1, 1),
        cluster=(config.ctas, 1, 1),
        block=(config.threads, 1, 1),
        smem=config.smem_bytes,
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
    if config.spec.split == "parallel":
        launch_reduction(call, stream)


@cute.kernel
def blackwell_gemm(
    config: cutlass.Constexpr[Sm100Config],
    a: TmaMatrix,
    b: TmaMatrix,
    microscales: tuple[TmaMatrix, ...],
    output: Output,
    schedule: Schedule | GroupSchedule,
    serial: SerialSplitK | None,
    sums_target: cute.Tensor | None,
    scale_sources: ScaleSources | None,
) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    worker, rank = block // config.ctas, block % config.ctas

    if warp == TMA_WARP:
        prefetch_descriptors(a, b, *microscales)
    smem = cutlass.memory.SmemAllocator()
    smem_a = allocate_ring(smem, config.a_ring)
    smem_b = allocate_ring(smem, config.b_ring)
    staging = allocate_ring(smem, config.out_ring)
    smem_scales = allocate_scales(smem, config)
    scales = StagedScales.allocate(smem, config, scale_sources)
    stages, accs = stage_pipeline(smem, config), acc_pipeline(smem, config)
    edges = GroupEdges.create(smem, config, smem_a, smem_b)
    cute.arch.mbarrier_init_fence()
    worklist = schedule.worklist(worker)
    # Before TMEM is taken: the kernel that this one waits for may have yet to allocate its own.
    cute.arch.griddepcontrol_wait()

    with tensor_memory(smem, config.tmem_columns, config.ctas) as tmem_base:
        if warp == TMA_WARP:
            channels = ScaleChannels.connect(config, microscales, smem_scales)
            from_a, from_b = a.connect(smem_a), b.connect(smem_b)
            TmaWarp(config, rank, stages, from_a, from_b, channels).run(worklist)
        elif warp == MMA_WARP:
            if rank == LEADER:
                tensor_core = TensorCore.create(config, smem_a, smem_b, smem_scales, tmem_base)
                MmaWarp(config, stages, accs, tensor_core, edges).run(worklist)
            elif cutlass.const_expr(config.has_handshake):
                assert edges is not None
                edges.follow(worklist)
        elif warp >= FIRST_EXTRA_WARP:
            if cutlass.const_expr(sums_target is not None):
                reducer_thread = thread - FIRST_EXTRA_WARP * WARP_THREADS
                row_sums = RowSums.create(config.spec, smem_a, sums_target, reducer_thread)
                Reducer(config, stages, row_sums).run(worklist)
            elif cutlass.const_expr(scales is not None):
                assert scales is not None
                scales.load_all(worklist, rank)
        else:
            readout = Readout.create(config, accumulators(config, tmem_base), thread)
            writer = output.writer(staging, readout.to_shared, thread, STAGING_BARRIER)
            EpilogueWarps(config, rank, accs, readout, writer, serial, scales).run(worklist)


def prefetch_descriptors(*matrices: TmaMatrix) -> None:
    for matrix in matrices:
        matrix.prefetch_descriptor()
