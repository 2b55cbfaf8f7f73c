"""Running an epilogue's program, in float32.

Its kernels are compiled without contraction, so each primitive rounds exactly as it is written.
"""

import triton
import triton.language as tl

from ..config import QUANTIZED_BLOCK
from ..numerics import narrow, widen
from ..quantize.encode import magnitudes

BLOCK = tl.constexpr(QUANTIZED_BLOCK)
EXP2, RCP = (tl.constexpr(f"{op}.approx.ftz.f32 $0, $1;") for op in ("ex2", "rcp"))


# fmt: off
@triton.jit
def evaluate(
    sums: tl.tuple, scalars: tl.tuple, tile: tl.tuple, read: tl.constexpr, write: tl.constexpr,
    EPILOGUE: tl.constexpr, SOFT_BFLOAT16: tl.constexpr, inside: tl.tensor | None = None,
    FLUSHES: tl.constexpr = False,
) -> None:
    # fmt: on
    """`sums` is the accumulator, or its two halves. Only `read` and `write` look into `tile`.

    EPILOGUE comes from `as_constant`. One that quantises must be told which columns are `inside`
    the results. With FLUSHES, `exp2` and `rcp` flush subnormals, and take one instruction for four.
    """
    values: tl.tuple = ()
    for i in tl.static_range(len(EPILOGUE)):
        if EPILOGUE[i][0] == "acc":
            value = sums[EPILOGUE[i][1]]
            if len(EPILOGUE) > 1:  # or else int32 sums are stored as they are
                value = value.to(tl.float32)
        elif EPILOGUE[i][0] == "load":
            value = widen(read(tile, EPILOGUE[i][1]), SOFT_BFLOAT16)
        elif EPILOGUE[i][0] == "scalar":
            value = scalars[EPILOGUE[i][1]]
        elif EPILOGUE[i][0] == "constant":
            value = tl.full((), EPILOGUE[i][1], tl.uint32).to(tl.float32, bitcast=True)
        elif EPILOGUE[i][0] == "block_peak":
            value = block_peak(values[EPILOGUE[i][1][0]], sums[0], inside)
        elif FLUSHES and EPILOGUE[i][0] == "exp2":
            value = _instruction(EXP2, values[EPILOGUE[i][1][0]])
        elif FLUSHES and EPILOGUE[i][0] == "rcp":
            value = _instruction(RCP, values[EPILOGUE[i][1][0]])
        else:
            x, y = values[EPILOGUE[i][1][0]], values[EPILOGUE[i][1][1]]
            value = _primitive(x, y, values[EPILOGUE[i][1][2]], EPILOGUE[i][0], SOFT_BFLOAT16)
        values += (value,)
        for j in tl.static_range(len(EPILOGUE[i][2])):
            write(tile, value, EPILOGUE[i][2][j], SOFT_BFLOAT16)


@triton.jit
def _primitive(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, OP: tl.constexpr, SOFT_BFLOAT16: tl.constexpr
) -> tl.tensor:
    if OP == "add":
        value = x + y
    elif OP == "mul":
        value = x * y
    elif OP == "fma":
        x, y = tl.broadcast(x, y)
        x, z = tl.broadcast(x, z)
        value = tl.fma(x, tl.broadcast(x, y)[1], z)
    elif OP == "neg":
        value = x * -1.0  # Triton's minus subtracts from zero, which loses the sign of a zero
    elif OP == "abs":
        value = tl.abs(x)
    elif OP == "div":
        value = x / y
    elif OP == "rcp":
        value = 1 / x
    elif OP == "exp2":
        value = tl.exp2(x)
    elif OP == "log2":
        value = tl.log2(x)
    elif OP == "sqrt":
        value = tl.sqrt_rn(x)
    elif OP == "maximum":
        x, y = tl.broadcast(x, y)
        value = tl.where((x < y) | (y != y), y, x)
    elif OP == "lt":
        value = (x < y).to(tl.float32)
    elif OP == "le":
        value = (x <= y).to(tl.float32)
    elif OP == "eq":
        value = (x == y).to(tl.float32)
    elif OP == "where":
        value = tl.where(x != 0, y, z)
    elif OP == "to_float16":
        value = x.to(tl.float16).to(tl.float32)
    else:
        tl.static_assert(OP == "to_bfloat16")
        value = widen(narrow(x, tl.bfloat16, SOFT_BFLOAT16), SOFT_BFLOAT16)
    return value


@triton.jit
def _instruction(PTX: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def block_peak(values: tl.tensor, like: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The largest magnitude in each value's block of columns."""
    ROWS: tl.constexpr = like.shape[0]
    BLOCKS: tl.constexpr = like.shape[1] // BLOCK
    counted = tl.broadcast_to(tl.where(inside, magnitudes(values), 0), like.shape)
    by_blocks = tl.reshape(counted, (ROWS, BLOCKS, BLOCK))
    peaks = tl.max(by_blocks, 2, keep_dims=True).to(tl.float32, bitcast=True)
    return tl.reshape(tl.broadcast_to(peaks, (ROWS, BLOCKS, BLOCK)), like.shape)


@triton.jit
def store(
    places: tl.tensor, values: tl.tensor, inside: tl.tensor, SOFT_BFLOAT16: tl.constexpr
) -> None:
    """Round once, to the type of the places."""
    tl.store(places, narrow(values, places.dtype.element_ty, SOFT_BFLOAT16), inside)
