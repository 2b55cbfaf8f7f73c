"""The way out: registers to a staging ring in shared memory, and from there to the output.

One warpgroup drives one `SubtileWriter`. Warpgroups share nothing here, so one can store while
another multiplies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from ..call import Call, address_of
from ..fragments import Origin, Step, constant_steps, first_place
from ..load.predicated import store_if
from ..load.tma import TmaChannel, TmaMatrix, view_ring
from ..schedule.groups import GroupWorklist
from ..schedule.scheduler import Span, Work, Worklist, select
from ..spec import WARP_THREADS, WARPGROUP_THREADS, Store, Term, TileRing
from .blocks import row_peaks, store_scales
from .direct import lane_steps, store_each, store_runs
from .evaluator import Epilogue

PAST_ANY_EDGE = 2**30
LOADS_IN_FLIGHT = 8  # hides shared memory's latency, and spares the registers


class Subtile(NamedTuple):
    """The place of a staging tile in the output: its first element."""

    row: Int32
    col: Int32
    inner: Int32
    outer: Int32
    span: Span | None = None  # of its group

    def origin_of(self, term: Term) -> Origin:
        """A void group's scales may hold anything, so they lie past the edge and read 0."""
        row = self.row
        if term.is_scale and self.span is not None:
            row = select(self.span.is_void, PAST_ANY_EDGE, row)
        return row, self.col, self.inner, self.outer


@dataclass(frozen=True)
class Output:
    """Where a kernel's results go, and what happens to them on the way. Built on the host."""

    ring: cutlass.Constexpr[TileRing]
    ragged_mode: cutlass.Constexpr[int | None]  # along which groups lie side by side
    epilogue: Epilogue
    tmas: tuple[TmaMatrix, ...]  # one for each staged store, if TMA can make them
    tensors: tuple[cute.Tensor, ...]  # the same, for what TMA cannot store
    direct: tuple[cute.Tensor, ...]  # one for each other store
    slice_pitch: Int32 | None  # outer batches from one slice's partial sums to the next

    @staticmethod
    def create(call: Call, ring: TileRing) -> "Output":
        spec = call.spec
        if spec.split == "parallel":
            partials, slice_pitch = (
                TmaMatrix.for_store(call.partials, ring),
                call.geometry.sizes.outer,
            )
            return Output(
                ring, None, Epilogue.identity(ring.dtype), (partials,), (), (), slice_pitch
            )
        ragged_mode = "mn".index(spec.ragged) if spec.has_ragged_output else None
        staged = spec.epilogue.staged
        aligned = map(call.aligned_output, staged if spec.tma_store else ())
        tmas = tuple(TmaMatrix.for_store(tensor, ring) for tensor in aligned)
        tensors = tuple(map(call.output, staged)) if spec.has_ragged_output or not tmas else ()
        direct = tuple(call.output(store) for store in spec.epilogue.stores if store.dtype)
        return Output(ring, ragged_mode, Epilogue.create(call), tmas, tensors, direct, None)

    def outer_batch(self, worklist: Worklist | GroupWorklist, work: Work) -> Int32:
        if self.slice_pitch is None:
            return work.outer
        assert isinstance(worklist, Worklist)
        return work.outer + worklist.k_slice * self.slice_pitch

    def writer(
        self, staging: cute.Tensor, to_shared: cute.TiledCopy, thread: Int32, barrier: Int32 | int
    ) -> "SubtileWriter":
        """The writer of a warpgroup whose fragments `to_shared` lays out as one staging tile."""
        mine = to_shared.get_slice(thread)
        slot = cute.make_rmem_tensor(1, Int32)
        slot[0] = Int32(0)
        for tma in self.tmas:
            tma.prefetch_descriptor()
        return SubtileWriter(
            output=self,
            channels=tuple(tma.connect(staging) for tma in self.tmas),
            staging=staging,
            to_shared=to_shared,
            my_staging=mine.partition_D(staging),
            offsets=mine.partition_S(cute.make_identity_tensor((self.ring.rows, self.ring.cols))),
            thread=thread,
            warp=cute.arch.make_warp_uniform(thread // WARP_THREADS),
            barrier=Int32(barrier),
            slot=slot,
        )


@dataclass(frozen=True)
class SubtileWriter:
    """`stage` and `send` take a finished subtile out; `write` applies the epilogue first."""

    output: Output
    channels: tuple[TmaChannel, ...]
    staging: cute.Tensor
    to_shared: cute.TiledCopy
    my_staging: cute.Tensor
    offsets: cute.Tensor  # of this thread's values within a subtile
    thread: Int32
    warp: Int32
    barrier: Int32
    slot: cute.Tensor  # one register: the ring position, which carries over from tile to tile

    @property
    def fragment_shape(self) -> cute.Shape:
        return self.offsets.shape

    def prefetch(self, corner: Subtile, rows: int, cols: int) -> None:
        """Fetch the epilogue's inputs for the block of results that starts at `corner`."""
        for term in self.output.epilogue.terms:
            term.prefetch(corner.origin_of(term.spec), rows, cols, self.thread)

    def gather(self, subtile: Subtile) -> list[list[Float32]]:
        """The epilogue's terms, for this thread's part of a subtile."""
        return [
            term.gather(subtile.origin_of(term.spec), self.offsets)
            for term in self.output.epilogue.terms
        ]

    def write(self, sums: Sequence[cute.Tensor], subtile: Subtile) -> None:
        """`sums` is one fragment, or a gate's and an up's."""
        self.store(self.finish(sums, self.gather(subtile)), subtile)

    def finish(
        self, sums: Sequence[cute.Tensor], terms: Sequence[Sequence[Float32]]
    ) -> list[cute.Tensor]:
        """The epilogue of one subtile."""

        def block_peaks(values: Sequence[Float32]) -> list[Float32]:
            return row_peaks(constant_steps(self.offsets), self._lane_steps(), values)

        return self.output.epilogue.apply(sums, terms, block_peaks)

    def store(self, results: Sequence[cute.Tensor], subtile: Subtile) -> None:
        """One finished fragment for each of the epilogue's stores."""
        for target, finished in enumerate(self.store_direct(results, subtile)):
            self.stage(finished)
            self.send(subtile, target)

    def store_direct(self, results: Sequence[cute.Tensor], subtile: Subtile) -> list[cute.Tensor]:
        """Store the results that are not staged, and return the others."""
        pairs = list(zip(self.output.epilogue.spec.stores, results, strict=True))
        direct = (pair for pair in pairs if pair[0].dtype)
        for (store, values), out in zip(direct, self.output.direct, strict=True):
            self._store_from_registers(store, out, values, subtile)
        return [values for store, values in pairs if not store.dtype]

    def stage(self, finished: cute.Tensor) -> None:
        cute.copy(self.to_shared, finished, self.my_staging[None, None, None, self.slot[0]])

    @cute.jit
    def send(self, subtile: Subtile, target: cutlass.Constexpr[int] = 0) -> None:
        """Store the staged subtile. On return, the next slot is free to stage into."""
        slot, depth = self.slot[0], self.output.ring.depth
        if cutlass.const_expr(len(self.channels) == 0):
            self._meet()
            self._store_by_thread(slot, subtile, target)
        else:
            # TMA reads through the async proxy, which sees plain stores only after this fence.
            cute.arch.fence_proxy("async.shared", space="cta")
            # Waiting for the next slot before the barrier lets one barrier announce both facts.
            if self.warp == 0:
                cute.arch.cp_async_bulk_wait_group(depth - 2, read=True)
            self._meet()
            if cutlass.const_expr(self.output.ragged_mode is not None):
                self._store_in_group(slot, subtile, target)
            elif self.warp == 0:
                self.channels[target].store(slot, *subtile[:4])
                cute.arch.cp_async_bulk_commit_group()
        self.slot[0] = select(slot == depth - 1, 0, slot + 1)

    def close(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self.channels:
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _meet(self) -> None:
        cute.arch.barrier(barrier_id=self.barrier, number_of_threads=WARPGROUP_THREADS)

    @cute.jit
    def _store_in_group(
        self, slot: Int32, subtile: Subtile, target: cutlass.Constexpr[int]
    ) -> None:
        """TMA clips only at the tensor's edge, so a subtile at a group's edge is stored by hand."""
        ring, mode = self.output.ring, self.output.ragged_mode
        assert mode is not None
        assert subtile.span is not None
        room = subtile.span.end - subtile[mode]
        if room >= (ring.rows, ring.cols)[mode]:
            if self.warp == 0:
                self.channels[target].store(slot, subtile.row, subtile.col, 0, 0)
        elif room > 0:
            self._store_by_thread(slot, subtile, target)
        # Even if it is empty: the wait for a slot counts groups.
        cute.arch.cp_async_bulk_commit_group()

    def _store_from_registers(
        self, store: Store, out: cute.Tensor, values: cute.Tensor, subtile: Subtile
    ) -> None:
        first, steps = first_place(subtile[:4], self.offsets), constant_steps(self.offsets)
        if store.axis:
            store_runs(store, out, first, steps, self._lane_steps(), values)
        elif store.reduction:
            store_scales(out, first, self._ends(out, subtile), steps, values)
        else:
            store_each(out, first, self._ends(out, subtile), steps, values)

    def _lane_steps(self) -> dict[int, Step]:
        return lane_steps(self.to_shared, (self.output.ring.rows, self.output.ring.cols))

    def _ends(self, out: cute.Tensor, subtile: Subtile) -> list[Int32]:
        """The row and the column at which the matrix ends, or the subtile's group does."""
        ends = list(out.shape[:2])
        if self.output.ragged_mode is not None:
            assert subtile.span is not None
            ends[self.output.ragged_mode] = subtile.span.end
        return ends

    def _store_by_thread(self, slot: Int32, subtile: Subtile, target: int) -> None:
        """Plain stores, with neighbouring threads on neighbouring addresses."""
        row, col, inner, outer, _ = subtile
        out = self.output.tensors[target][None, None, inner, outer]
        ends = self._ends(out, subtile)
        staging = self.staging
        if staging.element_type.width == 8:  # the DSL has no single FP8 values
            staging = view_ring(staging, replace(self.output.ring, dtype="int8"))
            out = cute.recast_tensor(out, cutlass.Int8)
        staged = staging[None, None, slot]
        if not self.output.ring.row_major:
            staged, out, row, col, ends = _transpose(staged), _transpose(out), col, row, ends[::-1]
        rows, cols = cute.size(staged, [0]), cute.size(staged, [1])
        # Each thread takes a run of rows in one column.
        run = rows * cols // WARPGROUP_THREADS
        part, across = self.thread // cols, self.thread % cols
        mine = cute.local_tile(staged, (run, 1), (part, across))
        row, col = row + part * run, col + across

        address = address_of(out, (row, col))
        rows_left = select(col < ends[1], ends[0] - row, 0)
        for start in range(0, run, LOADS_IN_FLIGHT):
            batch = {i: mine[i] for i in range(start, min(start + LOADS_IN_FLIGHT, run))}
            for i, value in batch.items():
                store_if(rows_left > i, address, value)
                address += out.stride[0]


def _transpose(matrix: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(matrix.iterator, cute.select(matrix.layout, [1, 0]))
