"""The schedule of a grouped product, whose group sizes only the GPU knows.

Each warp reads the offsets for itself, 32 groups at a time with one in each lane. So the roles
still need no messages about their work. A group's end is raised to the end before it and cut to
the tensor, which keeps every access in bounds whatever the offsets hold.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.cute import FastDivmodDivisorV2 as Divisor

from ..call import VECTOR_BYTES, Call
from ..fragments import fill, to_registers
from ..load.predicated import load_if
from ..spec import ELEMENT_BYTES, WARP_THREADS, GemmSpec
from .scheduler import Schedule, Span, Work, Worklist, count_of, divide, select

LAST_LANE = WARP_THREADS - 1


class Group(NamedTuple):
    """Number `groups` is whatever lies past the last offset. A ragged output gets zeros there."""

    number: Int32
    start: Int32
    end: Int32
    tiles_end: Int32  # how many tiles it and all the groups before it have

    def of_lane(self, lane: Int32 | int) -> "Group":
        return Group(*(Int32(cute.arch.shuffle_sync(value, lane)) for value in self))


@dataclass(frozen=True)
class GroupSchedule:
    """A group's tiles form a grid. They run down a few of its rows, column by column.

    The rows go along the ragged mode, or along M if K is ragged.
    """

    spec: cutlass.Constexpr[GemmSpec]
    tile: cutlass.Constexpr[tuple[int, int, int]]
    offsets: cute.Pointer
    groups: Int32
    total: Int32  # the size of the ragged mode
    rows: Int32  # if K is ragged
    columns: Int32
    k_steps: Int32  # if it is not
    swizzle: Int32
    group_tiles: Divisor
    workers: Divisor

    @staticmethod
    def create(call: Call, tile: tuple[int, int, int]) -> "GroupSchedule":
        spec, sizes, partition = call.spec, call.geometry.sizes, call.geometry.partition
        assert spec.ragged is not None
        rows, columns, k_steps = map(count_of, sizes[:3], tile)
        columns = rows if spec.ragged == "n" else columns
        return GroupSchedule(
            spec,
            tile,
            call.offsets,
            groups=sizes.inner,
            total=getattr(sizes, spec.ragged),
            rows=rows,
            columns=columns,
            k_steps=k_steps,
            swizzle=partition.swizzle,
            group_tiles=Divisor(partition.swizzle * columns),
            workers=Divisor(partition.workers),
        )

    @cute.jit
    def worklist(self, worker: Int32) -> "GroupWorklist":
        cute.arch.griddepcontrol_wait()  # the kernel before may be writing the offsets
        first = self.groups_after(Group(Int32(-1), Int32(0), Int32(0), Int32(0)))
        last = first.of_lane(LAST_LANE)
        for _ in cutlass.range(WARP_THREADS, self.groups + 1, WARP_THREADS, unroll=1):
            last = self.groups_after(last).of_lane(LAST_LANE)
        length, _ = divide(last.tiles_end - worker + self.workers.divisor - 1, self.workers)
        return GroupWorklist(self, worker, length, to_registers(first, Int32))

    def groups_after(self, before: Group) -> Group:
        """This lane's, of the next 32."""
        lane = cute.arch.lane_idx()
        number = before.number + 1 + lane
        (offset,) = load_if(number < self.groups, self.offsets + number, ELEMENT_BYTES["int32"])
        offset = select(number < self.groups, cutlass.min(offset, self.total), self.total)
        end = _scan(cutlass.max, cutlass.max(offset, before.end))
        start = select(lane == 0, before.end, cute.arch.shuffle_sync_up(end, 1))
        tiles = self.rows_of(number, start, end) * self.columns
        return Group(number, start, end, before.tiles_end + _scan(operator.add, tiles))

    def rows_of(self, number: Int32, start: Int32, end: Int32) -> Int32:
        if self.spec.ragged == "k":
            return select(number < self.groups, self.rows, 0)
        return count_of(end - start, self.tile[self.spec.ragged == "n"])

    def work(self, group: Group, tile: Int32) -> Work:
        rows = self.rows_of(*group[:3])
        strip, tile = divide(tile - group.tiles_end + rows * self.columns, self.group_tiles)
        group_rows = cutlass.min(rows - strip * self.swizzle, self.swizzle)
        row, col = strip * self.swizzle + tile % group_rows, tile // group_rows
        if self.spec.ragged == "n":
            row, col = col, row
        is_void = (group.number == self.groups) | (group.start == group.end)
        span, batch = (
            Span(group.start, group.end, is_void),
            cutlass.min(group.number, self.groups - 1),
        )
        return Work(row, col, batch, Int32(0), *self._k_range(span), Int32(0), span)

    def _k_range(self, span: Span) -> tuple[Int32, Int32]:
        """Never empty. A tile of zeros takes one step, which is masked, or lies past K."""
        if self.spec.ragged == "k":
            length = span.end - k_origin(self.spec, span.start)
            return Int32(0), cutlass.max(count_of(length, self.tile[2]), 1)
        return select(span.is_void, self.k_steps, 0), self.k_steps + Int32(span.is_void)


@dataclass(frozen=True)
class GroupWorklist:
    """One worker's tiles. A whole warp must ask for them, and in rising order."""

    schedule: GroupSchedule
    worker: Int32
    length: Int32
    window: cute.Tensor  # registers: this lane's `Group`, of the 32 that were read last

    def __getitem__(self, step: Int32) -> Work:
        tile = self.worker + step * self.schedule.workers.divisor
        self._move_window(tile)
        earlier = cute.arch.vote_ballot_sync(self._mine.tiles_end <= tile)
        return self.schedule.work(self._mine.of_lane(cute.arch.popc(earlier)), tile)

    @cute.jit
    def _move_window(self, tile: Int32) -> None:
        while cute.arch.vote_all_sync(self._mine.tiles_end <= tile):
            fill(self.window, self.schedule.groups_after(self._mine.of_lane(LAST_LANE)))

    @property
    def _mine(self) -> Group:
        return Group(*(self.window[i] for i in range(len(Group._fields))))


AnyWorklist = Worklist | GroupWorklist


def k_origin(spec: GemmSpec, start: Int32) -> Int32:
    """Where the steps of a ragged K begin. TMA starts a line only on a multiple of 16 bytes."""
    runs_along_k = spec.a_k_major or spec.b_k_major
    return start & -(VECTOR_BYTES // ELEMENT_BYTES[spec.dtype]) if runs_along_k else start


def group_origin(spec: GemmSpec, work: Work) -> list[Int32 | int]:
    """The element along M, N and K from which a tile's place and its steps are counted."""
    origin: list[Int32 | int] = [0, 0, 0]
    if spec.ragged and work.span:
        start = k_origin(spec, work.span.start) if spec.ragged == "k" else work.span.start
        origin["mnk".index(spec.ragged)] = start
    return origin


def make_schedule(call: Call, tile: tuple[int, int, int]) -> Schedule | GroupSchedule:
    if call.spec.ragged:
        return GroupSchedule.create(call, tile)
    return Schedule.create(call.spec, call.geometry.sizes, call.geometry.partition, tile)


def _scan(combine: Callable[[Int32, Int32], Int32], value: Int32) -> Int32:
    """Each lane's value, combined with those of all lower lanes."""
    for distance in 1, 2, 4, 8, 16:
        lower = cute.arch.shuffle_sync_up(value, distance)
        value = select(cute.arch.lane_idx() >= distance, combine(value, lower), value)
    return value
