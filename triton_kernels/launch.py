"""From a config to its kernels' specialisations, and from a geometry to their launches."""

from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl

from .config import ELEMENT_BYTES, Access, CopyConfig, GemmConfig, Geometry, Strides, Target
from .gemm import portable_gemm, reduce_slices
from .repack import repack
from .runtime import Launcher, Specialisation

VECTOR_BYTES = 16
STRIP_ELEMENTS = 512  # what one program of the reduction sums

# (a, b, out, addend, partials, flags, alpha, beta, stream)
GemmLaunch = Callable[[int, int, int, int, int, int, float, float, int], None]
CopyLaunch = Callable[[int, int, int], None]  # (source, packed, stream)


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
    tiling, multiply = config.tiling, kernels[0]
    m, n, k, inners, outers, slices = geometry[:6]
    tiles = -(-m // tiling.tile_m) * -(-n // tiling.tile_n) * inners * outers
    out_strides = *geometry.out, *geometry.addend
    integers = m, n, k, inners, slices, *geometry.a, *geometry.b, *out_strides
    strips = tiles * tiling.tile_m // _strip_rows(config)

    def launch(*arguments: Any) -> None:
        multiply(tiles * slices, arguments[-1], *arguments[:-1], *integers)

    def launch_and_reduce(*arguments: Any) -> None:
        launch(*arguments)
        _, _, out, addend, partials, _, alpha, beta, stream = arguments
        sizes = m, n, inners, slices
        kernels[1](strips, stream, out, addend, partials, alpha, beta, *sizes, *out_strides)

    return launch_and_reduce if config.split == "parallel" else launch


def bind_copy(
    config: CopyConfig, shape: Sequence[int], strides: Strides, pitch: int, kernel: Launcher
) -> CopyLaunch:
    """`shape` and `strides` are the source's: rows, columns, inner and outer batch."""
    m, n, inners, outers = shape
    rows, cols = _copy_block(config)
    programs = -(-m // rows) * -(-n // cols) * inners * outers
    integers = m, n, inners, pitch, *strides
    return lambda source, packed, stream: kernel(programs, stream, source, packed, *integers)


def _specialise_gemm(config: GemmConfig, target: Target) -> Specialisation:
    tiling = config.tiling
    gemm = Specialisation(portable_gemm, tiling.warps, tiling.stages)
    gemm.add_matrix("a", config.a, "mk", config.wide_offsets)
    gemm.add_matrix("b", config.b, "kn", config.wide_offsets)
    gemm.add_pointer("flags", "int32", 4)
    gemm.constants |= {
        "TILE_K": tiling.tile_k,
        "RUN": config.promote_every and config.promote_every // tiling.tile_k,
        "VECTOR_M": config.a.vector if config.a.unit_stride == "row" else 1,
        "VECTOR_N": config.b.vector if config.b.unit_stride == "col" else 1,
        "MASK_LAST": int(config.masks_last_step),
        "SPLIT": config.split,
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
    kernel.add_pointer("partials", "float32", VECTOR_BYTES)
    kernel.types |= {"alpha": "fp32", "beta": "fp32"}
    kernel.constants |= {
        "TILE_M": config.tiling.tile_m,
        "TILE_N": config.tiling.tile_n,
        "INDEX": tl.int64 if config.wide_offsets else tl.int32,
        "SCALED": config.scaled,
        "ADDEND": config.addend and ("row" if config.addend_is_row else "matrix"),
        "SOFT_BFLOAT16": not target.has_bfloat16,
        "PDL": target.has_dependent_launch,
    }
    return kernel


def _specialise_copy(config: CopyConfig, target: Target) -> Specialisation:
    copy = Specialisation(repack, warps=4)
    copy.add_matrix("source", config.source, "mn", config.wide_offsets)
    copy.add_pointer("packed", config.source.dtype, VECTOR_BYTES)
    copy.types["pitch"] = "i64" if config.wide_offsets else "i32"
    copy.divisors["pitch"] = VECTOR_BYTES // ELEMENT_BYTES[config.source.dtype]
    rows, cols = _copy_block(config)
    index = tl.int64 if config.wide_offsets else tl.int32
    copy.constants |= {
        "ROWS": rows,
        "COLS": cols,
        "INDEX": index,
        "PDL": target.has_dependent_launch,
    }
    return copy


def _strip_rows(config: GemmConfig) -> int:
    return min(STRIP_ELEMENTS // config.tiling.tile_n, config.tiling.tile_m)


def _copy_block(config: CopyConfig) -> tuple[int, int]:
    # Long runs waste the least on the partial sectors at their ends; a transpose needs a square.
    return (8, 512) if config.long_rows else (64, 64)
