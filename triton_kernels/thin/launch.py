"""From a config to its kernels' specialisations, and from a geometry to their launches."""

from collections.abc import Callable, Sequence
from typing import Any

from ..config import Access, EpilogueConfig
from ..epilogue.specialise import add_epilogue
from ..runtime import Launcher, Specialisation
from ..target import Target
from .config import FmaTiling, Geometry, ThinConfig
from .epilogue import sum_slices
from .fma import thin_fma
from .grid import reciprocal
from .mma import thin_mma

SUMMED_SLICES, SUMMED_ELEMENTS = 64, 32  # what a block of `sum_slices` loads at once
PARTIALS = EpilogueConfig(outputs=(Access("float32"),))


def specialise(config: ThinConfig, target: Target) -> list[Specialisation]:
    """The kernels that a config runs, in order."""
    product = _specialise_product(config, target)
    if not config.split:
        _add_epilogue(product, config, config.epilogue, target)
        product.constants["slices"] = 1
        return [product]
    _add_epilogue(product, config, PARTIALS, target)
    summing = Specialisation(sum_slices, warps=4, contracts=False)
    summing.add_pointer("partials", "float32", 4)
    summing.constants |= {"SLICES": SUMMED_SLICES, "ELEMENTS": SUMMED_ELEMENTS}
    _add_epilogue(summing, config, config.epilogue, target)
    return [product, summing]


def bind(
    config: ThinConfig, geometry: Geometry, kernels: Sequence[Launcher]
) -> Callable[..., None]:
    """A function of (stream, partials, flags, addresses, scalars)."""
    m, n, k, inners, outers, slices, strides = geometry
    tiling, multiply = config.tiling, kernels[0]
    tiles_m, tiles_n = -(-m // tiling.tile_m), -(-n // tiling.tile_n)
    tiles = tiles_m * tiles_n * inners * outers * slices
    blocks, steps = -(-tiles // tiling.tiles_per_block), -(-k // (tiling.tile_k * slices))
    grid = tiles, *_with_reciprocals(tiles_n, tiles_m, inners, outers)
    written = (*strides[:2], (n, 1, m * n, m * n * inners)) if config.split else strides
    integers = m, n, k, slices, steps, *grid, written

    def launch(stream: int, _partials: int, _flags: int, *arguments: Any) -> None:
        multiply(blocks, stream, *arguments, *integers)

    if not config.split:
        return launch
    elements = m * n * inners * outers
    strips = -(-elements // SUMMED_ELEMENTS)
    of_sums = slices, elements, *_with_reciprocals(n, m, inners), strides

    def launch_and_sum(stream: int, partials: int, _: int, addresses: Any, scalars: Any) -> None:
        multiply(blocks, stream, (*addresses[:2], partials), (), *integers)
        kernels[1](strips, stream, partials, addresses, scalars, *of_sums)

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
        }
    else:
        kernel = Specialisation(thin_mma, warps, tiling.stages, contracts=False)
        kernel.constants |= {"TILE_K": tiling.tile_k, "PROMOTES": config.promotes}
    kernel.constants |= {
        "TILE_M": tiling.tile_m,
        "TILE_N": tiling.tile_n,
        "TILES": tiling.tiles_per_block,
        "SPLIT": config.split,
    }
    if config.one_step:
        kernel.constants["steps"] = 1
    return kernel


def _add_epilogue(
    kernel: Specialisation, config: ThinConfig, epilogue: EpilogueConfig, target: Target
) -> None:
    of_out = _vector_mode(epilogue.outputs[0], "mn")

    def form_of(access: Access) -> str:
        return "vectors" if _vector_mode(access, "mn") == of_out else of_out or "n"

    is_product = kernel.kernel is not sum_slices
    operands = [(config.a, "mk"), (config.b, "kn")] if is_product else [None, None]
    add_epilogue(kernel, epilogue, (operands, (), ()), config.wide_offsets, target, form_of)
    reciprocals = (name for name in kernel.kernel.arg_names if name.startswith("by_"))
    kernel.types |= dict.fromkeys(reciprocals, "i64")


def _vector_mode(access: Access, modes: str) -> str | None:
    return modes[access.unit_stride == "col"] if access.vector > 1 else None
