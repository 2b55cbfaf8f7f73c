"""From a weight's codes and scales to 16-bit values. A register holds two, and so does each result.

Every step but the last multiplication is exact.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32
from cutlass._mlir.dialects import llvm

from ..spec import Weight

BOTH = 0x10001  # times a 16-bit field, it gives that field in each half


class Half(NamedTuple):
    ptx: str
    fraction_bits: int
    bias: int


HALVES = {"bfloat16": Half("bf16", 7, 127), "float16": Half("f16", 10, 15)}


class Group(NamedTuple):
    """What is the same for the codes of one row under one scale."""

    scale: Int32
    offset: Int32 | None  # what is added to an integer, once it lies under `Decoder.base`


class Decoder(NamedTuple):
    weight: Weight
    dtype: str

    def group(self, stored: Int32) -> Group:
        """From a scale as it is stored, in the low bits."""
        weight, half = self.weight, HALVES[self.dtype].ptx
        if weight.scale_dtype == "float8_e8m0fnu":
            # The least code is subnormal, and adding 0 times the greatest makes NaN of it.
            widen = "shl.b32 x, $1, 23; max.u32 x, x, 0x400000; fma.rn.f32 x, x, 0f00000000, x;"
            return Group(
                _ptx(f"{{ .reg .b32 x; {widen} cvt.rn.{half}x2.f32 $0, x, x; }}", stored), None
            )
        if weight.scale_dtype == "float8_e4m3fn":
            twice = "cvt.u16.u32 h, $1; mul.lo.u16 h, h, 0x101; cvt.rn.f16x2.e4m3x2 $0, h;"
            if half == "bf16":
                twice += " cvt.u16.u32 h, $0; cvt.f32.f16 x, h; cvt.rn.bf16x2.f32 $0, x, x;"
            return Group(_ptx(f"{{ .reg .b16 h; .reg .b32 x; {twice} }}", stored), None)
        scale = _ptx("prmt.b32 $0, $1, 0, 0x1010;", stored)
        if weight.kind == "uint":
            zeros = _ptx("prmt.b32 $0, $1, 0, 0x3232;", stored)
            origin = self._pair(self.base if self._lacks_a_bit else -self.base)
            return Group(scale, self._op("sub", origin, zeros))
        has_offset = weight.kind == "int" and not self._lacks_a_bit
        return Group(scale, self._pair(-self.base - 2 ** (weight.bits - 1)) if has_offset else None)

    def pair(self, word: Int32, field: int, group: Group) -> Int32:
        """The values of the two codes that are number `field` in the halves of a word."""
        if self.weight.kind in ("int", "uint"):
            values = self._integers(word >> field * self.weight.bits, group.offset)
        else:
            values = self._floats(word, field)
        # A WGMMA may still be reading this register, so the write must stay behind its wait.
        return _ptx(self._text("mul"), values, group.scale, stays=True)

    @property
    def base(self) -> int:
        """Under its exponent, a fraction counts in ones."""
        return 1 << HALVES[self.dtype].fraction_bits

    @property
    def _lacks_a_bit(self) -> bool:
        return self.weight.bits > HALVES[self.dtype].fraction_bits

    def _integers(self, codes: Int32, offset: Int32 | None) -> Int32:
        mask = min(1 << self.weight.bits, self.base) - 1
        values = _logic(0xEA, codes, mask * BOTH, self._pair(self.base))  # x & y | z
        if self._lacks_a_bit:  # the eighth picks 128 or 256 to subtract, which leaves code - 128
            top = _logic(0x6A, codes, 0x80 * BOTH, self._pair(256))  # x & y ^ z
            values = self._op("sub", values, top)
        return values if offset is None else self._op("add", values, offset)

    def _floats(self, word: Int32, field: int) -> Int32:
        """Their fields go under the wider type's, and a power of two mends the bias."""
        bits, half = self.weight.bits, HALVES[self.dtype]
        fraction_bits, bias = bits // 2 - 1, 2 ** (bits // 2 - 1) - 1
        place = half.fraction_bits - fraction_bits
        signs = _moved(word, 16 - bits - field * bits) & _signed(0x8000 * BOTH)
        mask = (1 << bits - 1) - 1 << place
        small = _logic(0xEA, _moved(word, place - field * bits), mask * BOTH, signs)
        return self._op("mul", small, self._pair(2 ** (half.bias - bias)))

    def _pair(self, value: int) -> Int32:
        leading = struct.pack(">f" if self.dtype == "bfloat16" else ">e", value)[:2]
        return Int32(_signed(int.from_bytes(leading, "big") * BOTH))

    def _op(self, name: str, x: Int32, y: Int32) -> Int32:
        return _ptx(self._text(name), x, y)

    def _text(self, name: str) -> str:
        return f"{name}.rn.{HALVES[self.dtype].ptx}x2 $0, $1, $2;"


def _moved(word: Int32, left: int) -> Int32:
    return word << left if left >= 0 else word >> -left


def _signed(bits: int) -> int:
    return bits - (bits >> 31 << 32)


def _logic(table: int, x: Int32, y: int, z: Int32) -> Int32:
    """In one instruction. Given two constants, ptxas would make two."""
    return _ptx(f"lop3.b32 $0, $1, {y}, $2, {table};", x, z)


def _ptx(text: str, *operands: Int32, stays: bool = False) -> Int32:
    values: Sequence[object] = [Int32(x).ir_value() for x in operands]
    constraints = "=r" + ",r" * len(operands)
    return Int32(
        llvm.inline_asm(Int32.mlir_type, values, text, constraints, has_side_effects=stays)
    )
