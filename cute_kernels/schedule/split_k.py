"""Adding up the slices of a tile inside the GEMM kernel, always in the order of K.

Partial sums stay in fragment order: the thread that reads a value has the same place in its CTA as
the one that wrote it, so every access is a coalesced 16-byte vector.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute

from ..call import DTYPES, VECTOR_BYTES, Call, global_pointer
from ..spec import WARP_THREADS
from .scheduler import Work

VECTOR = VECTOR_BYTES // 4


def _lane_vectors(warp_base: cute.Pointer, values: int) -> cute.Tensor:
    """This lane's `values` sums, among those that a warp keeps at `warp_base`."""
    layout = cute.make_layout((VECTOR, values // VECTOR), stride=(1, VECTOR * WARP_THREADS))
    start = warp_base + cute.arch.lane_idx() * VECTOR
    return cute.make_tensor(start.align(VECTOR_BYTES), layout)


def _as_vectors(fragment: cute.Tensor) -> cute.Tensor:
    layout = cute.make_layout((VECTOR, cute.size(fragment) // VECTOR))
    return cute.make_tensor(fragment.iterator, layout)


def _add_into(sums: cute.Tensor, vectors: cute.Tensor) -> None:
    loaded = cute.make_rmem_tensor(vectors.shape, vectors.element_type)
    cute.autovec_copy(vectors, loaded)
    _as_vectors(sums).store(_as_vectors(sums).load() + loaded.load())


@dataclass(frozen=True)
class SerialSplitK:
    """The serial split: each slice adds the running sum to its own, and passes it on.

    Each warp has its own semaphore. Its flag holds the K step that the running sum has reached,
    and is zero at launch. The sums need no zeroing, because the first slice does not read them.
    """

    sums: cute.Pointer
    flags: cute.Pointer

    @staticmethod
    def create(call: Call) -> "SerialSplitK | None":
        if call.spec.split != "serial":
            return None
        sums = global_pointer(call.workspace_address, DTYPES[call.spec.sum_dtype], VECTOR_BYTES)
        return SerialSplitK(sums, global_pointer(call.flags_address, Int32, 4))

    def semaphore(self, work: Work, warp: Int32, warps: int, values: int) -> "Semaphore":
        """For `warp` of the `warps` that hold a tile, at `values` accumulators per thread."""
        index = work.tile * warps + warp
        return Semaphore(self.sums + Int64(index) * (values * WARP_THREADS), self.flags + index)


@dataclass(frozen=True)
class Semaphore:
    """One warp's running sum of one tile."""

    sums: cute.Pointer
    flag: cute.Pointer

    @cute.jit
    def wait(self, k_step: Int32) -> None:
        reached = Int32(0)
        while reached != k_step:
            reached = cute.arch.load(self.flag, Int32, sem="acquire", scope="gpu")
        cute.arch.sync_warp()

    def add_to(self, fragment: cute.Tensor, index: int) -> None:
        _add_into(fragment, self._vectors(fragment, index))

    def put(self, fragment: cute.Tensor, index: int) -> None:
        cute.autovec_copy(_as_vectors(fragment), self._vectors(fragment, index))

    @cute.jit
    def pass_on(self, k_step: Int32) -> None:
        cute.arch.sync_warp()  # orders every lane's sums before lane 0's release
        if cute.arch.lane_idx() == 0:
            cute.arch.store(self.flag, k_step, sem="release", scope="gpu")

    def _vectors(self, fragment: cute.Tensor, index: int) -> cute.Tensor:
        values = cute.size(fragment)
        return _lane_vectors(self.sums + index * values * WARP_THREADS, values)


@dataclass(frozen=True)
class ClusterExchange:
    """The cluster split: a tile's slices run in one cluster and read one another's shared memory.

    It needs no workspace, and the hardware starts a cluster's CTAs together.
    """

    parked: cute.Pointer  # this warp's region
    first_rank: Int32  # of the CTA with slice 0 of this tile
    rank_step: cutlass.Constexpr[int]

    def park(self, fragment: cute.Tensor, index: int) -> None:
        values = cute.size(fragment)
        region = self.parked + index * values * WARP_THREADS
        cute.autovec_copy(_as_vectors(fragment), _lane_vectors(region, values))

    @cute.jit
    def total(self, shape: cute.Shape, index: Int32, slices: Int32) -> cute.Tensor:
        """Fragment number `index`, summed over every slice."""
        sums = cute.make_rmem_tensor(shape, self.parked.dtype)
        sums.fill(0)
        values = cute.size(shape)
        region = (self.parked + index * values * WARP_THREADS).align(VECTOR_BYTES)
        for k_slice in cutlass.range(slices, unroll=2):
            peer = cute.arch.map_dsmem_ptr(region, self.first_rank + k_slice * self.rank_step)
            _add_into(sums, _lane_vectors(peer, values))
        return sums
