"""The barriers that pass operand stages between the producer and the consumers."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int16, Int32, Int64, cute

from ..schedule.scheduler import Work, select
from .config import Sm90Config
from .tiling import Tiling

# Named barriers. Number 0 is `sync_threads`; the first two here have one per consumer.
STAGING_BARRIER = 1
TURN_BARRIER = 4
STAGES_IDLE_BARRIER = 6
MASKED_BARRIER = 7


@dataclass(frozen=True)
class PipelineState:
    """A role's place in the ring. The phase flips with each lap, as the barriers' does."""

    stages: cutlass.Constexpr[int]
    stage: Int32
    phase: Int32

    def next(self) -> "PipelineState":
        wraps = self.stage == self.stages - 1
        stage, phase = select(wraps, 0, self.stage + 1), select(wraps, self.phase ^ 1, self.phase)
        return PipelineState(self.stages, stage, phase)

    def skip(self, count: Int32) -> "PipelineState":
        stage = self.stage + count
        return PipelineState(
            self.stages, stage % self.stages, self.phase ^ (stage // self.stages & 1)
        )

    @property
    def previous_stage(self) -> Int32:
        return select(self.stage == 0, self.stages - 1, self.stage - 1)


@dataclass(frozen=True)
class ClusterCoord:
    """This CTA's place in its cluster: x along M, y along N and, in a cluster split, z along K.

    CTAs in one row of the cluster share their tile of A, and those in one column their tile of B.
    """

    tiling: cutlass.Constexpr[Tiling]
    m: Int32
    n: Int32
    k: Int32

    @staticmethod
    def find(config: Sm90Config) -> "ClusterCoord":
        tiling = config.tiling
        x, y, z = cute.arch.block_idx()  # the grid is a row of clusters along x
        return ClusterCoord(
            tiling,
            m=x & (tiling.cluster_m - 1),
            n=y if tiling.cluster_n > 1 else Int32(0),
            k=z if config.spec.split == "cluster" else Int32(0),
        )

    @property
    def worker(self) -> Int32:
        cluster = cute.arch.block_idx()[0] // self.tiling.cluster_m
        return cluster * cute.arch.grid_dim()[2] + self.k

    def tile(self, work: Work) -> tuple[Int32, Int32]:
        """This CTA's tile row and column, within the cluster's block of tiles."""
        return work.row * self.tiling.cluster_m + self.m, work.col * self.tiling.cluster_n + self.n

    def rank(self, m: Int32 | int, n: Int32 | int) -> Int32:
        return m + self.tiling.cluster_m * (n + self.tiling.cluster_n * self.k)

    @property
    def a_sharers(self) -> Int16:
        return Int16(sum(Int32(1) << self.rank(self.m, n) for n in range(self.tiling.cluster_n)))

    @property
    def b_sharers(self) -> Int16:
        return Int16(sum(Int32(1) << self.rank(m, self.n) for m in range(self.tiling.cluster_m)))


@dataclass(frozen=True)
class StageBarriers:
    """`stage_full` flips when a stage's bytes have landed; `stage_empty`, when all have read it."""

    config: cutlass.Constexpr[Sm90Config]
    stage_full: cute.Pointer
    stage_empty: cute.Pointer
    # Each lane of a consumer warp releases stages to at most one CTA.
    lane_releases: Boolean
    lane_peer: Int32 | None

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator, config: Sm90Config, coord: ClusterCoord
    ) -> "StageBarriers":
        tiling, lane = config.tiling, cute.arch.lane_idx()
        m, n = lane % tiling.cluster_m, lane // tiling.cluster_m
        loads_for_us = (lane < tiling.cluster_ctas) & ((m == coord.m) | (n == coord.n))
        return StageBarriers(
            config,
            stage_full=smem.allocate_array(Int64, config.stages),
            stage_empty=smem.allocate_array(Int64, config.stages),
            lane_releases=loads_for_us,
            lane_peer=coord.rank(m, n) if tiling.cluster_ctas > 1 else None,
        )

    @cute.jit
    def initialise(self) -> None:
        """Called by every thread. No barrier is used, here or by a peer, before it returns."""
        if cute.arch.thread_idx()[0] == 0:
            for stage in cutlass.range_constexpr(self.config.stages):
                cute.arch.mbarrier_init(self.stage_full + stage, self.config.stage_arrivals)
                cute.arch.mbarrier_init(self.stage_empty + stage, self.config.stage_releases)
        cute.arch.mbarrier_init_fence()
        if cutlass.const_expr(self.config.tiling.cluster_ctas > 1):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

    def producer_start(self) -> PipelineState:
        # A fresh barrier reports the phase before it as complete, so the first lap does not wait.
        return PipelineState(self.config.stages, Int32(0), Int32(1))

    def consumer_start(self) -> PipelineState:
        return PipelineState(self.config.stages, Int32(0), Int32(0))

    @cute.jit
    def acquire(self, state: PipelineState, expected_bytes: cutlass.Constexpr[int]) -> cute.Pointer:
        """Wait until a stage is empty, and return the barrier that its loads must report to."""
        self.wait_empty(state)
        full = self.stage_full + state.stage
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, expected_bytes)
        return full

    @cute.jit
    def outlast_peers(self, state: PipelineState) -> None:
        """Keep the CTA alive until its peers' last releases, which land in its shared memory."""
        if cutlass.const_expr(self.config.tiling.cluster_ctas > 1):
            for _ in cutlass.range(self.config.stages, unroll=1):
                self.wait_empty(state)
                state = state.next()

    def wait_empty(self, state: PipelineState) -> None:
        cute.arch.mbarrier_wait(self.stage_empty + state.stage, state.phase)

    def wait_full(self, state: PipelineState) -> None:
        cute.arch.mbarrier_wait(self.stage_full + state.stage, state.phase)

    def let_pass(self, state: PipelineState) -> None:
        """Release a stage unread."""
        self.wait_full(state)
        cute.arch.sync_warp()  # a lane that lagged by a lap would miss the phase
        self.release(state.stage)

    @cute.jit
    def release(self, stage: Int32) -> None:
        if self.lane_releases:
            cute.arch.mbarrier_arrive(self.stage_empty + stage, self.lane_peer)
