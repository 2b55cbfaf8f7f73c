"""The one owner of a CTA's tensor memory, and the fences that pass it between threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import cutlass
from cutlass import Float32, Int32, cute

OWNER_WARP = 0


@contextmanager
def tensor_memory(
    smem: cutlass.memory.SmemAllocator, columns: int, ctas: int
) -> Iterator[cute.Pointer]:
    """Hold `columns` of TMEM in each of `ctas` CTAs. Every thread enters, and every thread leaves.

    Yields the base address. It is not zero if another kernel holds TMEM on this SM, so nothing else
    makes a TMEM pointer. Entering also synchronises the CTAs, and leaving waits for them all.
    """
    mailbox = smem.allocate_array(Int32, 1)
    if ctas > 1:
        _meet(ctas)  # a pair allocates together, so the peer must be running
    _allocate(mailbox, columns, ctas)
    _meet(ctas)
    base = cute.arch.retrieve_tmem_ptr(Float32, alignment=16, ptr_to_buffer_holding_addr=mailbox)
    yield base
    _meet(ctas)
    _release(base, columns, ctas)


def fence_before_sync() -> None:
    """Order this thread's earlier tensor-core operations before its next barrier arrival."""
    cute.arch.inline_ptx("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    """Order this thread's later tensor-core operations after the barrier that it waited on."""
    cute.arch.inline_ptx("tcgen05.fence::after_thread_sync;")


def _meet(ctas: int) -> None:
    cute.arch.sync_warp()  # the barriers below need whole warps
    fence_before_sync()
    if ctas > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    fence_after_sync()


@cute.jit
def _allocate(
    mailbox: cute.Pointer, columns: cutlass.Constexpr[int], ctas: cutlass.Constexpr[int]
) -> None:
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == OWNER_WARP:
        cute.arch.alloc_tmem(columns, mailbox, is_two_cta=ctas > 1)
        # Until a CTA gives up its right to allocate again, others cannot share the SM's TMEM.
        cute.arch.relinquish_tmem_alloc_permit(is_two_cta=ctas > 1)


@cute.jit
def _release(
    base: cute.Pointer, columns: cutlass.Constexpr[int], ctas: cutlass.Constexpr[int]
) -> None:
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == OWNER_WARP:
        cute.arch.dealloc_tmem(base, columns, is_two_cta=ctas > 1)
