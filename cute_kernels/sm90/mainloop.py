"""One warpgroup's WGMMAs over the stages of a tile."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ..row_sums import RowSums
from ..spec import WARPGROUP_THREADS
from ..tma import require_affine
from .config import Sm90Config
from .pipeline import Cursor, StageBarriers
from .wgmma import HalfWgmma, Tf32Wgmma, make_wgmma


@dataclass(frozen=True)
class Mainloop:
    config: cutlass.Constexpr[Sm90Config]
    barriers: StageBarriers
    wgmma: HalfWgmma | Tf32Wgmma
    acc: cute.Tensor  # registers: (instruction, 64-row slab, 1)
    row_sums: RowSums | None

    @staticmethod
    def create(
        config: Sm90Config,
        barriers: StageBarriers,
        smem_a: cute.Tensor,
        smem_b: cute.Tensor,
        part: Int32,
        sums_target: cute.Tensor | None = None,
    ) -> "Mainloop":
        """For the warpgroup that owns part number `part` of each tile's rows."""
        require_affine("a", smem_a)
        require_affine("b", smem_b)
        spec, rows, cols = config.spec, config.tiling.consumer_rows, config.tiling.tile_n
        my_rows = cute.local_tile(smem_a, (rows, config.a_ring.cols), (part, 0, None))
        kind = Tf32Wgmma if spec.dtype == "tfloat32" else HalfWgmma
        acc = cute.make_rmem_tensor(make_wgmma(spec, cols).partition_shape_C((rows, cols)), Float32)
        row_sums = None
        if sums_target is not None:
            thread = cute.arch.thread_idx()[0] % WARPGROUP_THREADS
            row_sums = RowSums.create(spec, my_rows, sums_target, thread)
        return Mainloop(config, barriers, kind.create(config, my_rows, smem_b), acc, row_sums)

    @cute.jit
    def step(self, cursor: Cursor, accumulate: Boolean) -> Cursor:
        """Start a stage's WGMMAs, and release the stage before. A tile's first step overwrites."""
        self.barriers.wait_full(cursor)
        warpgroup.fence()
        self.wgmma.issue(self.acc, cursor.stage, accumulate)
        warpgroup.commit_group()
        # Leaving the newest group in flight keeps the tensor cores fed during the release.
        warpgroup.wait_group(1)
        if accumulate:
            self.barriers.release(cursor.previous_stage)
        if cutlass.const_expr(self.row_sums is not None):
            assert self.row_sums is not None
            self.row_sums.add(cursor.stage)
        return cursor.next()

    def drain(self, cursor: Cursor) -> None:
        """Wait for the tile's last WGMMAs. Only then may `acc` be read."""
        warpgroup.wait_group(0)
        self.barriers.release(cursor.previous_stage)

    @cute.jit
    def multiply_promoted(self, cursor: Cursor, k_steps: Int32) -> Cursor:
        """A whole tile, drained, in short runs whose sums are added with proper rounding."""
        assert self.config.spec.promote_every is not None
        run = self.config.spec.promote_every // self.config.worker_tile[2]
        total = cute.make_rmem_tensor(self.acc.shape, Float32)
        total.fill(0.0)
        for done in cutlass.range(0, k_steps, run, unroll=1):
            # The compiler must see that a run is never empty. If `acc` could skip the loop,
            # ptxas would wait for every WGMMA in turn.
            for k in cutlass.range(cutlass.max(cutlass.min(k_steps - done, run), 1), unroll=1):
                cursor = self.step(cursor, k > 0)
            self.drain(cursor)
            total.store(total.load() + self.acc.load())
        self.acc.store(total.load())
        return cursor
