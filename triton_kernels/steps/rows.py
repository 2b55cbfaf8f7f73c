"""Adding up each token's rows, in a fixed order."""

import triton
import triton.language as tl

from ..numerics import narrow, widen


# fmt: off
@triton.jit
def sum_rows(
    rows: tl.tensor, places: tl.tensor, out: tl.tensor, n: int,
    COUNT: tl.constexpr, BLOCK: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """out[t] is the float32 sum of rows[places[t]], which are COUNT. All are contiguous."""
    blocks = tl.cdiv(n, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(COUNT):  # unrolled, so that all the loads are in flight at once
        row = tl.load(places + token * COUNT + slot)
        total += widen(tl.load(rows + row * n + cols, cols < n, other=0.0), SOFT_BFLOAT16)
    tl.store(out + token * n + cols, narrow(total, out.dtype.element_ty, SOFT_BFLOAT16), cols < n)
