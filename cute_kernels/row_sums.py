"""Reducing each row of A over K, from the stages that the tensor cores read anyway."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warp

from .call import address_of
from .predicated import store_if
from .scheduler import Work
from .spec import WARP_THREADS, WARPGROUP_THREADS, GemmSpec

QUAD = 4  # lanes that share a row
ROWS_EACH = 2  # of every 64, a thread has one row and the row 8 below it


@dataclass(frozen=True)
class RowSums:
    """One warpgroup's rows. `ldmatrix` gives each thread the same values whichever major A has."""

    squares: cutlass.Constexpr[bool]
    from_shared: cute.TiledCopy
    mine: cute.Tensor  # in shared memory: (load, 64 rows, 16 of K, stage)
    places: cute.Tensor  # of this thread's values: ((2 of K, 2 rows, 2 of K), 64 rows, 16 of K)
    target: cute.Tensor  # (row, inner, outer, slice)
    sums: cute.Tensor  # registers: (2 rows, 64 rows)
    is_wanted: cute.Tensor  # one register

    @staticmethod
    def create(
        spec: GemmSpec, stages: cute.Tensor, target: cute.Tensor, thread: Int32
    ) -> "RowSums":
        """`stages` is the warpgroup's part of A's ring: (a multiple of 64 rows, K, stage)."""
        dtype, warps = stages.element_type, WARPGROUP_THREADS // WARP_THREADS
        # No such MMA is issued. It only names the fragment that `ldmatrix` fills.
        mma = cute.make_tiled_mma(warp.MmaF16BF16Op(dtype, Float32, (16, 8, 16)), (warps, 1, 1))
        load = warp.LdMatrix8x8x16bOp(transpose=not spec.a_k_major, num_matrices=4)
        from_shared = cute.make_tiled_copy_A(cute.make_copy_atom(load, dtype), mma)
        tile = cute.size(stages, [0]), cute.size(stages, [1])
        places = mma.get_slice(thread).partition_A(cute.make_identity_tensor(tile))
        return RowSums(
            spec.reduction == "sumsq",
            from_shared,
            mine=from_shared.get_slice(thread).partition_S(stages),
            places=places,
            target=target,
            sums=cute.make_rmem_tensor((ROWS_EACH, cute.size(places, [1])), Float32),
            is_wanted=cute.make_rmem_tensor(1, Boolean),
        )

    def start(self, tile_col: Int32) -> None:
        """Begin a tile. Of the tiles that read the same rows, only the first reduces them."""
        self.sums.fill(0.0)
        self.is_wanted[0] = tile_col == 0

    @cute.jit
    def add(self, stage: Int32) -> None:
        """Call between the stage's full barrier and its release."""
        if self.is_wanted[0]:
            self._add(stage)

    @cute.jit
    def store(self, first_row: Int32, work: Work, k_slice: Int32) -> None:
        if self.is_wanted[0]:
            self._store(first_row, work, k_slice)

    def _add(self, stage: Int32) -> None:
        # A stage's values are added up first, which keeps the chain of roundings short.
        stage_sums = cute.make_rmem_tensor(self.sums.shape, Float32)
        stage_sums.fill(0.0)
        for slab in range(cute.size(self.mine, [1])):
            for k in range(cute.size(self.mine, [2])):
                source = self.mine[None, slab, k, stage]
                loaded = cute.make_rmem_tensor(source.shape, source.element_type)
                cute.copy(self.from_shared, source, loaded)
                values = loaded.load().to(Float32)
                for i in range(cute.size(loaded)):
                    stage_sums[i // 2 % ROWS_EACH, slab] += values[i] * (
                        values[i] if self.squares else 1.0
                    )
        self.sums.store(self.sums.load() + stage_sums.load())
        # TMA refills the stage through the async proxy, which must not overtake these reads.
        cute.arch.fence_proxy("async.shared", space="cta")

    def _store(self, first_row: Int32, work: Work, k_slice: Int32) -> None:
        leads_quad = cute.arch.lane_idx() % QUAD == 0
        for slab in range(cute.size(self.sums, [1])):
            for which in range(ROWS_EACH):
                total = cute.arch.warp_reduction_sum(self.sums[which, slab], threads_in_group=QUAD)
                row = first_row + self.places[(0, which, 0), slab, 0][0]
                address = address_of(self.target, (row, work.inner, work.outer, k_slice))
                store_if(leads_quad & (row < self.target.shape[0]), address, total)
