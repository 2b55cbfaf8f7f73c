"""From a config to its kernels' specialisations, and from a geometry to their launches."""

from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl

from ..config import Access
from ..runtime import Launcher, Specialisation
from ..target import Target
from .config import FmaTiling, Geometry, ThinConfig
from .epilogue import sum_slices
from .fma import thin_fma
from .grid import reciprocal
from .mma import thin_mma

SUMMED_SLICES, SUMMED_ELEMENTS = 64, 32  # what a block of `sum_slices` loads at once
PARTIALS = Access("float32")


def specialise(config: ThinConfig, target: Target) -> list[Specialisation]:
    """The kernels that a config runs, in order."""
    product = _specialise_product(config, target)
    if not config.split:
        _add_epilogue(product, config, target)
        product.constants["slices"] = 1
        return [product]
    bare = ThinConfig(config.tiling, config.a, config.b, PARTIALS, wide_offsets=config.wide_offsets)
    _add_epilogue(product, bare, target)
    summing = Specialisation(sum_slices, warps=4, contracts=False)
    summing.add_pointer("partials", "float32", 4)
    summing.constants |= {"SLICES": SUMMED_SLICES, "ELEMENTS": SUMMED_ELEMENTS}
    _add_epilogue(summing, config, target)
    return [product, summing]


def bind(
    config: ThinConfig, geometry: Geometry, kernels: Sequence[Launcher]
) -> Callable[..., None]:
    """A function of (a, b, out, addend, partials, flags, alpha, beta, stream, extras)."""
    m, n, k, inners, outers, slices, a_strides, b_strides, out_strides, addend_strides = geometry
    tiling, multiply = config.tiling, kernels[0]
    tiles_m, tiles_n = -(-m // tiling.tile_m), -(-n // tiling.tile_n)
    tiles = tiles_m * tiles_n * inners * outers * slices
    blocks, steps = -(-tiles // tiling.tiles_per_block), -(-k // (tiling.tile_k * slices))
    grid = tiles, *_with_reciprocals(tiles_n, tiles_m, inners, outers)
    written = (n, 1, m * n, m * n * inners) if config.split else out_strides
    integers = m, n, k, slices, steps, *grid, *a_strides, *b_strides, *written, *addend_strides

    def launch(*arguments: Any) -> None:
        a, b, out, addend, _, _, alpha, beta, stream, _ = arguments
        multiply(blocks, stream, a, b, out, addend, alpha, beta, *integers)

    if not config.split:
        return launch
    elements = m * n * inners * outers
    strips = -(-elements // SUMMED_ELEMENTS)
    of_sums = slices, elements, *_with_reciprocals(n, m, inners), *out_strides, *addend_strides

    def launch_and_sum(*arguments: Any) -> None:
        a, b, out, addend, partials, _, alpha, beta, stream, _ = arguments
        multiply(blocks, stream, a, b, partials, 0, alpha, beta, *integers)
        kernels[1](strips, stream, partials, out, addend, alpha, beta, *of_sums)

    return launch_and_sum


def _with_reciprocals(*divisors: int) -> list[int]:
    return [value for divisor in divisors for value in (divisor, reciprocal(divisor))]


def _specialise_product(config: ThinConfig, target: Target) -> Specialisation:
    tiling = config.tiling
    warps = tiling.threads // target.warp_size
    if isinstance(tiling, FmaTiling):
        kernel = Specialisation(thin_fma, warps, contracts=False, registers=tiling.registers)
        kernel.constants |= {
            "DEPTH": tiling.depth,
            "LANES": tiling.lanes,
            "LANES_ADJACENT": tiling.lanes_adjacent,
            "VECTOR_M": tiling.vector_m,
            "VECTOR_N": tiling.vector_n,
            "VECTOR_K": tiling.vector_k,
            "A_VECTORS": _vector_mode(config.a, "mk"),
            "B_VECTORS": _vector_mode(config.b, "kn"),
            "OUT_VECTORS": _vector_mode(config.out, "mn"),
            "ADDEND_VECTORS": config.addend and _vector_mode(config.addend, "mn"),
        }
    else:
        kernel = Specialisation(thin_mma, warps, tiling.stages, contracts=False)
        kernel.constants |= {"TILE_K": tiling.tile_k, "PROMOTES": config.promotes}
    kernel.add_matrix("a", config.a, "mk", config.wide_offsets)
    kernel.add_matrix("b", config.b, "kn", config.wide_offsets)
    kernel.constants |= {
        "TILE_M": tiling.tile_m,
        "TILE_N": tiling.tile_n,
        "TILES": tiling.tiles_per_block,
        "SPLIT": config.split,
    }
    if config.one_step:
        kernel.constants["steps"] = 1
    return kernel


def _add_epilogue(kernel: Specialisation, config: ThinConfig, target: Target) -> None:
    kernel.add_matrix("out", config.out, "mn", config.wide_offsets)
    kernel.add_matrix("addend", config.addend, "mn", config.wide_offsets)
    if config.addend_repeats:
        kernel.constants[f"addend_{config.addend_repeats}"] = 0
    reciprocals = (name for name in kernel.kernel.arg_names if name.startswith("by_"))
    kernel.types |= dict.fromkeys(reciprocals, "i64") | {"alpha": "fp32", "beta": "fp32"}
    kernel.constants |= {
        "SCALED": config.scaled,
        "INDEX": tl.int64 if config.wide_offsets else tl.int32,
        "SOFT_BFLOAT16": not target.has_bfloat16,
        "PDL": target.has_dependent_launch,
    }


def _vector_mode(access: Access, modes: str) -> str | None:
    return modes[access.unit_stride == "col"] if access.vector > 1 else None
