"""The rings of barriers between the warp roles. Their counts come from the config.

In a pair, the leader CTA's MMA warp works for both. So the loads and the epilogues of both CTAs
report to the leader's barriers, and its commits are multicast to both.
"""

import cutlass
from cutlass import Int32, Int64, cute, pipeline
from cutlass.pipeline import (
    PipelineCpAsync,
    PipelineState,
    PipelineTmaUmma,
    PipelineUmmaAsync,
    PipelineUserType,
)

from ..spec import WARP_THREADS, require
from .config import ACC_STAGES, EPILOGUE_WARPS, SCALE_STAGES, Sm100Config


def stage_pipeline(smem: cutlass.memory.SmemAllocator, config: Sm100Config) -> PipelineTmaUmma:
    """A stage is full when its bytes have landed, and empty when all that read it are done."""
    rings = config.a_ring, config.b_ring, *config.microscale_rings
    loaded = config.ctas * sum(ring.bytes for ring in rings) // config.stages
    require(
        loaded == config.stage_bytes,
        f"a stage's barrier expects {config.stage_bytes} bytes, and its loads bring {loaded}",
    )
    return PipelineTmaUmma.create(
        barrier_storage=smem.allocate_array(Int64, 2 * config.stages),
        num_stages=config.stages,
        producer_group=_arrivals(1),
        consumer_group=_arrivals(config.stage_releases),
        tx_count=config.stage_bytes,
        cta_layout_vmnk=_cluster_layout(config),
        defer_sync=True,
    )


def acc_pipeline(smem: cutlass.memory.SmemAllocator, config: Sm100Config) -> PipelineUmmaAsync:
    """An accumulator is full when its MMAs are done, and empty when the epilogue has read it."""
    return PipelineUmmaAsync.create(
        barrier_storage=smem.allocate_array(Int64, 2 * config.acc_stages),
        num_stages=config.acc_stages,
        producer_group=_arrivals(1),
        consumer_group=_arrivals(config.acc_releases),
        cta_layout_vmnk=_cluster_layout(config),
        defer_sync=True,
    )


def scale_pipeline(smem: cutlass.memory.SmemAllocator) -> PipelineCpAsync:
    """Within one CTA: full when every lane's copies have landed, and empty when they are read."""
    return PipelineCpAsync.create(
        barrier_storage=smem.allocate_array(Int64, 2 * SCALE_STAGES),
        num_stages=SCALE_STAGES,
        producer_group=_arrivals(WARP_THREADS),
        consumer_group=_arrivals(EPILOGUE_WARPS),
        defer_sync=True,
    )


def producer_start(depth: int) -> PipelineState:
    return pipeline.make_pipeline_state(PipelineUserType.Producer, depth)


def consumer_start(depth: int) -> PipelineState:
    return pipeline.make_pipeline_state(PipelineUserType.Consumer, depth)


def accumulator_of(state: PipelineState) -> Int32:
    """The two take turns, even where they share their barriers."""
    return Int32(state.count & ACC_STAGES - 1)


def _arrivals(count: int) -> pipeline.CooperativeGroup:
    return pipeline.CooperativeGroup(pipeline.Agent.Thread, count)


def _cluster_layout(config: Sm100Config) -> cute.Layout:
    """(CTA within an MMA, M, N, K): the cluster is the CTAs of one MMA."""
    return cute.make_layout((config.ctas, 1, 1, 1))
