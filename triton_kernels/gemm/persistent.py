"""A plain product whose programs each take many tiles, and so load the next during an epilogue."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..epilogue.tile import finish
from ..runtime import loop
from .loads import load_boxes, locate_boxes
from .mainloop import multiply_add
from .tiles import locate


# fmt: off
@triton.jit
def persistent_gemm(
    a_map: tl.tensor_descriptor, b_map: tl.tensor_descriptor, addresses: tl.tuple,
    scalars: tl.tuple, m: int, n: int, k: int, inners: int, tiles: int, strides: tl.tuple,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, LOADS: tl.constexpr,
    INDEX: tl.constexpr, EPILOGUE: tl.constexpr, GATED: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """As `portable_gemm` with TMA, and with its bits. Triton pipelines the two loops as one."""
    if PDL:
        gdc_wait()
    k_steps = tl.cdiv(k, TILE_K)
    tl.assume(k_steps > 0)
    for tile in loop(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        place = locate(tile, m, n, inners, TILE_M, TILE_N, INDEX)
        boxes = locate_boxes(a_map, b_map, strides, place)
        acc = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in loop(0, k_steps):
            a, b = load_boxes(boxes, step * TILE_K, LOADS)
            acc = multiply_add(a, b, acc, None, SOFT_BFLOAT16)
        finish(acc, place, m, n, True, addresses, strides, scalars, EPILOGUE, GATED, SOFT_BFLOAT16)
