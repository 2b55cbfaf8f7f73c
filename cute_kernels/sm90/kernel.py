"""The Hopper GEMM: persistent and warp-specialised.

    producer warp --TMA--> ring of stages --WGMMA--> consumer warpgroups --TMA--> output

This file is the outline. The roles are in `producer` and `consumer`, and the barriers between them
in `pipeline`.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from ..call import Call
from ..epilogue.output import Output
from ..epilogue.slices import launch_reduction
from ..load.tma import TmaChannel, TmaMatrix, allocate_ring, view_ring
from ..schedule.groups import GroupSchedule, make_schedule
from ..schedule.scheduler import Schedule
from ..schedule.split_k import SerialSplitK
from ..spec import WARP_THREADS
from .block_scales import ScaleLoader, StagedScales
from .config import Sm90Config
from .consumer import Consumer
from .gather import IndexedRows, RowLoader
from .mainloop import Mainloop
from .pipeline import ClusterCoord, StageBarriers
from .placement import Placement
from .producer import Producer
from .tiling import ROW_LOADERS


def launch(config: Sm90Config, call: Call, stream: CUstream) -> None:
    """Host side: build the descriptors and the schedule, and start the kernel."""
    tiling, split, term = config.tiling, config.spec.split, config.staged_term
    sizes, partition = call.geometry.sizes, call.geometry.partition
    cluster_k = partition.slices if split == "cluster" else 1
    clustered = tiling.cluster_ctas > 1 or split == "cluster"
    schedule = make_schedule(call, config.worker_tile)
    weight_scales = call.weight_scales
    hopper_gemm(
        config,
        TmaMatrix.for_load(call.a, config.a_ring, sharers=tiling.cluster_n),
        TmaMatrix.for_load(call.b, config.b_ring, sharers=tiling.cluster_m),
        None
        if term is None
        else TmaMatrix.for_load(call.aligned_term(config.terms[term]), config.term_ring),
        Output.create(call, config.out_ring),
        schedule,
        (sizes.m, sizes.n),
        SerialSplitK.create(call),
        call.row_sums,
        call.block_scales,
        None
        if weight_scales is None
        else TmaMatrix.for_load(weight_scales, config.weight_scale_ring),
        IndexedRows.create(call),
    ).launch(
        grid=(partition.workers // cluster_k * tiling.cluster_m, tiling.cluster_n, cluster_k),
        cluster=(tiling.cluster_m, tiling.cluster_n, cluster_k) if clustered else None,
        block=(config.threads, 1, 1),
        smem=config.smem_bytes,
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=not tiling.in_order,
    )
    if split == "parallel":
        launch_reduction(call, stream)


@cute.kernel
def hopper_gemm(
    config: cutlass.Constexpr[Sm90Config],
    a: TmaMatrix,
    b: TmaMatrix,
    term: TmaMatrix | None,
    output: Output,
    schedule: Schedule | GroupSchedule,
    sizes: tuple[Int32, Int32],
    serial: SerialSplitK | None,
    row_sums: cute.Tensor | None,
    block_scales: tuple[cute.Tensor, ...] | None,
    weight_scales: TmaMatrix | None,
    indexed: IndexedRows | None,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    coord = ClusterCoord.find(config)
    placement = Placement(config, coord, sizes)

    if warp == config.producer_warp:
        a.prefetch_descriptor()
        b.prefetch_descriptor()
    smem = cutlass.memory.SmemAllocator()
    smem_a = allocate_ring(smem, config.a_ring)
    smem_b = allocate_ring(smem, config.b_ring)
    staging = allocate_ring(smem, config.staging_ring)
    smem_scales = allocate_weight_scales(smem, weight_scales)
    scales = StagedScales.allocate(smem, config, block_scales)
    barriers = StageBarriers.allocate(smem, config, coord)
    barriers.initialise()

    if warp < config.producer_warp:
        if cutlass.const_expr(config.register_split):
            cute.arch.setmaxregister_increase(config.register_split.consumer)
        mainloop = Mainloop.create(config, barriers, smem_a, smem_b, scales, row_sums, smem_scales)
        consumer = Consumer.create(config, placement, mainloop, staging, output, serial)
        consumer.run(schedule.worklist(coord.worker))
    else:
        if cutlass.const_expr(config.register_split):
            cute.arch.setmaxregister_decrease(config.register_split.producer)
        if warp == config.producer_warp:
            from_a = a.connect(smem_a, coord.n, coord.a_sharers)
            from_b = b.connect(smem_b, coord.m, coord.b_sharers)
            from_term = connect_term(config, term, smem_b)
            from_scales = connect_weight_scales(weight_scales, smem_scales)
            producer = Producer(config, placement, barriers, from_a, from_b, from_term, from_scales)
            producer.run(schedule.worklist(coord.worker))
        elif cutlass.const_expr(len(scales) > 0):
            loader = ScaleLoader(config, placement, barriers, scales)
            loader.run(schedule.worklist(coord.worker), turn=warp - config.producer_warp - 1)
        elif cutlass.const_expr(indexed is not None):  # noqa: SIM102 (decided when compiling)
            if warp <= config.producer_warp + ROW_LOADERS:
                stages = smem_a if cutlass.const_expr(config.spec.ragged == "m") else smem_b
                thread = cute.arch.thread_idx()[0] - (config.producer_warp + 1) * WARP_THREADS
                rows = RowLoader(config, placement, barriers, indexed, stages, thread)  # type: ignore[arg-type]
                rows.run(schedule.worklist(coord.worker))


def connect_term(
    config: Sm90Config, term: TmaMatrix | None, smem_b: cute.Tensor
) -> TmaChannel | None:
    return None if term is None else term.connect(view_ring(smem_b, config.term_ring))


def allocate_weight_scales(
    smem: cutlass.memory.SmemAllocator, scales: TmaMatrix | None
) -> cute.Tensor | None:
    return None if scales is None else allocate_ring(smem, scales.ring)


def connect_weight_scales(scales: TmaMatrix | None, ring: cute.Tensor | None) -> TmaChannel | None:
    return None if scales is None else scales.connect(ring)
