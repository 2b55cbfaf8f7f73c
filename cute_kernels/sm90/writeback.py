"""Taking a warpgroup's accumulator registers out, one subtile at a time.

Every SM finishes its tile at about the same moment, and L2 cannot absorb them all at once. Waiting
for it would idle the tensor cores. So as many subtiles as fit are rounded and held in spare
registers, and then stored one per K step under the next tile's WGMMAs.
"""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import warp

from ..call import DTYPES
from ..fragments import constant_steps, fill
from ..output import Output, Subtile, SubtileWriter
from ..scheduler import Span
from ..spec import WARPGROUP_THREADS
from .config import Sm90Config
from .preload import Preloaded, preload
from .wgmma import fragment_layout

_FIRST = Subtile(0, 0, 0, 0)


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
    preloaded: tuple[Preloaded | None, ...] = ()  # for each of the epilogue's terms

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
        _, across = self.config.subtile_grid
        if across == self.config.subtiles:
            return corner._replace(col=corner.col + index)
        return corner._replace(row=corner.row + index // across, col=corner.col + index % across)

    def prepare(self, corner: Subtile) -> "Writeback":
        """The writeback of one tile. Called before its mainloop, to start reading the terms."""
        origin, (rows, cols), preloaded = (
            self.writer.terms_origin(corner),
            self.config.out_block,
            [],
        )
        for term, fits in zip(self.writer.output.epilogue.terms, self.config.preloads, strict=True):
            preloaded.append(preload(term, origin, rows, cols) if fits else None)
            if not fits:
                term.prefetch(origin, rows, cols, self.writer.thread)
        return replace(self, preloaded=tuple(preloaded))

    def finish(self, corner: Subtile, index: int) -> list[cute.Tensor]:
        """A subtile's results."""
        writer, ring, epilogue = self.writer, self.config.out_ring, self.writer.output.epilogue
        origin, (row, col, *_) = (
            writer.terms_origin(self.place(corner, index)),
            self.place(_FIRST, index),
        )
        steps = [
            (row * ring.rows + d, col * ring.cols + a) for d, a in constant_steps(writer.offsets)
        ]
        terms = [
            term.gather(origin, writer.offsets) if loaded is None else loaded.at(steps)
            for term, loaded in zip(epilogue.terms, self.preloaded, strict=True)
        ]
        return epilogue.apply([self.fragment(source) for source in self.sources(index)], terms)

    def write_tile(self, corner: Subtile) -> None:
        self._write(corner, self.config.subtiles)

    def _write(self, corner: Subtile, count: int) -> None:
        for index in range(count):
            self.writer.store(self.finish(corner, index), self.place(corner, index))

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
        self._write(corner, at_once)
        for index, held in enumerate(self.held, at_once):
            (finished,) = self.finish(corner, index)
            held.store(finished.load())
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
