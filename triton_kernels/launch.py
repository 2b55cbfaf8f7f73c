"""From a config to its kernels' specialisations, and from a geometry to their launches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from .config import (
    ELEMENT_BYTES,
    Access,
    CopyConfig,
    GemmConfig,
    Geometry,
    MirrorConfig,
    Scaling,
    Strides,
)
from .gemm.fallback import fallback_gemm
from .gemm.grouped import grouped_gemm
from .gemm.kernel import portable_gemm, reduce_slices
from .repack import bf16x3
from .repack.copy import repack
from .repack.copy_bytes import repack_bytes
from .repack.mirror import mirror
from .runtime import Launcher, Specialisation
from .target import Target

VECTOR_BYTES = 16
STRIP_ELEMENTS = 512  # what one program of the reduction sums
MIRROR_TILE = 64
NO_EXTRAS = 0, 0, 0, 0, 0, 0

# (a, b, out, addend, partials, flags, alpha, beta, stream, extras), where the extras are None or
# (residual, slopes, row sums, scale_a, scale_b, offsets)
GemmLaunch = Callable[..., None]
CopyLaunch = Callable[[int, int, int, int, int], None]  # (stream, source, packed, flags, follows)


def specialise(
    config: GemmConfig | CopyConfig | MirrorConfig, target: Target
) -> list[Specialisation]:
    """The kernels that a config runs, in order."""
    if isinstance(config, CopyConfig):
        return [_specialise_copy(config, target)]
    if isinstance(config, MirrorConfig):
        return [_specialise_mirror(config, target)]
    if config.ragged:
        return [_specialise_grouped(config, target)]
    if config.fallback:
        return [_specialise_fallback(config, target)]
    kernels = [_specialise_gemm(config, target)]
    if config.split == "parallel":
        kernels.append(_specialise_reduction(config, target))
    return kernels


def bind_gemm(config: GemmConfig, geometry: Geometry, kernels: Sequence[Launcher]) -> GemmLaunch:
    m, n, k, inners, slices, cut_steps, run_steps, tiles, *matrices = geometry
    a, b, out, addend, residual, scale_a, scale_b = matrices
    multiply, out_strides = kernels[0], (*out, *addend, *residual, *scale_a, *scale_b)
    integers = m, n, k, inners, slices, cut_steps, run_steps, *a, *b, *out_strides
    of_groups = m, n, k, inners, run_steps, *a, *b, *out, *scale_a, *scale_b
    strips = tiles * config.tiling.tile_m // _strip_rows(config)

    def launch(*arguments: Any) -> None:
        extras = arguments[-1] or NO_EXTRAS
        multiply(tiles * slices, arguments[-2], *arguments[:-2], *extras, *integers)

    def launch_and_reduce(*arguments: Any) -> None:
        launch(*arguments)
        _, _, out, addend, partials, _, alpha, beta, stream, extras = arguments
        epilogue, sizes = (alpha, beta, *(extras or NO_EXTRAS)), (m, n, inners, slices)
        kernels[1](strips, stream, out, addend, partials, *epilogue, *sizes, *out_strides)

    def launch_groups(*arguments: Any) -> None:
        multiply(tiles, arguments[-2], *arguments[:3], *arguments[-1][3:], *of_groups)

    if config.ragged:
        return launch_groups
    return launch_and_reduce if config.split == "parallel" else launch


def bind_fallback(geometry: Geometry, programs: int, kernel: Launcher) -> GemmLaunch:
    sizes = geometry.m, geometry.n, geometry.k, geometry.inner, geometry.tiles
    strides = *geometry.a, *geometry.b, *geometry.out, *geometry.addend, *geometry.residual

    def launch(*arguments: Any) -> None:
        *matrices, _, flags, alpha, beta, stream, extras = arguments
        fused = (extras or NO_EXTRAS)[:2]
        kernel(programs, stream, *matrices, flags, alpha, beta, *fused, *sizes, *strides)

    return launch


def bind_copy(
    config: CopyConfig, shape: Sequence[int], strides: Strides, pitch: int, kernel: Launcher
) -> CopyLaunch:
    """`shape` and `strides` are the source's: rows, columns, inner and outer batch."""
    m, n, inners, outers = shape
    rows, cols = _copy_block(config)
    programs = -(-m // rows) * -(-n // cols) * inners * outers
    integers = m, n, inners, pitch, *strides
    return lambda *arguments: kernel(programs, *arguments, *integers)


def bind_mirror(
    n: int, batch: tuple[int, int], strides: Strides, kernel: Launcher
) -> Callable[[int, int], None]:
    """From (stream, out) to a launch. `batch` is (inner, outer)."""
    side, (inners, outers) = -(-n // MIRROR_TILE), batch
    programs = side * (side + 1) // 2 * inners * outers
    return lambda stream, out: kernel(programs, stream, out, n, inners, *strides)


def _specialise_gemm(config: GemmConfig, target: Target) -> Specialisation:
    gemm = _with_mainloop(portable_gemm, config, target)
    _add_epilogue(gemm, config, target)
    gemm.add_pointer("flags", "int32", 4)
    gemm.add_pointer("row_sums", "float32" if config.reduction else None, 4)
    gemm.constants |= {
        "REDUCTION": config.reduction,
        "SPLIT": config.split,
        "PART_BLOCK": config.part_block,
        "SYMMETRIC": config.tiling.symmetric,
        "TRIANGLE": config.triangle,
    }
    if config.split is None:
        gemm.constants["slices"] = 1
    if not config.general:
        gemm.constants["cut_steps"] = 1
    return gemm


def _specialise_fallback(config: GemmConfig, target: Target) -> Specialisation:
    fallback = _with_mainloop(fallback_gemm, config, target)
    _add_epilogue(fallback, config, target)
    fallback.add_pointer("flags", "int32" if config.a.dtype == "float32" else None, 4)
    for settings in fallback.types, fallback.constants, fallback.divisors:
        for name in settings.keys() - fallback_gemm.arg_names:  # for scales, splits and the like
            del settings[name]
    return fallback


def _specialise_reduction(config: GemmConfig, target: Target) -> Specialisation:
    reduction = Specialisation(reduce_slices, warps=4, contracts=False)
    _add_epilogue(reduction, config, target)
    reduction.constants |= {
        "row_sums": None,
        "STRIP": _strip_rows(config),
        "TRIANGLE": config.triangle,
    }
    return reduction


def _specialise_grouped(config: GemmConfig, target: Target) -> Specialisation:
    grouped = _with_mainloop(grouped_gemm, config, target)
    _add_output(grouped, config, target)
    vector_k = max(_vector_along(config.a, "col"), _vector_along(config.b, "row"))
    grouped.constants["RAGGED"] = config.ragged
    grouped.constants["VECTOR_K"] = vector_k if config.ragged == "k" else 1
    return grouped


def _with_mainloop(function: Any, config: GemmConfig, target: Target) -> Specialisation:
    tiling, scaling = config.tiling, config.scaling or Scaling()
    kernel = Specialisation(function, tiling.warps, tiling.stages, contracts=False)
    kernel.registers = config.registers
    for name, access, extents in ("a", config.a, "mk"), ("b", config.b, "kn"):
        is_untyped = config.decodes and access.dtype == "float8_e4m3fn"
        typed = replace(access, dtype="uint8") if is_untyped else access
        kernel.add_matrix(name, typed, extents, config.wide_offsets)
    kernel.constants |= {
        "TILE_K": tiling.tile_k,
        "PROMOTED": config.promotes_steps,
        "VECTOR_M": _vector_along(config.a, "row"),
        "VECTOR_N": _vector_along(config.b, "col"),
        "MASK_LAST": int(config.masks_last_step),
        "A_ROWS": scaling.a_rows,
        "B_COLS": scaling.b_cols,
        "BF16X3": tiling.bf16x3,
        "FORM": _form(config, target),
    }
    if not config.has_any_run:
        run = config.promote_every
        kernel.constants["run_steps"] = run and run // tiling.tile_k
    return kernel


def _add_epilogue(kernel: Specialisation, config: GemmConfig, target: Target) -> None:
    _add_output(kernel, config, target)
    kernel.add_matrix("addend", config.addend or Access("float32"), "mn", config.wide_offsets)
    kernel.add_matrix("residual", config.residual, "mn", config.wide_offsets)
    kernel.add_pointer("slopes", config.out.dtype if config.saves_slopes else None, VECTOR_BYTES)
    kernel.add_pointer("partials", config.sum_dtype, VECTOR_BYTES)
    kernel.types |= {"alpha": "fp32", "beta": "fp32"}
    kernel.constants |= {
        "SCALED": config.scaled,
        "ADDEND": config.addend and ("row" if config.addend_is_row else "matrix"),
        "ACTIVATION": config.activation,
        "GATED": int(config.gated),
    }


def _add_output(kernel: Specialisation, config: GemmConfig, target: Target) -> None:
    """What every kernel needs to find its tile, scale it and store it."""
    kernel.add_matrix("out", config.out, "mn", config.wide_offsets)
    factors = Access("float32") if config.scaling else None
    kernel.add_matrix("scale_a", factors, "mk", config.wide_offsets)
    kernel.add_matrix("scale_b", factors, "kn", config.wide_offsets)
    kernel.add_pointer("offsets", config.ragged and "int32", 4)
    kernel.constants |= {
        "TILE_M": config.tiling.tile_m,
        "TILE_N": config.tiling.tile_n,
        "SCALE_BLOCK": config.scaling and config.scaling.block,
        "SOFT_BFLOAT16": not target.has_bfloat16,
        **_common(config.wide_offsets, target),
    }
    # Triton allocates TMEM before anything else. None may be held while waiting for another
    # kernel, which may need it, so a kernel that can have some starts only after the one before.
    if kernel.kernel is not reduce_slices and _may_hold_tmem(config, target):
        kernel.constants["PDL"] = False


def _may_hold_tmem(config: GemmConfig, target: Target) -> bool:
    has_tmem = target.platform == "cuda" and int(target.instructions) in range(100, 120)
    return has_tmem and config.tiling.fills_warpgroups


def _form(config: GemmConfig, target: Target) -> str | None:
    """What `multiply_add` does to the operands."""
    if config.decodes:
        return "decode_by_ptx" if target.platform == "cuda" else "decode"
    if config.tf32 == "round" and target.platform == "cuda":
        return "nudge"  # its tensor cores drop the low bits themselves
    return "widen" if config.a.dtype == "int8" and not target.has_int8 else config.tf32


def _vector_along(access: Access, stride: str) -> int:
    return access.vector if access.unit_stride == stride else 1


def _specialise_copy(config: CopyConfig, target: Target) -> Specialisation:
    of_parts = {"split": bf16x3.split, "join": bf16x3.join}.get(config.action)
    kernel = of_parts or (repack_bytes if config.in_words else repack)
    rows, cols = _copy_block(config)
    copy = Specialisation(kernel, warps=8 if rows * cols > 8192 else 4)
    copy.add_matrix("source", config.source, "mn", config.wide_offsets)
    copy.add_pointer("flags", "int32" if config.parts and config.parts.limit else None, 4)
    copy.types["pitch"] = "i64" if config.wide_offsets else "i32"
    if config.in_words:
        copy.add_pointer("packed", "uint32", VECTOR_BYTES)
        copy.constants["TRANSPOSES"] = config.source.unit_stride == "row"
    else:
        packed = "bfloat16" if config.parts else config.source.dtype
        copy.add_pointer("packed", packed, VECTOR_BYTES)
        copy.divisors["pitch"] = VECTOR_BYTES // ELEMENT_BYTES[packed]
    copy.constants |= {"ROWS": rows, "COLS": cols, **_common(config.wide_offsets, target)}
    if kernel is repack:
        copy.constants["TF32"] = config.action == "round"
    if cut := config.parts:
        copy.constants |= {"OWN_ROWS": cut.own_rows, "LIMIT": cut.limit}
    return copy


def _specialise_mirror(config: MirrorConfig, target: Target) -> Specialisation:
    kernel = Specialisation(mirror, warps=8)
    kernel.add_matrix("out", config.out, "nn", config.wide_offsets)
    kernel.constants |= {"TILE": MIRROR_TILE, **_common(config.wide_offsets, target)}
    return kernel


def _common(wide_offsets: bool, target: Target) -> dict[str, Any]:
    """The constants that every kernel has."""
    return {"INDEX": tl.int64 if wide_offsets else tl.int32, "PDL": target.has_dependent_launch}


def _strip_rows(config: GemmConfig) -> int:
    return min(STRIP_ELEMENTS // config.tiling.tile_n, config.tiling.tile_m)


def _copy_block(config: CopyConfig) -> tuple[int, int]:
    if config.parts:
        return config.parts.block
    if config.action == "join":  # its matrices are narrow, and it waits only for its loads
        return 8, 32
    if config.in_words:  # enough for each thread to outweigh finding the block
        return (16, 512) if config.long_rows else (128, 128)
    # Long runs waste the least on the partial sectors at their ends; a transpose needs a square.
    return (8, 512) if config.long_rows else (64, 64)
