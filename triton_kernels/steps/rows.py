"""Copying each token to its rows, and adding those up in a fixed order."""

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


# fmt: off
@triton.jit
def copy_rows(
    x: tl.tensor, places: tl.tensor, rows: tl.tensor, n: int,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    """rows[places[t]] all become x[t], which is read once."""
    blocks = tl.cdiv(n, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * n + cols, cols < n)
    for slot in tl.static_range(COUNT):
        tl.store(rows + tl.load(places + token * COUNT + slot) * n + cols, values, cols < n)
