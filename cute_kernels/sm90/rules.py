"""The tiles and operands that Hopper has no instructions for. Each rule raises `ConfigError`."""

from ..spec import (
    ELEMENT_BYTES,
    FP8_TYPES,
    MAX_CLUSTER_CTAS,
    MAX_TMA_BOX,
    SCALE_BLOCK,
    GemmSpec,
    Weight,
    require,
)
from .tiling import WGMMA_M, WGMMA_N, Tiling


def check_shape(spec: GemmSpec, tiling: Tiling) -> None:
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


def check_operands(spec: GemmSpec, tiling: Tiling) -> None:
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
        spec.dtype not in FP8_TYPES or spec.promote_every in (None, SCALE_BLOCK),
        f"FP8 is promoted after every {SCALE_BLOCK} of K, not {spec.promote_every}",
    )
    require(
        not spec.gathers or (tiling.cluster_n if spec.ragged == "m" else tiling.cluster_m) == 1,
        "gathered rows are not multicast",
    )
    require(
        not spec.epilogue.quantizes or tiling.tile_n % (SCALE_BLOCK * spec.halves) == 0,
        f"FP8 results need whole blocks of {SCALE_BLOCK} columns, and tile_n = {tiling.tile_n}",
    )
    if spec.weight:
        _check_weight(spec, spec.weight, tiling)
        return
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
    require(not (tiling.pingpong and spec.row_sums), "ping-pong does not reduce A")


def _check_weight(spec: GemmSpec, weight: Weight, tiling: Tiling) -> None:
    require(
        spec.a_k_major and spec.b_k_major and not spec.row_sums and spec.gated in (None, "m"),
        "a weight and its tokens run along K, and only the weight can be gated",
    )
    require(tiling.cluster_n == 1, "a weight's scales are not multicast, so cluster_n must be 1")
    require(
        not spec.gated or tiling.consumer_rows == 2 * WGMMA_M,
        f"a consumer takes a slab of gate and a slab of up, not {tiling.consumer_rows} rows",
    )
    require(
        not spec.gated or tiling.tile_k * weight.bits // 8 <= 128,
        f"gate and up stack only in a step of one swizzle row, not tile_k = {tiling.tile_k}",
    )
