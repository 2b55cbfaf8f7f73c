"""Reducing each row of A over K, from the stages that the tensor cores read anyway."""

import itertools
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warp

from .call import address_of
from .fragments import widen
from .load.predicated import store_if
from .schedule.scheduler import Work
from .spec import WARP_THREADS, WARPGROUP_THREADS, GemmSpec

QUAD = 4  # lanes that share a row
ROWS_EACH = 2  # of every 64, a thread has one row and the row 8 below it
# Each 64 of K are added up first, whatever a stage holds. That keeps the chain of roundings short.
RUN_PIECES = 4


@dataclass(frozen=True)
class RowSums:
    """One warpgroup's rows. `ldmatrix` gives each thread the same values whichever major A has."""

    spec: cutlass.Constexpr[GemmSpec]
    from_shared: cute.TiledCopy
    mine: cute.Tensor  # in shared memory: (load, 64 rows, 16 of K, stage)
    loaded: cute.Tensor  # registers: one stage of that
    places: cute.Tensor  # of this thread's values: ((2 of K, 2 rows, 2 of K), 64 rows, 16 of K)
    target: cute.Tensor  # (row, inner, outer, slice)
    sums: cute.Tensor  # registers: (2 rows, 64 rows)
    run_sums: cute.Tensor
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
        mine = from_shared.get_slice(thread).partition_S(stages)
        by_row = ROWS_EACH, cute.size(places, [1])
        return RowSums(
            spec,
            from_shared,
            mine,
            loaded=cute.make_rmem_tensor(mine[None, None, None, 0].shape, dtype),
            places=places,
            target=target,
            sums=cute.make_rmem_tensor(by_row, Float32),
            run_sums=cute.make_rmem_tensor(by_row, Float32),
            is_wanted=cute.make_rmem_tensor(1, Boolean),
        )

    def start(self, tile_col: Int32) -> None:
        """Begin a tile. Of the tiles that read the same rows, only the first reduces them."""
        self.sums.fill(0.0)
        self.is_wanted[0] = tile_col == 0

    @cute.jit
    def load(self, stage: Int32) -> None:
        """Call after the stage's full barrier."""
        if self.is_wanted[0]:
            cute.copy(self.from_shared, self.mine[None, None, None, stage], self.loaded)

    @property
    def pieces(self) -> int:
        """Of a stage. Each is 16 of K."""
        return int(cute.size(self.loaded, [2]))

    @cute.jit
    def add(self, piece: cutlass.Constexpr[int]) -> None:
        """Call for each piece after `load`. It waits, so the stage may then be released."""
        if self.is_wanted[0]:
            self._add(piece)

    @cute.jit
    def store(self, first_row: Int32, work: Work, k_slice: Int32) -> None:
        if self.is_wanted[0]:
            self._store(first_row, work, k_slice)

    def _add(self, piece: int) -> None:
        words = cute.recast_tensor(self.loaded, Int32)  # each is two values of one row
        for slab, which in itertools.product(range(cute.size(words, [1])), range(ROWS_EACH)):
            pairs = (words[i, slab, piece] for i in range(which, cute.size(words, [0]), ROWS_EACH))
            values = (
                widen(pair, self.spec.dtype, half) for pair in pairs for half in (False, True)
            )
            total = self.run_sums[which, slab] if piece % RUN_PIECES else Float32(-0.0)
            for value in values:
                is_squared = self.spec.row_sums == "sumsq"
                total = cute.math.fma(value, value, total) if is_squared else total + value
            self.run_sums[which, slab] = total
            if piece % RUN_PIECES == RUN_PIECES - 1:
                self.sums[which, slab] += total

    def _store(self, first_row: Int32, work: Work, k_slice: Int32) -> None:
        leads_quad = cute.arch.lane_idx() % QUAD == 0
        for slab in range(cute.size(self.sums, [1])):
            for which in range(ROWS_EACH):
                total = cute.arch.warp_reduction_sum(self.sums[which, slab], threads_in_group=QUAD)
                row = first_row + self.places[(0, which, 0), slab, 0][0]
                address = address_of(self.target, (row, work.inner, work.outer, k_slice))
                store_if(leads_quad & (row < self.target.shape[0]), address, total)
