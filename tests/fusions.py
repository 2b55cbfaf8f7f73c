"""The one checker of fused plans, and of plans for float32, whatever their back end."""

import torch
from torch.nn import functional

from hybrid.dispatch.planning.op_names import Op
from tests.support import (
    assert_exact,
    assert_guards_intact,
    embedded,
    integers,
    plan_with,
    run_plan,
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
    (Op(activation="relu"), True, False),
    (Op(activation="gelu", saves_derivative=True), True, True),
    (Op(), False, True),
    (Op(activation="silu", gated=True), False, False),
    (Op(activation="gelu_tanh", gated=True, saves_derivative=True), True, False),
]


def expected(fusion, a, b, bias=None, residual=None):
    """The float64 result, and its derivative."""
    product = (a.double() @ b.double() + (0 if bias is None else bias.double())).requires_grad_()
    gate, up = product.chunk(2, -1) if fusion.gated else (product, 1)
    result = ACTIVATIONS[fusion.activation](gate) * up
    (derivative,) = torch.autograd.grad(result.sum(), product)
    return result.detach() + (0 if residual is None else residual.double()), derivative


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
    derivative = embedded((*batch, m, width), out.dtype) if fusion.saves_derivative else None
    plan = plan_with(backend, choice, a, b, out, bias, residual=residual, fusion=fusion, **options)
    run_plan(plan, a, b, out, bias, derivative=derivative, residual=residual)

    magnitude = (a.double() @ b.double()).abs().max() + 3
    for result, reference in zip(
        (out, derivative), expected(fusion, a, b, bias, residual), strict=True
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
    plan = plan_with(backend, choice, a, b, out, fusion=Op(row_sums=op), **options)
    run_plan(plan, a, b, out, row_sums=sums)
    assert_exact(out, a.double() @ b.double())
    assert_exact(sums, (a.double() ** (2 if op == "sumsq" else 1)).sum(-1))
    assert_guards_intact(out)
    assert_guards_intact(sums)
    return plan
