"""What Hopper cannot run. Each rule raises `ConfigError` before anything is compiled."""

from typing import TYPE_CHECKING

from ..spec import (
    ELEMENT_BYTES,
    FP8_TYPES,
    MAX_CLUSTER_CTAS,
    MAX_TMA_BOX,
    SCALE_BLOCK,
    SWIZZLE_ALIGNMENT,
    WARP_THREADS,
    require,
)
from .tiling import SCALE_LOADERS, SMEM_PER_CTA, WGMMA_M, WGMMA_N

if TYPE_CHECKING:
    from .config import Sm90Config


def check(config: "Sm90Config") -> None:
    _check_shape(config)
    _check_operands(config)
    _check_resources(config)


def _check_shape(config: "Sm90Config") -> None:
    tiling, spec = config.tiling, config.spec
    require(
        tiling.consumers in ((2,) if tiling.pingpong else (1, 2, 3)),
        f"a CTA has 1 to 3 consumers, and ping-pong has 2, not {tiling.consumers}",
    )
    slab = WGMMA_M * tiling.consumers_per_tile
    require(
        tiling.tile_m > 0 and tiling.tile_m % slab == 0,
        f"tile_m must be a multiple of {slab} (64 rows per WGMMA), not {tiling.tile_m}",
    )
    require(
        tiling.tile_n in WGMMA_N,
        f"tile_n must be a multiple of 8 up to 256 (WGMMA's N), not {tiling.tile_n}",
    )
    require(
        tiling.tile_k in (64, 128, 256),
        f"tile_k must be 64, 128 or 256 (whole 128-byte swizzle rows), not {tiling.tile_k}",
    )
    require(
        tiling.tile_m <= MAX_TMA_BOX,
        f"tile_m must fit a TMA box of {MAX_TMA_BOX} rows, not {tiling.tile_m}",
    )
    require(
        {tiling.cluster_m, tiling.cluster_n} <= {1, 2, 4}
        and tiling.cluster_ctas <= MAX_CLUSTER_CTAS,
        f"a cluster is 1, 2 or 4 CTAs each way and at most {MAX_CLUSTER_CTAS} in all, "
        f"not {tiling.cluster_m}x{tiling.cluster_n}",
    )
    require(
        not spec.b_k_major or tiling.tile_n % (8 * tiling.cluster_m) == 0,
        f"multicast splits B into whole 8-row swizzle atoms, and tile_n = {tiling.tile_n} "
        f"has none for each of {tiling.cluster_m} CTAs",
    )
    require(not (tiling.pingpong and spec.promote_every), "ping-pong does not promote its sums")
    require(
        not (tiling.pingpong and spec.split),
        f"ping-pong finishes whole tiles, which a {spec.split} split does not give",
    )


def _check_operands(config: "Sm90Config") -> None:
    tiling, spec = config.tiling, config.spec
    require(
        spec.dtype in ("float16", "bfloat16", "tfloat32", "int8", *FP8_TYPES),
        f"WGMMA operands must be 8-bit, float16, bfloat16 or tfloat32, not {spec.dtype}",
    )
    require(
        ELEMENT_BYTES[spec.dtype] == 2 or spec.b_k_major,
        f"WGMMA cannot transpose {spec.dtype}, so B must be K-major",
    )
    require(
        ELEMENT_BYTES[spec.dtype] > 1 or spec.a_k_major,
        f"WGMMA cannot transpose {spec.dtype}, so A must be K-major",
    )
    require(
        spec.dtype != "int8" or tiling.tile_n <= 32 or tiling.tile_n % 16 == 0,
        f"above 32, int8's N must be a multiple of 16, not {tiling.tile_n}",
    )
    require(
        not config.promotes_blocks or spec.promote_every == SCALE_BLOCK,
        f"FP8 is promoted after every {SCALE_BLOCK} of K, not {spec.promote_every}",
    )
    require(
        tiling.tile_k == 64 or not (spec.dtype == "tfloat32" or spec.gated or spec.products),
        f"TF32, gates and parts need a step of one swizzle row, not tile_k = {tiling.tile_k}",
    )
    require(
        spec.gated != "m" or tiling.tile_m == tiling.consumer_rows == 2 * WGMMA_M,
        "a gated A needs one consumer for a slab of gate and a slab of up, so tile_m = 128",
    )
    require(
        spec.gated != "n" or tiling.tile_n % (16 * tiling.cluster_m) == 0,
        f"each half of a gated B needs whole swizzle atoms, and tile_n = {tiling.tile_n}",
    )
    require(not (tiling.pingpong and spec.reduction), "ping-pong does not reduce A")


def _check_resources(config: "Sm90Config") -> None:
    tiling = config.tiling
    require(
        config.spare_registers >= 0,
        f"{config.tiling.accumulator_registers} accumulator registers per thread are "
        f"{-config.spare_registers} too many",
    )
    require(
        tiling.consumers < 3 or tiling.tile_n <= 192,
        f"512 threads start with 128 registers, too few for a WGMMA of N = {tiling.tile_n}",
    )
    # A scale loader that skipped more than a lap could not tell the phases apart.
    fewest = SCALE_LOADERS if config.spec.block_scales else config.stages_per_step + 1
    require(
        config.stages >= fewest, f"the pipeline needs at least {fewest} stages, not {config.stages}"
    )
    require(tiling.staging >= 2, f"a store needs at least 2 staging buffers, not {tiling.staging}")
    require(
        config.smem_bytes <= SMEM_PER_CTA,
        f"{config.stages} stages need {config.smem_bytes} bytes of shared memory, "
        f"and a CTA has {SMEM_PER_CTA}",
    )
    partial_bytes = config.parked_registers * config.consumer_warps * WARP_THREADS * 4
    require(
        config.spec.split != "cluster" or partial_bytes <= config.stages * config.stage_bytes,
        f"a cluster split parks {partial_bytes} bytes of partial sums in the stages, "
        f"which hold {config.stages * config.stage_bytes}",
    )
    assert config.b_ring.tile_bytes % SWIZZLE_ALIGNMENT == 0  # so the rings pack without gaps
