"""Which tiles, and which part of their K, each worker computes.

The schedule is static and stateless: every warp role derives the same list of work from the
worker's number, so the roles need no messages about it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32
from cutlass.cute import FastDivmodDivisorV2 as Divisor

from .spec import Partition, Sizes, SplitMode


def select(condition: Boolean, if_true: Int32, if_false: Int32) -> Int32:
    return Int32(cutlass.select_(condition, Int32(if_true), Int32(if_false)))


class Span(NamedTuple):
    """A group's elements along the ragged mode."""

    start: Int32
    end: Int32
    is_void: Boolean | bool = False  # it has nothing to multiply, and its results are zeros


@dataclass(frozen=True)
class Work:
    """One output tile, and the K steps of it that a worker multiplies."""

    row: Int32
    col: Int32
    inner: Int32
    outer: Int32
    k_begin: Int32
    k_end: Int32
    shared_tile: Int32  # numbers the tiles that are cut along K
    span: Span | None = None  # of its group, from whose start its tiles and steps are counted


@dataclass(frozen=True)
class TileOrder:
    """Numbers the tiles so that those in flight together share operands in L2.

    Tiles run down a band of a few rows, column by column. Every other band runs backwards, and so
    starts on the columns of B that the last one left in the cache.
    """

    rows: Int32
    columns: Int32
    full_bands: Int32
    band_rows: Divisor
    last_band_rows: Divisor
    band_tiles: Divisor
    matrix_tiles: Divisor
    inner_batches: Divisor

    @staticmethod
    def create(rows: Int32, columns: Int32, inner: Int32, band: Int32) -> "TileOrder":
        return TileOrder(
            rows=rows,
            columns=columns,
            full_bands=rows // band,
            band_rows=Divisor(band),
            last_band_rows=Divisor(cutlass.max(rows % band, 1)),
            band_tiles=Divisor(band * columns),
            matrix_tiles=Divisor(rows * columns),
            inner_batches=Divisor(inner),
        )

    def locate(self, tile: Int32) -> tuple[Int32, Int32, Int32, Int32]:
        """The (row, column, inner batch, outer batch) of a tile number."""
        batch, tile = divide(tile, self.matrix_tiles)
        outer, inner = divide(batch, self.inner_batches)
        band, tile = divide(tile, self.band_tiles)
        col, row = divide(tile, self.band_rows)
        last_col, last_row = divide(tile, self.last_band_rows)
        col = select(band < self.full_bands, col, last_col)
        row = select(band < self.full_bands, row, last_row)
        col = select((band & 1) == 0, col, self.columns - 1 - col)
        return band * self.band_rows.divisor + row, col, inner, outer


@dataclass(frozen=True)
class Schedule:
    """A `Partition`, with its divisions prepared on the host."""

    split: cutlass.Constexpr[SplitMode | None]
    order: TileOrder
    k_steps: Int32
    whole_tiles: Int32
    share_tiles: Int32
    workers: Divisor
    share_workers: Divisor
    shares: Divisor  # under split-K, the tiles

    @staticmethod
    def create(
        sizes: Sizes, partition: Partition, tile: tuple[int, int, int], split: SplitMode | None
    ) -> "Schedule":
        rows, columns, k_steps = (
            (Int32(size) - 1) // extent + 1 for size, extent in zip(sizes[:3], tile, strict=True)
        )
        return Schedule(
            split=split,
            order=TileOrder.create(rows, columns, sizes.inner, partition.band),
            k_steps=k_steps,
            whole_tiles=partition.whole_tiles,
            share_tiles=partition.share_tiles,
            workers=Divisor(partition.workers),
            share_workers=Divisor(partition.share_workers),
            shares=Divisor(cutlass.max(partition.workers // partition.share_workers, 1)),
        )

    def worklist(self, worker: Int32) -> "Worklist":
        if self.split == "parallel":
            # Neighbouring blocks take the same slice of different tiles, and so share their reads.
            k_slice, tile = divide(worker, self.shares)
            worker = tile * self.share_workers.divisor + k_slice
        whole, _ = divide(self.whole_tiles - worker + self.workers.divisor - 1, self.workers)
        if self.split is None:
            return Worklist(self, worker, whole, whole, *[Int32(0)] * 4)
        first, k_begin = self._cut(worker)
        last, k_end = self._cut(worker + 1)
        # A share that ends on a tile's edge ends with all of the tile before it.
        last, k_end = select(k_end == 0, last - 1, last), select(k_end == 0, self.k_steps, k_end)
        return Worklist(self, worker, whole + last - first + 1, whole, first, last, k_begin, k_end)

    def _cut(self, worker: Int32) -> tuple[Int32, Int32]:
        """The shared tile and the K step at which a worker's share begins."""
        tile, fraction = divide(worker * self.share_tiles, self.share_workers)
        k_step, _ = divide(fraction * self.k_steps, self.share_workers)
        return tile, k_step


@dataclass(frozen=True)
class Worklist:
    """One worker's whole tiles, then its share of the tiles that are cut along K.

    The share is walked backwards. So a worker first computes the head of a tile, which the next
    worker waits for, and last the tail, for which it waits on the worker before. Waits only ever
    point to lower block numbers, so no wait needs a free SM. That rests on blocks starting in
    order, which CUDA does not promise, but which every GPU does and CUB's scans also rely on.
    """

    schedule: Schedule
    worker: Int32
    length: Int32
    whole_length: Int32
    first_shared: Int32
    last_shared: Int32
    first_k_begin: Int32
    last_k_end: Int32

    def __getitem__(self, step: Int32) -> Work:
        schedule = self.schedule
        tile = self.worker + step * schedule.workers.divisor
        if schedule.split is None:
            return Work(*schedule.order.locate(tile), Int32(0), schedule.k_steps, Int32(0))
        is_shared = step >= self.whole_length
        shared = self.last_shared - (step - self.whole_length)
        return Work(
            *schedule.order.locate(select(is_shared, schedule.whole_tiles + shared, tile)),
            k_begin=select(is_shared & (shared == self.first_shared), self.first_k_begin, 0),
            k_end=select(step == self.whole_length, self.last_k_end, schedule.k_steps),
            shared_tile=shared,
        )

    @property
    def k_slice(self) -> Int32:
        """Under split-K, which slice of its one tile this worker computes."""
        return divide(self.worker, self.schedule.share_workers)[1]


def divide(dividend: Int32, divisor: Divisor) -> tuple[Int32, Int32]:
    """The quotient and the remainder."""
    quotient, remainder = divmod(Int32(dividend), divisor)
    return Int32(quotient), Int32(remainder)
