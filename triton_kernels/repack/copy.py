"""The copy behind a repack: any strides in, aligned rows out."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..numerics import round_to_tf32


# fmt: off
@triton.jit
def repack(
    source: tl.tensor, packed: tl.tensor, flags: None, follows: int,
    m: int, n: int, inners: int, pitch: int,
    source_row: int, source_col: int, source_inner: int, source_outer: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, TF32: tl.constexpr,
    INDEX: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # fmt: on
    """Copy (m, n) matrices into consecutive ones whose rows are `pitch` apart."""
    batch, rows, cols = enter_block(follows, m, n, ROWS, COLS, INDEX, PDL)
    source += batch % inners * source_inner + batch // inners * source_outer
    values = tl.load(source + rows * source_row + cols * source_col, (rows < m) & (cols < n))
    if TF32:
        values = round_to_tf32(values)
    # Writing the padding too keeps the stores whole vectors. No result depends on it.
    tl.store(packed + (batch * m + rows) * pitch + cols, values, (rows < m) & (cols < pitch))
    leave_block(PDL)


# fmt: off
@triton.jit
def enter_block(
    follows: int, m: int, n: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # fmt: on
    """As `block_origin`, with every row and column."""
    batch, row, col = block_origin(follows, m, n, ROWS, COLS, INDEX, PDL)
    return batch, row + tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]


# fmt: off
@triton.jit
def block_origin(
    follows: int, m: int, n: int,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # fmt: on
    """Wait for the kernel before, and give this program's matrix and its first row and column.

    A copy that `follows` another of the same call runs beside it. That one has already waited.
    """
    if PDL:
        if follows == 0:
            gdc_wait()
        if tl.program_id(0) == 0:  # passes on to the next copy what the wait made visible
            tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)
        gdc_launch_dependents()
    block = tl.program_id(0).to(INDEX)
    col = block % tl.cdiv(n, COLS) * COLS
    block //= tl.cdiv(n, COLS)
    return block // tl.cdiv(m, ROWS), block % tl.cdiv(m, ROWS) * ROWS, col


@triton.jit
def leave_block(PDL: tl.constexpr) -> None:
    """The product waits only for the last copy, which must so outlast those that it ran beside."""
    if PDL:
        gdc_wait()
