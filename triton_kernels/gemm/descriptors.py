"""The host's side of loading A and B through tensor descriptors.

Each has four dimensions: the outer batch, the inner batch, and the matrix with its contiguous mode
last. So one kernel serves any batch.
"""

from collections.abc import Callable
from typing import Any

from ..config import GemmConfig, Geometry, Strides
from ..runtime import Specialisation, describer
from ..target import Target

PARAMETERS = "a_map", "b_map"


def add_loads(kernel: Specialisation, config: GemmConfig, target: Target) -> None:
    """What `load_tiles` is told, and any descriptors."""
    tiling, b = config.tiling, config.b
    is_staged = target.has_wgmma and tiling.fills_warpgroups and b.dtype == "float32"
    way = "tma" if tiling.tma else "flat" if is_staged and b.vector == 1 else "pointers"
    kernel.constants["LOADS"] = config.a.unit_stride == "col", b.unit_stride == "row", way
    if not tiling.tma:
        kernel.constants |= dict.fromkeys(PARAMETERS)
        return
    for name, access, box in zip(PARAMETERS, (config.a, config.b), _boxes(config), strict=True):
        kernel.add_descriptor(name, access.dtype, box)


def bind_descriptors(
    config: GemmConfig, geometry: Geometry
) -> Callable[[tuple[int, ...]], tuple[Any, Any]]:
    """From a launch's addresses to the kernel's first two arguments."""
    if not config.tiling.tma:
        return lambda _addresses: (None, None)

    def describe(side: int, rows: int, cols: int) -> Callable[[int], Any]:
        access, strides = (config.a, config.b)[side], Strides(*geometry.strides[side])
        is_row_major = access.unit_stride == "col"
        lines, pitch = ((rows, cols), strides.row) if is_row_major else ((cols, rows), strides.col)
        batch = geometry.outer if strides.outer else 1, geometry.inner if strides.inner else 1
        steps = strides.outer or pitch, strides.inner or pitch, pitch, 1
        return describer(access.dtype, (*batch, *lines), steps, _boxes(config)[side])

    of_a, of_b = describe(0, geometry.m, geometry.k), describe(1, geometry.k, geometry.n)
    return lambda addresses: (of_a(addresses[0]), of_b(addresses[1]))


def _boxes(config: GemmConfig) -> list[tuple[int, ...]]:
    tiling = config.tiling
    tiles = (config.a, tiling.tile_m, tiling.tile_k), (config.b, tiling.tile_k, tiling.tile_n)
    return [(1, 1, *(tile if x.unit_stride == "col" else tile[::-1])) for x, *tile in tiles]
