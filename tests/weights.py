"""Quantised weights whose products are exact, and their checker, whatever the back end.

Each is made from the saved layout as the manual gives it, and decoded here without the library.
"""

import json
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.weights import Scheme
from hybrid.dispatch.runtime.gemm import forget_plans
from tests.microscaled import E2M1, E4M3, E8M0
from tests.support import DEVICE, assert_exact, expect_calls, integers

BF16, FP16 = torch.bfloat16, torch.float16
SCHEMES = "int4_g128", "uint4_g32", "int8", "uint8_g64", "fp8", "mxfp4", "nvfp4"


class Case(NamedTuple):
    scheme: str
    sizes: tuple[int, int, int] = (5, 72, 256)  # M, N, K
    dtype: torch.dtype = BF16
    op: str = "linear"  # or "bias", "residual", "gated", "grouped" or "grouped_gated"


CASES = [
    Case("int4_g128"),
    Case("int4", (1, 1, 1), FP16),
    Case("int4_g64", (40, 24, 200), op="grouped"),
    Case("uint4_g32", (19, 50, 77), FP16, "bias"),
    Case("uint4_g128", (70, 96, 384), op="gated"),
    Case("int8", (3, 33, 150), op="residual"),
    Case("uint8_g64", (9, 16, 136)),
    Case("uint8", (9, 16, 48), FP16),
    Case("fp8_g32", (4, 40, 96), op="bias"),
    Case("fp8", (4, 40, 100), FP16),
    Case("mxfp4", (24, 64, 160), op="grouped_gated"),
    Case("mxfp4", (2, 20, 64), FP16),
    Case("nvfp4", (7, 32, 144), op="gated"),
    Case("nvfp4", (21, 24, 72), FP16, "grouped"),
]


def from_codes(name, dtype, codes, scales, zeros=None, row_scales=None):
    """The weight, and in float64 the values that its kernels multiply, times any row's scale."""
    scheme, k = Scheme.parse(name), codes.shape[-1]
    word, groups = scheme.word, torch.arange(k) // (scheme.group_size or k)
    if word.endswith("fp4"):
        values = E2M1[codes.long()]
    elif word == "fp8":
        values = codes.view(E4M3).double()
    else:
        values = codes.double() - (
            2 ** (int(word[-1]) - 1) if zeros is None else zeros[..., groups]
        )
    factors = scales.view({"mxfp4": E8M0, "nvfp4": E4M3}.get(word, dtype)).float().to(dtype)
    wide = (values * factors.double()[..., groups]).to(dtype).double()
    header = {"version": 1, "format": word, "group_size": scheme.group_size}
    header |= {"shape": codes.shape, "dtype": str(dtype).removeprefix("torch.")}
    if word.endswith("4"):
        even = torch.nn.functional.pad(codes, (0, k % 2))
        codes = even[..., 0::2] + 16 * even[..., 1::2]
    named = {"codes": codes, "scales": scales, "zeros": zeros, "row_scales": row_scales}
    named["quantization"] = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)
    weight = hybrid.QuantizedWeight.from_state_dict(
        {k: x for k, x in named.items() if x is not None}
    )
    return weight, wide if row_scales is None else wide * row_scales[..., None]


def exact_weight(name, *shape, dtype=BF16, device=DEVICE):
    scheme, (*rows, k) = Scheme.parse(name), shape
    top, of_groups = 2**scheme.format.bits, (*rows, scheme.groups(k))
    codes = torch.randint(0, top, shape, dtype=torch.uint8)
    if scheme.word == "fp8":
        codes = torch.randint(-15, 16, shape).to(E4M3).view(torch.uint8)
    scales = (2.0 ** torch.randint(-5, -2, of_groups)).to(scheme.format.microscale_dtype or dtype)
    scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    zeros = torch.randint(0, top, of_groups, dtype=torch.uint8) if scheme.has_zeros else None
    of_rows = 2.0 ** torch.randint(-1, 2, rows) if scheme.has_row_scales else None
    weight, wide = from_codes(name, dtype, codes, scales, zeros, of_rows)
    return weight.to(device), wide.to(device)


def plan(name, m, arch, n=6144, k=4096, dtype=BF16, **choices):
    """That of a layer, for a GPU that need not be at hand."""
    dense = torch.empty(n, k, dtype=dtype, device="meta")
    weight = hybrid.quantize_weight(dense, **Scheme.parse(name).keywords)
    return hybrid.explain(dense.new_empty(m, k), weight.T, arch=arch, **choices)


def gate(product):
    first, second = product.chunk(2, -1)
    return first.relu() + second


def call_of(case, device=DEVICE):
    """A function that makes the call, and its float64 result."""
    (m, n, k), dtype, op = case.sizes, case.dtype, case.op
    x = integers((m, k), dtype, device=device)
    if op.startswith("grouped"):
        weight, wide = exact_weight(case.scheme, 3, n, k, dtype=dtype, device=device)
        offs = torch.tensor([m // 3, m // 3, m], dtype=torch.int32, device=device)
        exact = torch.cat([x[: m // 3].double() @ wide[0].T, x[m // 3 :].double() @ wide[2].T])
        if op == "grouped":
            return lambda: hybrid.grouped_mm(x, weight.mT, offs), exact
        return lambda: hybrid.fused_matmul(x, weight.mT, gate, offs=offs), gate(exact)
    weight, wide = exact_weight(case.scheme, n, k, dtype=dtype, device=device)
    exact, bias = x.double() @ wide.T, integers((n,), dtype, device=device)
    if op == "gated":
        first, second = (exact + bias).chunk(2, -1)
        result = (first.relu().float() * second.float()).double()
        return lambda: hybrid.gated_linear(x, weight, bias, activation="relu"), result
    if op == "residual":
        terms = {"activation": "relu", "residual": integers((m, n), dtype, device=device)}
        result = (exact + bias).relu() + terms["residual"]
        return lambda: hybrid.linear(x, weight, bias, **terms), result
    if op == "bias":
        return lambda: hybrid.linear(x, weight, bias), exact + bias
    return lambda: torch.nn.functional.linear(x, weight), exact


def check(case, backend, **options):
    call, expected = call_of(case)
    with hybrid.options(backend=backend, **options), expect_calls(backend):
        assert_exact(call(), expected)


@contextmanager
def choosing(choice):
    """Inside, Hopper's planner has only this choice."""
    forget_plans()
    with mock.patch.object(REGISTRY["sm90"], "candidates", return_value=[(0.0, choice)]):
        try:
            yield
        finally:
            forget_plans()


def every_code(name, dtype):
    """A weight whose rows hold each code in each place of a run, under scales that round."""
    scheme = Scheme.parse(name)
    top, k = 2**scheme.format.bits, 32
    codes = ((torch.arange(256)[:, None] + torch.arange(k) * 7) % top).to(torch.uint8)
    if scheme.word == "fp8":
        codes[codes % 128 == 127] = 0  # a weight has no NaN codes
    groups = 256, scheme.groups(k)
    scales = (torch.randn(groups) * 2.0 ** torch.randint(-12, 2, groups)).to(dtype)
    if scheme.word == "mxfp4":  # those whose products are finite
        least, most = (0, 252) if dtype == BF16 else (100, 140)
        scales = torch.linspace(least, most, 256).to(torch.uint8)[:, None]
    elif scheme.word == "nvfp4":
        scales = (torch.arange(512) % 127).to(torch.uint8).view(groups)
    zeros = torch.randint(0, top, groups, dtype=torch.uint8) if scheme.has_zeros else None
    return from_codes(name, dtype, codes, scales, zeros, torch.ones(256))


def check_every_code(name, dtype, backend, device=DEVICE):
    weight, wide = (x.to(device) for x in every_code(name, dtype))
    with hybrid.options(backend=backend), expect_calls(backend):
        assert_exact(hybrid.linear(torch.eye(32, dtype=dtype, device=device), weight), wide.T)
