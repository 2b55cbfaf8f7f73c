"""One Hopper kernel: what follows from a spec and a tiling."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from ..spec import (
    ELEMENT_BYTES,
    FP8_TYPES,
    MBARRIER_BYTES,
    REDUCED_RUN,
    SCALE_BLOCK,
    SWIZZLE_ALIGNMENT,
    WARP_THREADS,
    WARPGROUP_THREADS,
    GemmSpec,
    Term,
    TileRing,
    require,
)
from . import rules
from .tiling import (
    DECODED_K,
    DECODED_PIECES,
    ROW_LOADERS,
    SCALE_LOADERS,
    SMEM_PER_CTA,
    WGMMA_M,
    Tiling,
)

MAX_REGISTERS = 255
MAX_STAGES = 16
FEWEST_GOOD_STAGES = 4  # fewer do not cover the latency of a load
WORKING_REGISTERS = 32  # addresses, counters and the subtile on its way out
ARITHMETIC_REGISTERS = 24  # for an activation or scales
ACCESS_REGISTERS = 32  # for an epilogue whose threads read or write global memory themselves
HEAVY_EPILOGUE_REGISTERS = 64
NARROW_WEIGHT_SUMS = 16  # a thread's, up to which a weight's kernel needs few registers


class RegisterSplit(NamedTuple):
    """Registers per thread. An SM's 65,536 allow 512 over one thread of each warpgroup."""

    producer: int
    consumer: int


# By consumer count. A lone consumer needs none of the producer's registers.
REGISTER_SPLIT = {2: RegisterSplit(40, 232), 3: RegisterSplit(32, 160)}
WIDE_REGISTER_SPLIT = RegisterSplit(24, 240)


class ScaleRing(NamedTuple):
    """The stages of one operand's block scales."""

    rows: int  # of the operand's tile
    sharing: int  # how many of the operand's rows have one scale
    rows_each: int  # for how many of the tile's rows a staged value stands
    kind: Literal["shared", "packed", "strided"]  # which decides how they are loaded
    blocks: int  # of K, in one stage
    depth: int

    @property
    def values(self) -> int:
        return self.rows // self.rows_each

    @property
    def bytes(self) -> int:
        size = self.values * self.blocks * self.depth * ELEMENT_BYTES["float32"]
        return size + -size % 16


@dataclass(frozen=True)
class Sm90Config:
    """One Hopper kernel. Building one that cannot run raises `ConfigError`."""

    module: ClassVar[str] = "sm90.kernel"

    spec: GemmSpec
    tiling: Tiling

    def __post_init__(self) -> None:
        rules.check_shape(self.spec, self.tiling)
        rules.check_operands(self.spec, self.tiling)
        self._check_resources()

    def _check_resources(self) -> None:
        tiling, spare = self.tiling, self.spare_registers
        require(
            spare >= 0,
            f"{tiling.accumulator_registers} accumulator registers per thread are "
            f"{-spare} too many",
        )
        require(
            tiling.consumers < 3 or tiling.tile_n <= 192,
            f"512 threads start with 128 registers, too few for a WGMMA of N = {tiling.tile_n}",
        )
        # A scale loader that skipped more than a lap could not tell the phases apart.
        fewest = SCALE_LOADERS if self.spec.block_scales else self.stages_per_step + 1
        stages, smem_bytes = self.stages, self.smem_bytes
        require(stages >= fewest, f"the pipeline needs at least {fewest} stages, not {stages}")
        require(
            tiling.staging >= 2, f"a store needs at least 2 staging buffers, not {tiling.staging}"
        )
        require(
            smem_bytes <= SMEM_PER_CTA,
            f"{stages} stages need {smem_bytes} bytes of shared memory, "
            f"and a CTA has {SMEM_PER_CTA}",
        )
        if self.spec.split == "cluster":
            partial_bytes = self.parked_registers * self.consumer_warps * WARP_THREADS * 4
            require(
                partial_bytes <= stages * self.stage_bytes,
                f"a cluster split parks {partial_bytes} bytes of partial sums in the stages, "
                f"which hold {stages * self.stage_bytes}",
            )
        if "n" in self.spec.epilogue.reduced_axes:
            require(
                self.out_ring.cols % REDUCED_RUN == 0,
                f"a subtile of {self.out_ring.cols} columns holds no whole runs of {REDUCED_RUN}",
            )
        assert tiling.tile_n * tiling.step_bytes % SWIZZLE_ALIGNMENT == 0  # so rings leave no gaps

    def __str__(self) -> str:
        return f"{self.spec} {replace(self.tiling, stages=self.stages)}"

    @property
    def worker_tile(self) -> tuple[int, int, int]:
        stage_k = self.tiling.step_bytes // ELEMENT_BYTES[self.spec.dtype]
        return *self.tiling.worker_tile[:2], stage_k * self.stages_per_step

    @property
    def stages_per_step(self) -> int:
        """Operands in parts have a stage for each part, which several products then share."""
        return len({part for part, _ in self.spec.products}) or 1

    @property
    def promotes_blocks(self) -> bool:
        """Whether each slab's sums are promoted after every block of K, as FP8 needs."""
        return self.spec.dtype in FP8_TYPES and self.spec.promote_every is not None

    @property
    def has_a_in_registers(self) -> bool:
        """WGMMA cannot transpose 32-bit values, so threads do it as they load A's fragments."""
        return self.spec.dtype == "tfloat32" and not self.spec.a_k_major

    @property
    def unrolled_steps(self) -> int:
        """Of a mainloop that promotes blocks. ptxas hides each next step's wait in a promotion.

        A lone consumer waits for memory anyway, and masking a ragged K is too much code to repeat.
        """
        return 8 if self.tiling.consumers > 1 and self.spec.ragged != "k" else 1

    @property
    def semaphores(self) -> int:
        return self.tiling.cluster_ctas * self.consumer_warps

    # Warps: the consumer warpgroups come first, then the producer.

    @property
    def consumer_warps(self) -> int:
        return self.tiling.consumers * WARPGROUP_THREADS // WARP_THREADS

    @property
    def producer_warp(self) -> int:
        return self.consumer_warps

    @property
    def threads(self) -> int:
        # setmaxnreg moves registers between whole warpgroups, so three more warps come along.
        is_whole = self.register_split or self.spec.block_scales or self.spec.gathers
        producer = WARPGROUP_THREADS if is_whole else WARP_THREADS
        return self.consumer_warps * WARP_THREADS + producer

    # Registers

    @property
    def register_split(self) -> RegisterSplit | None:
        if self.spec.weight and self.tiling.accumulator_registers <= NARROW_WEIGHT_SUMS:
            return None  # which leaves registers for the next kernel's CTA
        is_producer_busy = self.spec.block_scales or self.spec.ragged
        if self.tiling.consumers == 2 and self._mainloop_registers >= 192 and not is_producer_busy:
            return WIDE_REGISTER_SPLIT
        return REGISTER_SPLIT.get(self.tiling.consumers)

    @property
    def spare_registers(self) -> int:
        # Each of an SM's four schedulers has 512 registers for each lane.
        equal_share = min(512 // -(-self.threads // WARPGROUP_THREADS) // 8 * 8, MAX_REGISTERS)
        budget = split.consumer if (split := self.register_split) else equal_share
        return budget - self._mainloop_registers - WORKING_REGISTERS

    @cached_property
    def _mainloop_registers(self) -> int:
        run = self.run_rows * self.tiling.tile_n // WARPGROUP_THREADS
        # A's fragments for a whole step, and the four addresses that they come from.
        of_a = self.tiling.consumer_rows * self.tiling.step_bytes // 4 // WARPGROUP_THREADS + 4
        of_a = self._decoding_registers if self.spec.weight else of_a * self.has_a_in_registers
        return self.tiling.accumulator_registers + run + of_a

    @property
    def _decoding_registers(self) -> int:
        """For each slab: the decoded pieces, and as many again for codes, scales and their work."""
        return 2 * DECODED_PIECES * self.tiling.consumer_rows * DECODED_K // 2 // WARPGROUP_THREADS

    @property
    def spills(self) -> bool:
        """Whether ptxas would keep some of a thread's values in local memory, which is slow."""
        spec, tiling = self.spec, self.tiling
        beside_sums = (
            self._mainloop_registers - tiling.accumulator_registers + self._scale_registers
        )
        if self._has_heavy_epilogue:  # it has the use of a run's registers
            beside_sums = max(beside_sums, HEAVY_EPILOGUE_REGISTERS + 8 * bool(spec.promote_every))
        return (
            tiling.accumulator_registers + beside_sums > (128 if tiling.consumers == 3 else 200)
            or (spec.epilogue.matrices > 1 and tiling.tile_n > (192 if tiling.tile_m < 256 else 96))
            or self._scale_loaders_spill
            or (bool(spec.weight) and self._reads_matrix and tiling.accumulator_registers > 96)
        )

    @property
    def _reads_matrix(self) -> bool:
        return not all(term.is_vector for term in self.terms)

    @property
    def _scale_loaders_spill(self) -> bool:
        """The groups' schedule leaves them too few beside the widest sums, or to fetch ahead."""
        if not (self.spec.ragged and self.spec.block_scales):
            return False
        fetched = sum(ring.values for ring in self._scale_rings(1) if ring.kind == "shared")
        return self.tiling.consumer_rows > WGMMA_M or (self.tiling.consumers == 3 and fetched > 2)

    @property
    def _scale_registers(self) -> int:
        if not self.spec.block_scales:
            return 0
        if self._scale_rings(1)[1].kind == "shared":
            return 8 * bool(self.spec.epilogue.terms)
        return self.tiling.tile_n // 4  # a thread's columns

    @property
    def _has_heavy_epilogue(self) -> bool:
        """A light one is bare, or reads only vectors and has one result, which TMA stores."""
        spec = self.spec
        epilogue, has_scales = spec.epilogue, spec.epilogue.has_scales or spec.block_scales
        has_work = epilogue.terms or epilogue.arithmetic or spec.row_sums or spec.ragged
        if spec.split != "parallel" and len(epilogue.stores) > 1:
            return True
        if spec.split == "parallel" or not (has_work or has_scales):
            return False
        is_busy = (spec.ragged and has_scales) or not spec.tma_store
        return bool(is_busy or not all(term.is_vector for term in epilogue.terms))

    @property
    def parked_registers(self) -> int:
        """What a thread hands over in a cluster split: its sums, and one vector of row sums."""
        return self.tiling.accumulator_registers + 4 * bool(self.spec.row_sums)

    @property
    def run_rows(self) -> int:
        """Of the second set of accumulators, in which the tensor cores sum between promotions."""
        if self.spec.promote_every is None:
            return 0
        return WGMMA_M if self.promotes_blocks else self.tiling.consumer_rows

    # Shared memory

    @cached_property
    def out_ring(self) -> TileRing:
        """One consumer's staging buffers. Their tile is the epilogue's subtile."""
        wide = self._out_ring(128)
        # Ping-pong's epilogue is hidden, so its memory is always better spent on a stage.
        stages = min(self.tiling.stages or FEWEST_GOOD_STAGES, FEWEST_GOOD_STAGES)
        is_roomy = not self.tiling.pingpong and self._smem_bytes(stages, wide) <= SMEM_PER_CTA
        return wide if is_roomy else self._out_ring(64)

    def _out_ring(self, line_bytes: int) -> TileRing:
        dtype = self.spec.stored_dtype
        widest = line_bytes // ELEMENT_BYTES[dtype]
        widths = (64, 32, 16, 8) if self.spec.out_n_major else (64, 48, 32, 16, 8)
        _, stored = self.out_block
        cols = next(w for w in widths if w <= widest and stored % w == 0)
        if self.spec.epilogue.quantizes:  # each row of a subtile then has one scale
            cols = SCALE_BLOCK
        return TileRing(dtype, WGMMA_M, cols, self.spec.out_n_major, self.tiling.staging)

    @property
    def staging_ring(self) -> TileRing:
        """Every consumer's staging buffers, one after another."""
        return replace(self.out_ring, depth=self.tiling.staging * self.tiling.consumers)

    @property
    def a_ring(self) -> TileRing:
        ring = self._operand_ring("m", self.tiling.tile_m)
        return replace(ring, is_read_by_threads=True) if self.has_a_in_registers else ring

    @property
    def b_ring(self) -> TileRing:
        return self._operand_ring("n", self.tiling.tile_n)

    def _operand_ring(self, mode: str, rows: int) -> TileRing:
        ring = self.spec.operand_ring(mode, rows, self.tiling.step_bytes, self.stages)
        # Each part is loaded once. The least comes first, as its products are done first.
        parts = tuple(sorted(set(ring.parts), reverse=True))
        return replace(ring, parts=parts) if parts else ring

    @property
    def scale_rings(self) -> tuple[ScaleRing, ...]:
        """A's and B's, or none."""
        return self._scale_rings(self.stages)

    def _scale_rings(self, stages: int) -> tuple[ScaleRing, ...]:
        tiling, scales, rings = self.tiling, self.spec.block_scales, []
        if scales is None:
            return ()
        sides = "mn", (tiling.tile_m, tiling.tile_n), scales[:2], scales.are_packed
        for mode, rows, sharing, is_packed in zip(*sides, strict=True):
            # A group, or a gate's up, may start anywhere, even within the rows that share a scale.
            is_aligned = mode not in (self.spec.ragged, self.spec.gated)
            each = math.gcd(rows, sharing) if is_aligned else 1
            kind = "shared" if each > 1 else "packed" if is_packed and is_aligned else "strided"
            blocks = tiling.step_bytes // SCALE_BLOCK
            rings.append(ScaleRing(rows, sharing, each, kind, blocks, stages))  # type: ignore[arg-type]
        return tuple(rings)

    @property
    def stage_bytes(self) -> int:
        """Of both operands. A full barrier counts multicast and clipped tiles in full."""
        tiling, a_bits = self.tiling, self.spec.weight.bits if self.spec.weight else 16
        return (tiling.tile_m * a_bits // 16 + tiling.tile_n) * tiling.step_bytes

    @property
    def loaded_bytes(self) -> int:
        """All that one stage receives."""
        scales = self._weight_scale_ring(1).bytes if self.spec.weight else 0
        return self.stage_bytes + scales

    @property
    def gathered_ring(self) -> TileRing:
        return self.a_ring if self.spec.ragged == "m" else self.b_ring

    @property
    def tma_bytes(self) -> int:
        """The part of that which a full barrier counts."""
        return self.loaded_bytes - (self.gathered_ring.tile_bytes if self.spec.gathers else 0)

    @property
    def weight_scale_ring(self) -> TileRing:
        """A tile has a column for each group of K that its step touches."""
        return self._weight_scale_ring(self.stages)

    def _weight_scale_ring(self, stages: int) -> TileRing:
        weight, tiling = self.spec.weight, self.tiling
        assert weight is not None
        groups, halves = max(tiling.tile_k // (weight.group or tiling.tile_k), 1), self.spec.halves
        return TileRing(
            weight.scale_dtype, tiling.tile_m, groups, False, stages, halves, is_flat=True
        )

    def _smem_bytes(self, stages: int, out_ring: TileRing) -> int:
        staging = out_ring.bytes * self.tiling.consumers
        scales = sum(ring.bytes for ring in self._scale_rings(stages))
        return stages * (self.loaded_bytes + 2 * MBARRIER_BYTES) + staging + scales

    @cached_property
    def smem_bytes(self) -> int:
        return self._smem_bytes(self.stages, self.out_ring)

    @cached_property
    def stages(self) -> int:
        if self.tiling.stages is not None:
            return self.tiling.stages
        return self.stages_in(SMEM_PER_CTA)

    def stages_in(self, smem_bytes: int) -> int:
        """The most that fit beside the staging buffers, or else 2."""
        room = smem_bytes - self.out_ring.bytes * self.tiling.consumers
        stages = min(room // self.loaded_bytes, MAX_STAGES)
        while stages > 2 and self._smem_bytes(stages, self.out_ring) > smem_bytes:
            stages -= 1  # barriers and scales take a little more
        return max(stages, 2)

    # Barriers

    @property
    def stage_arrivals(self) -> int:
        """The producer, a scale loader's leading lane, and all lanes that use `cp.async`."""
        kinds = [ring.kind for ring in self.scale_rings]
        copying_warps = ("strided" in kinds) + ROW_LOADERS * self.spec.gathers
        return 1 + bool(kinds) + WARP_THREADS * copying_warps

    @property
    def stage_releases(self) -> int:
        """Arrivals that free a stage: each warp that reads it, in each CTA that its loads reach."""
        tiling = self.tiling
        readers = tiling.consumers_per_tile * WARPGROUP_THREADS // WARP_THREADS
        return readers * (tiling.cluster_m + tiling.cluster_n - 1)

    def inward_multiple(self, mode: str) -> int:
        """By what multiple a last tile may move inward along "m" or "n". 0 if it may not."""
        spec, index = self.spec, "mn".index(mode)
        if (
            mode in (spec.ragged, spec.gated, *spec.epilogue.reduced_axes)
            or (spec.block_scales and spec.block_scales[:2][index] > 1)
            or not all(term.is_vector for term in spec.epilogue.terms)  # a matrix may be the output
        ):
            return 0
        if spec.weight and mode == "m":
            return 16  # its scales run along M, and may be bytes
        is_k_major = (spec.a_k_major, spec.b_k_major)[index]
        has_vectors = (index and spec.epilogue.terms) or spec.block_scales
        is_strided = is_k_major and spec.out_n_major == (mode == "m") and not has_vectors
        return 1 if is_strided else 8  # TMA starts a line only on a multiple of 16 bytes

    # Epilogue

    @property
    def out_block(self) -> tuple[int, int]:
        """The rows and columns that one consumer stores per tile."""
        rows, cols, gated = self.tiling.consumer_rows, self.tiling.tile_n, self.spec.gated
        return rows // 2 if gated == "m" else rows, cols // 2 if gated == "n" else cols

    @property
    def subtile_grid(self) -> tuple[int, int]:
        rows, cols = self.out_block
        return rows // WGMMA_M, cols // self.out_ring.cols

    @property
    def subtiles(self) -> int:
        return math.prod(self.subtile_grid)

    @property
    def fragments(self) -> int:
        """Into how many pieces of a subtile's size the accumulators fall."""
        return self.subtiles * self.spec.halves

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """Those of the epilogue that this kernel reads."""
        return () if self.spec.split == "parallel" else self.spec.epilogue.terms

    @property
    def preload_registers(self) -> int:
        """For the terms that are vectors, which are loaded before the mainloop. 0 without room."""
        rows, cols = self.out_block
        lengths = (cols if term.along_n else rows for term in self.terms if term.is_vector)
        registers = sum(-(-length // WARP_THREADS) for length in lengths)
        return registers if registers <= self.spare_registers else 0

    def is_preloaded(self, term: Term) -> bool:
        return term.is_vector and self.preload_registers > 0

    @cached_property
    def staged_term(self) -> int | None:
        """A matrix that the producer loads, a slab to a stage, after each tile's operands.

        Loads that threads make themselves hold up the WGMMAs, and TMA's do not. A ping-pong
        consumer would keep its stages for too long.
        """
        spec, tiling = self.spec, self.tiling
        is_plain = not (
            spec.split or spec.ragged or spec.gated or spec.promote_every or spec.weight
        )
        is_one_slab = not tiling.pingpong and tiling.consumer_rows == WGMMA_M
        fits_b = tiling.tile_k == 64 and tiling.tile_n % 64 == 0 and spec.out_n_major
        suited = (t.suits_tma and ELEMENT_BYTES[t.dtype] == 2 for t in self.terms)
        if not (is_plain and is_one_slab and fits_b and self.stages > tiling.consumers):
            return None
        return next((index for index, suits in enumerate(suited) if suits), None)

    @property
    def term_ring(self) -> TileRing:
        """The staged term's view of B's stages."""
        assert self.staged_term is not None
        dtype = self.terms[self.staged_term].dtype
        return TileRing(dtype, WGMMA_M, self.tiling.tile_n, True, self.stages)

    @property
    def late_terms(self) -> list[Term]:
        """Those that the epilogue's threads load, and wait for."""
        unstaged = (term for index, term in enumerate(self.terms) if index != self.staged_term)
        return [term for term in unstaged if not self.is_preloaded(term)]

    def batch_end(self, first: int) -> int:
        """They are loaded for the subtiles from `first` to this one, as registers allow."""
        values = WGMMA_M * self.out_ring.cols // WARPGROUP_THREADS
        each = sum(values // term.per_register for term in self.late_terms)
        # A subtile that is done and not held frees registers. Each load also needs an address.
        freed = min(first, self.subtiles - self.held_subtiles) * values
        room = self.spare_registers - self.preload_registers + freed - ACCESS_REGISTERS
        return min(first + max(min(room, ACCESS_REGISTERS) // max(each, 1), 1), self.subtiles)

    @property
    def held_subtiles(self) -> int:
        """How many subtiles wait in registers, to be stored under the next tile's MMAs."""
        tiling, spec = self.tiling, self.spec
        has_next_tile = spec.split not in ("parallel", "cluster")
        # Ping-pong hides its stores anyway, and the others have no registers left.
        if (
            tiling.pingpong
            or tiling.consumer_rows > WGMMA_M
            or spec.promote_every
            or spec.row_sums
            or spec.epilogue.quantizes  # a whole tile of bytes fits the staging buffers
            or not spec.epilogue.matrices == len(spec.epilogue.staged) == 1
            or not has_next_tile
        ):
            return 0
        reads = self.late_terms or spec.split == "serial"
        by_thread = bool(reads or spec.ragged or spec.epilogue.reduced_axes or not spec.tma_store)
        is_curved = bool(spec.epilogue.arithmetic or spec.epilogue.has_scales)
        computes = is_curved + (self.staged_term is not None)
        room = self.spare_registers - self.preload_registers
        room -= ACCESS_REGISTERS * by_thread + ARITHMETIC_REGISTERS * computes * spec.halves
        registers_each = self.out_ring.tile_bytes // 4 // WARPGROUP_THREADS
        return min(self.subtiles, max(room, 0) // registers_each)
