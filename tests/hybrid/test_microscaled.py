"""MXFP8, MXFP4 and NVFP4 through the public functions and through torch's operators."""

import math

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType
from torch.testing._internal import common_quantized
from torch.utils.flop_counter import FlopCounterMode

import hybrid
from hybrid.quant.microscaled import encode_e2m1
from tests import microscaled
from tests.hybrid.test_dropin_scaled import _kernels_to_override  # noqa: F401 (a fixture)
from tests.microscaled import CASES, E2M1, E4M3, FORMATS, FP4, Case, operand, transposed
from tests.quantised import name_of
from tests.support import DEVICE, assert_exact, expect_calls, runs_triton, scaled_request

pytestmark = runs_triton
NAMES = "mxfp8", "mxfp4", "nvfp4"
SMALL = 20, 24, 96


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_products_are_exact(case, backend):
    microscaled.check(case, backend)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_split_starts_at_its_own_scales(mode):
    microscaled.check(Case("nvfp4", (9, 24, 400), True), "triton", split_k=3, split_k_mode=mode)


def test_long_float32_sums_are_promoted():
    case = Case("mxfp4", (3, 16, 2400))
    a, b, scale_a, scale_b = microscaled.arguments(case)[0]
    plan = hybrid.explain(
        a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.float32, backend="triton"
    )
    assert plan.config.promote_every
    microscaled.check(case, "triton", split_k=1)


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_and_every_scale_is_decoded(name):
    dtype, scale_dtype, block = FORMATS[name]
    every, one = torch.arange(256).to(DEVICE, torch.uint8), torch.ones(()).to(scale_dtype)
    unit = 0x02 if dtype == FP4 else torch.ones(()).to(dtype).view(torch.uint8).item()
    b = torch.tensor([[unit, unit * 16 % 256][: 1 + (dtype == FP4)]]).to(every).view(dtype)
    scale_b = one.to(DEVICE).expand(1, b.shape[1])
    tables = [
        (every, one.view(torch.uint8).expand(256)),
        (torch.full_like(every, unit * 17 if dtype == FP4 else unit), every),
    ]
    for codes, scales in tables:
        a, scale_a = codes[:, None].view(dtype), scales.to(DEVICE)[:, None].view(scale_dtype)
        out = hybrid.scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32, backend="triton")
        assert_exact(out, microscaled.restored(a, scale_a, block))


def test_groups_and_a_gate_compose():
    a, scale_a, left = operand("nvfp4", 40, 80, two_levels=True)
    b, scale_b, right = transposed(*operand("nvfp4", 3, 48, 80, two_levels=True))
    offs = torch.tensor([7, 7, 40], dtype=torch.int32, device=DEVICE)
    expected = torch.cat([left[:7] @ right[0], left[7:] @ right[2]])
    scales = {"scale_a": scale_a, "scale_b": scale_b}

    def gated(product):
        gate, up = product.chunk(2, -1)
        return gate.relu() + up

    for backend in "triton", "torch":
        assert_exact(hybrid.grouped_mm(a, b, offs, **scales, backend=backend), expected)
        fused = hybrid.fused_matmul(a, b, gated, offs=offs, **scales, backend=backend)
        assert_exact(fused, gated(expected))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b, s, t: (a, b, s[:, :2], t), RuntimeError, r"scale_a of mxfp4 .*\(20, 3\)"),
        (lambda a, b, s, t: (a, b, s.flatten(), t), RuntimeError, "both be swizzled"),
        (lambda a, b, s, t: (a, b, s, t.view(E4M3)), RuntimeError, "not mxfp4 and nvfp4"),
        (lambda a, b, s, t: (a, b, s, t.float()), RuntimeError, "b and scale_b are"),
        (lambda a, b, s, t: (a, b, s.float(), t.float()), RuntimeError, "scales of FP4"),
        (lambda a, b, s, t: (a, b, (s, s.float()), t), TypeError, "each be a pair"),
        (lambda a, b, s, t: (a, b, (s, s), (t, t)), RuntimeError, "tensor_scale_a must be"),
    ],
)
def test_errors_name_their_cause(change, error, message):
    with pytest.raises(error, match=message):
        hybrid.scaled_mm(*change(*microscaled.arguments(Case("mxfp4", SMALL))[0]))


@pytest.mark.parametrize(
    ("name", "two_levels"), [("mxfp8", False), ("mxfp4", False), ("nvfp4", False), ("nvfp4", True)]
)
def test_torchs_operators_reach_the_kernel(name, two_levels):
    (a, b, *scales), expected = microscaled.arguments(Case(name, (32, 48, 96), True, two_levels))
    recipe = ScalingType.BlockWise1x16 if name == "nvfp4" else ScalingType.BlockWise1x32
    swizzle = SwizzleType.SWIZZLE_32_4_4
    if two_levels:
        scales = [list(pair) for pair in scales]
        recipe, swizzle = [recipe, ScalingType.TensorWise], [swizzle, SwizzleType.NO_SWIZZLE]
    with hybrid.override(), hybrid.options(backend="triton"):
        with expect_calls("triton"):
            out = functional.scaled_mm(a, b, scales[0], recipe, scales[1], recipe, swizzle, swizzle)
        assert_exact(out, expected)
        if not two_levels:  # the first operator takes scales of any shape as swizzled
            with expect_calls("triton"):
                scales = [scale.view(128, -1) for scale in scales]
                assert_exact(torch._scaled_mm(a, b, *scales, out_dtype=torch.float32), expected)


def test_only_faster_takes_what_torch_cannot_run():
    given = [x.to("meta") for x in microscaled.arguments(Case("mxfp4", SMALL), "cpu")[0]]
    with hybrid.options(arch="sm_90"):
        assert scaled_request(*given, only_faster=True).plan().backend == "triton"


def test_e2m1_rounds_to_nearest_even():
    middles = (E2M1[:7] + E2M1[1:8]).float() / 2
    assert encode_e2m1(E2M1.float()).tolist() == list(range(16))
    assert encode_e2m1(middles).tolist() == [0, 2, 2, 4, 4, 6, 6]
    assert encode_e2m1(middles - 2**-20).tolist() == list(range(7))
    assert encode_e2m1(-middles - 2**-20).tolist() == list(range(9, 16))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_quantising_agrees_with_torchs_reference(name):
    x = (torch.randn(24, 128) * 2.0 ** torch.randint(-20, 20, (24, 1))).bfloat16()
    values, scale = hybrid.quantize(x, name)
    theirs, their_values = common_quantized.to_mxfp(x, 32, name)
    assert torch.equal(scale.view(torch.uint8), theirs.view(torch.uint8))
    assert torch.equal(microscaled.decoded(values), microscaled.decoded(their_values))


@pytest.mark.parametrize(("name", "error"), [("mxfp8", 0.03), ("mxfp4", 0.13), ("nvfp4", 0.11)])
def test_quantising_restores_each_matrix(name, error):
    x = torch.randn(3, 50, 70, device=DEVICE).mT.mT * torch.tensor([[[1e-20]], [[1]], [[1e20]]]).to(
        DEVICE
    )
    wide = microscaled.restored(*hybrid.quantize(x, name), FORMATS[name][2])
    assert ((wide - x).norm(dim=(1, 2)) < error * x.double().norm(dim=(1, 2))).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [0.0, math.inf, math.nan])
def test_zeros_stay_and_what_is_not_finite_shows(name, value):
    x = torch.zeros(2, 64, device=DEVICE)
    x[0, 3] = value
    wide = microscaled.restored(*hybrid.quantize(x, name), FORMATS[name][2])
    assert wide[0, 3].isnan() if value else not wide.any()


@pytest.mark.parametrize(("name", "compiled"), [*((x, False) for x in NAMES), ("nvfp4", True)])
def test_gradients_go_straight_through(name, compiled):
    def layer(x, weight, bias):
        (a, scale_a), (b, scale_b) = (hybrid.quantize(t, name) for t in (x, weight))
        return hybrid.scaled_mm(a, b.T, scale_a, scale_b.T, bias=bias, out_dtype=torch.float32)

    leaves = [
        torch.randn(*s, device=DEVICE, requires_grad=True) for s in ((8, 96), (24, 96), (24,))
    ]
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    out, grad = run(*leaves), torch.randn(8, 24, device=DEVICE)
    x, weight = (
        microscaled.restored(*hybrid.quantize(t.detach(), name), FORMATS[name][2]).float()
        for t in leaves[:2]
    )
    torch.testing.assert_close(out, x @ weight.T + leaves[2], rtol=1e-4, atol=1e-4)
    expected = grad @ weight, grad.T @ x, grad.sum(0)
    torch.testing.assert_close(torch.autograd.grad(out, leaves, grad), expected)


def test_flops_count_values_and_not_bytes():
    given, _ = microscaled.arguments(Case("mxfp4", SMALL))
    with FlopCounterMode(display=False) as counter:
        hybrid.scaled_mm(*given)
    assert counter.get_total_flops() == 2 * math.prod(SMALL)
