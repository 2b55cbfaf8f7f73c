"""The epilogue warps: from the accumulators, through the epilogue, to the output."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.pipeline import PipelineState, PipelineUmmaAsync

from ..epilogue.output import Subtile, SubtileWriter
from ..schedule.groups import AnyWorklist, group_origin
from ..schedule.scheduler import Work, Worklist, select
from ..schedule.split_k import Semaphore, SerialSplitK
from .block_scales import StagedScales, StepScales
from .config import EPILOGUE_WARPS, SCALE_STAGES, Sm100Config
from .pipeline import accumulator_of, consumer_start
from .readout import Readout
from .tmem import fence_after_sync, fence_before_sync


@dataclass(frozen=True)
class Accumulator:
    """Sums in TMEM. Each subtile is taken once, in the order that `in_turn` gives.

    Where the two accumulators overlap, the end of the first is the start of the second. Those
    subtiles are taken first, after which the next MMAs may start beside the rest.
    """

    config: cutlass.Constexpr[Sm100Config]
    accs: PipelineUmmaAsync
    readout: Readout
    slot: PipelineState

    def in_turn(self, turn: Int32) -> Int32:
        """Which of the output's subtiles to make."""
        shared, subtiles = self.config.shared_subtiles, self.config.out_subtiles
        return (turn + select(self._is_first, subtiles - shared, 0)) % subtiles if shared else turn

    @property
    def _is_first(self) -> Boolean:
        return accumulator_of(self.slot) == 0

    @property
    def _last_awaited(self) -> Int32 | int:
        """The last subtile that stands in the way of the next MMAs."""
        shared, last = self.config.shared_subtiles, self.config.subtiles - 1
        return select(self._is_first, last, shared - 1) if shared else last

    @cute.jit
    def take(self, index: Int32) -> cute.Tensor:
        """One subtile's sums. The MMAs are let go as soon as they can be, before it is stored."""
        cute.arch.sync_warp()  # a TMEM load needs the whole warp
        sums = self.readout.load(accumulator_of(self.slot), index)
        if index == self._last_awaited:
            fence_before_sync()
            cute.arch.sync_warp()  # one lane arrives for all 32
            with cute.arch.elect_one():
                self.accs.consumer_release(self.slot)
        return sums


def _factors(scales: StepScales | None, index: Int32) -> list[Float32] | None:
    return scales.of_subtile(index) if scales else None


@dataclass(frozen=True)
class Totals:
    """Promoted sums in registers, whose additions round properly."""

    values: cute.Tensor  # (fragment, subtile)

    @staticmethod
    def zeros(fragment_shape: cute.Shape, subtiles: int) -> "Totals":
        values = cute.make_rmem_tensor((fragment_shape, subtiles), Float32)
        values.fill(0.0)
        return Totals(values)

    @cute.jit
    def add(self, run: Accumulator, scales: StepScales | None = None) -> None:
        # Unrolled, ptxas would load several subtiles before adding one, and spill.
        for index in cutlass.range(run.config.subtiles, unroll=1):
            factors, sums = _factors(scales, index), run.take(index)
            for i in cutlass.range_constexpr(run.config.subtiles):
                if index == i:
                    self._add_to(i, sums, factors)

    def _add_to(self, index: int, sums: cute.Tensor, factors: list[Float32] | None) -> None:
        total = self.take(index)
        for i in range(cute.size(total)):
            value = sums[i].to(Float32)
            total[i] = cute.math.fma(value, factors[i], total[i]) if factors else total[i] + value

    def in_turn(self, turn: Int32) -> Int32:
        return turn

    def take(self, index: Int32 | int) -> cute.Tensor:
        subtile = self.values[None, index]
        return cute.make_tensor(subtile.iterator, cute.get(self.values.layout, [0]))


@dataclass(frozen=True)
class EpilogueWarps:
    """One warpgroup in each CTA, which empties the accumulators into the output."""

    config: cutlass.Constexpr[Sm100Config]
    rank: Int32
    accs: PipelineUmmaAsync
    readout: Readout
    writer: SubtileWriter
    serial: SerialSplitK | None
    scales: StagedScales | None

    @cute.jit
    def run(self, worklist: AnyWorklist) -> None:
        config = self.config
        acc, scale = consumer_start(config.acc_stages), consumer_start(SCALE_STAGES)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            self.writer.prefetch(self.place(worklist, work, 0), *config.out_block)
            if cutlass.const_expr(config.spec.promote_every):
                totals = Totals.zeros(self.writer.fragment_shape, config.subtiles)
                for _ in cutlass.range(work.k_begin, work.k_end, config.run_steps, unroll=1):
                    self.promote(totals, acc, scale)
                    acc.advance()
                    scale.advance()
                self.finish(worklist, work, totals)
            else:
                self.finish(worklist, work, self.wait_for(acc))
                acc.advance()
        self.writer.close()

    def promote(self, totals: Totals, acc: PipelineState, scale: PipelineState) -> None:
        if self.scales is None:
            totals.add(self.wait_for(acc))
        else:
            of_step = self.scales.wait_for(scale, self.writer.offsets)
            totals.add(self.wait_for(acc), of_step)
            self.scales.release(scale)

    def wait_for(self, acc: PipelineState) -> Accumulator:
        self.accs.consumer_wait(acc)
        fence_after_sync()
        return Accumulator(self.config, self.accs, self.readout, acc)

    @cute.jit
    def finish(self, worklist: AnyWorklist, work: Work, tile: Accumulator | Totals) -> None:
        if cutlass.const_expr(self.serial is None):
            for turn in cutlass.range(self.config.out_subtiles, unroll=self.unroll):
                index = tile.in_turn(turn)
                self.writer.write(self.take(tile, index), self.place(worklist, work, index))
        else:
            self.finish_in_turn(worklist, work, tile)

    @cute.jit
    def finish_in_turn(self, worklist: Worklist, work: Work, tile: Accumulator | Totals) -> None:
        assert self.serial is not None
        config = self.config
        warp = self.rank * EPILOGUE_WARPS + self.writer.warp
        semaphore = self.serial.semaphore(work, warp, config.semaphores, config.tiling.tile_n)
        if work.k_begin > 0:
            semaphore.wait(work.k_begin)
        # Each case has its own loop. In a shared one, promoted sums spill.
        if work.k_end == worklist.schedule.k_steps:
            for turn in cutlass.range(config.out_subtiles, unroll=self.unroll):
                index = tile.in_turn(turn)
                halves = self.running_sums(semaphore, work, tile, index)
                self.writer.write(halves, self.place(worklist, work, index))
        else:
            for turn in cutlass.range(config.out_subtiles, unroll=self.unroll):
                index = tile.in_turn(turn)
                halves = self.running_sums(semaphore, work, tile, index)
                self.leave_for_next_slice(semaphore, halves, index)
            semaphore.pass_on(work.k_end)

    @cute.jit
    def running_sums(
        self, semaphore: Semaphore, work: Work, tile: Accumulator | Totals, index: Int32
    ) -> list[cute.Tensor]:
        """Of this slice and those before it."""
        halves = self.take(tile, index)
        if work.k_begin > 0:
            self.add_earlier_slices(semaphore, halves, index)
        cute.arch.sync_warp()  # without this, ptxas takes some 25 more registers
        return halves

    def add_earlier_slices(
        self, semaphore: Semaphore, halves: list[cute.Tensor], index: Int32
    ) -> None:
        for sums, source in zip(halves, self.sources(index), strict=True):
            semaphore.add_to(sums, source)

    def leave_for_next_slice(
        self, semaphore: Semaphore, halves: list[cute.Tensor], index: Int32
    ) -> None:
        for sums, source in zip(halves, self.sources(index), strict=True):
            semaphore.put(sums, source)

    def take(self, tile: Accumulator | Totals, index: Int32) -> list[cute.Tensor]:
        return [tile.take(source) for source in self.sources(index)]

    def sources(self, index: Int32) -> list[Int32]:
        """The subtiles of sums that make one of the output: its own, or the gate's and the up's."""
        return [index, index + self.config.out_subtiles] if self.config.spec.gated else [index]

    def place(self, worklist: AnyWorklist, work: Work, index: Int32 | int) -> Subtile:
        down, across, _ = group_origin(self.config.spec, work)
        return Subtile(
            row=down + (work.row * self.config.ctas + self.rank) * self.config.out_ring.rows,
            col=across + (work.col * self.config.out_subtiles + index) * self.config.out_ring.cols,
            inner=work.inner,
            outer=self.writer.output.outer_batch(worklist, work),
            span=work.span,
        )

    @property
    def unroll(self) -> int:
        """Of the loops over subtiles. TMEM can be indexed at run time, and registers cannot."""
        return self.config.out_subtiles if self.config.spec.promote_every else 1
