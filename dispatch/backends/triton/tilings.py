"""The Triton tilings that are worth costing, generated from a problem's sizes."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from ....triton_kernels.config import WEIGHT_ROWS, Tiling
from ...problem import Matrix, Problem, bf16x3
from ...problem.arch import Arch
from ...problem.formats import SCALE_BLOCK
from ...problem.validation import vector_width, whole_vector_width
from ..accuracy import promotion_run

# What multiplies. "plain": the tensor cores, with the operands as they are loaded. "converted": the
# same, after registers have rounded or decoded them. "parts" and "bf16x3": float32 that repacks
# have split, or that registers split. "decoded": registers make 16-bit values of codes and scales.
Method = Literal["plain", "converted", "decoded", "parts", "bf16x3", "fma"]

WARP_THREADS = 32
SHORTEST_SIDE, LONGEST_SIDE = 16, 256
SHORTEST_STEP = 32
# Elements of a tile. The largest leaves no registers for a second set of sums or of results.
LARGEST_AREA, SQUARE_AREA, NARROW_AREA = 128 * 256, 128 * 128, 32 * 64
STEP_BYTES = 128  # of a line of one stage, which is then a whole cache line
WARPGROUP_ROWS = 64
BARRIER_BYTES = 1024  # of shared memory: TMA's mbarriers, and aligning the stages
DEEP_STAGES = 4, 6  # the fewest and the most of a CTA that has its SM to itself, under WGMMA
# A warp's share of a bf16x3 tile under `mma.sync`. Triton lines up the warps of chained products
# along the longer side, and each splits all of the shorter one for itself.
WARP_SIDE = 32
SCHEDULERS = 4  # of an SM, each of which issues one warp's instruction in a cycle
REGISTERS_PER_SM, MOST_REGISTERS = 65536, 255
WGMMA_REGISTERS = 128  # with fewer, even the smallest bf16x3 tile spills in its mainloop

# Shares of the table's rates. Triton's FMA kernel meets bank conflicts on a B that runs along K.
BF16X3_SHARE, FMA_SHARE, K_MAJOR_FMA_SHARE = 0.7, 1.2, 0.45


class Demands(NamedTuple):
    """All that the tilings follow from, besides the sizes and the GPU."""

    method: Method
    element_bytes: int  # of a value of B, in shared memory
    is_doubled: bool  # the kernel holds a second set of sums or of results
    is_symmetric: bool = False  # bf16x3 must give a product and its transpose the same bits
    singly: tuple[bool, bool] = False, False  # whether float32 A and B come a value at a time
    weight_bits: int = 0  # of a value of B, if it is a weight that stays packed in shared memory

    def stage_bytes(self, tiling: Tiling) -> int:
        of_b = self.weight_bits or 8 * self.element_bytes
        return (tiling.tile_m * self.element_bytes + tiling.tile_n * of_b // 8) * tiling.tile_k

    def singles(self, tiling: Tiling) -> int:
        """How many of a stage's values come one at a time."""
        return (self.singly[0] * tiling.tile_m + self.singly[1] * tiling.tile_n) * tiling.tile_k


def methods_for(problem: Problem, arch: Arch) -> tuple[Method, ...]:
    """The likeliest first. The order does not depend on M, which batch-invariant mode needs."""
    if problem.is_bf16x3:
        return ("parts",)
    if not arch.has_tensor_core_code:
        return ("fma",)
    if is_decoded(problem):
        return ("decoded",)
    if problem.b.format.kind != "single":
        return ("converted",) if decodes(problem, arch) else ("plain",)
    if problem.tf32 and arch.platform != "hip":
        return ("plain",) if problem.rounded else ("converted",)
    is_bare = not (problem.is_mixed or problem.row_sums or _has_head(problem))
    if not (is_bare and arch.known and arch.platform == "cuda" and problem.k >= bf16x3.SHORTEST_K):
        return ("fma",)
    split_rate = arch.tensor_flops_per_sm * BF16X3_SHARE / len(bf16x3.PRODUCTS)
    return ("bf16x3", "fma") if split_rate > fma_rate(problem, arch) else ("fma", "bf16x3")


def demands_of(problem: Problem, arch: Arch, method: Method, is_symmetric: bool = False) -> Demands:
    graph = problem.graph
    # Scales take few registers, but encoding a whole tile of FP8 with integers would spill.
    is_light = graph.quantizes and (arch.has_fp8 or graph.gated)
    has_more_results = graph.reduces or (len(graph.results) > 1 and not is_light)
    if method == "bf16x3":  # it has two sets of sums anyway, and its symmetric form a third
        singly = _singly(problem, whole_vector_width)
        return Demands(method, 4, is_symmetric or has_more_results, is_symmetric, singly)
    is_doubled = run_on(problem, arch) or problem.row_sums or has_more_results
    size = problem.b.format.bits // 8 * (bf16x3.PARTS if method == "parts" else 1)
    size = 2 if is_decoded(problem) else size
    bits = problem.b.format.bits if problem.weight else 0
    singly = _singly(problem, vector_width) if size == 4 else (False, False)
    return Demands(method, size, bool(is_doubled) or _has_head(problem), False, singly, bits)


def _singly(problem: Problem, width: Callable[[Matrix], int]) -> tuple[bool, bool]:
    return width(problem.a.matrix) == 1, width(problem.b.matrix) == 1


def tilings_for(
    problem: Problem, arch: Arch, demands: Demands, batch_invariant: bool = False
) -> tuple[Tiling, ...]:
    """Largest first. One tiling for every M keeps one instruction, and so one rounding."""
    m = LONGEST_SIDE if batch_invariant else problem.m
    k = SCALE_BLOCK if problem.is_quantised or problem.ragged == "k" else problem.k
    if is_narrow := _streams_narrowly(problem, demands, arch) and not batch_invariant:
        # Each of a thread's loads has an address of its own, and its registers hold about 24.
        m, k = min(m, WARPGROUP_ROWS), min(k, NARROW_AREA // max(side_for(problem.n), WARP_SIDE))
    has_few_rows = problem.weight and m <= WEIGHT_ROWS and arch.known and not arch.has_tmem
    rows = WEIGHT_ROWS if has_few_rows and arch.has_tensor_core_code else side_for(m)
    tilings = _generate(demands, rows, side_for(problem.n), side_for(k), arch)
    if is_narrow:  # such loads pass through L1, which a wide tile's stages would crowd out
        return tuple(replace(x, stages=3) if x.tile_n > WARPGROUP_ROWS else x for x in tilings)
    if not batch_invariant:
        return tilings
    largest = SQUARE_AREA if demands.element_bytes < 4 else SQUARE_AREA // 4
    return tuple(tiling for tiling in tilings if tiling.area <= largest)[:1]


def longest_step(problem: Problem, arch: Arch, demands: Demands) -> int:
    """What `deepened` needs to know of K, or 0 if this product's rings stay as they are."""
    if demands.method != "plain" or problem.row_sums or problem.ragged or not arch.known:
        return 0
    if problem.k <= LONGEST_SIDE:  # the usual stages hold nearly all of it
        return 0
    return math.gcd(problem.k, SCALE_BLOCK if problem.is_quantised else LONGEST_SIDE)


@functools.cache
def deepened(tiling: Tiling, demands: Demands, longest: int, arch: Arch) -> Tiling:
    """For a CTA that has its SM to itself, and so must hide the latency of its own loads."""
    from_smem = reads_smem(tiling, arch)
    if tiling.area > SQUARE_AREA // 2 and not from_smem:  # its steps are long enough for that
        return tiling
    room = (arch.smem_bytes - BARRIER_BYTES) // demands.stage_bytes(tiling)
    fewest, most = (stages - (not from_smem) for stages in DEEP_STAGES)
    if 2 * tiling.tile_k <= longest and room // 2 >= fewest:
        return replace(tiling, tile_k=2 * tiling.tile_k, stages=min(room // 2, most))
    return replace(tiling, stages=max(min(room, most), tiling.stages))


def decodes(problem: Problem, arch: Arch) -> bool:
    """Whether the operands are FP8, on a GPU that multiplies them as float16."""
    return problem.is_fp8 and not arch.has_fp8


def is_decoded(problem: Problem) -> bool:
    """Whether its mainloop is `multiply_decoded`."""
    return problem.is_microscaled or problem.weight is not None


def run_on(problem: Problem, arch: Arch) -> int | None:
    """`promotion_run`, less what only the short FP8 accumulators of some GPUs need."""
    is_plain_fp8 = problem.is_fp8 and not problem.block_scales
    return None if is_plain_fp8 and (arch.has_tmem or not arch.has_fp8) else promotion_run(problem)


def depth(problem: Problem) -> int:
    """The K that the kernel walks. One step takes in every part."""
    return problem.k // bf16x3.PARTS if problem.is_bf16x3 else problem.k


def fma_rate(problem: Problem, arch: Arch) -> float:
    """FLOP per microsecond, on one SM."""
    return arch.fma_flops_per_sm * (FMA_SHARE if problem.b.matrix.row_major else K_MAJOR_FMA_SHARE)


def reads_smem(tiling: Tiling, arch: Arch) -> bool:
    """Whether it multiplies with WGMMA or tcgen05."""
    return arch.multiplies_from_smem and tiling.fills_warpgroups


def split_values(tiling: Tiling, arch: Arch) -> int:
    """How many values each thread of a bf16x3 kernel splits in one step."""
    short, long = sorted((tiling.tile_m, tiling.tile_n))
    lines = short / tiling.warps if reads_smem(tiling, arch) else short
    return int((lines + long / tiling.warps) * tiling.tile_k / WARP_THREADS)


def split_registers(tiling: Tiling, demands: Demands, arch: Arch) -> int:
    """A limit that keeps a bf16x3 kernel's rare paths from costing its mainloop a resident CTA."""
    (of_a, of_b), from_smem = demands.singly, reads_smem(tiling, arch)
    # Each single value of A has an address. Under WGMMA, B's then need registers of their own.
    singles = of_a * (tiling.tile_m + (of_b and from_smem) * tiling.tile_n) * tiling.tile_k
    sums, addresses = (x // (tiling.warps * WARP_THREADS) for x in (tiling.area, singles))
    needed = (2 + tiling.symmetric) * sums + 2 * split_values(tiling, arch) + addresses + 16
    needed = max(needed, WGMMA_REGISTERS * from_smem)
    threads = max(tiling.warps, SCHEDULERS) * WARP_THREADS  # each scheduler has its own registers
    ctas = max(REGISTERS_PER_SM // (needed * threads), 1)
    return min(REGISTERS_PER_SM // (ctas * threads) // 8 * 8, MOST_REGISTERS)


def resident_ctas(tiling: Tiling, demands: Demands, arch: Arch) -> int:
    """How many CTAs one SM holds at a time."""
    if tiling.persistent:
        return 1
    threads = tiling.warps * WARP_THREADS
    if demands.method == "bf16x3":
        registers = split_registers(tiling, demands, arch)
    else:
        registers = min((1 + demands.is_doubled) * tiling.area // threads + 64, MOST_REGISTERS)
    ring = _ring_bytes(tiling, demands, arch)
    return max(min(REGISTERS_PER_SM // (registers * threads), arch.smem_bytes // ring), 1)


def _streams_narrowly(problem: Problem, demands: Demands, arch: Arch) -> bool:
    """Whether a 16-bit A, which one column of tiles covers, comes in four bytes at most.

    Over several waves of WGMMA, loads of eight bytes and those of a wider tile set the pace too.
    """
    if demands.method != "plain" or demands.element_bytes != 2 or problem.m <= WARPGROUP_ROWS:
        return False
    has_waves = problem.most_tiles(WARPGROUP_ROWS, LONGEST_SIDE) > 2 * arch.sm_count
    a, reach = problem.a.matrix, 2 if has_waves and arch.multiplies_from_smem else 1
    return problem.n <= reach * WARPGROUP_ROWS and a.row_major and vector_width(a) <= 2 * reach


def _has_head(problem: Problem) -> bool:
    """Whether a group of K may start inside a vector, before which its values are summed apart."""
    return problem.ragged == "k" and problem.layout != "tn"


def side_for(extent: int) -> int:
    """The shortest side of a tile that covers an extent, if any does."""
    return min(max(1 << (extent - 1).bit_length(), SHORTEST_SIDE), LONGEST_SIDE)


@functools.cache
def _generate(demands: Demands, rows: int, cols: int, k: int, arch: Arch) -> tuple[Tiling, ...]:
    complete = _split_tiling if demands.method == "bf16x3" else _tiling
    shapes = sorted(
        set(_shapes(demands, rows, cols, arch)), key=lambda s: (-math.prod(s), sum(s), s[1])
    )
    tilings = (complete(*shape, k, demands, arch) for shape in shapes)
    return tuple(t for t in tilings if t and t.smem_bytes(demands.element_bytes) <= arch.smem_bytes)


def _shapes(demands: Demands, rows: int, cols: int, arch: Arch) -> Iterator[tuple[int, int]]:
    """For each area, the shapes that load the least among those no larger than the output."""
    method = demands.method
    is_roomy = method == "plain" or (method == "converted" and demands.element_bytes == 1)
    area = LARGEST_AREA if is_roomy and arch.known and not demands.is_doubled else SQUARE_AREA
    if method == "parts" and arch.has_tmem:  # Triton 3.6 gives each product its own TMEM
        area //= 2
    if method == "plain" and area == LARGEST_AREA:
        yield from (x for x in _oblongs(arch) if x[0] <= rows and x[1] <= cols)
    # A tile of few rows, for an M that is small or is cut into small groups, and for `mma.sync`.
    heights = rows, min(rows, WARP_SIDE), min(rows, SHORTEST_SIDE)
    by_warps = method in ("converted", "bf16x3") and demands.element_bytes == 4
    while area >= min(NARROW_AREA // 2, rows * min(cols, WARPGROUP_ROWS)):
        square = 1 << (area.bit_length() - 1) // 2
        for most_rows in heights:
            tile_m = min(max(square, area // cols), most_rows)
            tile_n = area // tile_m
            is_wanted = most_rows == rows or tile_m == SHORTEST_SIDE or by_warps
            # A packed weight is so small that a wide tile saves much of what is read.
            aspect = 8 if demands.weight_bits else 4
            widest = min(cols, aspect * tile_m, LONGEST_SIDE if area == LARGEST_AREA else 128)
            if is_wanted and SHORTEST_SIDE <= tile_n <= widest:
                yield tile_m, tile_n
                if method == "bf16x3" and tile_n <= rows and tile_m <= cols:
                    yield tile_n, tile_m
        area //= 2


def _oblongs(arch: Arch) -> Iterator[tuple[int, int]]:
    """Further shapes, which fill one wave where the squarer ones leave SMs or rows idle."""
    yield SHORTEST_SIDE, WARP_SIDE
    if arch.multiplies_from_smem:
        yield from ((WARPGROUP_ROWS, cols) for cols in (WARP_SIDE, LONGEST_SIDE))


def _tiling(tile_m: int, tile_n: int, k: int, demands: Demands, arch: Arch) -> Tiling:
    method, size, is_doubled, *_ = demands
    area = tile_m * tile_n
    # Under `mma.sync`, four warps share more of what they read from shared memory than eight do.
    is_light = method == "plain" or (method == "converted" and size == 4)
    has_room = is_light and not (is_doubled or arch.multiplies_from_smem)
    is_one_warpgroup = (tile_m, tile_n) == (WARPGROUP_ROWS, LONGEST_SIDE)
    is_large = area > SQUARE_AREA or (area == SQUARE_AREA and not (has_room or is_one_warpgroup))
    warps = 8 if is_large or (method == "parts" and 2 * area == SQUARE_AREA) else 4
    if method == "parts":  # a step's six products hide the loads of the next
        stages = 3 if area == SQUARE_AREA or area <= NARROW_AREA else 2
        return Tiling(tile_m, tile_n, SHORTEST_STEP, warps, stages)
    if method == "fma":
        return Tiling(tile_m, tile_n, SHORTEST_STEP, warps, 3)
    if not arch.known:
        return Tiling(tile_m, tile_n, max(STEP_BYTES // 2 // size, SHORTEST_STEP), warps, 2)

    # A narrow tile does little in a step, and so takes longer ones. Decoded FP8 has 16 bits.
    step_bytes = 2 * STEP_BYTES if area <= NARROW_AREA else STEP_BYTES
    tile_k = step_bytes // (max(size, 2) if method == "converted" else size)
    tile_k = max(min(tile_k, k, SCALE_BLOCK), SHORTEST_STEP)
    is_long_step = area >= SQUARE_AREA or (has_room and 2 * area == SQUARE_AREA)
    tiling = Tiling(tile_m, tile_n, tile_k, warps, 3 if is_long_step else 4)
    # Two CTAs to an SM hide each other's epilogues. The widest tiles have the SM to themselves.
    if area > SQUARE_AREA or tile_n == LONGEST_SIDE:
        fits = tiling.smem_bytes(size) <= arch.smem_bytes
    else:
        fits = 2 * _ring_bytes(tiling, demands, arch) <= arch.smem_bytes
    if fits or tile_k == SHORTEST_STEP:
        return tiling
    return Tiling(tile_m, tile_n, tile_k // 2, warps, 3 if area > SQUARE_AREA else 4)


def _split_tiling(tile_m: int, tile_n: int, _k: int, demands: Demands, arch: Arch) -> Tiling | None:
    """Sums restart at every step, so one length of step gives every tile the same bits."""
    (short, long), area = sorted((tile_m, tile_n)), tile_m * tile_n
    if arch.capability == 90 and tile_m >= 64:
        if area > SQUARE_AREA // (1 + demands.is_doubled) or tile_m > 128 or tile_n > tile_m:
            return None
        warps = 8 if area > SQUARE_AREA // 4 else 4
        return Tiling(tile_m, tile_n, SHORTEST_STEP, warps, 3, True, demands.is_symmetric)
    # The six products would each take TMEM of their own, so with it two warps is the most.
    warps = min(long // SHORTEST_SIDE, 2 if arch.has_tmem and tile_m >= 64 else 4)
    if short > WARP_SIDE or long > warps * WARP_SIDE:
        return None
    return Tiling(tile_m, tile_n, SHORTEST_STEP, warps, 3, True, demands.is_symmetric)


def _ring_bytes(tiling: Tiling, demands: Demands, arch: Arch) -> int:
    """Unless the tensor cores read shared memory, one stage is in registers."""
    stages = tiling.stages - (not reads_smem(tiling, arch))
    return demands.stage_bytes(tiling) * stages
