"""Seeded random calls, and a long run over many threads."""

import gc
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import hybrid
from hybrid.dispatch.runtime import gemm
from tests.hybrid.pytorch import OUR_BACKEND, WAYS, expect_ours, through
from tests.support import (
    HAS_CUTE,
    HAS_GPU,
    assert_exact,
    assert_guards_intact,
    embedded,
    integers,
    runs_triton,
)

PARTS, KINDS_PER_PART, CALLS_PER_KIND = (36, 2, 28) if HAS_GPU else (4, 6, 1)
SIZE_RANGES = [(1, 16), (17, 64), (65, 300)] if HAS_GPU else [(1, 16), (17, 40)]


class Kind(NamedTuple):
    """What decides a call's kernel. Calls are drawn a kind at a time, to bound the compiling."""

    dtype: torch.dtype
    backend: str | None
    layouts: list[str]  # of a, b and out
    alignments: list[str]
    size_ranges: list[tuple[int, int]]
    granule: int
    addend: str | None

    @staticmethod
    def draw(rng):
        dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
        cute = "cute" if HAS_CUTE else OUR_BACKEND
        return Kind(
            dtype,
            rng.choice([OUR_BACKEND, "triton", cute, cute]),
            rng.choices("nt", k=3),
            rng.choices(["aligned", "odd pitch", "odd start", "gaps"], [5, 1, 1, 1], k=3),
            rng.choices(SIZE_RANGES, k=3),
            rng.choice([1, 8]),
            rng.choice([None, None, "row", "matrix"]),
        )


def draw_matrix(rng, make, shape, dtype, layout, alignment):
    if layout == "t":
        return draw_matrix(rng, make, (*shape[:-2], *shape[:-3:-1]), dtype, "n", alignment).mT
    step = 2 if alignment == "gaps" else 1
    line = shape[-1] * step
    pad = -line % 8 + 8 * rng.randrange(3) + (alignment == "odd pitch") * rng.choice([1, 3, 7])
    offset = 8 * rng.randrange(3) + (alignment == "odd start") * rng.choice([1, 5])
    return make((*shape[:-1], line), dtype, "n", pad, offset)[..., ::step]


def draw_call(rng, kind):
    m, n, k = (-(-rng.randint(*r) // kind.granule) * kind.granule for r in kind.size_ranges)
    batch = rng.choice([(), (), (rng.randint(1, 4),)])
    makers, shapes = (integers, integers, embedded), ((m, k), (k, n), (m, n))
    a, b, out = (
        draw_matrix(rng, make, batch + shape, kind.dtype, *arrangement)
        for make, shape, *arrangement in zip(
            makers, shapes, kind.layouts, kind.alignments, strict=True
        )
    )
    if batch and rng.random() < 0.3:
        b = b[:1].expand(b.shape)
    addend = kind.addend and integers((n,) if kind.addend == "row" else (m, n), kind.dtype)
    return a, b, addend, out


def calls_of(part):
    rng = random.Random(part)
    for kind in [Kind.draw(rng) for _ in range(KINDS_PER_PART)]:
        for _ in range(CALLS_PER_KIND):
            yield kind, rng.choice(WAYS), *draw_call(rng, kind)


@pytest.mark.parametrize("part", [pytest.param(i, marks=runs_triton) for i in range(PARTS)])
def test_random_shapes_strides_offsets_and_dtypes(part):
    for kind, way, a, b, addend, out in calls_of(part):
        expected = a.double() @ b.double()
        with through(way, kind.backend) as functions, expect_ours(1):
            if addend is None:
                (functions.mm if a.ndim == 2 else functions.bmm)(a, b, out=out)
            else:
                add = functions.addmm if a.ndim == 2 else functions.baddbmm
                add(addend, a, b, alpha=0.5, beta=-2, out=out)
        assert_exact(out, expected if addend is None else expected / 2 - 2 * addend)
        assert_guards_intact(out)


THREADS, ROWS = 8, 256


@pytest.mark.gpu
def test_100_000_calls_on_eight_threads_and_streams(monkeypatch):
    # A little smaller than the set of calls, so that plans keep being evicted and made again.
    monkeypatch.setattr(gemm, "CACHED_PLANS", 4 * ROWS - 24)
    gemm.forget_plans()
    a = integers((ROWS, 128), torch.bfloat16)
    weights = [integers((128, n), torch.bfloat16) for n in (64, 136)]
    products = [(a.double() @ b.double()).bfloat16() for b in weights]
    cases = [
        (multiply, a[:m], b, product[:m])
        for multiply in (hybrid.matmul, torch.matmul)
        for b, product in zip(weights, products, strict=True)
        for m in range(1, ROWS + 1)
    ]
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    torch.cuda.synchronize()

    def count_mismatches(stream, calls):
        with torch.cuda.stream(stream):
            rng, mismatches = random.Random(streams.index(stream) + calls), 0
            for _ in range(calls // 50):
                chosen = rng.choices(cases, k=50)
                results = torch.cat([f(x, y).view(-1) for f, x, y, _ in chosen])
                mismatches += (results != torch.cat([c[3].view(-1) for c in chosen])).sum()
            return int(mismatches)

    def memory_after(pool, calls):
        with expect_ours(calls):
            assert not any(pool.map(count_mismatches, streams, [calls // THREADS] * THREADS))
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return torch.cuda.memory_allocated(), sys.getallocatedblocks(), resident

    with hybrid.override(), ThreadPoolExecutor(THREADS) as pool:
        for multiply, x, y, _ in cases:  # every kernel is compiled and loaded before measuring
            multiply(x, y)
        early, late = memory_after(pool, 20_000), memory_after(pool, 80_000)
    device_bytes, python_objects, host_bytes = (y - x for x, y in zip(early, late, strict=True))
    assert device_bytes <= 0
    assert python_objects < 8_000  # a tenth of an object for each call
    assert host_bytes < 32 * 2**20
