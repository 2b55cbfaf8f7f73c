"""The Hopper kernels that can compute one spec, built as the planner asks for them.

The planner chooses a tile's shape. Every other setting follows from that shape here, and the
kernel's own config says whether the result can run.
"""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....cute_kernels.sm90.config import FEWEST_GOOD_STAGES, Sm90Config
from ....cute_kernels.sm90.tiling import SMEM_PER_CTA, WGMMA_M, WGMMA_N, Tiling
from ....cute_kernels.spec import WARPGROUP_THREADS, ConfigError, GemmSpec, require
from ...problem.plan import Split

STEP_K = 64  # of 16-bit values: one line of the widest swizzle
NARROW_BELOW = 96  # such tiles wait for memory, so they need many bytes in flight
WIDE_ABOVE = 32  # such tiles have too many short lines to move them one by one
SLIM = 16  # the widest tile whose stages cover the latency in half an SM's shared memory
PREFETCHED_STEPS, NARROW_PREFETCHED_STEPS = 4, 6
TWO_SLAB_STAGES, TWO_SLAB_STAGING_BYTES = 3, 32 * 1024

# None of these is fitted. FP8's promotion goes by the tile's rows, which decide how many
# consumers take turns. The last is only an estimate.
DIRECT_STORE_SLOWDOWN = 2.0
PROMOTION_SLOWDOWN = {64: 2.6, 128: 1.18, 192: 1.07, 256: 1.06}
STRIDED_SCALES_SLOWDOWN = 1.1
A_IN_REGISTERS_SLOWDOWN = 1.03
INTEGER_PAIR_CYCLES, FLOAT_PAIR_CYCLES = 5, 7  # to decode one register of a weight's fragment


class Crew(NamedTuple):
    """How many rows a tile has, and how its warpgroups share them."""

    tile_m: int
    consumers: int
    pingpong: bool = False


class Placement(NamedTuple):
    """How a kernel's CTAs sit on the GPU."""

    cluster_m: int = 1
    cluster_n: int = 1
    in_order: bool = False
    leaves_room: bool = False  # the next kernel's CTA fits beside it, and prefetches while it waits


ANYWHERE = Placement()
CREWS = (
    Crew(64, 1),
    Crew(128, 2),
    Crew(192, 3),
    Crew(256, 2),
    Crew(64, 2, pingpong=True),
    Crew(128, 2, pingpong=True),
)
GATE_AND_UP = Crew(128, 1)  # a swapped tile stacks a slab of gate rows on a slab of up rows


@dataclass(frozen=True, eq=False, slots=True)
class Kernel:
    """A config, and what the cost model reads of it."""

    config: Sm90Config
    tiling: Tiling
    split: Split | None
    step_k: int  # of a workload. Slices of operands in parts are cut between their blocks
    stages: int
    loads: float  # stages for each step. Several products share a stage of operands in parts
    stage_bytes: int
    load_lines: int  # that TMA fetches for a stage
    store_bytes: float  # what storing one sum costs, as so many bytes through TMA
    store_lines: float  # likewise
    subtiles: int
    instructions: float  # for each sum, before it can be stored or held
    late_loads: float  # for each sum, of matrices that the epilogue's threads read themselves
    buffers_results: bool  # so that the next tile's steps hide their stores
    slowdown: float  # of its WGMMAs
    drifts: bool  # tiles take unequal times, so neighbours fall out of step
    overhangs: tuple[bool, ...]  # its last tile along M, or N, may not move inward from the edge
    leaves_room: bool
    a_share: float  # of the bytes that 16-bit values of A would take
    decoding_cycles: float  # of an SM, for one step

    @staticmethod
    def of(config: Sm90Config) -> "Kernel":
        spec, tiling, out = config.spec, config.tiling, config.out_ring
        is_direct = not (spec.tma_store or spec.split == "parallel")
        staged, direct = (size / spec.halves for size in spec.stored_bytes)
        # Only consumers of one slab have registers in which to hold their results.
        holds = tiling.consumer_rows == WGMMA_M and spec.split != "cluster"
        late = sum(not term.is_vector for term in config.late_terms)
        return Kernel(
            config,
            tiling,
            spec.split,
            tiling.tile_k * (len(spec.products) or 1),
            config.stages,
            config.stages_per_step / (len(spec.products) or 1),
            config.stage_bytes,
            load_lines=sum(x.tile_bytes // x.swizzle_bytes for x in (config.a_ring, config.b_ring)),
            store_bytes=staged * (DIRECT_STORE_SLOWDOWN if is_direct else 1)
            + direct * DIRECT_STORE_SLOWDOWN,
            store_lines=staged / out.swizzle_bytes,
            subtiles=config.subtiles,
            instructions=spec.epilogue.arithmetic / spec.halves,
            late_loads=late / spec.halves,
            buffers_results=(holds and not config.promotes_blocks) or tiling.staging > 2,
            slowdown=_slowdown(config),
            drifts=is_direct or (tiling.pingpong and late > 0),
            overhangs=tuple(x != spec.ragged and not config.inward_multiple(x) for x in "mn"),
            leaves_room=2 * config.smem_bytes <= SMEM_PER_CTA,
            a_share=spec.weight.bits / 16 if spec.weight else 1,
            decoding_cycles=_decoding_cycles(config),
        )


class Kernels:
    """Those of one spec, whatever their split. Each is checked once."""

    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec
        self.get = functools.cache(self._get)
        self._good_config = functools.cache(self._try)
        self._with_split = functools.cache(spec.with_split)
        self.at_least = functools.cache(self._at_least)
        self.step_k = STEP_K * (len(spec.products) or 1)  # the shortest, as `Kernel.step_k`
        # Threads read a weight's rows, so each of two consumers can pick its own of both halves.
        gated = (GATE_AND_UP, Crew(256, 2))[: 1 + bool(spec.weight)]
        crews = gated if spec.gated == "m" else CREWS
        self._widths = {crew: self._widest(crew) for crew in crews}
        self.crews = [(crew, widest) for crew, widest in self._widths.items() if widest]

    def _get(
        self, crew: Crew, tile_n: int, split: Split | None, placement: Placement
    ) -> Kernel | None:
        """None if it cannot run, or is known to run badly."""
        config = self._good_config(crew, tile_n, split, placement)
        return Kernel.of(config) if config else None

    def _try(
        self, crew: Crew, tile_n: int, split: Split | None, placement: Placement
    ) -> Sm90Config | None:
        # An N-major B moves in boxes as wide as its swizzle, and many thin ones are slow.
        if tile_n > WIDE_ABOVE and not self.spec.b_k_major and tile_n % STEP_K:
            return None
        try:
            config = _config(self._with_split(split), crew, tile_n, placement)
            if placement.leaves_room:
                config = _in_half_an_sm(config)
        except ConfigError:
            return None
        return config if _is_efficient(config) else None

    def _is_good(self, crew: Crew, tile_n: int) -> bool:
        split = unsplit_mode(self.spec, tile_n, crew.pingpong, in_order=False)
        return self._good_config(crew, tile_n, split, ANYWHERE) is not None

    def _at_least(self, crew: Crew, width: int) -> int:
        """The narrowest `tile_n` from `width` on or, if there is none, the widest."""
        widest = self._widths[crew]
        return next((n for n in WGMMA_N if width <= n < widest and self._is_good(crew, n)), widest)

    def _widest(self, crew: Crew) -> int:
        return next((n for n in reversed(WGMMA_N) if self._is_good(crew, n)), 0)


kernels_of = functools.cache(Kernels)


def unsplit_mode(spec: GemmSpec, tile_n: int, pingpong: bool, in_order: bool) -> Split | None:
    """A narrow cluster-split kernel also runs unsplit, which saves compiling a second one."""
    is_narrow = tile_n < NARROW_BELOW and not pingpong
    return "cluster" if is_narrow and not (in_order or spec.ragged) else None


def complete(spec: GemmSpec, tiling: Tiling) -> Tiling:
    """Add the settings that a tiling's name leaves out."""
    prefetch = _prefetch(spec, tiling.tile_m, tiling.tile_n, tiling.pingpong, tiling.in_order)
    return _with_staging(Sm90Config(spec, replace(tiling, prefetch=prefetch))).tiling


def _prefetch(spec: GemmSpec, tile_m: int, tile_n: int, pingpong: bool, in_order: bool) -> int:
    """A prefetch needs an early start and a known first tile, and many waves hide a cold one."""
    if in_order or spec.ragged or (pingpong and tile_m > WGMMA_M):
        return 0
    return NARROW_PREFETCHED_STEPS if tile_n < NARROW_BELOW and not pingpong else PREFETCHED_STEPS


def _with_staging(config: Sm90Config) -> Sm90Config:
    """With no registers left to hold results, more staging is worth more than a fourth stage."""
    spec, tiling = config.spec, config.tiling
    if not (config.promotes_blocks and tiling.consumer_rows > WGMMA_M):
        return config
    tiling = replace(tiling, stages=tiling.stages or TWO_SLAB_STAGES)
    config = Sm90Config(spec, tiling)
    buffers = min(config.subtiles, TWO_SLAB_STAGING_BYTES // config.out_ring.tile_bytes)
    return Sm90Config(spec, replace(tiling, staging=max(buffers, tiling.staging)))


def _slowdown(config: Sm90Config) -> float:
    has_strided_scales = any(ring.kind == "strided" for ring in config.scale_rings)
    return (
        (PROMOTION_SLOWDOWN[config.tiling.tile_m] if config.promotes_blocks else 1)
        * (STRIDED_SCALES_SLOWDOWN if has_strided_scales else 1)
        * (A_IN_REGISTERS_SLOWDOWN if config.has_a_in_registers or config.spec.weight else 1)
    )


def _decoding_cycles(config: Sm90Config) -> float:
    weight, tiling = config.spec.weight, config.tiling
    if weight is None:
        return 0
    each = INTEGER_PAIR_CYCLES if weight.kind in ("int", "uint") else FLOAT_PAIR_CYCLES
    pairs = tiling.tile_m * tiling.tile_k // 2 // WARPGROUP_THREADS
    return pairs * each


def _config(spec: GemmSpec, crew: Crew, tile_n: int, placement: Placement) -> Sm90Config:
    tile_m, consumers, pingpong = crew
    cluster_m, cluster_n, in_order, _ = placement
    prefetch = _prefetch(spec, tile_m, tile_n, pingpong, in_order)

    def with_step(tile_k: int, streams_a: bool = False) -> Sm90Config:
        shape = tile_m, tile_n, tile_k, consumers, pingpong, cluster_m, cluster_n
        tiling = Tiling(*shape, prefetch=prefetch, in_order=in_order, streams_a=streams_a)
        return Sm90Config(spec, tiling)

    if tile_n < NARROW_BELOW and not pingpong:
        # Steps of two lines make better use of each page of memory, if enough of them fit.
        # Those of a 4-bit weight make one line only at four times the length.
        lines = 4 if spec.weight and spec.weight.bits == 4 and tile_n <= SLIM else 2
        with contextlib.suppress(ConfigError):
            deep = with_step(lines * STEP_K, streams_a=spec.row_sums is not None)
            if deep.stages >= FEWEST_GOOD_STAGES:
                return _with_staging(deep)
    return _with_staging(with_step(STEP_K))


def _in_half_an_sm(config: Sm90Config) -> Sm90Config:
    stages = config.stages_in(SMEM_PER_CTA // 2)
    if stages < config.stages:
        config = Sm90Config(config.spec, replace(config.tiling, stages=stages))
    require(2 * config.smem_bytes <= SMEM_PER_CTA, "two of its CTAs do not fit an SM")
    return config


def _is_efficient(config: Sm90Config) -> bool:
    is_wide, scales = config.tiling.tile_n > WIDE_ABOVE, config.scale_rings
    return not (
        config.spills
        # The rows of a subtile leave slowly if they are shorter than a sector.
        or (is_wide and config.spec.out_n_major and config.out_ring.swizzle_bytes < 32)
        # Each scale that a tile's columns share costs a multiplication in every promotion.
        or (scales and scales[1].kind == "shared" and scales[1].values > 3)
        or config.stages < _fewest_stages(config)
    )


def _fewest_stages(config: Sm90Config) -> int:
    if config.promotes_blocks and config.tiling.consumer_rows > WGMMA_M:
        return TWO_SLAB_STAGES
    # Operands in parts need one block in flight beside the one that is being multiplied.
    return max(2 * config.stages_per_step, FEWEST_GOOD_STAGES)
