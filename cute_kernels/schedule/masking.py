"""Zeroing, in a stage, the part of a ragged K that belongs to other groups.

TMA clips only at a tensor's edge. Both operands are zeroed, since another group's may hold NaN.
"""

import cutlass
from cutlass import Int32, cute

from ..call import VECTOR_BYTES
from ..spec import ELEMENT_BYTES, GemmSpec, TileRing
from .groups import k_origin
from .scheduler import Span, select

WORD_BYTES = 4
LINES_IN_FLIGHT = 4  # hides shared memory's latency


def kept_of_step(spec: GemmSpec, span: Span, k_step: Int32, step_k: int) -> Span:
    """The part of a K step that lies in its group, counted from the step's first element."""
    first = k_origin(spec, span.start) + k_step * step_k
    return Span(cutlass.max(span.start - first, 0), cutlass.min(span.end - first, step_k))


def clear_outside(
    ring: TileRing, tile: cute.Tensor, kept: Span, thread: Int32, threads: int
) -> None:
    """Each of `threads` threads calls this. Neighbouring threads take neighbouring vectors."""
    if ring.row_major:
        _mask_lines(ring, tile, kept, thread, threads)
    else:
        _zero_lines(ring, tile, Span(0, kept.start), thread, threads)
        _zero_lines(ring, tile, Span(kept.end, ring.cols), thread, threads)


@cute.jit
def _zero_lines(
    ring: cutlass.Constexpr[TileRing],
    tile: cute.Tensor,
    ks: Span,
    thread: Int32,
    threads: cutlass.Constexpr[int],
) -> None:
    """Each line is one place along K, so nothing has to be read."""
    width = VECTOR_BYTES // ELEMENT_BYTES[ring.dtype]
    per_line, zeros = ring.rows // width, cute.make_rmem_tensor((width, 1), tile.element_type)
    cute.recast_tensor(zeros, Int32).fill(0)
    for index in cutlass.range(ks.start * per_line + thread, ks.end * per_line, threads, unroll=1):
        vector = cute.local_tile(tile, (width, 1), (index % per_line, index // per_line))
        cute.autovec_copy(zeros, vector)


@cute.jit
def _mask_lines(
    ring: cutlass.Constexpr[TileRing],
    tile: cute.Tensor,
    kept: Span,
    thread: Int32,
    threads: cutlass.Constexpr[int],
) -> None:
    """Lines run along K. A thread has the same vector of each, and so one mask for them all."""
    size = ELEMENT_BYTES[ring.dtype]
    width = VECTOR_BYTES // size
    per_line = ring.cols // width
    along = thread % per_line
    masks = [_mask(kept, along * width + k, size) for k in range(0, width, WORD_BYTES // size)]
    lines = threads // per_line
    for line in cutlass.range(thread // per_line, ring.rows, lines, unroll=LINES_IN_FLIGHT):
        _apply(masks, cute.local_tile(tile, (1, width), (line, along)))


def _mask(kept: Span, first: Int32, size: int) -> Int32:
    """The kept bits of a word whose elements of `size` bytes start at this place along K."""
    mask, ones = Int32(0), Int32(-1 if size == WORD_BYTES else (1 << 8 * size) - 1)
    for i in range(WORD_BYTES // size):
        mask |= select((first + i >= kept.start) & (first + i < kept.end), ones << 8 * size * i, 0)
    return mask


def _apply(masks: list[Int32], vector: cute.Tensor) -> None:
    values = cute.make_rmem_tensor_like(vector)
    cute.autovec_copy(vector, values)
    words = cute.recast_tensor(values, Int32)
    for i, mask in enumerate(masks):
        words[i] &= mask
    cute.autovec_copy(values, vector)
