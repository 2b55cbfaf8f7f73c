"""float32 scales that change with every step along K, which the epilogue warps apply.

A step is shorter than a load from global memory takes. So one more warp in each CTA copies the
scales several steps ahead, into a ring of their own. It copies them value by value, which takes any
strides, and a group or an up that starts anywhere.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.pipeline import PipelineCpAsync, PipelineState

from ..call import VECTOR_BYTES, Call, address_of
from ..fragments import constant_steps
from ..load.predicated import copy_word_if
from ..schedule.groups import AnyWorklist, group_origin
from ..schedule.scheduler import Work, select
from ..spec import WARP_THREADS
from .config import SCALE_STAGES, SUBTILE_COLS, TMEM_LANES, ScaleRing, Sm100Config
from .pipeline import producer_start, scale_pipeline


@dataclass(frozen=True)
class ScaleSources:
    """Built on the host."""

    tensors: tuple[cute.Tensor, ...]  # A's and B's: (rows or their blocks, step, inner, outer)
    up_start: Int32  # the first row of a gated B's second half

    @staticmethod
    def create(call: Call) -> "ScaleSources | None":
        tensors = call.block_scales
        return ScaleSources(tensors, call.geometry.sizes.n // 2) if tensors else None


@dataclass(frozen=True)
class StagedScales:
    config: cutlass.Constexpr[Sm100Config]
    sources: ScaleSources
    staged: tuple[cute.Tensor, ...]  # A's and B's: (value, stage)
    barriers: PipelineCpAsync

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator, config: Sm100Config, sources: ScaleSources | None
    ) -> "StagedScales | None":
        if sources is None:
            return None
        layouts = (cute.make_layout((ring.values, SCALE_STAGES)) for ring in config.scale_rings)
        staged = tuple(smem.allocate_tensor(Float32, layout, VECTOR_BYTES) for layout in layouts)
        return StagedScales(config, sources, staged, scale_pipeline(smem))

    @cute.jit
    def load_all(self, worklist: AnyWorklist, rank: Int32) -> None:
        """All that the scale warp does."""
        stage = producer_start(SCALE_STAGES)
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                self.barriers.producer_acquire(stage)
                self._copy(0, work, rank, k, stage.index)
                self._copy(1, work, rank, k, stage.index)
                self.barriers.producer_commit(stage)  # each lane arrives as its copies land
                cute.arch.sync_warp()  # a lane that lagged by a lap would miss the phase
                stage.advance()
        cute.arch.inline_ptx("cp.async.wait_all;")  # the lanes must outlive their arrivals

    def wait_for(self, stage: PipelineState, places: cute.Tensor) -> "StepScales":
        """`places` are those of an epilogue thread's values within a subtile."""
        self.barriers.consumer_wait(stage)
        of_rows, of_cols = (staged[None, stage.index] for staged in self.staged)
        row_scales = _read(self.config.scale_rings[0], of_rows, places, 0, 0)
        return StepScales(self.config.scale_rings[1], tuple(row_scales), of_cols, places)

    @cute.jit
    def release(self, stage: PipelineState) -> None:
        cute.arch.sync_warp()  # one lane arrives for all 32
        with cute.arch.elect_one():
            self.barriers.consumer_release(stage)

    def _copy(self, mode: int, work: Work, rank: Int32, k_step: Int32, stage: Int32) -> None:
        """Rows past the edge, which are never stored, repeat the last. A step past K has zeros."""
        ring, source, staged = (
            x[mode] for x in (self.config.scale_rings, self.sources.tensors, self.staged)
        )
        rows, steps, *_ = source.shape
        for first in range(0, ring.values, WARP_THREADS):
            value = first + cute.arch.lane_idx()
            row = self._row(mode, work, rank, value * ring.rows_each) // ring.sharing
            place = cutlass.min(row, rows - 1), cutlass.min(k_step, steps - 1)
            copy_word_if(
                k_step < steps,
                staged.iterator + staged.layout((value, stage)),
                address_of(source, (*place, work.inner, work.outer)),
                predicate=value < ring.values if first + WARP_THREADS > ring.values else None,
            )

    def _row(self, mode: int, work: Work, rank: Int32, offset: Int32) -> Int32:
        """The row of A, for mode 0, or of B that lies at an offset in this CTA's accumulator."""
        config, start = self.config, group_origin(self.config.spec, work)[mode]
        if mode == 0:
            return start + (work.row * config.ctas + rank) * TMEM_LANES + offset
        width = config.out_block[1]
        if config.spec.gated:
            start = select(offset < width, 0, self.sources.up_start - width)
        return start + work.col * width + offset


@dataclass(frozen=True)
class StepScales:
    """One epilogue thread's view of one step's."""

    col_ring: cutlass.Constexpr[ScaleRing]
    row_scales: tuple[Float32, ...]
    staged_cols: cute.Tensor
    places: cute.Tensor

    def of_subtile(self, index: Int32) -> list[Float32]:
        """For each of the thread's values. The compiler merges the repeated products."""
        col_scales = _read(self.col_ring, self.staged_cols, self.places, 1, index * SUBTILE_COLS)
        return [a * b for a, b in zip(self.row_scales, col_scales, strict=True)]


def _read(
    ring: ScaleRing, staged: cute.Tensor, places: cute.Tensor, mode: int, start: Int32 | int
) -> list[Float32]:
    """A thread's values lie within 32 aligned rows and columns, which may share one scale."""
    first = (start + places[0][mode]) // ring.rows_each
    steps = [step[mode] // ring.rows_each for step in constant_steps(places)]
    loaded = {step: staged[first + step] for step in sorted(set(steps))}
    return [loaded[step] for step in steps]
