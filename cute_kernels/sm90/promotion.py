"""Mainloops for sums that the tensor cores may not keep, as they truncate each addition.

The tensor cores sum a short run of K in one set of registers. Plain float32 additions, which round
properly, then promote it into another. One consumer's additions hide under another's WGMMAs.
"""

import itertools
from dataclasses import replace

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ..fragments import constant_steps
from ..schedule.scheduler import Work
from ..spec import SCALE_BLOCK
from .mainloop import Mainloop, make_accumulators
from .pipeline import PipelineState
from .tiling import WGMMA_M
from .wgmma import Product, fragment_places


@cute.jit
def multiply_promoted(mainloop: Mainloop, state: PipelineState, work: Work) -> PipelineState:
    """A whole tile, into the mainloop's accumulators. Nothing is in flight afterwards."""
    config, total = mainloop.config, mainloop.acc
    run = make_accumulators(config, config.run_rows)
    total.fill(0.0)
    if cutlass.const_expr(config.promotes_blocks):
        row = _own_row(mainloop)
        for k in cutlass.range(work.k_begin, work.k_end, unroll=config.unrolled_steps):
            mainloop.receive(state, work, k)
            _add_blocks(mainloop, run, row, state.stage, k)
            state = state.next()
    elif cutlass.const_expr(config.spec.products):
        for _ in cutlass.range(work.k_begin, work.k_end, unroll=1):
            state = _multiply_parts(mainloop, run, state)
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
                state = inner.step(state, work, first + i, i > 0)
            inner.drain(state)
            total.store(total.load() + run.load())
    return state


def _own_row(mainloop: Mainloop) -> Int32:
    """This thread's first, in the tile. The shuffle stops ptxas from deriving it in every step."""
    row = mainloop.first_row + fragment_places(WGMMA_M, mainloop.config.tiling.tile_n)[0][0]
    return Int32(cute.arch.shuffle_sync(row, cute.arch.lane_idx()))


def _add_blocks(
    mainloop: Mainloop, run: cute.Tensor, row: Int32, stage: Int32, k_step: Int32
) -> None:
    """One stage of FP8. A run is one block of one slab, which leaves registers for two slabs."""
    tiling, slabs = mainloop.config.tiling, cute.size(mainloop.acc, [1])
    places, blocks = fragment_places(WGMMA_M, tiling.tile_n), tiling.step_bytes // SCALE_BLOCK
    downs, acrosses = zip(*constant_steps(places), strict=True)
    for block, slab in itertools.product(range(blocks), range(slabs)):
        # Shared loads are slow beside WGMMAs, so these are under way before the run starts.
        if mainloop.scales:
            rows = [slab * WGMMA_M + down for down in downs]
            of_rows = mainloop.scales[0].read(row, rows, block, stage, k_step)
            if slab == 0:
                of_cols = mainloop.scales[1].read(places[0][1], acrosses, block, stage, k_step)
        k_bytes = range(block * SCALE_BLOCK, (block + 1) * SCALE_BLOCK)
        mainloop.start(run, Product(stage, stage, slab, k_bytes), accumulate=False)
        warpgroup.wait_group(0)
        if (block + 1, slab + 1) == (blocks, slabs):
            mainloop.barriers.release(stage)
        total = mainloop.acc[None, slab, 0]
        for i in range(cute.size(run)):  # the compiler merges the repeated products of scales
            if mainloop.scales:
                total[i] = cute.math.fma(run[i], of_rows[i] * of_cols[i], total[i])
            else:
                total[i] += run[i]
            # Left to sink below the next run's WGMMAs, these would need a copy of this one.
            cute.arch.inline_ptx("// keep {$r0} here", read_only_args=[total[i]])


def _multiply_parts(mainloop: Mainloop, run: cute.Tensor, state: PipelineState) -> PipelineState:
    """One block of float32 in parts. A stage holds one part of both operands."""
    products, stages = mainloop.config.spec.products, {}
    for part in mainloop.config.a_ring.parts:
        mainloop.barriers.wait_full(state)
        stages[part], state = state.stage, state.next()
    for i, (a_part, b_part) in enumerate(products):
        mainloop.start(run, Product(stages[a_part], stages[b_part]), accumulate=i > 0)
        # A stage goes back as soon as its last product is done, which is under this one.
        for part in [part for part in stages if not any(part in pair for pair in products[i:])]:
            warpgroup.wait_group(1)
            mainloop.barriers.release(stages.pop(part))
    warpgroup.wait_group(0)
    for stage in stages.values():
        mainloop.barriers.release(stage)
    return state
