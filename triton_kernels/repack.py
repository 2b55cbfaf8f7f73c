"""The copy behind a repair: any strides in, aligned rows out."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .numerics import round_to_tf32


# fmt: off
@triton.jit
def repack(
    source: tl.tensor, packed: tl.tensor, flag: None, m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, TF32: tl.constexpr,
    INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """Copy (m, n) matrices into consecutive ones whose rows are `pitch` apart."""
    batch, rows, cols = enter_block(m, n, ROWS, COLS, INDEX, PDL)
    source += batch % inners * source_inner + batch // inners * source_outer
    values = tl.load(source + rows * source_row + cols * source_col, (rows < m) & (cols < n))
    if TF32:
        values = round_to_tf32(values)
    # Writing the padding too keeps the stores whole vectors. Nothing reads it.
    tl.store(packed + (batch * m + rows) * pitch + cols, values, (rows < m) & (cols < pitch))


@triton.jit
def enter_block(
    m: int, n: int, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `block_origin`, with every row and column."""
    batch, row, col = block_origin(m, n, ROWS, COLS, INDEX, PDL)
    return batch, row + tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]


@triton.jit
def block_origin(
    m: int, n: int, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Wait for the kernel before, and give this program's matrix and its first row and column."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    block = tl.program_id(0).to(INDEX)
    col = block % tl.cdiv(n, COLS) * COLS
    block //= tl.cdiv(n, COLS)
    return block // tl.cdiv(m, ROWS), block % tl.cdiv(m, ROWS) * ROWS, col
