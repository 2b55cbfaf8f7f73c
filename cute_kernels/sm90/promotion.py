"""Mainloops for sums that the tensor cores may not keep, as they truncate each addition.

The tensor cores sum a short run of K in one set of registers. Plain float32 additions, which round
properly, then promote it into another. One consumer's additions hide under another's WGMMAs.
"""

import itertools
from dataclasses import replace

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ..fragments import constant_steps
from ..scheduler import Work
from ..spec import SCALE_BLOCK
from .mainloop import Mainloop, make_accumulators
from .pipeline import Cursor
from .tiling import WGMMA_M
from .wgmma import Product, fragment_places


@cute.jit
def multiply_promoted(mainloop: Mainloop, cursor: Cursor, work: Work) -> Cursor:
    """A whole tile, into the mainloop's accumulators. Nothing is in flight afterwards."""
    config, total = mainloop.config, mainloop.acc
    run = make_accumulators(config, config.run_rows)
    total.fill(0.0)
    if cutlass.const_expr(config.promotes_blocks):
        for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
            mainloop.receive(cursor, work, k)
            _add_blocks(mainloop, run, cursor, k)
            cursor = cursor.next()
    elif cutlass.const_expr(config.spec.products):
        for _ in cutlass.range(work.k_begin, work.k_end, unroll=1):
            cursor = _multiply_parts(mainloop, run, cursor)
            total.store(total.load() + run.load())
    else:
        steps = config.spec.promote_every // config.worker_tile[2]
        inner = replace(mainloop, acc=run)
        for first in cutlass.range(work.k_begin, work.k_end, steps, unroll=1):
            # The compiler must see that a run is never empty. If `run` could skip the loop,
            # ptxas would wait for every WGMMA in turn.
            for i in cutlass.range(
                cutlass.max(cutlass.min(work.k_end - first, steps), 1), unroll=1
            ):
                cursor = inner.step(cursor, work, first + i, i > 0)
            inner.drain(cursor)
            total.store(total.load() + run.load())
    return cursor


def _add_blocks(mainloop: Mainloop, run: cute.Tensor, cursor: Cursor, k_step: Int32) -> None:
    """One stage of FP8. A run is one block of one slab, which leaves registers for two slabs."""
    slabs, blocks = cute.size(mainloop.acc, [1]), mainloop.config.tiling.step_bytes // SCALE_BLOCK
    stage = cursor.stage
    for block, slab in itertools.product(range(blocks), range(slabs)):
        k_bytes = range(block * SCALE_BLOCK, (block + 1) * SCALE_BLOCK)
        mainloop.start(run, Product(stage, stage, slab, k_bytes), accumulate=False)
        if block == slab == 0:
            # Only now, or ptxas would wait for the scales between two WGMMAs.
            mainloop.barriers.wait_scales(cursor)
        if slab == 0:
            scales = [_scales(mainloop, stage, k_step, block, each) for each in range(slabs)]
        warpgroup.wait_group(0)
        if (block + 1, slab + 1) == (blocks, slabs):
            mainloop.barriers.release(stage)
        total, mine = mainloop.acc[None, slab, 0], scales[slab]
        for i in range(cute.size(run)):
            total[i] += run[i] * (mine[0][i] * mine[1][i]) if mine else run[i]
            # Left to sink below the next run's WGMMAs, these would need a copy of this one.
            cute.arch.inline_ptx("// keep {$r0} here", read_only_args=[total[i]])


def _scales(
    mainloop: Mainloop, stage: Int32, k_step: Int32, block: int, slab: int
) -> list[list[Float32]]:
    """A's and B's for each of a slab's accumulators, or none. The compiler merges the repeats."""
    if not mainloop.scales:
        return []
    places, (of_a, of_b) = fragment_places(WGMMA_M, mainloop.config.tiling.tile_n), mainloop.scales
    downs, acrosses = zip(*constant_steps(places), strict=True)
    rows = [slab * WGMMA_M + down for down in downs]
    return [
        of_a.read(mainloop.first_row + places[0][0], rows, block, stage, k_step),
        of_b.read(places[0][1], acrosses, block, stage, k_step),
    ]


def _multiply_parts(mainloop: Mainloop, run: cute.Tensor, cursor: Cursor) -> Cursor:
    """One block of float32 in parts. A stage holds one part of both operands."""
    products, stages = mainloop.config.spec.products, {}
    for part in mainloop.config.a_ring.parts:
        mainloop.barriers.wait_full(cursor)
        stages[part], cursor = cursor.stage, cursor.next()
    for i, (a_part, b_part) in enumerate(products):
        mainloop.start(run, Product(stages[a_part], stages[b_part]), accumulate=i > 0)
        # A stage goes back as soon as its last product is done, which is under this one.
        for part in [part for part in stages if not any(part in pair for pair in products[i:])]:
            warpgroup.wait_group(1)
            mainloop.barriers.release(stages.pop(part))
    warpgroup.wait_group(0)
    for stage in stages.values():
        mainloop.barriers.release(stage)
    return cursor
