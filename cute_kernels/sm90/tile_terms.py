"""Reading the epilogue's terms without waiting for each subtile's.

A load that queues behind the producer's takes over a microsecond. So vectors are loaded before the
mainloop, and matrices for as many subtiles at a time as there are registers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from ..fragments import Origin, Step, constant_steps, first_place, to_registers, widen
from ..output import Subtile, SubtileWriter
from ..row_sums import QUAD
from ..scheduler import select
from ..spec import WARP_THREADS, WARPGROUP_THREADS
from ..terms import Loaded, TermReader
from .config import Sm90Config
from .wgmma import fragment_places

STEPS_PER_PIECE = 2


@dataclass(frozen=True)
class SpreadRow:
    """A term that is the same in every row. Each lane keeps every 32nd column, for all to use."""

    loaded: Loaded
    first_col: Int32  # of this thread's accumulators, all of which lie a multiple of 8 further on

    def at(self, steps: Sequence[Step]) -> cute.TensorSSA:
        values = {across: self._value(across) for across in {across for _, across in steps}}
        return to_registers([values[across] for _, across in steps], Float32).load()

    def _value(self, across: int) -> Float32:
        lane = across % WARP_THREADS
        kept = self.loaded.value((0, across - lane))
        return Float32(cute.arch.shuffle_sync(kept, self.first_col + lane))


@dataclass(frozen=True)
class QuadRows:
    """A 16-bit matrix. A load costs as much for each row that it touches, however little it takes.

    So of 32 columns, each of a row's four lanes loads 8, instead of its own 4 pairs.
    """

    loaded: Loaded

    @staticmethod
    def load(reader: TermReader, first: Origin, steps: Sequence[Step]) -> "QuadRows":
        mine = first[0], first[1] + cute.arch.lane_idx() % QUAD * (8 - 2), first[2], first[3]
        wanted = [(down, start + i) for down, start in _spans(steps) for i in range(8)]
        return QuadRows(reader.load(mine, wanted))

    def at(self, steps: Sequence[Step]) -> cute.TensorSSA:
        pairs = {
            (down, start): _transpose(
                [self.loaded.word((down, start + 2 * i)) for i in range(QUAD)]
            )
            for down, start in _spans(steps)
        }
        dtype = self.loaded.spec.dtype
        values = [widen(pairs[d, a - a % 32][a % 32 // 8], dtype, a % 2 > 0) for d, a in steps]
        return to_registers(values, Float32).load()


def _spans(steps: Sequence[Step]) -> list[Step]:
    """Where each 32 columns of a row start."""
    return sorted({(down, across - across % 32) for down, across in steps})


def _transpose(words: list[Int32]) -> list[Int32]:
    """Word i of a quad's lane j becomes word j of its lane i."""
    for bit in 1, 2:
        is_upper = cute.arch.lane_idx() & bit != 0
        for low in (i for i in range(QUAD) if not i & bit):
            mine, other = words[low], words[low | bit]
            swapped = cute.arch.shuffle_sync_bfly(select(is_upper, mine, other), bit)
            words[low], words[low | bit] = (
                select(is_upper, swapped, mine),
                select(is_upper, other, swapped),
            )
    return words


@dataclass(frozen=True)
class TileTerms:
    """The terms of one warpgroup's block of results."""

    config: cutlass.Constexpr[Sm90Config]
    readers: tuple[TermReader, ...]
    origin: Origin
    preloaded: tuple[Loaded | SpreadRow | None, ...]

    @staticmethod
    def create(config: Sm90Config, writer: SubtileWriter, corner: Subtile) -> "TileTerms":
        readers, origin = writer.output.epilogue.terms, corner.terms_origin
        preloaded = tuple(
            _preload(reader, origin, *config.out_block)
            if config.is_preloaded(reader.spec)
            else None
            for reader in readers
        )
        return TileTerms(config, readers, origin, preloaded)

    @cute.jit
    def prefetch(self, k_step: Int32) -> None:
        """Called with each of the tile's steps from 0, to bring the matrices into L2.

        All at once, every SM's requests would hold up the operands for microseconds.
        """
        (rows, cols), thread = self.config.out_block, cute.arch.thread_idx()[0] % WARPGROUP_THREADS
        for i in cutlass.range_constexpr(len(self.readers)):
            reader, piece = self.readers[i], k_step // STEPS_PER_PIECE
            if cutlass.const_expr(not reader.spec.is_vector):  # noqa: SIM102 (when compiling)
                if (k_step % STEPS_PER_PIECE == 0) & (piece < reader.pieces(rows, cols)):
                    reader.prefetch_piece(self.origin, rows, cols, thread, piece)

    def prefetch_all(self) -> None:
        (rows, cols), thread = self.config.out_block, cute.arch.thread_idx()[0] % WARPGROUP_THREADS
        for reader in self.readers:
            if not self.config.is_preloaded(reader.spec):
                reader.prefetch(self.origin, rows, cols, thread)

    def by_subtile(self) -> Iterator[list[cute.TensorSSA]]:
        """Each subtile's values of each term. Loads are issued only as these are asked for."""
        config, places = self.config, fragment_places(*self.config.out_block)
        first, steps = first_place(self.origin, places), constant_steps(places)
        each, start = len(steps) // config.subtiles, 0
        while start < config.subtiles:
            end = config.batch_end(start)
            batch = steps[start * each : end * each]
            loaded = [
                ready or self._load(reader, first, batch)
                for reader, ready in zip(self.readers, self.preloaded, strict=True)
            ]
            for offset in range(0, len(batch), each):
                yield [values.at(batch[offset : offset + each]) for values in loaded]
            start = end

    def _load(self, reader: TermReader, first: Origin, steps: Sequence[Step]) -> Loaded | QuadRows:
        if self.config.is_read_by_quads(reader.spec):
            return QuadRows.load(reader, first, steps)
        return reader.load(first, steps)


def _preload(reader: TermReader, origin: Origin, rows: int, cols: int) -> Loaded | SpreadRow:
    places = fragment_places(rows, cols)
    if not reader.spec.along_n:
        return reader.load(first_place(origin, places), constant_steps(places))
    first = origin[0], origin[1] + cute.arch.lane_idx(), origin[2], origin[3]
    steps = [(0, across) for across in range(0, cols, WARP_THREADS)]
    return SpreadRow(reader.load(first, steps), places[0][1])
