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
from ..epilogue.output import Output, Subtile, SubtileWriter
from ..fragments import fill
from ..schedule.scheduler import Span
from ..spec import WARPGROUP_THREADS
from .config import Sm90Config
from .tile_inputs import TileTerms
from .wgmma import fragment_layout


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

    def place(self, corner: Subtile, index: Int32 | int) -> Subtile:
        (down, across), ring = self.config.subtile_grid, self.config.out_ring
        row, col = (0, index) if down == 1 else (index // across, index % across)
        return corner._replace(row=corner.row + row * ring.rows, col=corner.col + col * ring.cols)

    def write_tile(self, corner: Subtile, terms: TileTerms) -> None:
        for index, results in self._results(terms):
            self.writer.store(results, self.place(corner, index))

    def _results(self, terms: TileTerms) -> Iterator[tuple[int, list[cute.Tensor]]]:
        by_subtile, values = terms.by_subtile(), None
        for index in range(self.config.subtiles):
            sums = [self.fragment(source) for source in self.sources(index)]
            results = self.writer.finish(sums, values or next(by_subtile, []))
            # Shuffles and shared loads are slow beside WGMMAs, so the next run under this store.
            values = None if self.config.late_terms else next(by_subtile, [])
            yield index, results

    @cute.jit
    def write_or_hold(self, corner: Subtile, terms: TileTerms, more_to_come: Boolean) -> None:
        """Empty the accumulators, holding back what the next tile can hide. None is held yet."""
        if cutlass.const_expr(len(self.held) == 0):
            self.write_tile(corner, terms)
        elif more_to_come:
            self._hold(corner, terms)
        else:
            self.write_tile(corner, terms)
            # Otherwise ptxas keeps the held registers through that epilogue, for a next tile.
            for i in cutlass.range_constexpr(len(self.held)):
                cute.recast_tensor(self.held[i], Int32).fill(0)

    def _hold(self, corner: Subtile, terms: TileTerms) -> None:
        at_once = self.config.subtiles - len(self.held)
        for index, results in self._results(terms):
            if index < at_once:
                self.writer.store(results, self.place(corner, index))
            else:
                (staged,) = self.writer.store_direct(results, self.place(corner, index))
                self.held[index - at_once].store(staged.load())
        fill(self.held_corner, (*corner[:4], *(corner.span or ())[:2]))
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
        row, col, inner, outer, start, end = (self.held_corner[i] for i in range(6))
        corner = Subtile(
            row, col, inner, outer, Span(start, end) if self.config.spec.ragged else None
        )
        self.writer.send(self.place(corner, self.config.subtiles - len(self.held) + turn))
        self.next_held[0] = turn + 1
