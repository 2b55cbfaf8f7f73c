"""From a packed weight to the 16-bit matrix that it stands for, as a backward pass needs."""

import triton
import triton.language as tl

from ..gemm.weights import decode_weight, locate_weight
from ..numerics import narrow, widen


# fmt: off
@triton.jit
def dequantize_weight(
    codes: tl.tensor, scales: tl.tensor, row_scales: tl.tensor | None, out: tl.tensor,
    k: int, words: int, scale_pitch: int, n: int, groups: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, WEIGHT: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> None:
    # fmt: on
    """Each tensor is contiguous. `n` counts one expert's rows, and `groups` one row's scales."""
    steps, strips = tl.cdiv(k, COLS), tl.cdiv(n, ROWS)
    step, strip = tl.program_id(0) % steps, tl.program_id(0) // steps
    expert, rows = (strip // strips).to(tl.int64), strip % strips * ROWS + tl.arange(0, ROWS)
    read, cols = tl.minimum(rows, n - 1), step * COLS + tl.arange(0, COLS)
    DTYPE: tl.constexpr = out.dtype.element_ty
    codes, scales = codes + expert * n * words, scales + expert * groups * scale_pitch
    weight = locate_weight(codes, scales, read.to(tl.int64), words, scale_pitch, k, WEIGHT)
    values = decode_weight(weight, step, k, DTYPE, COLS, True, WEIGHT, tl.int64)
    if row_scales is not None:
        factors = tl.load(row_scales + expert * n + read)[:, None]
        values = narrow(widen(values, SOFT_BFLOAT16) * factors, DTYPE, SOFT_BFLOAT16)
    places = out + (expert * n + rows)[:, None] * k + cols[None, :]
    tl.store(places, values, (rows < n)[:, None] & (cols < k)[None, :])
