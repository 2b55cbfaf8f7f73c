"""The Hopper GEMM: persistent and warp-specialised.

    producer warp --TMA--> ring of stages --WGMMA--> consumer warpgroups --TMA--> output

Cooperative consumers each take a slab of every tile's rows. Ping-pong consumers take alternate
tiles, so that one's epilogue runs under the other's WGMMAs.
"""

from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from ..call import Call
from ..output import Output, Subtile
from ..reduce import launch_reduction
from ..scheduler import Schedule, Work, Worklist
from ..spec import WARP_THREADS, WARPGROUP_THREADS
from ..split_k import ClusterExchange, Relay
from ..tma import TmaChannel, TmaMatrix, allocate_ring
from .config import WGMMA_M, Sm90Config
from .mainloop import Mainloop
from .pipeline import ClusterSeat, StageBarriers
from .writeback import Writeback

# Named barriers. Number 0 is `sync_threads`; the first two here have one per consumer.
STAGING_BARRIER = 1
TURN_BARRIER = 4
STAGES_IDLE_BARRIER = 6

WARPS_PER_CONSUMER = WARPGROUP_THREADS // WARP_THREADS


def launch(config: Sm90Config, call: Call, stream: CUstream) -> None:
    """Host side: build the descriptors and the schedule, and start the kernel."""
    tiling, split = config.tiling, config.spec.split
    sizes, partition = call.geometry.sizes, call.geometry.partition
    cluster_k = partition.share_workers if split == "cluster" else 1
    clustered = tiling.cluster_ctas > 1 or split == "cluster"
    hopper_gemm(
        config,
        TmaMatrix.for_load(call.a, config.a_ring, sharers=tiling.cluster_n),
        TmaMatrix.for_load(call.b, config.b_ring, sharers=tiling.cluster_m),
        Output.create(call, config.out_ring),
        Schedule.create(sizes, partition, config.worker_tile, cuts_k=split is not None),
        Relay.create(call),
    ).launch(
        grid=(partition.workers // cluster_k * tiling.cluster_m, tiling.cluster_n, cluster_k),
        cluster=(tiling.cluster_m, tiling.cluster_n, cluster_k) if clustered else None,
        block=(config.threads, 1, 1),
        smem=config.smem_bytes,
        min_blocks_per_mp=tiling.ctas_per_sm,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
    if split == "parallel":
        launch_reduction(call, stream)


@cute.kernel
def hopper_gemm(
    config: cutlass.Constexpr[Sm90Config],
    a: TmaMatrix,
    b: TmaMatrix,
    output: Output,
    schedule: Schedule,
    relay: Relay | None,
) -> None:
    tiling = config.tiling
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    seat = ClusterSeat.find(config)
    worker = cute.arch.block_idx()[0] // tiling.cluster_m * cute.arch.grid_dim()[2] + seat.k
    worklist = schedule.worklist(worker)

    if warp == config.consumer_warps:
        a.prefetch_descriptor()
        b.prefetch_descriptor()
    smem = cutlass.memory.SmemAllocator()
    smem_a = allocate_ring(smem, config.a_ring)
    smem_b = allocate_ring(smem, config.b_ring)
    depth = config.out_ring.depth
    staging = allocate_ring(smem, replace(config.out_ring, depth=depth * tiling.consumers))
    barriers = StageBarriers.allocate(smem, config, seat)
    barriers.initialise()

    if warp >= config.consumer_warps:
        if cutlass.const_expr(config.register_split):
            cute.arch.setmaxregister_decrease(config.register_split[0])
        if warp == config.consumer_warps:
            from_a = a.connect(smem_a, seat.n, seat.a_sharers)
            from_b = b.connect(smem_b, seat.m, seat.b_sharers)
            Producer(config, seat, barriers, from_a, from_b).run(worklist)
    else:
        if cutlass.const_expr(config.register_split):
            cute.arch.setmaxregister_increase(config.register_split[1])
        group = warp // WARPS_PER_CONSUMER
        part = Int32(0) if cutlass.const_expr(tiling.pingpong) else group
        mainloop = Mainloop.create(config, barriers, smem_a, smem_b, part)
        my_staging = cute.local_tile(
            staging, (*cute.product_each(staging.shape)[:2], depth), (0, 0, group)
        )
        writeback = Writeback.create(
            config, output, my_staging, mainloop.acc, STAGING_BARRIER + group
        )
        idle_stages = cute.recast_ptr(smem_a.iterator, dtype=Float32)
        Consumer(config, seat, warp, group, part, mainloop, writeback, relay, idle_stages).run(
            worklist
        )


@dataclass(frozen=True)
class Producer:
    """One warp that keeps the ring of stages full."""

    config: cutlass.Constexpr[Sm90Config]
    seat: ClusterSeat
    barriers: StageBarriers
    a: TmaChannel
    b: TmaChannel

    @cute.jit
    def run(self, worklist: Worklist) -> None:
        if cutlass.const_expr(self.config.tiling.prefetch):
            self.warm_l2(worklist[Int32(0)])
        cute.arch.griddepcontrol_wait()
        if cutlass.const_expr(self.config.tiling.early):
            cute.arch.griddepcontrol_launch_dependents()
        cursor = self.barriers.producer_start()
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            a_tiles, b_tiles = self.operands(work)
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                stage_full = self.barriers.acquire(cursor)
                self.a.load(a_tiles[None, k], cursor.stage, stage_full)
                self.b.load(b_tiles[None, k], cursor.stage, stage_full)
                cursor = cursor.next()
        cute.arch.griddepcontrol_launch_dependents()
        self.barriers.outlast_peers(cursor)

    @cute.jit
    def warm_l2(self, work: Work) -> None:
        """Fetch the first stages while the previous kernel ends. L2 is coherent, so this is safe."""
        a_tiles, b_tiles = self.operands(work)
        k_end = cutlass.min(work.k_begin + self.config.tiling.prefetch, work.k_end)
        for k in cutlass.range(work.k_begin, k_end, unroll=1):
            self.a.prefetch(a_tiles[None, k])
            self.b.prefetch(b_tiles[None, k])

    def operands(self, work: Work) -> tuple[cute.Tensor, cute.Tensor]:
        row, col = self.seat.tile(work)
        return (
            self.a.tile_row(row, work.inner, work.outer),
            self.b.tile_row(col, work.inner, work.outer),
        )


@dataclass(frozen=True)
class Consumer:
    """A warpgroup that multiplies stages and writes the result back."""

    config: cutlass.Constexpr[Sm90Config]
    seat: ClusterSeat
    warp: Int32
    group: Int32
    part: Int32  # which slab of a tile's rows
    mainloop: Mainloop
    writeback: Writeback
    relay: Relay | None
    idle_stages: cute.Pointer

    @cute.jit
    def run(self, worklist: Worklist) -> None:
        cute.arch.griddepcontrol_wait()
        if cutlass.const_expr(self.config.tiling.pingpong):
            self.alternate(worklist)
        else:
            self.cooperate(worklist)
        self.writeback.close()

    @cute.jit
    def cooperate(self, worklist: Worklist) -> None:
        cursor = self.mainloop.barriers.consumer_start()
        for step in cutlass.range(worklist.length, unroll=1):
            work = worklist[step]
            for k in cutlass.range(work.k_begin, work.k_end, unroll=1):
                cursor = self.mainloop.step(cursor, k > work.k_begin)
                self.writeback.store_one_held()
            self.writeback.store_all_held()
            corner = self.corner(worklist, work)
            self.mainloop.drain(cursor)
            if cutlass.const_expr(self.config.spec.split == "serial"):
                self.finish_in_turn(worklist, work, corner)
            elif cutlass.const_expr(self.config.spec.split == "cluster"):
                self.finish_in_cluster(corner)
            else:
                self.writeback.write_tile(corner)

    @cute.jit
    def alternate(self, worklist: Worklist) -> None:
        k_steps, both = worklist.schedule.k_steps, 2 * WARPGROUP_THREADS
        cursor = self.mainloop.barriers.consumer_start().skip(self.group * k_steps)
        for step in cutlass.range(self.group, worklist.length, 2, unroll=1):
            corner = self.corner(worklist, worklist[step])
            # Taking turns also keeps a consumer within one lap of the ring, as phases require.
            if step > 0:
                cute.arch.barrier(barrier_id=TURN_BARRIER + self.group, number_of_threads=both)
            for k in cutlass.range(k_steps, unroll=1):
                cursor = self.mainloop.step(cursor, k > 0)
            if step + 1 < worklist.length:
                partner = TURN_BARRIER + 1 - self.group
                cute.arch.barrier_arrive(barrier_id=partner, number_of_threads=both)
            self.mainloop.drain(cursor)
            self.writeback.write_tile(corner)
            cursor = cursor.skip(k_steps)

    @cute.jit
    def finish_in_turn(self, worklist: Worklist, work: Work, corner: Subtile) -> None:
        config = self.config
        warp = self.seat.rank(self.seat.m, self.seat.n) * config.consumer_warps + self.warp
        baton = self.relay.baton(work, warp, config.relay_warps, config.accumulator_registers)
        if work.k_begin > 0:
            baton.wait(work.k_begin)
            for index in cutlass.range_constexpr(config.subtiles):
                baton.add_to(self.writeback.sums(index), index)
        if work.k_end < worklist.schedule.k_steps:
            for index in cutlass.range_constexpr(config.subtiles):
                baton.put(self.writeback.sums(index), index)
            baton.pass_on(work.k_end)
        else:
            self.writeback.write_tile(corner)

    @cute.jit
    def finish_in_cluster(self, corner: Subtile) -> None:
        config, seat, writer = self.config, self.seat, self.writeback.writer
        exchange = ClusterExchange(
            parked=self.idle_stages + self.warp * config.accumulator_registers * WARP_THREADS,
            first_rank=seat.m + seat.n * config.tiling.cluster_m,
            rank_step=config.tiling.cluster_ctas,
        )
        consumer_threads = config.consumer_warps * WARP_THREADS
        cute.arch.barrier(barrier_id=STAGES_IDLE_BARRIER, number_of_threads=consumer_threads)
        for index in cutlass.range_constexpr(config.subtiles):
            exchange.park(self.writeback.sums(index), index)
        # The producer's warps take no part: a cluster barrier does not wait for exited threads.
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        slices = cute.arch.grid_dim()[2]
        for mine in cutlass.range(seat.k, config.subtiles, slices, unroll=1):
            sums = exchange.total(writer.fragment_shape, mine, slices)
            writer.write(sums, self.writeback.place(corner, mine))
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()  # peers may still be reading this CTA's sums

    def corner(self, worklist: Worklist, work: Work) -> Subtile:
        """The first of this warpgroup's subtiles."""
        tiling, output = self.config.tiling, self.writeback.writer.output
        row, col = self.seat.tile(work)
        return Subtile(
            row=(row * tiling.consumers_per_tile + self.part) * (tiling.consumer_rows // WGMMA_M),
            col=col * (tiling.tile_n // output.ring.cols),
            inner=work.inner,
            outer=output.outer_batch(worklist, work),
        )
