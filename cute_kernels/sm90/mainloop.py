"""One warpgroup's WGMMAs over the stages of a tile."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ..call import DTYPES
from ..load.tma import require_affine
from ..row_sums import RowSums
from ..schedule.scheduler import Work
from ..spec import WARPGROUP_THREADS
from .block_scales import StagedScales
from .config import Sm90Config
from .masking import mask_stage
from .pipeline import PipelineState, StageBarriers
from .tiling import DECODED_K, DECODED_PIECES
from .transposed import TransposedFragments
from .weights import WeightFragments
from .wgmma import INSTRUCTION_BYTES, DslWgmma, Product, PtxWgmma, fragment_layout


@dataclass(frozen=True)
class Mainloop:
    config: cutlass.Constexpr[Sm90Config]
    barriers: StageBarriers
    rings: tuple[cute.Tensor, cute.Tensor]  # A's stages and B's
    part: Int32  # which of the tile's consumers this is
    wgmma: DslWgmma | PtxWgmma
    acc: cute.Tensor  # registers: (instruction, 64-row slab, 1)
    scales: tuple[StagedScales, ...]
    row_sums: RowSums | None

    @staticmethod
    def create(
        config: Sm90Config,
        barriers: StageBarriers,
        smem_a: cute.Tensor,
        smem_b: cute.Tensor,
        scales: tuple[StagedScales, ...] = (),
        sums_target: cute.Tensor | None = None,
        weight_scales: cute.Tensor | None = None,
    ) -> "Mainloop":
        require_affine("a", smem_a)
        require_affine("b", smem_b)
        spec, rows = config.spec, config.tiling.consumer_rows
        group = cute.arch.make_warp_uniform(cute.arch.warp_idx()) >> 2
        part = Int32(0) if config.tiling.pingpong else group
        my_rows = cute.local_tile(smem_a, (rows, config.a_ring.cols), (part, 0, None))
        wgmma: DslWgmma | PtxWgmma
        if weight_scales is None:
            kind = PtxWgmma if spec.dtype == "tfloat32" else DslWgmma
            wgmma = kind.create(config, my_rows, smem_b)
        else:
            fragments = WeightFragments.create(config, smem_a, weight_scales, part)
            wgmma = PtxWgmma.of_weight(fragments, smem_b)
        acc, row_sums = make_accumulators(config, rows), None
        if sums_target is not None:
            thread = cute.arch.thread_idx()[0] % WARPGROUP_THREADS
            row_sums = RowSums.create(spec, my_rows, sums_target, thread)
        return Mainloop(config, barriers, (smem_a, smem_b), part, wgmma, acc, scales, row_sums)

    @property
    def first_row(self) -> Int32:
        """Of this warpgroup, within the tile."""
        return self.part * self.config.tiling.consumer_rows

    @property
    def idle_stages(self) -> cute.Pointer:
        """Room for accumulators, once the last step is done. B's stages follow A's."""
        return cute.recast_ptr(self.rings[0].iterator, dtype=self.acc.element_type)

    def receive(self, state: PipelineState, work: Work, k_step: Int32) -> None:
        """Wait until a stage is ready to be multiplied."""
        self.barriers.wait_full(state)
        if self.config.spec.gathers:  # `cp.async` wrote through the generic proxy
            cute.arch.fence_proxy("async.shared", space="cta")
        if self.config.spec.ragged == "k":
            mask_stage(self.config, self.rings, state.stage, work.span, k_step)

    @cute.jit
    def step(
        self, state: PipelineState, work: Work, k_step: Int32, accumulate: Boolean
    ) -> PipelineState:
        """Start a stage's WGMMAs, and release the stage before. A tile's first step overwrites."""
        self.receive(state, work, k_step)
        groups = self._start_stage(state.stage, accumulate)
        # Leaving the newest stage in flight keeps the tensor cores fed during the release.
        warpgroup.wait_group(groups)
        if accumulate:
            self.barriers.release(state.previous_stage)
        return state.next()

    @cute.jit
    def steps(self, state: PipelineState, work: Work) -> PipelineState:
        for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
            state = self.step(state, work, k, k > work.k_begin)
        return state

    def _start_stage(self, stage: Int32, accumulate: Boolean) -> int:
        """Returns how many groups of WGMMAs that took."""
        if self.config.spec.weight:
            return self._start_decoded(stage, accumulate)
        if self.config.has_a_in_registers:
            return self._start_from_registers(stage, accumulate)
        if self.row_sums is None:
            self.start(self.acc, Product(stage, stage), accumulate)
            return 1
        # The consumers run in step, and a warp issues a WGMMA only as the one before it starts. So
        # sums that all came after the last one would leave the tensor cores idle.
        self.row_sums.load(stage)
        for piece in range(self.row_sums.pieces):
            self._start_piece(stage, piece, accumulate)
            self.row_sums.add(piece)
        return self.row_sums.pieces

    def _start_from_registers(self, stage: Int32, accumulate: Boolean) -> int:
        """Each instruction's fragments are loaded under the WGMMAs before it."""
        fragments = self.wgmma.a
        assert isinstance(fragments, TransposedFragments)
        for piece in range(fragments.instructions):
            # A WGMMA reads its registers as it runs, so the last one that used these must be done.
            warpgroup.wait_group(fragments.instructions - 1)
            fragments.load(stage, piece)
            self._start_piece(stage, piece, accumulate)
        return fragments.instructions

    def _start_decoded(self, stage: Int32, accumulate: Boolean) -> int:
        """Each piece of a weight is decoded under the WGMMAs of the one before it."""
        fragments = self.wgmma.a
        assert isinstance(fragments, WeightFragments)
        for piece in fragments.pieces(stage):
            warpgroup.wait_group(DECODED_PIECES - 1)
            piece.decode()
            product = Product(stage, stage, 0, range(2 * piece.k, 2 * (piece.k + DECODED_K)))
            self.start(self.acc, product, True if piece.k else accumulate)
        return DECODED_PIECES

    def _start_piece(self, stage: Int32, piece: int, accumulate: Boolean) -> None:
        """One instruction's worth of K, as a group of its own."""
        k_bytes = range(piece * INSTRUCTION_BYTES, (piece + 1) * INSTRUCTION_BYTES)
        self.start(self.acc, Product(stage, stage, 0, k_bytes), True if piece else accumulate)

    def start(self, sums: cute.Tensor, product: Product, accumulate: Boolean | bool) -> None:
        """Issue one group of WGMMAs."""
        warpgroup.fence()
        self.wgmma.issue(sums, product, accumulate)
        warpgroup.commit_group()

    def drain(self, state: PipelineState) -> None:
        """Wait for the tile's last WGMMAs. Only then may `acc` be read."""
        warpgroup.wait_group(0)
        self.barriers.release(state.previous_stage)

    @cute.jit
    def let_pass(self, state: PipelineState, work: Work) -> PipelineState:
        """Release a tile's stages unread."""
        for _ in cutlass.range(work.k_begin, work.k_end, unroll=1):
            self.barriers.let_pass(state)
            state = state.next()
        return state


def make_accumulators(config: Sm90Config, rows: int) -> cute.Tensor:
    cols = config.tiling.tile_n
    shape = fragment_layout(cols).partition_shape_C((rows, cols))
    return cute.make_rmem_tensor(shape, DTYPES[config.spec.acc_dtype])
