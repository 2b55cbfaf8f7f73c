"""An epilogue without a product. A backward pass runs the derivative of a user's epilogue so."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..gemm.tiles import locate
from .tile import finish


# fmt: off
@triton.jit
def pointwise(
    addresses: tl.tuple, scalars: tl.tuple, m: int, n: int, inners: int, strides: tl.tuple,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, EPILOGUE: tl.constexpr, INDEX: tl.constexpr,
    SOFT_BFLOAT16: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    place = locate(tl.program_id(0), m, n, inners, TILE_M, TILE_N, INDEX)
    unread = tl.zeros((TILE_M, TILE_N), tl.float32)
    finish(unread, place, m, n, True, addresses, strides, scalars, EPILOGUE, False, SOFT_BFLOAT16)
