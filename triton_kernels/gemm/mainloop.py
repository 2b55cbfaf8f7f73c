"""One tile's sums over a range of K steps."""

import triton
import triton.language as tl

from ..numerics import awaited, decode_fp8, nudge_for_tf32, round_to_tf32, widen
from ..runtime import loop
from .loads import load_tiles
from .row_sums import LANES, add_to_lanes


# fmt: off
@triton.jit
def multiply(
    operands: tl.tuple, k_begin: int, k_end: int, run_steps: int | None,
    TILE_K: tl.constexpr, MASK_LAST: tl.constexpr, ROW_SUMS: tl.constexpr, INDEX: tl.constexpr,
    LOADS: tl.constexpr, FORM: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    """The product, and the lanes of each row's ROW_SUMS. `operands` is as for `load_tiles`.

    Tensor cores truncate their sums, and int32 ones overflow. So with `run_steps` the sums restart
    after that many steps, and each run is added to a float32 total. A masked step belongs to its
    run like any other, which keeps TILE_K and MASK_LAST from changing a bit. The product is int32
    for int8 operands without runs.
    """
    lanes, k_stop = tl.zeros((operands[0].shape[0], LANES), tl.float32), k_end - MASK_LAST
    if run_steps is None:
        # fmt: off
        run, lanes = _whole_steps(
            operands, k_begin, k_stop, lanes,
            TILE_K, ROW_SUMS, INDEX, LOADS, FORM, SOFT_BFLOAT16,
        )
        # fmt: on
    else:
        run = no_sums(operands)
        total = tl.zeros(run.shape, tl.float32)
        for start in loop(k_begin, k_end, run_steps):
            total += run
            # fmt: off
            run, lanes = _whole_steps(
                operands, start, tl.minimum(start + run_steps, k_stop), lanes,
                TILE_K, ROW_SUMS, INDEX, LOADS, FORM, SOFT_BFLOAT16,
            )
            # fmt: on
    if MASK_LAST:
        a_tile, b_tile = load_tiles(operands, k_stop, TILE_K, True, INDEX, LOADS)
        run, lanes = _step(a_tile, b_tile, run, lanes, ROW_SUMS, FORM, SOFT_BFLOAT16)
    if run_steps is not None:
        run = total + run
    return run, lanes


# fmt: off
@triton.jit
def multiply_parts(
    a_rows: tl.tensor, b_cols: tl.tensor, k_begin: int, k_end: int,
    TILE_K: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """For operands from `bf16x3.split`."""
    acc = tl.zeros((a_rows.shape[0], b_cols.shape[1]), tl.float32)
    for step in loop(k_begin, k_end):
        block, within = step // (BLOCK // TILE_K), step % (BLOCK // TILE_K)
        ks = (block * (3 * BLOCK) + within * TILE_K + tl.arange(0, TILE_K)).to(INDEX)
        a, b = a_rows + ks[None, :], b_cols + ks[:, None]
        a_high, a_middle, a_low = tl.load(a), tl.load(a + BLOCK), tl.load(a + 2 * BLOCK)
        b_high, b_middle, b_low = tl.load(b), tl.load(b + BLOCK), tl.load(b + 2 * BLOCK)
        acc += six_products(a_high, a_middle, a_low, b_high, b_middle, b_low, False, SOFT_BFLOAT16)
    return acc


# fmt: off
@triton.jit
def six_products(
    a_high: tl.tensor, a_middle: tl.tensor, a_low: tl.tensor,
    b_high: tl.tensor, b_middle: tl.tensor, b_low: tl.tensor,
    SYMMETRIC: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """One step's products of parts that reach float32's last place.

    The smallest come first and the sum starts at zero, so that truncation costs them nothing. With
    SYMMETRIC, exchanging the operands gives the same bits.
    """
    zeros = tl.zeros((a_high.shape[0], b_high.shape[1]), tl.float32)
    run = multiply_add(a_low, b_high, zeros, None, SOFT_BFLOAT16)
    if SYMMETRIC:
        run = multiply_add(a_middle, b_high, run, None, SOFT_BFLOAT16)
        other = multiply_add(a_high, b_low, zeros, None, SOFT_BFLOAT16)
        run += multiply_add(a_high, b_middle, other, None, SOFT_BFLOAT16)
        run = multiply_add(a_middle, b_middle, run, None, SOFT_BFLOAT16)
    else:
        run = multiply_add(a_middle, b_middle, run, None, SOFT_BFLOAT16)
        run = multiply_add(a_high, b_low, run, None, SOFT_BFLOAT16)
        run = multiply_add(a_middle, b_high, run, None, SOFT_BFLOAT16)
        run = multiply_add(a_high, b_middle, run, None, SOFT_BFLOAT16)
    return multiply_add(a_high, b_high, run, None, SOFT_BFLOAT16)


# fmt: off
@triton.jit
def _whole_steps(
    operands: tl.tuple, k_begin: int, k_end: int, lanes: tl.tensor,
    TILE_K: tl.constexpr, ROW_SUMS: tl.constexpr, INDEX: tl.constexpr, LOADS: tl.constexpr,
    FORM: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    acc = no_sums(operands)
    # Without this test, an empty loop's zeros join the accumulator before the wait for the last
    # WGMMA. ptxas then waits after every one of them, which costs an eighth of the speed.
    if k_begin < k_end:
        for step in loop(k_begin, k_end):
            a_tile, b_tile = load_tiles(operands, step, TILE_K, False, INDEX, LOADS)
            acc, lanes = _step(a_tile, b_tile, acc, lanes, ROW_SUMS, FORM, SOFT_BFLOAT16)
    return acc, lanes


@triton.jit
def no_sums(operands: tl.tuple) -> tl.tensor:
    a_rows, b_cols = operands[0], operands[1]
    SUMS: tl.constexpr = tl.int32 if a_rows.dtype.element_ty == tl.int8 else tl.float32
    return tl.zeros((a_rows.shape[0], b_cols.shape[1]), SUMS)


# fmt: off
@triton.jit
def _step(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, lanes: tl.tensor,
    ROW_SUMS: tl.constexpr, FORM: tl.constexpr, SOFT_BFLOAT16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    if ROW_SUMS is not None:
        lanes = add_to_lanes(lanes, widen(a, SOFT_BFLOAT16), ROW_SUMS)
    if a.dtype != b.dtype and b.dtype == tl.float32:
        a = widen(a, SOFT_BFLOAT16)
    acc = multiply_add(a, b, acc, FORM, SOFT_BFLOAT16)
    if ROW_SUMS is not None:  # registers read A too
        acc = awaited(acc)
    return acc, lanes


@triton.jit
def multiply_add(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, FORM: tl.constexpr, SOFT_BFLOAT16: tl.constexpr
) -> tl.tensor:
    """FORM says what the tensor cores are fed, if not the operands as they are."""
    if FORM == "nudge":
        acc = tl.dot(nudge_for_tf32(a), nudge_for_tf32(b), acc, input_precision="tf32")
    elif FORM == "round":
        acc = tl.dot(round_to_tf32(a), round_to_tf32(b), acc, input_precision="tf32")
    elif FORM == "rounded":
        acc = tl.dot(a, b, acc, input_precision="tf32")
    elif FORM == "decode" or FORM == "decode_by_ptx":
        PTX: tl.constexpr = FORM == "decode_by_ptx"
        acc = tl.dot(decode_fp8(a, PTX), decode_fp8(b, PTX), acc)
    elif FORM == "widen":  # int8, of which float32 sums one step exactly
        acc += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee").to(acc.dtype)
    elif acc.dtype == tl.int32:
        acc = tl.dot(a, b, acc, out_dtype=tl.int32)
    elif SOFT_BFLOAT16 and a.dtype == tl.bfloat16:
        acc = tl.dot(widen(a, True), widen(b, True), acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc
