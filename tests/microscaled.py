"""Operands of MXFP8, MXFP4 and NVFP4, and their checker, whatever the back end.

Nothing here uses the library's own decoding. Scales are swizzled by torch's `to_blocked`.
"""

from typing import NamedTuple

import torch
from torch.testing._internal.common_quantized import to_blocked

import hybrid
from tests.support import DEVICE, assert_exact, assert_guards_intact, embedded, expect_calls

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FP4 = torch.float4_e2m1fn_x2
# The dtypes of the values and of the scales, and the length of a block.
FORMATS = {
    "mxfp8": (E4M3, E8M0, 32),
    "mxfp8_e5m2": (E5M2, E8M0, 32),
    "mxfp4": (FP4, E8M0, 32),
    "nvfp4": (FP4, E4M3, 16),
}


class Case(NamedTuple):
    format: str
    sizes: tuple[int, int, int] = (136, 40, 224)  # M has two tiles of swizzled scales
    swizzled: bool = False
    two_levels: bool = False
    layout: str = "nt"
    bias: bool = False
    out_dtype: torch.dtype = torch.float32
    other: str | None = None  # the format of `b`, if it differs


CASES = [
    Case("mxfp8", bias=True, out_dtype=torch.bfloat16),
    Case("mxfp8_e5m2", (24, 136, 77), swizzled=True, layout="tn", other="mxfp8"),
    Case("mxfp4", swizzled=True),
    Case("mxfp4", (5, 19, 2), layout="tt"),
    Case("nvfp4", (24, 136, 150), swizzled=True, two_levels=True, bias=True),
    Case("nvfp4", (17, 33, 256), layout="nn", out_dtype=torch.float16),
]


def decoded(values):
    """float64, for a tensor whose last dimension is K."""
    if values.dtype != FP4:
        return values.double()
    pairs = values.view(torch.uint8).long()
    return E2M1.to(values.device)[torch.stack((pairs % 16, pairs // 16), -1).flatten(-2)]


def restored(values, scale, block):
    blocks, tensor = scale if isinstance(scale, tuple) else (scale, torch.ones(()))
    wide = decoded(values)
    factors = blocks.float().double().repeat_interleave(block, -1)[..., : wide.shape[-1]]
    return wide * factors * tensor.double()[..., None, None].to(wide.device)


def operand(name, *shape, layout="n", swizzled=False, two_levels=False, device=DEVICE):
    """Of (..., lines, K): values and scales whose sums are exact, and what they stand for."""
    (dtype, scale_dtype, block), (*lines, k) = FORMATS[name], shape
    if dtype == FP4:
        codes = torch.randint(0, 256, (*lines, k // 2), dtype=torch.uint8)
    else:
        codes = torch.randint(-4, 5, shape).to(dtype).view(torch.uint8)
    values = embedded(codes.shape, torch.uint8, layout, device=device).copy_(codes).view(dtype)
    choices = torch.tensor([0.5, 1, 2, 4] if scale_dtype == E8M0 else [0.5, 1, 1.5, 2.5])
    blocks = choices[torch.randint(0, 4, (*lines, -(-k // block)))].to(scale_dtype).to(device)
    tensor = (2.0 ** torch.randint(-3, 0, lines[:-1])).to(device)
    wide = restored(values, (blocks, tensor) if two_levels else blocks, block)
    blocks = swizzle(blocks) if swizzled else blocks
    return values, (blocks, tensor) if two_levels else blocks, wide


def swizzle(blocks):
    return to_blocked(blocks.view(torch.uint8)).view(blocks.dtype)


def transposed(values, scale, wide):
    def flip(x):
        return x.mT if x.ndim > 1 else x

    scale = (flip(scale[0]), scale[1]) if isinstance(scale, tuple) else flip(scale)
    return values.mT, scale, wide.mT


def arguments(case, device=DEVICE):
    """The first four of `scaled_mm`, and the float64 product."""
    (m, n, k), kind = case.sizes, {"swizzled": case.swizzled, "two_levels": case.two_levels}
    of_b = "nt"[case.layout[1] == "n"]
    a, scale_a, left = operand(case.format, m, k, layout=case.layout[0], device=device, **kind)
    b, scale_b, right = transposed(
        *operand(case.other or case.format, n, k, layout=of_b, device=device, **kind)
    )
    return (a, b, scale_a, scale_b), left @ right


def check(case, backend, **options):
    given, expected = arguments(case)
    bias = torch.randint(-3, 4, case.sizes[1:2]).to(DEVICE, case.out_dtype) if case.bias else None
    out = embedded(case.sizes[:2], case.out_dtype)
    with hybrid.options(backend=backend, **options), expect_calls(backend):
        hybrid.scaled_mm(*given, bias=bias, out=out)
    assert_exact(out, expected if bias is None else expected + bias)
    assert_guards_intact(out)
