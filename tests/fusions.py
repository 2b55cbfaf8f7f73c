"""The one checker of fused plans, and of plans for float32, whatever their back end."""

import torch
from torch.nn import functional

from hybrid.dispatch.problem import Fusion
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.runtime import executor
from tests.support import (
    assert_exact,
    assert_guards_intact,
    embedded,
    integers,
    plan_with,
)

BF16, FP32 = torch.bfloat16, torch.float32
ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
# Each kind of epilogue once: (fusion, bias, residual)
EPILOGUES = [
    (Fusion("relu"), True, False),
    (Fusion("gelu", saves_slopes=True), True, True),
    (Fusion(), False, True),
    (Fusion("silu", gated=True), False, False),
    (Fusion("gelu_tanh", gated=True, saves_slopes=True), True, False),
]


def expected(fusion, a, b, bias=None, residual=None):
    """The float64 result, and its slopes."""
    product = (a.double() @ b.double() + (0 if bias is None else bias.double())).requires_grad_()
    gate, up = product.chunk(2, -1) if fusion.gated else (product, 1)
    result = ACTIVATIONS[fusion.activation](gate) * up
    (slopes,) = torch.autograd.grad(result.sum(), product)
    return result.detach() + (0 if residual is None else residual.double()), slopes


def assert_rounded_once(result, reference, magnitude):
    """Within one rounding, beside float32's own error on values of this magnitude."""
    allowed = torch.finfo(result.dtype).eps / 2 * reference.abs() + 2**-20 * magnitude
    assert ((result.double() - reference).abs() <= allowed).all()


def check_epilogue(
    backend, choice, sizes, case, layout="nt", dtype=BF16, batch=(), out_dtype=None, **options
):
    """The sums are exact, and scaled to where the activations bend. `sizes` are the output's."""
    (m, n, k), (fusion, has_bias, has_residual) = sizes, case
    width, scale = n * (1 + fusion.gated), 2.0 ** -(k.bit_length() // 2 + 1)
    a = integers((*batch, m, k), dtype, layout[0]).mul_(scale)
    b = integers((k, width), dtype, layout[1])
    bias = integers((width,), dtype) if has_bias else None
    out = embedded((*batch, m, n), out_dtype or dtype)
    residual = integers(out.shape, out.dtype, pad=8) if has_residual else None
    slopes = embedded((*batch, m, width), out.dtype) if fusion.saves_slopes else None
    plan = plan_with(backend, choice, a, b, out, bias, residual=residual, fusion=fusion, **options)
    _run(plan, a, b, bias, out, executor.Extras(residual, slopes))

    magnitude = (a.double() @ b.double()).abs().max() + 3
    for result, reference in zip(
        (out, slopes), expected(fusion, a, b, bias, residual), strict=True
    ):
        if result is not None:
            assert_rounded_once(result, reference, magnitude ** (1 + fusion.gated))
            assert_guards_intact(result)
    return plan


def check_reduction(
    backend, choice, sizes, op, layout="nt", dtypes=(BF16, BF16, BF16), batch=(), **options
):
    m, n, k = sizes
    a = integers((*batch, m, k), dtypes[0], layout[0])
    b = integers((k, n), dtypes[1], layout[1])
    out = embedded((*batch, m, n), dtypes[2], layout[2:] or "n")  # a third letter is the output's
    sums = embedded((*batch, m), FP32)
    plan = plan_with(backend, choice, a, b, out, fusion=Fusion(reduction=op), **options)
    _run(plan, a, b, None, out, executor.Extras(row_sums=sums))
    assert_exact(out, a.double() @ b.double())
    assert_exact(sums, (a.double() ** (2 if op == "sumsq" else 1)).sum(-1))
    assert_guards_intact(out)
    assert_guards_intact(sums)
    return plan


def _run(plan, a, b, bias, out, extras):
    executor.bind(plan, Layout.of(out), out.device)(a, b, bias, 1.0, 1.0, out, extras)
