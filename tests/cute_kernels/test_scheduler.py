"""The tile scheduler, compiled for the host: the very code that the kernels run."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
import torch
from cutlass import Int32, cute
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.cute_kernels.schedule.scheduler import Schedule
from hybrid.cute_kernels.sm90.tiling import Tiling
from hybrid.cute_kernels.spec import GemmSpec, Partition, Sizes
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.lowering import Layout, lower
from hybrid.dispatch.problem.plan import Choice
from tests.dispatch.problems import problem

TILING = Tiling(128, 64)
CAPACITY = 20_000
Item = collections.namedtuple("Item", "worker row col inner outer k_begin k_end tile")


@functools.cache
def compiled(split, tile, triangle):
    spec = GemmSpec("float16", "float16", split=split, triangle=triangle)

    @cute.jit
    def list_work(sizes: Sizes, partition: Partition, items: cute.Tensor):
        schedule = Schedule.create(spec, sizes, partition, tile)
        count = Int32(0)
        for worker in range(partition.workers):
            worklist = schedule.worklist(worker)
            for step in range(worklist.length):
                write(items, count, worker, worklist[step])
                count += 1

    items = cute.runtime.from_dlpack(np.zeros((CAPACITY, len(Item._fields)), np.int32))
    return cute.compile(list_work, Sizes(*[Int32(1)] * 5), Partition(*[Int32(1)] * 4), items)


def write(items, index, worker, work):
    for field, value in enumerate((worker, *(getattr(work, name) for name in Item._fields[1:]))):
        items[index, field] = value


def schedule_of(m, n, k, batch, sm_count, split=None, slices=1, tiling=TILING, **traits):
    layouts = [Layout.contiguous(torch.float16, (*batch, *s)) for s in ((m, k), (k, n), (m, n))]
    lowered = lower(*layouts)._replace(batch=batch)  # keep both batch levels
    arch = dataclasses.replace(ARCHS["sm_90"], sm_count=sm_count)
    choice = Choice(tiling, False, split, slices, **traits)
    partition = REGISTRY["sm90"].partition(lowered.extents, arch, choice)
    items = np.full((CAPACITY, len(Item._fields)), -1, np.int32)
    sizes = Sizes(*map(Int32, (m, n, k, *reversed(batch))))
    compiled(split, tiling.worker_tile, choice.triangle)(
        sizes, Partition(*map(Int32, partition)), cute.runtime.from_dlpack(items)
    )
    return [Item(*row) for row in items[items[:, 0] >= 0].tolist()]


def pieces_by_tile(items, m, n, batch):
    """Asserts that the items name every tile, and no other."""
    pieces = collections.defaultdict(list)
    for item in items:
        pieces[item.row, item.col, item.outer, item.inner].append(item)
    assert set(pieces) == set(np.ndindex(-(-m // 128), -(-n // 64), *batch))
    return pieces


seeded = settings(max_examples=150, derandomize=True, deadline=None)
batches = st.tuples(st.integers(1, 3), st.integers(1, 3))


@seeded
@given(st.integers(1, 5000), st.integers(1, 2000), batches, st.integers(1, 140))
def test_every_tile_exactly_once(m, n, batch, sm_count):
    items = schedule_of(m, n, 200, batch, sm_count)
    assert len(pieces_by_tile(items, m, n, batch)) == len(items)
    assert {(item.k_begin, item.k_end) for item in items} == {(0, 4)}
    loads = collections.Counter(item.worker for item in items)
    assert len(loads) == min(sm_count, len(items))
    assert max(loads.values()) - min(loads.values()) <= 1


@seeded
@given(st.integers(1, 1500), st.integers(1, 900), st.integers(2, 90), batches, st.data())
def test_cut_tiles_cover_k_once_and_wait_only_on_earlier_workers(m, n, k_steps, batch, data):
    slices = data.draw(st.integers(2, min(k_steps, 9)))
    items = schedule_of(m, n, k_steps * 64 - 5, batch, 132, "serial", slices)

    slots = []
    for pieces in pieces_by_tile(items, m, n, batch).values():
        edges = [0, *(piece.k_end for piece in pieces)]  # in the order of their workers
        assert [piece.k_begin for piece in pieces] == edges[:-1]
        assert edges == sorted(set(edges))
        assert edges[-1] == k_steps
        assert len({piece.worker for piece in pieces}) == len(pieces)
        assert len(pieces) == slices
        (slot,) = {piece.tile for piece in pieces}
        slots.append(slot)
    assert len(set(slots)) == len(slots)

    steps = collections.Counter()
    for item in items:
        steps[item.worker] += item.k_end - item.k_begin
    assert max(steps.values()) - min(steps.values()) <= 1


@seeded
@given(st.integers(1, 1500), st.integers(1, 900), batches, st.integers(2, 9))
def test_a_parallel_split_deals_one_slice_of_every_tile_before_the_next(m, n, batch, slices):
    items = schedule_of(m, n, 64 * 2 * slices, batch, 132, "parallel", slices)
    assert [item.k_begin for item in items] == sorted(item.k_begin for item in items)
    for pieces in pieces_by_tile(items, m, n, batch).values():
        assert [(p.k_begin, p.k_end) for p in pieces] == [(2 * i, 2 * i + 2) for i in range(slices)]


@seeded
@given(st.integers(1153, 9000), st.integers(2, 9), st.sampled_from(["parallel", "cluster"]))
def test_a_general_kernel_cuts_k_where_the_one_that_it_imitates_does(k, slices, split):
    def cuts(items, step):
        return sorted({(item.k_begin * step, min(item.k_end * step, k)) for item in items})

    deep = Choice(Tiling(128, 64, 128), False, split, slices)
    imitated = schedule_of(200, 100, k, (1, 1), 132, split, slices, deep.tiling)
    general = schedule_of(200, 100, k, (1, 1), 132, "serial", slices, imitates=deep)
    assert cuts(general, 64) == cuts(imitated, 128)


@pytest.mark.parametrize(("tile_m", "tile_n"), [(128, 128), (128, 256), (256, 144), (192, 64)])
def test_a_triangle_covers_the_lower_half_with_few_tiles_to_spare(tile_m, tile_n):
    tiling = Tiling(tile_m, tile_n)
    for m in *range(8, 1500, 56), 4096, 5000:
        items = schedule_of(m, m, 64, (1, 2), 132, tiling=tiling, triangle=True)
        rows, columns = -(-m // tile_m), -(-m // tile_n)
        every = set(np.ndindex(rows, columns, 2))
        needed = {(r, c, batch) for r, c, batch in every if c * tile_n < (r + 1) * tile_m}
        assert needed <= {(item.row, item.col, item.inner) for item in items} <= every
        # The last row of tiles may overhang the matrix, and so seem to need further columns.
        spare = (rows + 1) // 2 * (tile_m != tile_n) + tile_m // tile_n
        assert len(items) <= len(needed) + 2 * (spare + 1)


@pytest.mark.parametrize(("m", "n"), [(8192, 8192), (16384, 4096)])
def test_a_wave_reads_a_compact_block_of_the_operands(m, n):
    first_wave = {item.worker: item for item in reversed(schedule_of(m, n, 64, (1, 1), 132))}
    rows, cols = ({getattr(i, axis) for i in first_wave.values()} for axis in ("row", "col"))
    square = 2 * (132 * 128 * 64) ** 0.5
    assert len(rows) * 128 + len(cols) * 64 < 1.1 * square


@pytest.mark.parametrize(("cluster_m", "workers"), [(1, 132), (2, 64)])
def test_clusters_run_in_even_waves(cluster_m, workers):
    choice = Choice(Tiling(128, 256, cluster_m=cluster_m))
    partition = REGISTRY["sm90"].partition(problem(4096, 4096, 64).extents, ARCHS["sm_90"], choice)
    assert partition.workers == workers
