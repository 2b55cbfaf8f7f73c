"""The Blackwell kernel's compile-time choices, what follows from them, and their limits."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import ClassVar, NamedTuple

from ..spec import (
    ELEMENT_BYTES,
    FP4,
    FP8_TYPES,
    MBARRIER_BYTES,
    SCALE_TILE_BLOCKS,
    SCALE_TILE_ROWS,
    SCALE_TILE_WORDS,
    WARP_THREADS,
    WARPGROUP_THREADS,
    GemmSpec,
    TileRing,
    require,
)

TMEM_LANES = 128  # one for each row of a CTA's tile
TMEM_COLUMNS, TMEM_MIN_COLUMNS = 512, 32
SCALE_TILE_COLUMNS = 4  # of TMEM, which has a tile of microscales once in each quarter of its lanes
TMEM_ADDRESS_BYTES = 4
ACC_STAGES = 2
SCALE_STAGES = 8  # of float32 block scales. Not fitted: enough steps to cover a load's latency
K_STEP_BYTES = 128  # one row of the widest swizzle
SUBTILE_COLS = 32
STAGING_BYTES = 32 * 1024
# Of an SM's 228 KiB, the driver takes 1 KiB for each CTA. Another 2 KiB stay free for a small CTA
# of another kernel, without which the self-check could not share an SM with its TMEM holder.
SMEM_LIMIT = 225 * 1024

# The warp roles. Warp w can read only the 32 TMEM lanes from 32 * (w % 4), so the epilogue takes a
# whole warpgroup.
EPILOGUE_WARPS = TMEM_LANES // WARP_THREADS
MMA_WARP = EPILOGUE_WARPS
TMA_WARP = MMA_WARP + 1
FIRST_EXTRA_WARP = TMA_WARP + 1  # the reducers of row sums, or the loader of block scales
LEADER, PEER = 0, 1  # the CTAs of a pair


def widest_tile(promotes: bool, reduces: bool) -> int:
    """The largest tile_n. An accumulator has half of TMEM; promoted sums must fit registers."""
    if not promotes:
        return 256
    return 96 if reduces else 128  # the reducer's warps leave a thread 168 registers, not 255


class ScaleRing(NamedTuple):
    """What a CTA stages of one operand's float32 block scales for one step."""

    sharing: int  # the rows that share a scale in global memory
    rows_each: int  # and in the stage
    values: int


@dataclass(frozen=True)
class Tiling:
    """The tile of one MMA: 128 rows in one CTA, or 256 in a pair, which halves each one's B."""

    tile_m: int
    tile_n: int

    @property
    def cluster_ctas(self) -> int:
        return self.tile_m // TMEM_LANES

    @property
    def worker_tile(self) -> tuple[int, int, int]:
        """For 16-bit operands."""
        return self.tile_m, self.tile_n, K_STEP_BYTES // 2

    @property
    def cta_stage_bytes(self) -> int:
        """One K step of a CTA's own rows of A, and of its part of B."""
        return (self.tile_m + self.tile_n) // self.cluster_ctas * K_STEP_BYTES

    def __str__(self) -> str:
        return f"{self.tile_m}x{self.tile_n} {self.cluster_ctas}cta"


@dataclass(frozen=True)
class Sm100Config:
    """One Blackwell kernel. Building one that cannot run raises `ConfigError`."""

    module: ClassVar[str] = "sm100.kernel"

    spec: GemmSpec
    tiling: Tiling

    def __post_init__(self) -> None:
        self._check_operands()
        self._check_shape()
        self._check_fusion()
        self._check_microscales()

    def __str__(self) -> str:
        return f"{self.spec} {self.tiling} stages{self.stages}"

    @property
    def ctas(self) -> int:
        return self.tiling.cluster_ctas

    @property
    def worker_tile(self) -> tuple[int, int, int]:
        return self.tiling.tile_m, self.tiling.tile_n, self.spec.step_k(K_STEP_BYTES)

    @property
    def semaphores(self) -> int:
        return self.ctas * EPILOGUE_WARPS

    @property
    def run_steps(self) -> int:
        """How many K steps one accumulator sums before they are promoted."""
        assert self.spec.promote_every is not None
        return self.spec.promote_every // self.worker_tile[2]

    # Warps

    @property
    def reducer_warps(self) -> int:
        return WARPGROUP_THREADS // WARP_THREADS if self.spec.row_sums else 0

    @property
    def threads(self) -> int:
        return (FIRST_EXTRA_WARP + self.reducer_warps + bool(self.scale_rings)) * WARP_THREADS

    # Tensor memory

    @property
    def scale_tiles(self) -> tuple[int, int, int]:
        """The tiles of microscales that one step needs: along A's rows, along B's, and along K."""
        if self.spec.microscales is None:
            return 0, 0, 0
        along_k = self.worker_tile[2] // (SCALE_TILE_BLOCKS * self.spec.microscales.block)
        return 1, -(-self.tiling.tile_n // SCALE_TILE_ROWS), along_k

    @property
    def cta_scale_tiles(self) -> int:
        """Each CTA of a pair needs the scales of all of B."""
        of_a, of_b, along_k = self.scale_tiles
        return (of_a + of_b) * along_k

    @property
    def shared_subtiles(self) -> int:
        """How far the two accumulators overlap, where they would leave no room for the scales."""
        wanted = ACC_STAGES * self.tiling.tile_n + self.cta_scale_tiles * SCALE_TILE_COLUMNS
        return -(-max(wanted - TMEM_COLUMNS, 0) // SUBTILE_COLS)

    @property
    def acc_pitch(self) -> int:
        """The columns from one accumulator to the next."""
        return self.tiling.tile_n - self.shared_subtiles * SUBTILE_COLS

    @property
    def first_scale_column(self) -> int:
        return self.acc_pitch + self.tiling.tile_n

    @property
    def tmem_columns(self) -> int:
        """Rounded up to the power of two that an allocation must be."""
        used = self.first_scale_column + self.cta_scale_tiles * SCALE_TILE_COLUMNS
        return 1 << (used - 1).bit_length()

    # Shared memory

    @property
    def a_ring(self) -> TileRing:
        return self.spec.operand_ring("m", TMEM_LANES, K_STEP_BYTES, self.stages)

    @property
    def b_ring(self) -> TileRing:
        rows = self.tiling.tile_n // self.ctas
        ring = self.spec.operand_ring("n", rows, K_STEP_BYTES, self.stages)
        # A pair's halves of B are the gate and the up, so neither CTA stacks them.
        return replace(ring, halves=1) if self.ctas > 1 else ring

    @property
    def out_ring(self) -> TileRing:
        """The staging buffers. Their tile is the epilogue's subtile."""
        dtype = self.spec.stored_dtype
        depth = STAGING_BYTES // (TMEM_LANES * SUBTILE_COLS * ELEMENT_BYTES[dtype])
        return TileRing(dtype, TMEM_LANES, SUBTILE_COLS, self.spec.out_n_major, depth)

    @property
    def subtiles(self) -> int:
        """Of an accumulator. A gate's come first, and then as many of the up's."""
        return self.tiling.tile_n // SUBTILE_COLS

    @property
    def out_subtiles(self) -> int:
        return self.subtiles // self.spec.halves

    @property
    def out_block(self) -> tuple[int, int]:
        """The rows and columns that one CTA stores per tile."""
        return TMEM_LANES, self.out_subtiles * SUBTILE_COLS

    @property
    def scale_rings(self) -> tuple[ScaleRing, ...]:
        """A's and B's, or none. A group or an up may start within a block of rows."""
        spec, rings = self.spec, []
        extents, shared = (TMEM_LANES, self.tiling.tile_n), spec.block_scales
        for mode, rows, sharing in zip("mn", extents, shared[:2] if shared else (), strict=False):
            each = 1 if sharing == 1 or mode in (spec.ragged, spec.gated) else SUBTILE_COLS
            rings.append(ScaleRing(sharing, each, rows // each))
        return tuple(rings)

    @property
    def microscale_rings(self) -> tuple[TileRing, ...]:
        """A's and B's, or none. A slot is one row of tiles, and a stage of B may have two."""
        *rows, along_k = self.scale_tiles
        words, depths = along_k * SCALE_TILE_WORDS, (n * self.stages for n in rows if n)
        return tuple(TileRing("int64", 1, words, True, depth, is_flat=True) for depth in depths)

    @property
    def cta_stage_bytes(self) -> int:
        scale_bytes = self.cta_scale_tiles * SCALE_TILE_ROWS * SCALE_TILE_BLOCKS
        return self.tiling.cta_stage_bytes + scale_bytes

    def _smem_bytes(self, stages: int) -> int:
        scale_stages = SCALE_STAGES if self.scale_rings else 0
        scales = sum(ring.values for ring in self.scale_rings) * ELEMENT_BYTES["float32"]
        rings = stages * self.cta_stage_bytes + scale_stages * scales + STAGING_BYTES
        barriers = 2 * (stages + self.acc_stages + scale_stages) + self.has_handshake
        return rings + barriers * MBARRIER_BYTES + TMEM_ADDRESS_BYTES

    @property
    def smem_bytes(self) -> int:
        return self._smem_bytes(self.stages)

    @cached_property
    def stages(self) -> int:
        """As many as fit. So an SM never has two of these CTAs, of which one could be waiting for
        the other's partial sums while holding the TMEM that the other needs."""
        most = SMEM_LIMIT // self.cta_stage_bytes
        return next(s for s in range(most, 0, -1) if self._smem_bytes(s) <= SMEM_LIMIT)

    # Barriers. The two full barriers each take one arrival, from one thread of the leader CTA.

    @property
    def stage_bytes(self) -> int:
        """What a stage's full barrier expects. Both CTAs' loads report to the leader's barrier."""
        return self.ctas * self.cta_stage_bytes

    @property
    def stage_releases(self) -> int:
        """Arrivals that free a stage: the commit of its MMAs, and one from each reducer warp."""
        return 1 + self.reducer_warps

    @property
    def acc_stages(self) -> int:
        """Overlapping accumulators share their barriers, which then guard the overlap."""
        return 1 if self.shared_subtiles else ACC_STAGES

    @property
    def acc_releases(self) -> int:
        """Arrivals that free an accumulator: one from each epilogue warp of each CTA."""
        return self.ctas * EPILOGUE_WARPS

    @property
    def has_handshake(self) -> bool:
        """See `group_edges`."""
        return self.spec.ragged == "k" and self.ctas > 1

    def _check_operands(self) -> None:
        spec = self.spec
        require(
            spec.dtype in (FP4, *FP8_TYPES, "int8", "float16", "bfloat16", "tfloat32"),
            f"the operands must be FP4, 8-bit, float16, bfloat16 or tfloat32, not {spec.dtype}",
        )
        require(
            not spec.block_scales or spec.dtype in FP8_TYPES,
            f"a block of scales is one step of FP8, and not of {spec.dtype}",
        )

    def _check_shape(self) -> None:
        tiling, spec = self.tiling, self.spec
        require(
            tiling.tile_m in (TMEM_LANES, 2 * TMEM_LANES),
            f"tile_m must be 128 or 256 (the TMEM lanes of one CTA or two), not {tiling.tile_m}",
        )
        # The tensor core transposes TF32 only in 128-byte runs, which are 32 columns.
        step = SUBTILE_COLS * self.ctas
        require(
            tiling.tile_n in range(step, 257, step),
            f"tile_n must be a multiple of {step} (32 columns of B for each CTA) up to 256 "
            f"(half of TMEM), not {tiling.tile_n}",
        )
        require(
            spec.split in (None, "serial", "parallel"),
            f"the split must be serial or parallel, not {spec.split}",
        )

    def _check_fusion(self) -> None:
        tiling, spec = self.tiling, self.spec
        require(spec.gated != "m", "a thread reads its own rows of TMEM, so A cannot be gated")
        require(
            self.subtiles % spec.halves == 0,
            f"a gate and its up each need whole subtiles of {SUBTILE_COLS} columns, "
            f"and tile_n = {tiling.tile_n}",
        )
        require(
            not spec.row_sums or self.ctas == 1,
            "row sums need a tile of one CTA, as only a pair's leader learns that a stage is full",
        )
        require(not (spec.row_sums and spec.ragged), "the reducers have no schedule for groups")
        widest = widest_tile(bool(spec.promote_every), bool(spec.row_sums))
        require(
            tiling.tile_n <= widest,
            f"the registers hold {widest} columns of promoted sums, not tile_n = {tiling.tile_n}",
        )

    def _check_microscales(self) -> None:
        tile_n, spec = self.tiling.tile_n, self.spec
        require(
            spec.dtype != FP4 or (bool(spec.microscales) and spec.a_k_major and spec.b_k_major),
            "FP4 needs microscales, and operands that run along K",
        )
        if spec.microscales is None:
            return
        require(spec.dtype in (FP4, *FP8_TYPES), f"{spec.dtype} has no microscales")
        require(spec.ragged != "k", "a group along K may start within a block of scales")
        require(
            tile_n % (SCALE_TILE_ROWS // 2) == 0,
            f"B's scales start on an even column of TMEM, so on a multiple of 64, not {tile_n}",
        )
        require(
            not spec.gated or tile_n == 2 * SCALE_TILE_ROWS,
            f"a gate and its up each need a whole tile of scales, so tile_n = 256, not {tile_n}",
        )


class HolderState(IntEnum):
    STARTING = 0
    HOLDING = 1
    INTACT = 2
    OVERWRITTEN = 3


@dataclass(frozen=True)
class HolderConfig:
    """The kernel in `holder`. It is built and called like a GEMM, and uses only the flags."""

    module: ClassVar[str] = "sm100.holder"
    spec: ClassVar[GemmSpec] = GemmSpec("float32", "float32")

    blocks: int
    hold_ns: int = 100_000_000  # ample for the host to start a GEMM beside it

    @property
    def threads(self) -> int:
        return self.blocks * TMEM_LANES
