"""The copy behind a repair: any strides in, aligned rows out."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


# fmt: off
@triton.jit
def repack(
    source: tl.tensor, packed: tl.tensor, m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """Copy (m, n) matrices into consecutive ones whose rows are `pitch` apart."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    block = tl.program_id(0).to(INDEX)
    cols = block % tl.cdiv(n, COLS) * COLS + tl.arange(0, COLS)[None, :]
    block //= tl.cdiv(n, COLS)
    rows = block % tl.cdiv(m, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    batch = block // tl.cdiv(m, ROWS)

    source += batch % inners * source_inner + batch // inners * source_outer
    values = tl.load(source + rows * source_row + cols * source_col, (rows < m) & (cols < n))
    # Writing the padding too keeps the stores whole vectors. Nothing reads it.
    tl.store(packed + (batch * m + rows) * pitch + cols, values, (rows < m) & (cols < pitch))
