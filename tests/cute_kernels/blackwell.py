"""Checkers of the calls that only Blackwell's CuTe kernel takes. Each returns the plan."""

import contextlib
from unittest import mock

import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.runtime.gemm import forget_plans
from tests import groups, microscaled, support

BACKEND = REGISTRY["sm100"]


def plan_of_call(call, expected, choice=None):
    """Makes a public call on two SMs, so that a CTA takes several tiles. Its result is exact."""
    forced = mock.patch.object(BACKEND, "estimates", return_value=[(0.0, choice)])
    forget_plans()
    with (
        hybrid.options(backend="cute", sm_count=2, compile="wait"),
        forced if choice else contextlib.nullcontext(),
        mock.patch.object(BACKEND, "bind", wraps=BACKEND.bind) as bind,
    ):
        support.assert_exact(call(), expected)
    forget_plans()
    return bind.call_args.args[0]


def reglu(acc, bias):
    gate, up = (acc + bias).chunk(2, -1)
    return (gate.relu() * up).float()


def biased(acc, bias):
    return (acc + bias).float()


def check_fusion(fn, a, b, scale_a, scale_b, offs, product, choice=None):
    bias = support.integers(product.shape[-1:], torch.float32)
    others = {"scale_a": scale_a, "scale_b": scale_b, "offs": offs}
    expected = fn(product, bias.double())
    return plan_of_call(lambda: hybrid.fused_matmul(a, b, fn, bias, **others), expected, choice)


def check_gated_groups(case, offsets=groups.OFFSETS["uneven"]):
    (a, b, offs, scale_a, scale_b), product = groups.inputs(case, offsets)
    return check_fusion(reglu, a, b, scale_a, scale_b, offs, product)


def check_microscaled(choice, case):
    given, expected = microscaled.arguments(case)
    out = support.embedded(expected.shape, case.out_dtype)
    plan = plan_of_call(lambda: hybrid.scaled_mm(*given, out=out), expected, choice)
    support.assert_guards_intact(out)
    return plan


def check_microscaled_fusion(
    name, sizes, gated=False, ragged=None, offsets=(), stack=0, choice=None, **kind
):
    """With a bias. Without offsets, `stack` counts the matrices of both operands."""
    (m, n, k), count = sizes, len(offsets) or stack
    of_a, of_b = ((count,) if count and ragged != mode else () for mode in "mn")
    a, scale_a, left = microscaled.operand(name, *of_a, m, k, **kind)
    b, scale_b, right = microscaled.transposed(*microscaled.operand(name, *of_b, n, k, **kind))
    product = groups.expected(ragged, left, right, offsets)
    if stack:
        return plan_of_call(
            lambda: hybrid.grouped_mm(a, b, None, scale_a=scale_a, scale_b=scale_b), product
        )
    offs = torch.tensor(offsets, dtype=torch.int32, device=a.device) if ragged else None
    return check_fusion(reglu if gated else biased, a, b, scale_a, scale_b, offs, product, choice)
