"""Zeroing, in a stage, the part of a ragged K that belongs to other groups.

TMA clips only at a tensor's edge. Both operands are zeroed, since another group's may hold NaN.
"""

import cutlass
from cutlass import Int32, cute

from ..call import VECTOR_BYTES
from ..schedule.groups import k_origin
from ..schedule.scheduler import Span
from ..spec import ELEMENT_BYTES, WARPGROUP_THREADS, TileRing
from .config import Sm90Config
from .pipeline import MASKED_BARRIER

_BITS = {1: cutlass.Int8, 2: cutlass.Int16, 4: cutlass.Int32}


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
    first = k_origin(config.spec, span.start) + k_step * step_k
    kept = Span(span.start - first, span.end - first)
    if (kept.start > 0) | (kept.end < step_k):
        threads = config.tiling.consumers_per_tile * WARPGROUP_THREADS
        _mask(config.a_ring, rings[0][None, None, stage], kept, threads)
        _mask(config.b_ring, rings[1][None, None, stage], kept, threads)
        # WGMMA reads through the async proxy. Ping-pong's turns keep this barrier to one consumer.
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=MASKED_BARRIER, number_of_threads=threads)


@cute.jit
def _mask(
    ring: cutlass.Constexpr[TileRing],
    tile: cute.Tensor,
    kept: Span,
    threads: cutlass.Constexpr[int],
) -> None:
    """Neighbouring threads take neighbouring vectors."""
    size = ELEMENT_BYTES[ring.dtype]
    width = VECTOR_BYTES // size
    per_line = (ring.cols if ring.row_major else ring.rows) // width
    thread = cute.arch.thread_idx()[0] % threads
    for index in cutlass.range(thread, ring.tile_bytes // VECTOR_BYTES, threads, unroll=1):
        line, along = index // per_line, index % per_line
        if cutlass.const_expr(ring.row_major):
            vector = cute.local_tile(tile, (1, width), (line, along))
            _keep(vector, _BITS[size], [along * width + i for i in range(width)], kept)
        else:
            _keep(
                cute.local_tile(tile, (width, 1), (along, line)), _BITS[size], [line] * width, kept
            )


def _keep(vector: cute.Tensor, bits: type[cutlass.Numeric], ks: list[Int32], kept: Span) -> None:
    values = cute.make_rmem_tensor(vector.shape, vector.element_type)
    cute.autovec_copy(vector, values)
    words = cute.recast_tensor(values, bits)
    for i, k in enumerate(ks):
        words[i] = bits(cutlass.select_((k >= kept.start) & (k < kept.end), words[i], bits(0)))
    cute.autovec_copy(values, vector)
