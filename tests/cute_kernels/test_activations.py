"""The formulas of both back ends' activations, in float32, against torch's in float64."""

import math
from types import SimpleNamespace

import pytest
import torch

from hybrid.cute_kernels.epilogue import activations
from hybrid.dispatch.problem import ACTIVATIONS, Fusion
from hybrid.dispatch.runtime.gemm import fused_gemm
from tests import fusions, support

FINITE = torch.cat([torch.linspace(-12, 12, 1537), torch.tensor([-1e4, -100, 1e-30, 100, 1e4])])
NOT_FINITE = torch.tensor([math.inf, -math.inf, math.nan])


def by_cute(name, x, monkeypatch):
    """The kernels' own formulas, on torch's exp2 and reciprocal."""
    for primitive in "exp2", "reciprocal", "where", "full_like":
        monkeypatch.setattr(activations, primitive, getattr(torch, primitive))
    monkeypatch.setattr(activations, "fma", lambda x, y, z: (x.double() * y + z).float())
    monkeypatch.setattr(activations, "cute", SimpleNamespace(math=torch))
    return activations.ACTIVATIONS[name](x)


def by_triton(name, x, _):
    one, fusion = torch.ones(1, 1, device=support.DEVICE), Fusion(name, saves_slopes=True)
    results = fused_gemm(one, x.to(support.DEVICE)[None], fusion, backend="triton")
    return [result[0].cpu() for result in results]


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("activate", [by_cute, pytest.param(by_triton, marks=support.runs_triton)])
def test_values_and_slopes(activate, name, monkeypatch):
    x = FINITE.double().requires_grad_()
    expected = fusions.ACTIVATIONS[name](x)
    (expected_slope,) = torch.autograd.grad(expected.sum(), x)
    value, slope = activate(name, FINITE, monkeypatch)
    assert ((value - expected).abs() <= 2**-21 * x.abs()).all()
    assert ((slope - expected_slope).abs() <= 2**-18).all()

    value, _ = activate(name, NOT_FINITE, monkeypatch)
    tail = 0.0 if name == "relu" else math.nan  # as on a GPU, where -Inf * 0 is not special
    torch.testing.assert_close(value, torch.tensor([math.inf, tail, math.nan]), equal_nan=True)
