"""Taking a warpgroup's accumulator registers out, one subtile at a time.

Every SM finishes its tile at about the same moment, and L2 cannot absorb them all at once. Waiting
for it would idle the tensor cores. So as many subtiles as fit are rounded and held in spare
registers, and then stored one per K step under the next tile's WGMMAs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import warp

from ..call import DTYPES
from ..output import Output, Subtile, SubtileWriter
from ..scheduler import Span
from ..spec import WARPGROUP_THREADS
from .config import Sm90Config
from .wgmma import fragment_layout

SUBTILES_AHEAD = 2  # by which a residual is fetched before it is added


def _register_to_shared_copy(config: Sm90Config) -> cute.TiledCopy:
    ring = config.out_ring
    dtype = DTYPES[ring.dtype]
    if dtype.width == 16:
        matrices = 4 if ring.cols % 16 == 0 else 2
        op = warp.StMatrix8x8x16bOp(transpose=not ring.row_major, num_matrices=matrices)
        atom = cute.make_copy_atom(op, dtype)
    else:
        # A thread's accumulators come in pairs along N.
        bits = dtype.width * (2 if ring.row_major else 1)
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=bits)
    return cute.make_tiled_copy_C(atom, fragment_layout(ring.cols))


@dataclass(frozen=True)
class Writeback:
    config: cutlass.Constexpr[Sm90Config]
    writer: SubtileWriter
    acc: cute.Tensor
    held: tuple[cute.Tensor, ...]  # the last subtiles of the previous tile, finished
    held_corner: cute.Tensor  # registers: that tile's first subtile
    next_held: cute.Tensor  # one register

    @staticmethod
    def create(
        config: Sm90Config, output: Output, staging: cute.Tensor, acc: cute.Tensor, barrier: Int32
    ) -> "Writeback":
        thread = cute.arch.thread_idx()[0] % WARPGROUP_THREADS
        writer = output.writer(staging, _register_to_shared_copy(config), thread, barrier)
        held = tuple(
            cute.make_rmem_tensor(writer.fragment_shape, staging.element_type)
            for _ in range(config.held_subtiles)
        )
        corner, next_held = cute.make_rmem_tensor(6, Int32), cute.make_rmem_tensor(1, Int32)
        next_held[0] = Int32(len(held))
        return Writeback(config, writer, acc, held, corner, next_held)

    def fragment(self, index: int) -> cute.Tensor:
        """A subtile's worth of accumulators. WGMMA numbers them along N, then by 64-row slab."""
        shape = self.writer.fragment_shape
        return cute.make_tensor(self.acc.iterator + index * cute.size(shape), shape)

    def sources(self, index: Int32 | int) -> list[Int32 | int]:
        """The fragments that make up a subtile: its own, or the gate's and the up's."""
        gated, (_, across) = self.config.spec.gated, self.config.subtile_grid
        if gated == "n":  # each slab has its gate columns, and then its up columns
            gate = index + index // across * across
            return [gate, gate + across]
        return [index, index + across] if gated == "m" else [index]

    def sums(self, index: int) -> list[cute.Tensor]:
        return [self.fragment(source) for source in self.sources(index)]

    def place(self, corner: Subtile, index: Int32 | int) -> Subtile:
        _, across = self.config.subtile_grid
        if across == self.config.subtiles:
            return corner._replace(col=corner.col + index)
        return corner._replace(row=corner.row + index // across, col=corner.col + index % across)

    def prepare(self, corner: Subtile) -> None:
        """Called before a tile's mainloop, which hides the latency of what the epilogue reads."""
        self.writer.prefetch(corner, *self.config.out_block)

    def write_tile(self, corner: Subtile) -> None:
        for index in self._in_turn(corner):
            self.writer.write(self.sums(index), self.place(corner, index))

    def _in_turn(self, corner: Subtile) -> Iterator[int]:
        """Each subtile's number, once what it reads is on its way."""
        for index in range(-SUBTILES_AHEAD, self.config.subtiles):
            if index + SUBTILES_AHEAD < self.config.subtiles:
                self.writer.prefetch_subtile(self.place(corner, index + SUBTILES_AHEAD))
            if index >= 0:
                yield index

    @cute.jit
    def write_or_hold(self, corner: Subtile, more_to_come: Boolean) -> None:
        """Empty the accumulators, holding back what the next tile can hide. None is held yet."""
        if cutlass.const_expr(len(self.held) == 0):
            self.write_tile(corner)
        elif more_to_come:
            self._hold(corner)
        else:
            self.write_tile(corner)

    def _hold(self, corner: Subtile) -> None:
        at_once = self.config.subtiles - len(self.held)
        for index in self._in_turn(corner):
            if index < at_once:
                self.writer.write(self.sums(index), self.place(corner, index))
            else:
                (finished,) = self.writer.finish(self.sums(index), self.place(corner, index))
                self.held[index - at_once].store(finished.load())
        for axis, value in enumerate((*corner[:4], *(corner.span or ()))):
            self.held_corner[axis] = value
        self.next_held[0] = Int32(0)

    @cute.jit
    def store_one_held(self) -> None:
        if cutlass.const_expr(len(self.held) > 0):
            turn = self.next_held[0]
            if turn < len(self.held):
                # Registers cannot be indexed at run time, so each held subtile has its own branch.
                for i in cutlass.range_constexpr(len(self.held)):
                    if turn == i:
                        self.writer.stage(self.held[i])
                self._send_held(turn)

    @cute.jit
    def store_all_held(self) -> None:
        if cutlass.const_expr(len(self.held) > 0):
            for _ in cutlass.range(self.next_held[0], len(self.held), unroll=1):
                self.store_one_held()

    def _send_held(self, turn: Int32) -> None:
        span = Span(self.held_corner[4], self.held_corner[5]) if self.config.spec.ragged else None
        corner = Subtile(*(self.held_corner[axis] for axis in range(4)), span)
        self.writer.send(self.place(corner, self.config.subtiles - len(self.held) + turn))
        self.next_held[0] = turn + 1
