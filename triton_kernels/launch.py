"""From a config to its kernels' specialisations, and from a geometry to their launches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .config import (
    ELEMENT_BYTES,
    Access,
    BlockScales,
    CopyConfig,
    GemmConfig,
    Geometry,
    MirrorConfig,
    PointwiseConfig,
    ReduceConfig,
    Strides,
    SwizzleConfig,
)
from .epilogue.pointwise import pointwise
from .epilogue.reduce import reduce_lines
from .epilogue.specialise import Slot, add_epilogue, common_constants
from .gemm.descriptors import add_loads, bind_descriptors
from .gemm.fallback import fallback_gemm
from .gemm.grouped import grouped_gemm
from .gemm.kernel import portable_gemm, reduce_slices
from .gemm.persistent import persistent_gemm
from .repack import bf16x3
from .repack.copy import repack
from .repack.copy_bytes import repack_bytes
from .repack.mirror import mirror
from .repack.swizzle import BLOCKS, swizzle_scales
from .runtime import Launcher, Specialisation
from .target import KernelConfig, Target

VECTOR_BYTES = 16
STRIP_ELEMENTS = 512  # what one program of a parallel split's second kernel sums
# The largest tile whose kernel lets the next one start early. Programs that start early take
# whichever SMs have room, which costs larger tiles more than the head start gains.
OVERLAPPING_AREA = 64 * 64
MIRROR_TILE = 64
SWIZZLED_TILES = 8  # for one program, which then reads a 32-byte sector of each line
REDUCED_LINES, REDUCED_LANES = 16, 256  # the block that `reduce_lines` loads at once

GemmLaunch = Callable[..., None]  # (stream, partials, flags, addresses, scalars)
CopyLaunch = Callable[[int, int, int, int, int], None]  # (stream, source, packed, flags, follows)


def specialise(config: KernelConfig, target: Target) -> list[Specialisation]:
    """The kernels that a config runs, in order."""
    if isinstance(config, CopyConfig):
        return [_specialise_copy(config, target)]
    if isinstance(config, MirrorConfig):
        return [_specialise_mirror(config, target)]
    if isinstance(config, ReduceConfig):
        return [_specialise_reduce(config, target)]
    if isinstance(config, SwizzleConfig):
        return [_specialise_swizzle(config, target)]
    if isinstance(config, PointwiseConfig):
        return [_specialise_pointwise(config, target)]
    assert isinstance(config, GemmConfig)
    if config.ragged:
        return [_specialise_grouped(config, target)]
    if config.fallback:
        return [_specialise_fallback(config, target)]
    if config.tiling.persistent:
        return [_specialise_persistent(config, target)]
    kernels = [_specialise_gemm(config, target)]
    if config.split == "parallel":
        kernels.append(_specialise_slices(config, target))
    return kernels


def bind_gemm(config: GemmConfig, geometry: Geometry, kernels: Sequence[Launcher]) -> GemmLaunch:
    m, n, k, inners, slices, cut_steps, run_steps, tiles, strides, _, sm_count = geometry
    multiply, integers = kernels[0], (m, n, k, inners, slices, cut_steps, run_steps, strides)
    strips = tiles * config.tiling.tile_m // _strip_rows(config)
    maps = bind_descriptors(config, geometry)

    def launch(stream: int, partials: int, flags: int, *arguments: Any) -> None:
        a, b = maps(arguments[0])
        multiply(tiles * slices, stream, a, b, partials, flags, *arguments, *integers)

    def launch_and_sum(stream: int, partials: int, flags: int, *arguments: Any) -> None:
        launch(stream, partials, flags, *arguments)
        kernels[1](strips, stream, partials, *arguments, m, n, inners, slices, strides)

    def launch_groups(stream: int, _partials: int, _flags: int, *arguments: Any) -> None:
        a, b = maps(arguments[0])
        multiply(tiles, stream, a, b, *arguments, m, n, k, inners, run_steps, strides)

    def launch_a_wave(stream: int, _partials: int, _flags: int, *arguments: Any) -> None:
        a, b = maps(arguments[0])
        multiply(min(tiles, sm_count), stream, a, b, *arguments, m, n, k, inners, tiles, strides)

    if config.ragged:
        return launch_groups
    if config.tiling.persistent:
        return launch_a_wave
    return launch_and_sum if config.split == "parallel" else launch


def bind_fallback(geometry: Geometry, programs: int, kernel: Launcher) -> GemmLaunch:
    integers = geometry.m, geometry.n, geometry.k, geometry.inner, geometry.tiles, geometry.strides
    return lambda stream, _partials, *arguments: kernel(programs, stream, *arguments, *integers)


def bind_pointwise(geometry: Geometry, kernel: Launcher) -> GemmLaunch:
    tiles, integers = geometry.tiles, (geometry.m, geometry.n, geometry.inner, geometry.strides)
    return lambda stream, _partials, _flags, *rest: kernel(tiles, stream, *rest, *integers)


def bind_reduce(
    shape: tuple[int, int, int], strides: Sequence[int], kernel: Launcher
) -> Callable[[int, int, int], None]:
    """From (stream, partials, out) to a launch. `shape` is (batch, results, parts of each)."""
    count, lines, parts = shape
    programs = count * -(-lines // REDUCED_LINES)
    return lambda *arguments: kernel(programs, *arguments, lines, parts, *strides)


def bind_swizzle(
    count: int, shape: tuple[int, int, int, int, int], strides: Sequence[int], kernel: Launcher
) -> Callable[[int, int, int, int], None]:
    """From (stream, source, packed, offsets) to a launch, for `count` matrices.

    `shape` is (groups, lines, blocks, halves, rows of tiles), and `strides` (batch, line, block).
    """
    _, _, blocks, _, rows = shape
    programs = count * rows * -(-blocks // (SWIZZLED_TILES * BLOCKS.value))
    return lambda *arguments: kernel(programs, *arguments, *shape, *strides)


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
    gemm.add_pointer("partials", config.sum_dtype, VECTOR_BYTES)
    gemm.add_pointer("flags", "int32", 4)
    overlaps = _overlaps(config)
    is_packed = config.weight or config.microscales or config.part_block
    runs_along_k = config.a.unit_stride == "col" and config.b.unit_stride == "row"
    gemm.constants |= {
        "ROW_SUMS": config.row_sums,
        "SPLIT": config.split,
        "PART_BLOCK": config.part_block,
        "SYMMETRIC": config.tiling.symmetric,
        "TRIANGLE": config.triangle,
        "OVERLAPS": overlaps,
        "PREFETCHES": overlaps and runs_along_k and not is_packed,
    }
    if config.split is None:
        gemm.constants["slices"] = 1
    if not config.general:
        gemm.constants["cut_steps"] = 1
    return gemm


def _specialise_persistent(config: GemmConfig, target: Target) -> Specialisation:
    kernel = _with_tiles(persistent_gemm, config, target)
    add_loads(kernel, config, target)
    return kernel


def _specialise_fallback(config: GemmConfig, target: Target) -> Specialisation:
    fallback = _with_tiles(fallback_gemm, config, target)
    fallback.add_pointer("flags", "int32" if config.a.dtype == "float32" else None, 4)
    return fallback


def _specialise_slices(config: GemmConfig, target: Target) -> Specialisation:
    kernel = Specialisation(reduce_slices, warps=4, contracts=False)
    kernel.add_pointer("partials", config.sum_dtype, VECTOR_BYTES)
    unused = [None] * len(_operands(config)), (), [None] * bool(config.row_sums)
    add_epilogue(kernel, config.epilogue, unused, config.wide_offsets, target)
    kernel.constants |= _tile_constants(config) | {"OVERLAPS": _overlaps(config)}
    kernel.constants |= {"STRIP": _strip_rows(config), "TRIANGLE": config.triangle}
    return kernel


def _specialise_grouped(config: GemmConfig, target: Target) -> Specialisation:
    grouped = _with_mainloop(grouped_gemm, config, target)
    vector_k = max(_vector_along(config.a, "col"), _vector_along(config.b, "row"))
    grouped.constants |= {
        "RAGGED": config.ragged,
        "VECTOR_K": vector_k if config.ragged == "k" else 1,
        "OFFSETS": len(_operands(config)) + len(config.epilogue.inputs) + config.gathers,
        "GATHERS": config.gathers,
    }
    return grouped


def _specialise_pointwise(config: PointwiseConfig, target: Target) -> Specialisation:
    kernel = Specialisation(pointwise, config.tiling.warps, contracts=False)
    add_epilogue(kernel, config.epilogue, ([None, None], (), ()), config.wide_offsets, target)
    kernel.constants |= {"TILE_M": config.tiling.tile_m, "TILE_N": config.tiling.tile_n}
    return kernel


def _specialise_swizzle(config: SwizzleConfig, target: Target) -> Specialisation:
    kernel = Specialisation(swizzle_scales, warps=4)
    kernel.add_pointer("source", "uint8", 1)
    kernel.add_pointer("packed", "uint8", VECTOR_BYTES)
    kernel.add_pointer("offsets", "int32" if config.ragged else None, ELEMENT_BYTES["int32"])
    kernel.types |= dict.fromkeys(("batch_stride", "row", "col"), "i64")
    kernel.constants |= {config.unit_stride: 1} if config.unit_stride else {}
    kernel.constants |= {
        "TILES": SWIZZLED_TILES,
        "IS_SWIZZLED": config.is_swizzled,
        "PDL": target.has_dependent_launch,
    }
    return kernel


def _specialise_reduce(config: ReduceConfig, target: Target) -> Specialisation:
    kernel = Specialisation(reduce_lines, warps=4, contracts=False)
    kernel.add_pointer("partials", "float32", 4)
    kernel.add_pointer("out", "float32", 4)
    kernel.types |= dict.fromkeys(("batch_stride", "row", "col"), "i64")
    kernel.constants |= {
        config.unit_stride: 1,
        "LINES": REDUCED_LINES,
        "LANES": REDUCED_LANES,
        "REDUCTION": config.reduction,
        "PDL": target.has_dependent_launch,
    }
    return kernel


def _with_mainloop(function: Any, config: GemmConfig, target: Target) -> Specialisation:
    kernel, tiling = _with_tiles(function, config, target), config.tiling
    add_loads(kernel, config, target)
    scales = config.block_scales or BlockScales(0, 1, 1)
    kernel.constants |= {
        "PROMOTED": config.promotes_steps,
        "VECTOR_M": _vector_along(config.a, "row"),
        "VECTOR_N": _vector_along(config.b, "col"),
        "MASK_LAST": int(config.masks_last_step),
        "A_ROWS": scales.a_rows,
        "B_COLS": scales.b_cols,
        "SCALE_BLOCK": scales.block or None,
        "BF16X3": tiling.bf16x3,
        "FORM": _form(config, target),
        "DECODE": _decode(config, target),
    }
    if not config.has_any_run:
        run = config.promote_every
        kernel.constants["run_steps"] = run and run // tiling.tile_k
    return kernel


def _with_tiles(function: Any, config: GemmConfig, target: Target) -> Specialisation:
    """What every kernel needs to find its tile, multiply it and finish it."""
    tiling = config.tiling
    kernel = Specialisation(function, tiling.warps, tiling.stages, False, config.registers)
    indices = [
        (Access(x), "") for x in ["int64"] * config.gathers + ["int32"] * bool(config.ragged)
    ]
    others = _operands(config), indices, [(Access("float32"), "")] * bool(config.row_sums)
    add_epilogue(kernel, config.epilogue, others, config.wide_offsets, target)
    kernel.constants |= _tile_constants(config) | {"TILE_K": tiling.tile_k}
    # Triton allocates TMEM before anything else. None may be held while waiting for another
    # kernel, which may need it, so a kernel that can have some starts only after the one before.
    if _may_hold_tmem(config, target):
        kernel.constants["PDL"] = False
    return kernel


def _operands(config: GemmConfig) -> list[Slot]:
    """A and B, and then their block scales."""
    if config.weight:
        dtype = config.weight.scale_dtype
        scales = Access("uint8" if dtype.startswith("float8") else dtype, "col")
        # The codes' K is padded, so it says nothing of the product's.
        return [(config.a, "mk"), (replace(config.b, whole_vectors=False), ""), (scales, "")]
    if config.microscales:
        a, b = (replace(x, dtype="uint8") for x in (config.a, config.b))
        return [(a, "mk"), (b, "kn"), *[(Access("uint8"), "")] * 2]
    a, b = (
        replace(x, dtype="uint8") if config.decodes and x.dtype == "float8_e4m3fn" else x
        for x in (config.a, config.b)
    )
    return [(a, "mk"), (b, "kn"), *[(Access("float32"), "")] * 2 * bool(config.block_scales)]


def _tile_constants(config: GemmConfig) -> dict[Any, Any]:
    tiling = config.tiling
    return {"TILE_M": tiling.tile_m, "TILE_N": tiling.tile_n, "GATED": int(config.epilogue.gated)}


def _overlaps(config: GemmConfig) -> bool:
    return config.tiling.area <= OVERLAPPING_AREA


def _may_hold_tmem(config: GemmConfig, target: Target) -> bool:
    has_tmem = target.platform == "cuda" and int(target.instructions) in range(100, 120)
    return has_tmem and (config.tiling.T if config.weight else config.tiling).fills_warpgroups


def _form(config: GemmConfig, target: Target) -> str | None:
    """What `multiply_add` does to the operands."""
    if config.decodes:
        return "decode_by_ptx" if target.platform == "cuda" else "decode"
    if config.tf32 == "round" and target.platform == "cuda":
        return "nudge"  # its tensor cores drop the low bits themselves
    return "widen" if config.a.dtype == "int8" and not target.has_int8 else config.tf32


def _decode(config: GemmConfig, target: Target) -> tuple[Any, ...] | None:
    """What a step of `multiply_decoded` is told."""
    if config.weight:
        return *config.weight.constant(target), target.has_wgmma
    if scales := config.microscales:
        types = config.a.dtype, config.b.dtype, scales.dtype
        return *types, scales.block, scales.swizzled, target.platform == "cuda", target.has_wgmma
    return None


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
    copy.constants |= {"ROWS": rows, "COLS": cols, **common_constants(config.wide_offsets, target)}
    if kernel is repack:
        copy.constants["TF32"] = config.action == "round"
    if cut := config.parts:
        copy.constants |= {"OWN_ROWS": cut.own_rows, "LIMIT": cut.limit}
    return copy


def _specialise_mirror(config: MirrorConfig, target: Target) -> Specialisation:
    kernel = Specialisation(mirror, warps=8)
    kernel.add_matrix("out", config.out, "nn", config.wide_offsets)
    kernel.constants |= {"TILE": MIRROR_TILE, **common_constants(config.wide_offsets, target)}
    return kernel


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
