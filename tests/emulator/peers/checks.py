"""What the peers' scripts share."""

import sys

import torch

from tests.support import assert_exact, assert_guards_intact, embedded, integers

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
# The type of the values and that of the scales, and how many values share a scale.
BLOCK_FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (FP4, E8M0, 32), "nvfp4": (FP4, E4M3, 16)}


def operand(rows, k, form, layout="n"):
    """A matrix along K, its scales if `form` is a block format, and the values they stand for."""
    if form not in BLOCK_FORMATS:
        matrix = integers((rows, k), form, layout)
        return matrix, None, matrix.float().double()
    dtype, scale_dtype, block = BLOCK_FORMATS[form]
    if dtype == FP4:  # a sign, two bits of exponent and one of mantissa
        codes = torch.randint(16, (rows, k), dtype=torch.uint8)
        exponent, half = (codes >> 1 & 3).double(), (codes & 1) / 2
        values = torch.where(exponent > 0, (1 + half) * 2 ** (exponent - 1), half)
        values = torch.where(codes >= 8, -values, values)
        matrix = (codes[:, ::2] | codes[:, 1::2] << 4).view(FP4)
    else:
        matrix, _, values = operand(rows, k, dtype, layout)
    draws = torch.randint(4, (rows, k // block))
    scales = 2.0 ** (draws - 1) if scale_dtype == E8M0 else (draws + 2) / 2
    return matrix, scales.to(scale_dtype), values * scales.repeat_interleave(block, 1)


def check(multiply, sizes, form, layout, out_dtype):
    """Runs `multiply(a, b, out, a_scales, b_scales)`, whose `b` is (N, K). The sums are exact."""
    m, n, k = sizes
    a, a_scales, a_values = operand(m, k, form, layout[0])
    b, b_scales, b_values = operand(n, k, form, "n" if layout[1] == "t" else "t")
    out = embedded((m, n), out_dtype, layout[2:] or "n")  # a third letter is the output's
    multiply(a, b, out, a_scales, b_scales)
    assert_exact(out, a_values @ b_values.T)
    assert_guards_intact(out)


def main(cases, run):
    """`run` checks one case, and returns its kernel's program."""
    torch.manual_seed(0)
    for name in sys.argv[1:] or cases:
        print(f"{name}:", flush=True)
        print(*sorted({instruction.opcode for instruction in run(name).kernel.instructions}))
