"""What an epilogue's program is made of. Each primitive takes and gives single float32 values.

Every rounding is stated, so that all kernels give the same bits. A compiler may contract a plain
multiplication with a plain addition, and where it does differs from one kernel to the next. So no
addition here is plain.
"""

from collections.abc import Callable

import cutlass
from cutlass import BFloat16, Float16, Float32, cute


def _ptx(instruction: str) -> Callable[..., Float32]:
    def primitive(*operands: Float32) -> Float32:
        sources = ", ".join(f"{{$r{i}}}" for i in range(len(operands)))
        return cute.arch.inline_ptx(
            f"{instruction}.f32 {{$w0}}, {sources};",
            write_only_types=[Float32],
            read_only_args=list(operands),
        )

    return primitive


def where(condition: cutlass.Boolean, x: Float32 | float, y: Float32 | float) -> Float32:
    return Float32(cutlass.select_(condition, Float32(x), Float32(y)))


PRIMITIVES: dict[str, Callable[..., Float32]] = {
    "add": lambda x, y: cute.math.add(x, y, rounding=cute.math.RoundingMode.NEAREST_EVEN),
    "mul": lambda x, y: x * y,
    "fma": cute.math.fma,
    "neg": lambda x: -x,
    "abs": cute.math.abs,
    "rcp": lambda x: cute.math.rcp(x, approx=True, ftz=True),
    "exp2": lambda x: cute.math.exp2(x, approx=True, ftz=True),
    # The exactly rounded forms are subroutines, and ptxas serialises the WGMMAs around a call.
    "div": _ptx("div.full"),
    "sqrt": _ptx("sqrt.approx"),
    "log2": _ptx("lg2.approx"),
    "maximum": _ptx("max.NaN"),
    "lt": lambda x, y: where(x < y, 1, 0),
    "le": lambda x, y: where(x <= y, 1, 0),
    "eq": lambda x, y: where(x == y, 1, 0),
    "where": lambda condition, x, y: where(condition == 0, y, x),
    "to_bfloat16": lambda x: x.to(BFloat16).to(Float32),
    "to_float16": lambda x: x.to(Float16).to(Float32),
}
