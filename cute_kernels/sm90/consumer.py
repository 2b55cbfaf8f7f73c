"""The consumers: WGMMAs over the stages of each tile, and then its epilogue.

Cooperative consumers each take a slab of every tile's rows, which permits the largest tiles.
Ping-pong consumers take alternate tiles, so that one's epilogue runs under the other's WGMMAs.
"""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from ..epilogue.output import Output, Subtile
from ..fragments import fill, to_registers
from ..load.tma import view_ring
from ..schedule.groups import GroupWorklist
from ..schedule.scheduler import Work, Worklist
from ..schedule.split_k import VECTOR, ClusterExchange, SerialSplitK
from ..spec import WARP_THREADS, WARPGROUP_THREADS
from .config import Sm90Config
from .mainloop import Mainloop
from .pipeline import (
    STAGES_IDLE_BARRIER,
    STAGING_BARRIER,
    TURN_BARRIER,
    ClusterCoord,
    PipelineState,
)
from .placement import Placement
from .promotion import multiply_promoted
from .tile_inputs import TileTerms
from .writeback import Writeback


@dataclass(frozen=True)
class Consumer:
    """A warpgroup that multiplies stages and writes the result back."""

    config: cutlass.Constexpr[Sm90Config]
    placement: Placement
    warp: Int32
    group: Int32
    mainloop: Mainloop
    writeback: Writeback
    serial: SerialSplitK | None

    @staticmethod
    def create(
        config: Sm90Config,
        placement: Placement,
        mainloop: Mainloop,
        staging: cute.Tensor,
        output: Output,
        serial: SerialSplitK | None,
    ) -> "Consumer":
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        group, ring = warp >> 2, config.out_ring
        mine = cute.local_tile(staging, (ring.rows, ring.cols, ring.depth), (0, 0, group))
        writeback = Writeback.create(config, output, mine, mainloop.acc, STAGING_BARRIER + group)
        return Consumer(config, placement, warp, group, mainloop, writeback, serial)

    @property
    def coord(self) -> ClusterCoord:
        return self.placement.coord

    @cute.jit
    def run(self, worklist: Worklist | GroupWorklist) -> None:
        cute.arch.griddepcontrol_wait()
        if cutlass.const_expr(self.config.tiling.pingpong):
            self.alternate(worklist)
        else:
            self.cooperate(worklist)
        self.writeback.writer.close()

    @cute.jit
    def cooperate(self, worklist: Worklist | GroupWorklist) -> None:
        state = self.mainloop.barriers.consumer_start()
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            if self.has_rows(work):
                state = self.compute(state, worklist, work, step + 1 < worklist.length)
            else:
                # The other consumers then have the tensor cores to themselves.
                self.writeback.store_all_held()
                state = self.mainloop.let_pass(state, work)

    @cute.jit
    def compute(
        self, state: PipelineState, worklist: Worklist, work: Work, more_to_come: Boolean
    ) -> PipelineState:
        """One tile, or one slice of its K."""
        corner = self.corner(worklist, work)
        terms = TileTerms.create(self.config, self.writeback.writer, corner)
        self.start_row_sums(work)
        if cutlass.const_expr(self.config.spec.promote_every):
            state = multiply_promoted(self.mainloop, state, work)
        else:
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                state = self.mainloop.step(state, work, k, k > work.k_begin)
                self.writeback.store_one_held()
            self.writeback.store_all_held()
            self.mainloop.drain(state)
        if cutlass.const_expr(self.config.spec.split != "cluster"):
            self.store_row_sums(worklist, work)
        if cutlass.const_expr(self.config.spec.split == "serial"):
            if self.chain_sums(work, worklist.schedule.k_steps):
                self.writeback.write_or_hold(corner, terms, more_to_come)
        elif cutlass.const_expr(self.config.spec.split == "cluster"):
            # One kernel serves both cases, which saves a compile.
            if cute.arch.grid_dim()[2] > 1:
                self.finish_in_cluster(corner)
            else:
                self.writeback.write_tile(corner, terms)
            if self.coord.k == 0:
                self.store_row_sums(worklist, work)
        elif cutlass.const_expr(self.config.staged_term is not None):
            state = self.write_with_staged_term(state, corner, terms, more_to_come)
        else:
            self.writeback.write_or_hold(corner, terms, more_to_come)
        return state

    @cute.jit
    def write_with_staged_term(
        self, state: PipelineState, corner: Subtile, terms: TileTerms, more_to_come: Boolean
    ) -> PipelineState:
        """The next stages hold a slab of it for each consumer."""
        barriers, mine = self.mainloop.barriers, state.skip(self.group)
        for consumer in cutlass.range_constexpr(self.config.tiling.consumers):
            if self.group != consumer:
                barriers.let_pass(state)
            state = state.next()
        barriers.wait_full(mine)
        slab = view_ring(self.mainloop.rings[1], self.config.term_ring)[None, None, mine.stage]
        self.writeback.write_or_hold(corner, replace(terms, staged=slab), more_to_come)
        # TMA refills the stage through the async proxy, which must not overtake these reads.
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        barriers.release(mine.stage)
        return state

    @cute.jit
    def alternate(self, worklist: Worklist | GroupWorklist) -> None:
        state, both = self.mainloop.barriers.consumer_start(), 2 * WARPGROUP_THREADS
        for step in cutlass.range(self.group, worklist.length, 2, unroll=1):
            if step > 0:
                partners = worklist[step - 1]
                state = state.skip(partners.k_end - partners.k_begin)
            work = worklist[step]
            corner = self.corner(worklist, work)
            terms = TileTerms.create(self.config, self.writeback.writer, corner)
            # Taking turns also keeps a consumer within one lap of the ring, as phases require.
            if step > 0:
                cute.arch.barrier(barrier_id=TURN_BARRIER + self.group, number_of_threads=both)
            state = self.mainloop.steps(state, work)
            if step + 1 < worklist.length:
                partner = TURN_BARRIER + 1 - self.group
                cute.arch.barrier_arrive(barrier_id=partner, number_of_threads=both)
            self.mainloop.drain(state)
            self.writeback.write_tile(corner, terms)

    def has_rows(self, work: Work) -> Boolean | bool:
        """False if this consumer's rows all lie past the end of their group."""
        if self.config.spec.ragged != "m":
            return True
        assert work.span is not None
        return self.first_row(work) < work.span.end

    def first_row(self, work: Work) -> Int32:
        return self.placement.first(work, 0) + self.mainloop.first_row

    @cute.jit
    def chain_sums(self, work: Work, k_steps: Int32) -> Boolean:
        """Take this slice's turn in a serial split. True if the accumulators now hold all of K."""
        assert self.serial is not None
        config = self.config
        warp = self.coord.rank(self.coord.m, self.coord.n) * config.consumer_warps + self.warp
        semaphore = self.serial.semaphore(
            work, warp, config.semaphores, config.tiling.accumulator_registers
        )
        if work.k_begin > 0:
            semaphore.wait(work.k_begin)
            for index in cutlass.range_constexpr(config.fragments):
                semaphore.add_to(self.writeback.fragment(index), index)
        if work.k_end < k_steps:
            for index in cutlass.range_constexpr(config.fragments):
                semaphore.put(self.writeback.fragment(index), index)
            semaphore.pass_on(work.k_end)
        return work.k_end == k_steps

    @cute.jit
    def finish_in_cluster(self, corner: Subtile) -> None:
        config, coord = self.config, self.coord
        exchange = ClusterExchange(
            parked=self.mainloop.idle_stages + self.warp * config.parked_registers * WARP_THREADS,
            first_rank=coord.m + coord.n * config.tiling.cluster_m,
            rank_step=config.tiling.cluster_ctas,
        )
        consumer_threads = config.consumer_warps * WARP_THREADS
        cute.arch.barrier(barrier_id=STAGES_IDLE_BARRIER, number_of_threads=consumer_threads)
        for index in cutlass.range_constexpr(config.fragments):
            exchange.park(self.writeback.fragment(index), index)
        self.park_row_sums(exchange)
        # The producer's warps take no part: a cluster barrier does not wait for exited threads.
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        slices = cute.arch.grid_dim()[2]
        for mine in cutlass.range(coord.k, config.subtiles, slices, unroll=1):
            self.write_total(exchange, corner, mine, slices)
        self.total_row_sums(exchange, slices)
        # Peers may still be reading this CTA's sums. Ours of theirs are already stored, so only
        # row sums need the arrival to wait for their loads.
        if cutlass.const_expr(config.spec.row_sums):
            cute.arch.cluster_arrive()
        else:
            cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def write_total(
        self, exchange: ClusterExchange, corner: Subtile, index: Int32, slices: Int32
    ) -> None:
        writer, sources = self.writeback.writer, self.writeback.sources(index)
        sums = [exchange.total(writer.fragment_shape, source, slices) for source in sources]
        writer.write(sums, self.writeback.place(corner, index))

    def start_row_sums(self, work: Work) -> None:
        if self.mainloop.row_sums is not None:
            self.mainloop.row_sums.start(self.coord.tile(work)[1])

    def park_row_sums(self, exchange: ClusterExchange) -> None:
        if self.mainloop.row_sums is not None:
            sums = self.mainloop.row_sums.sums
            vector = [sums[i % cute.size(sums)] for i in range(VECTOR)]
            exchange.park(to_registers(vector, Float32), self._row_sums_index)

    def total_row_sums(self, exchange: ClusterExchange, slices: Int32) -> None:
        if self.mainloop.row_sums is not None:
            sums = self.mainloop.row_sums.sums
            total = exchange.total(VECTOR, self._row_sums_index, slices)
            fill(sums, [total[i] for i in range(cute.size(sums))])

    @property
    def _row_sums_index(self) -> int:
        """They are parked as one more vector, after the accumulators."""
        accumulators: int = self.config.tiling.accumulator_registers
        return accumulators // VECTOR

    def store_row_sums(self, worklist: Worklist, work: Work) -> None:
        if self.mainloop.row_sums is not None:
            self.mainloop.row_sums.store(self.first_row(work), work, worklist.k_slice)

    def corner(self, worklist: Worklist | GroupWorklist, work: Work) -> Subtile:
        """The first of this warpgroup's subtiles."""
        output, (rows, cols) = self.writeback.writer.output, self.config.out_block
        (row, col), (down, across, _) = self.coord.tile(work), self.placement.shift(work)
        return Subtile(
            row=(row * self.config.tiling.consumers_per_tile + self.mainloop.part) * rows + down,
            col=col * cols + across,
            inner=work.inner,
            outer=output.outer_batch(worklist, work),
            span=work.span,
        )
