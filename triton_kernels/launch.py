"""From a config to its kernels' specialisations, and from a geometry to their launches."""

from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl

from . import parts
from .config import ELEMENT_BYTES, Access, CopyConfig, GemmConfig, Geometry, Strides, Target
from .gemm import portable_gemm, reduce_slices
from .repack import repack
from .runtime import Launcher, Specialisation

VECTOR_BYTES = 16
STRIP_ELEMENTS = 512  # what one program of the reduction sums
NO_EXTRAS = 0, 0, 0, 0, 0, 0

# (a, b, out, addend, partials, flags, alpha, beta, stream, (residual, slopes, row sums) or None)
GemmLaunch = Callable[..., None]
CopyLaunch = Callable[[int, int, int, int], None]  # (stream, source, packed, flag)


def specialise(config: GemmConfig | CopyConfig, target: Target) -> list[Specialisation]:
    """The kernels that a config runs, in order."""
    if isinstance(config, CopyConfig):
        return [_specialise_copy(config, target)]
    kernels = [_specialise_gemm(config, target)]
    if config.split == "parallel":
        reduction = _specialise_epilogue(Specialisation(reduce_slices, warps=4), config, target)
        reduction.constants["STRIP"] = _strip_rows(config)
        kernels.append(reduction)
    return kernels


def bind_gemm(config: GemmConfig, geometry: Geometry, kernels: Sequence[Launcher]) -> GemmLaunch:
    (tile_m, tile_n), multiply = config.out_tile, kernels[0]
    m, n, k, inners, outers, slices = geometry[:6]
    tiles = -(-m // tile_m) * -(-n // tile_n) * inners * outers
    out_strides = *geometry.out, *geometry.addend, *geometry.residual
    integers = m, n, k, inners, slices, *geometry.a, *geometry.b, *out_strides
    strips = tiles * tile_m // _strip_rows(config)

    def launch(*arguments: Any) -> None:
        extras = arguments[-1] or NO_EXTRAS
        multiply(tiles * slices, arguments[-2], *arguments[:-2], *extras[:3], *integers)

    def launch_and_reduce(*arguments: Any) -> None:
        launch(*arguments)
        _, _, out, addend, partials, _, alpha, beta, stream, extras = arguments
        epilogue, sizes = (alpha, beta, *(extras or NO_EXTRAS)[:2]), (m, n, inners, slices)
        kernels[1](strips, stream, out, addend, partials, *epilogue, *sizes, *out_strides)

    return launch_and_reduce if config.split == "parallel" else launch


def bind_copy(
    config: CopyConfig, shape: Sequence[int], strides: Strides, pitch: int, kernel: Launcher
) -> CopyLaunch:
    """`shape` and `strides` are the source's: rows, columns, inner and outer batch."""
    m, n, inners, outers = shape
    rows, cols = _copy_block(config)
    programs = -(-m // rows) * -(-n // cols) * inners * outers
    integers = m, n, inners, pitch, *strides
    return lambda *arguments: kernel(programs, *arguments, *integers)


def _specialise_gemm(config: GemmConfig, target: Target) -> Specialisation:
    tiling = config.tiling
    gemm = Specialisation(portable_gemm, tiling.warps, tiling.stages)
    gemm.add_matrix("a", config.a, "mk", config.wide_offsets)
    gemm.add_matrix("b", config.b, "kn", config.wide_offsets)
    gemm.add_pointer("flags", "int32", 4)
    gemm.add_pointer("row_sums", "float32" if config.reduction else None, 4)
    gemm.constants |= {
        "TILE_K": tiling.tile_k,
        "RUN": config.promote_every and config.promote_every // tiling.tile_k,
        "VECTOR_M": config.a.vector if config.a.unit_stride == "row" else 1,
        "VECTOR_N": config.b.vector if config.b.unit_stride == "col" else 1,
        "MASK_LAST": int(config.masks_last_step),
        "REDUCTION": config.reduction,
        "SPLIT": config.split,
        "PART_BLOCK": config.part_block,
        "STANDBY": config.standby,
        "TF32": config.tf32,
    }
    if config.split is None:
        gemm.constants["slices"] = 1
    return _specialise_epilogue(gemm, config, target)


def _specialise_epilogue(
    kernel: Specialisation, config: GemmConfig, target: Target
) -> Specialisation:
    kernel.add_matrix("out", config.out, "mn", config.wide_offsets)
    kernel.add_matrix("addend", config.addend or Access("float32"), "mn", config.wide_offsets)
    kernel.add_matrix("residual", config.residual, "mn", config.wide_offsets)
    kernel.add_pointer("slopes", config.out.dtype if config.saves_slopes else None, VECTOR_BYTES)
    kernel.add_pointer("partials", "float32", VECTOR_BYTES)
    kernel.types |= {"alpha": "fp32", "beta": "fp32"}
    kernel.constants |= {
        "TILE_M": config.tiling.tile_m,
        "TILE_N": config.tiling.tile_n,
        "INDEX": tl.int64 if config.wide_offsets else tl.int32,
        "SCALED": config.scaled,
        "ADDEND": config.addend and ("row" if config.addend_is_row else "matrix"),
        "ACTIVATION": config.activation,
        "GATED": int(config.gated),
        "SOFT_BFLOAT16": not target.has_bfloat16,
        "PDL": target.has_dependent_launch,
    }
    return kernel


def _specialise_copy(config: CopyConfig, target: Target) -> Specialisation:
    kernel = {"split": parts.split, "join": parts.join}.get(config.action, repack)
    copy = Specialisation(kernel, warps=4)
    packed = "bfloat16" if config.parts else config.source.dtype
    copy.add_matrix("source", config.source, "mn", config.wide_offsets)
    copy.add_pointer("packed", packed, VECTOR_BYTES)
    copy.add_pointer("flag", None if kernel is repack else "int32", 4)
    copy.types["pitch"] = "i64" if config.wide_offsets else "i32"
    copy.divisors["pitch"] = VECTOR_BYTES // ELEMENT_BYTES[packed]
    rows, cols = _copy_block(config)
    index = tl.int64 if config.wide_offsets else tl.int32
    copy.constants |= {
        "ROWS": rows,
        "COLS": cols,
        "INDEX": index,
        "PDL": target.has_dependent_launch,
    }
    if kernel is repack:
        copy.constants["TF32"] = config.action == "round"
    if cut := config.parts:
        copy.constants |= {"OWN_ROWS": cut.own_rows, "SCALE": cut.scale, "LIMIT": cut.limit}
    return copy


def _strip_rows(config: GemmConfig) -> int:
    return min(STRIP_ELEMENTS // config.tiling.tile_n, config.tiling.tile_m)


def _copy_block(config: CopyConfig) -> tuple[int, int]:
    if config.parts:
        return config.parts.block
    # Long runs waste the least on the partial sectors at their ends; a transpose needs a square.
    return (8, 512) if config.long_rows else (64, 64)
