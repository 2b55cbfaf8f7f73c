"""The consumers' part in zeroing what a stage holds of other groups along K."""

import cutlass
from cutlass import Int32, cute

from ..schedule.masking import clear_outside, kept_of_step
from ..schedule.scheduler import Span
from ..spec import WARPGROUP_THREADS
from .config import Sm90Config
from .pipeline import MASKED_BARRIER


@cute.jit
def mask_stage(
    config: cutlass.Constexpr[Sm90Config],
    rings: tuple[cute.Tensor, cute.Tensor],
    stage: Int32,
    span: Span,
    k_step: Int32,
) -> None:
    """Called by all of a tile's consumers, between a stage's full barrier and its WGMMAs."""
    step_k = config.worker_tile[2]
    kept = kept_of_step(config.spec, span, k_step, step_k)
    if (kept.start > 0) | (kept.end < step_k):
        threads = config.tiling.consumers_per_tile * WARPGROUP_THREADS
        thread = cute.arch.thread_idx()[0] % threads
        clear_outside(config.a_ring, rings[0][None, None, stage], kept, thread, threads)
        clear_outside(config.b_ring, rings[1][None, None, stage], kept, thread, threads)
        # WGMMA reads through the async proxy. Ping-pong's turns keep this barrier to one consumer.
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=MASKED_BARRIER, number_of_threads=threads)
