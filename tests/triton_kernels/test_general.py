"""The general kernel gives each plan's own bits, and its config does not follow the sizes."""

import itertools

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.planner import make_plan, stand_in
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.plan import Choice
from hybrid.triton_kernels.config import Tiling
from tests import support
from tests.dispatch.problems import problem
from tests.support import (
    DEVICE,
    embedded,
    grouped_request,
    normal,
    plan_of,
    plan_with,
    run_plan,
    scaled_request,
)
from tests.triton_kernels.tensor_cores import truncating_sums

pytestmark = support.runs_triton

TRITON = REGISTRY["triton"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NARROW, SQUARE = Tiling(16, 64, 128, 4, 2), Tiling(64, 64, 64, 4, 2)
OLDER = ["sm_80"] if support.HAS_GPU and support.ARCH.capability > 80 else []


@pytest.fixture(params=[None, *OLDER], autouse=True)
def arch(request):
    with hybrid.options(backend="triton", arch=request.param), truncating_sums():
        yield


def assert_same_bits(plan, a, b, out, addend=None, alpha=1.0, beta=1.0, **tensors):
    """`tensors` are the other slots, and those that the kernel writes are compared too."""
    general, results = stand_in(plan), []
    assert general.config.general
    written = [out, *(tensors[name] for name in ("derivative", "row_sums") if name in tensors)]
    for each in plan, general:
        for tensor in written:
            tensor.fill_(torch.nan)
        run_plan(each, a, b, out, addend, alpha, beta, **tensors)
        results.append([tensor.clone() for tensor in written])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("dtype", "k", "layout", "choice"),
    [
        (FP16, 200, "nt", Choice(NARROW)),
        (BF16, 650, "tn", Choice(NARROW, False, "parallel", 4)),
        (BF16, 320, "nn", Choice(SQUARE, False, "serial", 3)),
        (FP16, 2176, "nt", Choice(NARROW)),  # promoted, with no masked step of its own
        (FP16, 2200, "tt", Choice(NARROW, False, "parallel", 2)),
        (FP32, 330, "nn", Choice(Tiling(16, 64, 64, 4, 2), False, "parallel", 2)),
    ],
    ids=str,
)
def test_cuts_and_runs(dtype, k, layout, choice):
    a, b = normal((16, k), dtype, layout[0]), normal((k, 40), dtype, layout[1])
    out, addend = embedded((16, 40), FP32), normal((40,), FP32)
    assert_same_bits(
        plan_with(TRITON, choice, a, b, out, addend, True), a, b, out, addend, 0.3, 0.7
    )


@pytest.mark.parametrize("form", [None, "rounded"])
@pytest.mark.parametrize("tiling", [NARROW, SQUARE], ids=str)
def test_tf32(tiling, form):
    a, b, out = normal((16, 264), FP32), normal((264, 40), FP32), embedded((16, 40), FP32)
    with support.allowing_tf32():
        plan = plan_with(TRITON, Choice(tiling, False, "parallel", 2), a, b, out, form=form)
    assert_same_bits(plan, a, b, out)


def test_parts():
    a, b, out = normal((16, 200), FP32), normal((200, 40), FP32), embedded((16, 40), FP32)
    choice = Choice(Tiling(16, 64, 32, 4, 3), False, "parallel", 3)
    assert_same_bits(plan_with(TRITON, choice, a, b, out, form="bf16x3"), a, b, out)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_a_fused_epilogue(activation):
    a, b, bias = normal((16, 136), BF16) / 8, normal((136, 48), BF16, "t"), normal((48,), BF16)
    out, residual, derivative = (
        embedded((16, 24), FP32),
        normal((16, 24), FP32),
        embedded((16, 48), FP32),
    )
    fusion = Op(activation=activation, gated=True, saves_derivative=True)
    plan = plan_with(TRITON, Choice(NARROW), a, b, out, bias, fusion=fusion, residual=residual)
    assert_same_bits(plan, a, b, out, bias, residual=residual, derivative=derivative)


@pytest.mark.parametrize(
    ("op", "choice"), [("sum", Choice(NARROW)), ("sumsq", Choice(SQUARE, False, "parallel", 3))]
)
def test_row_sums(op, choice):
    a, b = normal((16, 520), FP16), normal((520, 24), FP16)
    out, sums = embedded((16, 24), FP32), embedded((16,), FP32)
    plan = plan_with(TRITON, choice, a, b, out, fusion=Op(row_sums=op))
    assert_same_bits(plan, a, b, out, row_sums=sums)


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("tiling", [NARROW, SQUARE], ids=str)
def test_fp8(tiling, blocks):
    a, b = (normal((rows, 368), FP32).to(torch.float8_e4m3fn) for rows in (16, 40))
    scale_a, scale_b = normal((16, blocks), FP32), normal((blocks, 40), FP32)
    request = scaled_request(a, b.T, scale_a, scale_b, out_dtype=FP32)
    plan = plan_of(request, TRITON, Choice(tiling, False, "parallel", 2))
    assert_same_bits(plan, a, b.T, embedded((16, 40), FP32), scale_a=scale_a, scale_b=scale_b)


@pytest.mark.parametrize(
    ("b_shape", "out_shape"), [((2, 168, 24), (40, 24)), ((168, 24), (2, 40, 24))]
)
def test_groups(b_shape, out_shape):
    a, b = normal((40, 168), FP16), normal(b_shape, FP16)
    offsets = torch.tensor([13, 150], dtype=torch.int32, device=DEVICE)
    plan = plan_of(grouped_request(a, b, offsets, out_dtype=FP32), TRITON, Choice(SQUARE))
    assert_same_bits(plan, a, b, embedded(out_shape, FP32), offs=offsets)


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_one_config_serves_every_size(name):
    configs = set()
    for sizes in itertools.product((17, 24, 777, 8192), (72, 4099), (104, 4096, 2**18)):
        plan = make_plan(problem(*sizes), ARCHS[name], Options("triton"))
        configs.add(stand_in(plan).config)
    assert len(configs) == 1


def test_a_stand_in_keeps_within_the_workspace():
    plan = make_plan(problem(16, 400_000, 512), ARCHS["sm_80"], Options(split_k=2))
    assert plan.choice.slices == 2
    assert stand_in(plan).workspace.fits
