"""Which tiles, and which part of their K, each worker computes.

The schedule is static and stateless: every warp role derives the same list of work from the
worker's number, so the roles need no messages about it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32
from cutlass.cute import FastDivmodDivisorV2 as Divisor

from ..spec import GemmSpec, Partition, Sizes, SplitMode, folded_grid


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
    tile: Int32  # its number in the schedule
    span: Span | None = None  # of its group, from whose start its tiles and steps are counted


@dataclass(frozen=True)
class TileOrder:
    """Numbers the tiles so that those in flight together share operands in L2.

    Tiles run down a swizzle group of rows, column by column. Every other runs backwards, and so
    starts on the columns of B that the last one left in the cache.
    """

    rows: Int32
    columns: Int32
    full_groups: Int32
    group_rows: Divisor
    last_group_rows: Divisor
    group_tiles: Divisor
    matrix_tiles: Divisor
    inner_batches: Divisor

    @staticmethod
    def create(rows: Int32, columns: Int32, inner: Int32, swizzle: Int32) -> "TileOrder":
        return TileOrder(
            rows=rows,
            columns=columns,
            full_groups=rows // swizzle,
            group_rows=Divisor(swizzle),
            last_group_rows=Divisor(cutlass.max(rows % swizzle, 1)),
            group_tiles=Divisor(swizzle * columns),
            matrix_tiles=Divisor(rows * columns),
            inner_batches=Divisor(inner),
        )

    def locate(self, tile: Int32) -> tuple[Int32, Int32, Int32, Int32]:
        """The (row, column, inner batch, outer batch) of a tile number."""
        batch, tile = divide(tile, self.matrix_tiles)
        outer, inner = divide(batch, self.inner_batches)
        group, tile = divide(tile, self.group_tiles)
        col, row = divide(tile, self.group_rows)
        last_col, last_row = divide(tile, self.last_group_rows)
        col = select(group < self.full_groups, col, last_col)
        row = select(group < self.full_groups, row, last_row)
        col = select((group & 1) == 0, col, self.columns - 1 - col)
        return group * self.group_rows.divisor + row, col, inner, outer


@dataclass(frozen=True)
class Triangle:
    """The tiles that touch the lower triangle, as `folded_grid` lays them out."""

    tile: cutlass.Constexpr[tuple[int, int]]
    rows: Int32
    columns: Int32

    def unfold(self, row: Int32, col: Int32) -> tuple[Int32, Int32]:
        """A spare place gets some other tile, whose results are as right as any."""
        tile_m, tile_n = self.tile
        # Of an odd number of rows, the longest has no partner.
        long_row, short_row = self.rows - 1 - row, cutlass.max(row - (self.rows & 1), 0)
        reach = cutlass.min(count_of((long_row + 1) * tile_m, tile_n), self.columns)
        short_col = cutlass.min(col - reach, self.columns - 1)
        return select(col < reach, long_row, short_row), select(col < reach, col, short_col)


@dataclass(frozen=True)
class Schedule:
    """A `Partition`, with its divisions prepared on the host."""

    split: cutlass.Constexpr[SplitMode | None]
    order: TileOrder
    triangle: Triangle | None
    tiles: Int32
    k_steps: Int32
    cut_steps: Int32
    cuts: Int32  # how many times `cut_steps` cover K
    slices: Divisor
    stride: Divisor  # from one of a worker's tiles to the next

    @staticmethod
    def create(
        spec: GemmSpec, sizes: Sizes, partition: Partition, tile: tuple[int, int, int]
    ) -> "Schedule":
        rows, columns, k_steps = map(count_of, sizes[:3], tile)
        triangle = Triangle(tile[:2], rows, columns) if spec.triangle else None
        if spec.triangle:
            rows, columns = folded_grid(rows, *tile[:2])
        return Schedule(
            split=spec.split,
            order=TileOrder.create(rows, columns, sizes.inner, partition.swizzle),
            triangle=triangle,
            tiles=rows * columns * sizes.inner * sizes.outer,
            k_steps=k_steps,
            cut_steps=partition.cut_steps,
            cuts=count_of(k_steps, partition.cut_steps),
            slices=Divisor(partition.slices),
            stride=Divisor(partition.workers // partition.slices),
        )

    def worklist(self, worker: Int32) -> "Worklist":
        if self.split is None:
            first, k_slice = worker, Int32(0)
        elif self.split == "parallel":
            # Neighbouring blocks take the same slice of different tiles, and so share their reads.
            k_slice, first = divide(worker, self.stride)
        else:
            first, k_slice = divide(worker, self.slices)
        length, _ = divide(self.tiles - first + self.stride.divisor - 1, self.stride)
        if self.split is None:
            return Worklist(self, first, length, k_slice, Int32(0), self.k_steps)
        return Worklist(self, first, length, k_slice, self._cut(k_slice), self._cut(k_slice + 1))

    def _cut(self, k_slice: Int32) -> Int32:
        """The K step at which a slice begins."""
        cut, _ = divide(k_slice * self.cuts, self.slices)
        return cutlass.min(cut * self.cut_steps, self.k_steps)


@dataclass(frozen=True)
class Worklist:
    """One worker's tiles, and its slice of their K.

    In a serial split a worker waits for the one before it. Waits only ever point to lower block
    numbers, so no wait needs a free SM. That rests on blocks starting in order, which CUDA does not
    promise, but which every GPU does and CUB's scans also rely on.
    """

    schedule: Schedule
    first: Int32
    length: Int32
    k_slice: Int32
    k_begin: Int32
    k_end: Int32

    def __getitem__(self, step: Int32) -> Work:
        schedule = self.schedule
        tile = self.first + step * schedule.stride.divisor
        row, col, inner, outer = schedule.order.locate(tile)
        if schedule.triangle is not None:
            row, col = schedule.triangle.unfold(row, col)
        k_begin = self.k_begin if schedule.split else Int32(0)  # a constant, even inside a loop
        return Work(row, col, inner, outer, k_begin, self.k_end, tile)


def count_of(size: Int32, extent: Int32 | int) -> Int32:
    """How many of `extent` cover a size."""
    return (Int32(size) + extent - 1) // extent


def divide(dividend: Int32, divisor: Divisor) -> tuple[Int32, Int32]:
    """The quotient and the remainder."""
    quotient, remainder = divmod(Int32(dividend), divisor)
    return Int32(quotient), Int32(remainder)
