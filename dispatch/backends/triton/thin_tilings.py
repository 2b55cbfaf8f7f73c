"""The tiling of a thin product, worked out from its sizes and layouts, and what it would cost.

The constants are estimates.
"""

import math
from collections.abc import Iterator

from ....triton_kernels.thin.config import FmaTiling, MmaTiling, Tiling
from ...problem import VECTOR_BYTES, Matrix, Problem
from ...problem.arch import Arch
from ...problem.validation import whole_vector_width
from ...problem.workspace import PARTIAL_BYTES, WORKSPACE_LIMIT

SHORT = 16  # an extent below this does not fill a tensor-core instruction
TINY = 48  # the largest M of the matrices that share a block
LONG_K = 2048
LINE_BYTES, SECTOR_BYTES = 128, 32
MOST_SUMS, MOST_LOADED = 32, 64  # a thread's registers for its tile, and for a step's operands
FEW_RESULTS = 256  # for each SM. Up to here, each result has a thread of its own
LAYER_THREADS = 512  # for each SM, beyond which more layers only add sums to combine
# An SM issues about 10 thread instructions for each byte that it gets. Without tensor cores, a
# 16-bit product pays for loads and conversions too, and keeps up with this many products a byte.
FMA_INTENSITY = 2
# The shortest wait for a small product. Like any tiling without lanes, it adds in the order of K.
ONE_RESULT_EACH = FmaTiling(1, 1, SHORT, lanes=1, threads=128)
ONE_TILE_EACH = MmaTiling(32, 32, 32, 1, threads=128, stages=2)  # likewise, on the tensor cores

LAUNCH_US, STEP_US = 1.5, 0.6  # a step waits for memory once
SM_BYTES_PER_US = 70e3
SM_REGISTERS, MMA_REGISTERS = 2**16, 128
MOST_SLICES = 1024


def tiling_for(given: Problem, arch: Arch) -> tuple[Tiling, bool]:
    """And whether it swaps the operands. Most tilings need the large one to be `a`."""
    swapped = given.n > given.m
    problem = given.T if swapped else given
    m, n, k, size = problem.m, problem.n, problem.k, problem.a.matrix.dtype.itemsize
    is_intense = m * n * k > FMA_INTENSITY * size * (m * k + k * n + m * n)
    if size == 2 and is_intense and arch.has_tensor_core_code:
        return _on_tensor_cores(problem), swapped
    if k >= SHORT > n:
        is_along = problem.a.matrix.row_major
        return _along_k(problem) if is_along else _across_k(problem, arch), swapped
    if problem.batch_count * m * n <= FEW_RESULTS * arch.sm_count:
        return ONE_RESULT_EACH, swapped
    # Neighbouring threads store along a row, unless one tile is as wide as a tall result.
    if n > (1 if m <= TINY else 4) and not problem.out.row_major:
        return _by_results(problem.T), not swapped
    return _by_results(problem), swapped


def _by_results(problem: Problem) -> FmaTiling:
    """For a short K or tiny matrices, whose stores matter as much as their loads."""
    a, b, out = problem.a.matrix, problem.b.matrix, problem.out
    m, n, k = problem.m, problem.n, problem.k
    # Neighbouring threads store neighbouring columns. The fewer they are, the more sectors are
    # written in pieces, and only a longer K makes up for that.
    widest = 4 if n >= 2 * SHORT or k >= SHORT else 2 if k > 4 else 1
    vector_n = _vector(b.T if b.row_major else out.T, along_k=False)
    tile_n = max(vector_n, _tile(n, widest))
    tile_m = _tile(m, min(MOST_SUMS // tile_n, 8))
    vector_m = _vector(out if a.row_major else a, along_k=False)
    depth = 8 if 4 < k <= 8 and tile_m * tile_n < MOST_SUMS else 4
    vector_k = max(_vector(a, along_k=True), _vector(b.T, along_k=True))
    vectors = min(vector_m, tile_m), vector_n, min(vector_k, depth)
    return FmaTiling(tile_m, tile_n, depth, 1, 128, True, *vectors)


def _along_k(problem: Problem) -> FmaTiling:
    """For an `a` that runs along K: neighbouring threads share its rows, and add up by shuffles."""
    a, b, m, n, k = problem.a.matrix, problem.b.matrix, problem.m, problem.n, problem.k
    size, vector_k, tile_n = a.dtype.itemsize, _vector(a, along_k=True), _tile(n, 8)
    # A taller tile spreads the loads of `b`, and a shorter one makes more threads.
    tile_m = _tile(m, MOST_SUMS // tile_n if n > 4 else max(tile_n, 2))
    depth = _depth(tile_m + tile_n, SECTOR_BYTES // size if vector_k > 1 else 8, vector_k)
    # Each doubling of the lanes costs a shuffle for each sum. Those stay under half the loads.
    affordable = (tile_m + tile_n) * k * size / (8 * tile_m * tile_n)
    lanes = 1
    while lanes < 128 and lanes * depth < k and 2 * lanes * lanes.bit_length() <= affordable:
        lanes *= 2
    vector_n = min(_vector(b.T, along_k=False), tile_n)
    return FmaTiling(tile_m, tile_n, depth, lanes, 128, True, 1, vector_n, vector_k)


def _across_k(problem: Problem, arch: Arch) -> FmaTiling:
    """For an `a` that runs along M: neighbouring threads take its rows, and layers of them K."""
    a, b, m, n, k = problem.a.matrix, problem.b.matrix, problem.m, problem.n, problem.k
    vector_m = _vector(a, along_k=False)
    tile_m = max(vector_m, _tile(m, 4 if n > 2 else 2))
    tile_n = _tile(n, min(MOST_SUMS // tile_m, 8))
    depth = _depth(tile_m + tile_n, 8, 1)
    if n == 1 and k <= LONG_K and vector_m * a.dtype.itemsize == VECTOR_BYTES:
        lanes, tiles = _filling_layers(problem.most_tiles(tile_m, 1), arch)
        return FmaTiling(tile_m, 1, depth, lanes, lanes * tiles, False, vector_m)
    tiles_n = -(-n // tile_n)
    # A block reads whole lines of `a`. Over a long K, it also reads each of them for all of N.
    wanted = LINE_BYTES // (vector_m * a.dtype.itemsize) * (tiles_n if k > LONG_K else 1)
    tiles = min(_power_of_two(min(wanted, -(-m // tile_m) * tiles_n)), 32)
    lanes = 4 if k < 128 else 256 // tiles
    vector_n = min(_vector(b.T, along_k=False), tile_n)
    if k > LONG_K and tiles == 32 and tile_m * tile_n == MOST_SUMS:
        # Slices alone fill the GPU, and layers would have as many sums to add up as steps to take.
        return FmaTiling(tile_m, tile_n, depth, 1, 128, False, vector_m, vector_n)
    return FmaTiling(tile_m, tile_n, depth, lanes, 256, False, vector_m, vector_n)


def _filling_layers(tiles: int, arch: Arch) -> tuple[int, int]:
    """For a product with a vector: as many layers as the GPU has room for, and a block's tiles.

    Each step waits for memory, so K is soonest done in few. K itself has no say, as it may be the
    length of a sequence. With few tiles to a block, most layers add up by shuffles.
    """
    room = LAYER_THREADS * arch.sm_count // tiles
    if room >= 128:
        return 64, 4
    if room >= 32:
        return 32, 4
    return 16 if room >= 16 else 8, 8


def _on_tensor_cores(problem: Problem) -> MmaTiling:
    m, n, k = problem.m, problem.n, problem.k
    tile_n = max(_power_of_two(min(n, 64)), SHORT)
    tile_k = SHORT if k < 64 and -k % 32 >= SHORT else 32
    if m <= 32 and k <= LONG_K:
        # Narrow loads take a register or more each, so twice the threads share them.
        is_narrow = min(map(whole_vector_width, (problem.a.matrix, problem.b.matrix))) < 4
        threads = 256 if is_narrow and m > SHORT else 128
        return MmaTiling(max(_power_of_two(m), SHORT), tile_n, tile_k, 4, threads, 2)
    if m <= 64 or k > LONG_K:
        return MmaTiling(64, tile_n, 64 if k > LONG_K and n <= SHORT else tile_k, 1, 128, 3)
    if n > 64 and k < 128 and problem.out.row_major:  # longer lines store faster
        return MmaTiling(64, 128, tile_k, 1, 256, 3)
    return MmaTiling(128, tile_n, tile_k, 1, 128 if tile_n < 64 else 256, 3)


def _vector(matrix: Matrix, along_k: bool) -> int:
    """How wide one access is along the columns of a matrix, or else along its rows."""
    return whole_vector_width(matrix) if matrix.row_major == along_k else 1


def _tile(extent: int, most: int) -> int:
    """A power of two. Half of `most` is taken where that saves a quarter of the work."""
    if extent <= most:
        return _power_of_two(extent)
    return most // 2 if most < extent <= most * 3 // 2 else most


def _depth(lines: int, wanted: int, vector: int) -> int:
    return max(min(wanted, _power_of_two(MOST_LOADED // lines + 1) // 2), vector)


def _power_of_two(extent: int) -> int:
    """The least that is at least `extent`."""
    return 1 << (extent - 1).bit_length()


def slicings(problem: Problem, arch: Arch, tiling: Tiling) -> Iterator[tuple[float, int]]:
    """Microseconds and slices of K: for one slice, and for as many as fill the GPU."""
    tiles = problem.most_tiles(tiling.tile_m, tiling.tile_n)
    steps = -(-problem.k // tiling.tile_k)
    registers = tiling.registers if isinstance(tiling, FmaTiling) else MMA_REGISTERS
    slots = arch.sm_count * (SM_REGISTERS // (registers * tiling.threads))
    result_bytes = problem.batch_count * problem.m * problem.n * PARTIAL_BYTES
    room = slots * tiling.tiles_per_block // tiles
    filling = min(room, steps // 2, MOST_SLICES, WORKSPACE_LIMIT // result_bytes)
    traffic, instructions = problem.traffic_bytes, tiles * steps * _instructions(tiling)
    for slices in (1, filling) if filling > 1 else (1,):
        sms = min(-(-tiles * slices // tiling.tiles_per_block), arch.sm_count)
        memory_us = traffic / min(arch.memory_bandwidth, sms * SM_BYTES_PER_US)
        issue_us = instructions / (sms * arch.fma_flops_per_sm / 2)
        waiting_us = -(-steps // slices) * STEP_US
        summing_us = LAUNCH_US + STEP_US + 2 * slices * result_bytes / arch.memory_bandwidth
        busy_us = math.hypot(max(memory_us, issue_us), waiting_us)
        yield LAUNCH_US + busy_us + summing_us * (slices > 1), slices


def _instructions(tiling: Tiling) -> float:
    """Of all threads, for one step of one tile. A loaded element takes about two."""
    loaded = (tiling.tile_m + tiling.tile_n) * 2
    products = tiling.tile_m * tiling.tile_n
    return tiling.tile_k * (loaded + products if isinstance(tiling, FmaTiling) else 2 * loaded)
