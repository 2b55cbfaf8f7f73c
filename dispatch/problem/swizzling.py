"""The repack that gives microscales the swizzled layout in which tcgen05 reads them.

A tile of the kernel takes whole rows of the scales' tiles. So the up of a gated operand starts a
row of its own, and group `g`, whose first line is `start`, starts row `start // 128 + g`.
"""

from . import VECTOR_BYTES, Matrix, Problem, Scales
from .epilogue.presets import SCALES
from .lowering import contiguous_strides
from .microscaling import TILE_BLOCKS, TILE_LINES, swizzled_shape
from .repack import Repack, Swizzling, transposed


def with_swizzled_scales(problem: Problem) -> tuple[Problem, tuple[Repack, ...]]:
    """The problem once its scales suit the kernel, and the repacks of those that did not."""
    repacks, sides = [], []
    for name, scales in zip(SCALES, problem.block_scales, strict=True):
        if repack := _repack(name, scales, problem):
            repacks.append(repack)
            scales = scales._replace(matrix=repack.packed, swizzled=True, repacked=True)
        sides.append(scales)
    return problem.with_scales(*sides), tuple(repacks)


def _repack(name: str, scales: Scales, problem: Problem) -> Repack | None:
    assert scales.block is not None
    is_b = name == SCALES[1]
    halves = problem.graph.halves if is_b else 1
    swizzling = Swizzling(
        lines=(problem.n if is_b else problem.m) // halves,
        blocks=-(-problem.k // scales.block),
        halves=halves,
        groups=problem.batch_count if problem.ragged == "mn"[is_b] else 0,
        is_swizzled=scales.swizzled,
    )
    if scales.repacked or (reason := _fault(scales.matrix, swizzling)) is None:
        return None

    def tiles(source: Matrix, batch: tuple[int, ...]) -> Matrix:
        rows, cols = swizzled_shape(swizzling.lines, swizzling.blocks)
        rows = rows * halves + swizzling.groups
        return Matrix(source.dtype, rows, cols, cols, 1, contiguous_strides(batch, rows * cols))

    packing = transposed(tiles) if is_b else tiles
    repack = Repack.of(name, reason, problem.batch, scales.matrix, packing, "swizzle")
    return repack._replace(swizzling=swizzling)


def _fault(matrix: Matrix, swizzling: Swizzling) -> str | None:
    if not swizzling.is_swizzled:
        return "the tensor cores read scales in swizzled tiles"
    if matrix.alignment < VECTOR_BYTES:
        return f"its address must be 16-byte aligned, and is only {matrix.alignment}-byte aligned"
    if swizzling.blocks % TILE_BLOCKS:
        return "the tensor cores would read its padding along K, which may hold NaN"
    if swizzling.halves > 1 and swizzling.lines % TILE_LINES:
        return "the up starts within a tile of scales"
    return None
