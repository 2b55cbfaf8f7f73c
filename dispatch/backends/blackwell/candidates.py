"""Blackwell tilings, generated from a problem's sizes.

A tile has the 128 rows of one CTA or the 256 of a pair, and columns in whole subtiles. Nothing here
was measured: the estimate is wave fill and traffic, at data-sheet rates.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....cute_kernels.sm100.config import SUBTILE_COLS, TMEM_LANES, Sm100Config, Tiling
from ....cute_kernels.spec import ConfigError, GemmSpec
from ...problem import Problem
from ...problem.arch import Arch
from ...problem.plan import Choice, Split
from ...problem.workspace import PARTIAL_BYTES
from ..base import likely_tiles
from ..cute import half_depth

SM_BYTES_PER_US = 100e3  # between L2 and one SM: 64 bytes a cycle
LATENCY_US = 2.0  # of starting a kernel, or of passing a sum to another SM
# What a tile has to gain if its width is no power of two. Less is within the model's error, and
# would only add kernels to compile.
RELUCTANCE = 1.03
SPLITS: tuple[Split, ...] = "parallel", "serial"
WIDEST_SPLIT = 128  # a narrower tile fills the GPU as well, with fewer partial sums


class Candidate(NamedTuple):
    """A tiling, which way round it takes the operands, and the splits that it may take."""

    tiling: Tiling
    swapped: bool = False
    splits: tuple[Split, ...] = ()

    @staticmethod
    def of(tiling: Tiling, swapped: bool = False, may_split: bool = True) -> "Candidate":
        splits = SPLITS if may_split and tiling.tile_n <= WIDEST_SPLIT else ()
        return Candidate(tiling, swapped, splits)


def has_int8(arch: Arch) -> bool:
    """sm_103 lacks `tcgen05.mma.kind::i8`."""
    return arch.capability == 100


def extent_of(problem: Problem, mode: str) -> int:
    """The size along "m" or "n" of one matrix, or of a mean group."""
    size = problem.m if mode == "m" else problem.n
    return -(-size // problem.batch_count) if problem.ragged == mode else size


def tiles_of(problem: Problem, tiling: Tiling) -> int:
    """Only the GPU can count the tiles of groups, so theirs are the likely number."""
    most = problem.most_tiles(tiling.tile_m, tiling.tile_n)
    if problem.ragged not in ("m", "n"):
        return most
    rows, cols = -(-problem.m // tiling.tile_m), -(-problem.n // tiling.tile_n)
    along, across = (rows, cols) if problem.ragged == "m" else (cols, rows)
    return min(likely_tiles(along, problem.batch_count) * across, most)


def steps_of(problem: Problem, tiling: Tiling) -> int:
    """The K steps of one tile."""
    steps = -(-half_depth(problem) // tiling.worker_tile[2])
    groups = problem.batch_count
    return -(-likely_tiles(steps, groups) // groups) if problem.ragged == "k" else steps


def tilings(spec: GemmSpec, columns: int, widest: int) -> Iterator[Tiling]:
    """For each number of tiles that can cover `columns`, the narrowest that does.

    A power of two stays even if it is wider, since other problems will use its kernel too.
    """
    covers = set()
    for tiling in _runnable(spec, widest):
        cover = tiling.tile_m, -(-columns // tiling.tile_n)
        if cover not in covers or _is_usual(tiling):
            yield tiling
        covers.add(cover)


def estimate_us(problem: Problem, arch: Arch, choice: Choice, steps: int) -> float:
    """`steps` counts the K steps of the busiest SM."""
    tiling: Tiling = choice.tiling
    cta_elements = TMEM_LANES * tiling.tile_n
    # A step takes as long in any type: TF32 halves both its K and the rate, and FP8 doubles them.
    multiply_us = 2 * cta_elements * tiling.worker_tile[2] / arch.tensor_flops_per_sm
    sm_us = steps * max(multiply_us, tiling.cta_stage_bytes / SM_BYTES_PER_US)
    # The longer of the two dominates, and the other still breaks ties.
    main_us = math.hypot(sm_us, problem.traffic_bytes / arch.memory_bandwidth)

    # Only the last tile's epilogue has no MMAs to hide under.
    store_us = cta_elements * problem.out.dtype.itemsize / SM_BYTES_PER_US
    handover_us = LATENCY_US + 2 * cta_elements * PARTIAL_BYTES / SM_BYTES_PER_US
    handovers = choice.slices - 1 if choice.split == "serial" else choice.split is not None
    total_us = LATENCY_US + main_us + store_us + handovers * handover_us
    return total_us if _is_usual(tiling) else total_us * RELUCTANCE


@functools.lru_cache(256)
def _runnable(spec: GemmSpec, widest: int) -> list[Tiling]:
    """Those that the kernel's config accepts, from narrow to wide."""
    found = []
    for tile_m in 2 * TMEM_LANES, TMEM_LANES:
        for tile_n in range(SUBTILE_COLS, widest + 1, SUBTILE_COLS):
            with contextlib.suppress(ConfigError):
                found.append(Sm100Config(spec, Tiling(tile_m, tile_n)).tiling)
    return found


def _is_usual(tiling: Tiling) -> bool:
    return tiling.tile_n.bit_count() == 1
