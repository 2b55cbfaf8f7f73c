"""The self-check's neighbour: a kernel that holds some TMEM on every SM for a while.

A GEMM that starts beside it gets a base address other than zero. One that ignores its base
overwrites the holder's columns, which the holder reports.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import tcgen05

from ..call import Call, global_pointer
from .config import TMEM_LANES, TMEM_MIN_COLUMNS, HolderConfig, HolderState
from .tmem import tensor_memory

LANE_STRIDE = 1 << 16  # a TMEM address has the lane in its upper half
MARK = 0.5  # a value that no product of the check's integers has


def launch(config: HolderConfig, call: Call, stream: CUstream) -> None:
    """The call's flags receive a `HolderState` from every thread."""
    hold_tmem(config, global_pointer(call.flags_address, Int32, 4)).launch(
        grid=(config.blocks, 1, 1),
        block=(TMEM_LANES, 1, 1),
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,  # an SM that is in use cannot change its split for the GEMM
        stream=stream,
    )


@cute.kernel
def hold_tmem(config: cutlass.Constexpr[HolderConfig], states: cute.Pointer) -> None:
    thread = cute.arch.thread_idx()[0]
    my_state = states + cute.arch.block_idx()[0] * TMEM_LANES + thread
    with tensor_memory(cutlass.memory.SmemAllocator(), TMEM_MIN_COLUMNS, ctas=1) as base:
        layout = cute.make_layout((TMEM_LANES, TMEM_MIN_COLUMNS), stride=(LANE_STRIDE, 1))
        held, columns = cute.make_tensor(base, layout), tcgen05.Repetition(TMEM_MIN_COLUMNS)
        store, load = (
            tcgen05.make_tmem_copy(cute.make_copy_atom(op(columns), Float32), held)
            for op in (tcgen05.St32x32bOp, tcgen05.Ld32x32bOp)
        )
        lane = cute.make_rmem_tensor(((TMEM_MIN_COLUMNS, 1), 1, 1), Float32)
        lane.fill(MARK)
        cute.copy(store, lane, store.get_slice(thread).partition_D(held))
        cute.arch.fence_view_async_tmem_store()
        cute.arch.store(my_state, Int32(HolderState.HOLDING.value), sem="relaxed", scope="sys")

        deadline = cute.arch.globaltimer() + config.hold_ns
        while cute.arch.globaltimer() < deadline:
            pass
        cute.arch.sync_warp()

        cute.copy(load, load.get_slice(thread).partition_S(held), lane)
        cute.arch.fence_view_async_tmem_load()
        state = Int32(HolderState.INTACT.value)
        for column in cutlass.range_constexpr(TMEM_MIN_COLUMNS):
            if lane[column] != MARK:
                state = Int32(HolderState.OVERWRITTEN.value)
        cute.arch.store(my_state, state, sem="relaxed", scope="sys")
