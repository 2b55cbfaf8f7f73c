"""The steps at either end of a group along a ragged K, which the MMA warps mask in their stage.

Only a pair's leader learns that a stage is full, and each CTA must fence its own writes. So the
leader tells its peer's otherwise idle MMA warp, which masks its own part and answers. The two take
strict turns, so one barrier in each CTA will do.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from ..fragments import to_registers
from ..schedule.groups import GroupWorklist
from ..schedule.masking import clear_outside, kept_of_step
from ..schedule.scheduler import Span, Work
from ..spec import WARP_THREADS
from .config import LEADER, PEER, Sm100Config
from .pipeline import consumer_start


@dataclass(frozen=True)
class Handshake:
    """Its arrivals and waits have the cluster's scope, as they order writes to shared memory."""

    barrier: cute.Pointer
    parity: cute.Tensor  # one register

    @staticmethod
    @cute.jit
    def allocate(smem: cutlass.memory.SmemAllocator) -> "Handshake":
        barrier = smem.allocate_array(Int64, 1)
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(barrier, 1)
        return Handshake(barrier, to_registers([Int32(0)], Int32))

    @cute.jit
    def signal(self, rank: cutlass.Constexpr[int]) -> None:
        cute.arch.sync_warp()  # one lane arrives for all 32
        with cute.arch.elect_one():
            cute.arch.inline_ptx(
                "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [{$r0}];",
                read_only_args=[Int32(cute.arch.map_dsmem_ptr(self.barrier, rank).toint())],
            )

    @cute.jit
    def wait(self) -> None:
        has_come = Boolean(False)
        while not has_come:
            has_come = cute.arch.inline_ptx(
                "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 {$w0}, [{$r0}], {$r1};",
                write_only_types=[Boolean],
                read_only_args=[Int32(self.barrier.toint()), self.parity[0]],
            )
        self.parity[0] ^= 1


@dataclass(frozen=True)
class GroupEdges:
    config: cutlass.Constexpr[Sm100Config]
    smem_a: cute.Tensor
    smem_b: cute.Tensor
    handshake: Handshake | None  # in a pair

    @staticmethod
    def create(
        smem: cutlass.memory.SmemAllocator,
        config: Sm100Config,
        smem_a: cute.Tensor,
        smem_b: cute.Tensor,
    ) -> "GroupEdges | None":
        if config.spec.ragged != "k":
            return None
        handshake = Handshake.allocate(smem) if config.has_handshake else None
        return GroupEdges(config, smem_a, smem_b, handshake)

    @cute.jit
    def lead(self, work: Work, k_step: Int32, stage: Int32) -> None:
        """The leader's part, between a stage's full barrier and its MMAs."""
        kept = self._kept(work, k_step)
        if self._is_partial(kept):
            self._mask_with_peer(kept, stage)

    @cute.jit
    def follow(self, worklist: GroupWorklist) -> None:
        """All that the peer's MMA warp does."""
        assert self.handshake is not None
        stage = consumer_start(self.config.stages)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                kept = self._kept(work, k)
                if self._is_partial(kept):
                    self.handshake.wait()
                    self._mask(kept, stage.index)
                    self.handshake.signal(LEADER)
                stage.advance()

    def _kept(self, work: Work, k_step: Int32) -> Span:
        assert work.span is not None
        return kept_of_step(self.config.spec, work.span, k_step, self.config.worker_tile[2])

    def _is_partial(self, kept: Span) -> Boolean:
        return kept.end - kept.start < self.config.worker_tile[2]

    def _mask_with_peer(self, kept: Span, stage: Int32) -> None:
        if self.handshake:
            self.handshake.signal(PEER)
        self._mask(kept, stage)
        if self.handshake:
            self.handshake.wait()

    def _mask(self, kept: Span, stage: Int32) -> None:
        for ring, tiles in (self.config.a_ring, self.smem_a), (self.config.b_ring, self.smem_b):
            clear_outside(ring, tiles[None, None, stage], kept, cute.arch.lane_idx(), WARP_THREADS)
        # The MMAs read through the async proxy, and one lane issues them for all 32.
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
