"""Reading an accumulator out of tensor memory, one subtile at a time."""

from dataclasses import dataclass

from cutlass import Int32, cute
from cutlass.cute.nvgpu import tcgen05
from cutlass.tensor_utils import LayoutEnum
from cutlass.utils import blackwell_helpers

from ..call import DTYPES
from .config import Sm100Config

FRAGMENT_COLS = 8


@dataclass(frozen=True)
class Readout:
    """The shape of the TMEM load decides which thread gets which values, and so how they are
    staged: a row for each thread where rows are contiguous, else the fragments of `stmatrix`."""

    from_tmem: cute.TiledCopy
    to_shared: cute.TiledCopy
    mine: cute.Tensor  # in TMEM: (load, row, column, subtile, slot)
    places: cute.Tensor  # of this thread's values within a subtile

    @staticmethod
    def create(config: Sm100Config, acc: cute.Tensor, thread: Int32) -> "Readout":
        ring = config.out_ring
        subtile, dtype = (ring.rows, ring.cols), DTYPES[ring.dtype]
        major = LayoutEnum.ROW_MAJOR if ring.row_major else LayoutEnum.COL_MAJOR
        cta_tile = ring.rows, *config.worker_tile[1:]
        load = blackwell_helpers.get_tmem_load_op(
            cta_tile, major, dtype, acc.element_type, subtile, config.ctas > 1
        )
        if config.spec.promote_every:
            # A thread then has 8 columns and not 32, so a bias and scales fit beside its sums.
            fragments = tcgen05.Ld16x256bOp(tcgen05.Repetition(ring.cols // FRAGMENT_COLS))
            load = cute.make_copy_atom(fragments, acc.element_type)
        subtiles = cute.flat_divide(acc[(None, None), 0, 0, None], subtile)[
            None, None, 0, None, None
        ]
        from_tmem = tcgen05.make_tmem_copy(load, subtiles[None, None, 0, 0])
        store = blackwell_helpers.get_smem_store_op(major, dtype, acc.element_type, from_tmem)
        view = from_tmem.get_slice(thread)
        return Readout(
            from_tmem,
            to_shared=cute.make_tiled_copy_D(store, from_tmem),
            mine=view.partition_S(subtiles),
            places=view.partition_D(cute.make_identity_tensor(subtile)),
        )

    def load(self, slot: Int32, index: Int32) -> cute.Tensor:
        """This thread's part of a subtile, in registers and in the order that `to_shared` takes."""
        sums = cute.make_rmem_tensor(self.places.shape, self.mine.element_type)
        cute.copy(self.from_tmem, self.mine[None, None, None, index, slot], sums)
        cute.arch.fence_view_async_tmem_load()  # tcgen05.wait::ld
        return self.to_shared.retile(sums)
