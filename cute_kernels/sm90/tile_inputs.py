"""Reading the epilogue's terms without waiting for each subtile's.

A load that queues behind the producer's takes over a microsecond. So vectors are loaded before the
mainloop. A matrix comes through the stages if it can, and otherwise is loaded for as many subtiles
at a time as there are registers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warp

from ..epilogue.inputs import Loaded, TermReader
from ..epilogue.output import Subtile, SubtileWriter
from ..fragments import Origin, Step, constant_steps, first_place, widen
from ..spec import WARP_THREADS, WARPGROUP_THREADS
from .config import Sm90Config
from .wgmma import fragment_layout, fragment_places


@dataclass(frozen=True)
class SpreadRow:
    """A term that is the same in every row. Each lane keeps every 32nd column, for all to use."""

    loaded: Loaded
    first_col: Int32  # of this thread's accumulators, all of which lie a multiple of 8 further on

    def at(self, steps: Sequence[Step]) -> list[Float32]:
        values = {across: self._value(across) for across in {across for _, across in steps}}
        return [values[across] for _, across in steps]

    def _value(self, across: int) -> Float32:
        lane = across % WARP_THREADS
        kept = self.loaded.value((0, across - lane))
        return Float32(cute.arch.shuffle_sync(kept, self.first_col + lane))


@dataclass(frozen=True)
class TileTerms:
    """The terms of one warpgroup's block of results."""

    config: cutlass.Constexpr[Sm90Config]
    readers: tuple[TermReader, ...]
    corner: Subtile
    preloaded: tuple[Loaded | SpreadRow | None, ...]
    staged: cute.Tensor | None = None  # the warpgroup's slab of the staged term, once it has landed

    @staticmethod
    def create(config: Sm90Config, writer: SubtileWriter, corner: Subtile) -> "TileTerms":
        readers = writer.output.epilogue.terms
        preloaded = tuple(
            _preload(reader, corner.origin_of(reader.spec), *config.out_block)
            if config.is_preloaded(reader.spec)
            else None
            for reader in readers
        )
        return TileTerms(config, readers, corner, preloaded)

    def by_subtile(self) -> Iterator[list[list[Float32]]]:
        """Each subtile's values of each term. Loads are issued only as these are asked for."""
        config, places = self.config, fragment_places(*self.config.out_block)
        firsts = [first_place(self.corner.origin_of(x.spec), places) for x in self.readers]
        steps = constant_steps(places)
        each, start = len(steps) // config.subtiles, 0
        while start < config.subtiles:
            end = config.batch_end(start)
            batch = steps[start * each : end * each]
            loaded = [
                None if term == config.staged_term else ready or reader.load(firsts[term], batch)
                for term, (reader, ready) in enumerate(
                    zip(self.readers, self.preloaded, strict=True)
                )
            ]
            for index in range(start, end):
                mine = steps[index * each : (index + 1) * each]
                yield [values.at(mine) if values else self._read_staged(index) for values in loaded]
            start = end

    def _read_staged(self, index: int) -> list[Float32]:
        assert self.staged is not None
        ring, thread = self.config.out_ring, cute.arch.thread_idx()[0] % WARPGROUP_THREADS
        atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), self.staged.element_type)
        copy = cute.make_tiled_copy_C(atom, fragment_layout(ring.cols))
        subtile = cute.local_tile(self.staged, (ring.rows, ring.cols), (0, index))
        source = copy.get_slice(thread).partition_S(subtile)
        halves = cute.make_rmem_tensor(source.shape, source.element_type)
        cute.copy(copy, source, halves)
        words, dtype = cute.recast_tensor(halves, Int32), self.config.term_ring.dtype
        return [widen(words[i // 2], dtype, i % 2 > 0) for i in range(cute.size(halves))]


def _preload(reader: TermReader, origin: Origin, rows: int, cols: int) -> Loaded | SpreadRow:
    places = fragment_places(rows, cols)
    if not reader.spec.along_n:
        return reader.load(first_place(origin, places), constant_steps(places))
    first = origin[0], origin[1] + cute.arch.lane_idx(), origin[2], origin[3]
    steps = [(0, across) for across in range(0, cols, WARP_THREADS)]
    return SpreadRow(reader.load(first, steps), places[0][1])
