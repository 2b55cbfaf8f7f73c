"""One warpgroup's WGMMAs over the stages of a tile."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ..call import DTYPES
from ..spec import GemmSpec
from ..tma import require_affine
from .config import WGMMA_M, Sm90Config
from .pipeline import Cursor, StageBarriers

WGMMA_K = 16


def make_wgmma(spec: GemmSpec, n: int) -> cute.TiledMma:
    """A 64 x n x 16 instruction that reads both operands from shared memory."""
    a_major, b_major = (
        OperandMajorMode.K if k_major else OperandMajorMode.MN
        for k_major in (spec.a_k_major, spec.b_k_major)
    )
    shape, source = (WGMMA_M, n, WGMMA_K), warpgroup.OperandSource.SMEM
    op = warpgroup.MmaF16BF16Op(DTYPES[spec.dtype], Float32, shape, source, a_major, b_major)
    return cute.make_tiled_mma(cute.make_mma_atom(op))


@dataclass(frozen=True)
class Mainloop:
    config: cutlass.Constexpr[Sm90Config]
    barriers: StageBarriers
    a: cute.Tensor  # matrix descriptors: (instruction, 64-row slab, K step, stage)
    b: cute.Tensor
    acc: cute.Tensor  # registers: (instruction, 64-row slab, 1)

    @staticmethod
    def create(
        config: Sm90Config,
        barriers: StageBarriers,
        smem_a: cute.Tensor,
        smem_b: cute.Tensor,
        part: Int32,
    ) -> "Mainloop":
        """For the warpgroup that owns part number `part` of each tile's rows."""
        require_affine("a", smem_a)
        require_affine("b", smem_b)
        tiling = config.tiling
        wgmma = make_wgmma(config.spec, tiling.tile_n)
        view = wgmma.get_slice(0)  # every thread of a warpgroup holds the same descriptors
        my_rows = cute.local_tile(smem_a, (tiling.consumer_rows, tiling.tile_k), (part, 0, None))
        acc_shape = wgmma.partition_shape_C((tiling.consumer_rows, tiling.tile_n))
        return Mainloop(
            config,
            barriers,
            a=wgmma.make_fragment_A(view.partition_A(my_rows)),
            b=wgmma.make_fragment_B(view.partition_B(smem_b)),
            acc=cute.make_rmem_tensor(acc_shape, Float32),
        )

    @cute.jit
    def step(self, cursor: Cursor, accumulate: Boolean) -> Cursor:
        """Start a stage's WGMMAs, and release the stage before. A tile's first step overwrites."""
        self.barriers.wait_full(cursor)
        self._issue(cursor.stage, accumulate)
        # Leaving the newest group in flight keeps the tensor cores fed during the release.
        warpgroup.wait_group(1)
        if accumulate:
            self.barriers.release(cursor.previous_stage)
        return cursor.next()

    def drain(self, cursor: Cursor) -> None:
        """Wait for the tile's last WGMMAs. Only then may `acc` be read."""
        warpgroup.wait_group(0)
        self.barriers.release(cursor.previous_stage)

    @cute.jit
    def multiply_promoted(self, cursor: Cursor, k_steps: Int32) -> Cursor:
        """A whole tile, drained, in short runs whose sums are added with proper rounding."""
        assert self.config.spec.promote_every is not None
        run = self.config.spec.promote_every // self.config.tiling.tile_k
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

    def _issue(self, stage: Int32, accumulate: Boolean) -> None:
        wgmma = make_wgmma(self.config.spec, self.config.tiling.tile_n)
        warpgroup.fence()
        for k in range(cute.size(self.a, [2])):
            wgmma.set(warpgroup.Field.ACCUMULATE, accumulate if k == 0 else True)
            a, b = self.a[None, None, k, stage], self.b[None, None, k, stage]
            cute.gemm(wgmma, self.acc, a, b, self.acc)
        warpgroup.commit_group()
