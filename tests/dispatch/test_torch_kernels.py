"""The calls that torch has a kernel for, and how they are made of a launch's arguments."""

from dataclasses import replace

import pytest
import torch

import hybrid
from hybrid.cli.harness import contest, samples
from hybrid.cli.harness.planning import call_of, request_for
from hybrid.dispatch.planning import request, torch_kernels
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import changed
from hybrid.dispatch.problem.validation import normalise
from hybrid.dispatch.runtime import gemm
from hybrid.dispatch.runtime.torch_product import torch_product
from tests.support import DEVICE, HAS_GPU, assert_exact, expect_calls, integers

FP8 = Shape(64, 256, 512, dtype="float8_e4m3fn", layout="nt")
ROWS, BLOCKS = replace(FP8, op="scaled_row"), replace(FP8, op="scaled_block")
INT8, LAYER = replace(FP8, dtype="int8"), Shape(40, 48, 64, layout="nt", bias=True)
GROUPS = Shape(96, 64, 128, 4, layout="nt", op="grouped")
KERNELS = {
    replace(FP8, op="scaled_tensor", bias=True): "scaled",
    replace(FP8, op="scaled_tensor", out_dtype="float32"): "scaled",
    replace(ROWS, bias=True): "scaled",
    replace(ROWS, m=1): "scaled",
    BLOCKS: "scaled",
    INT8: "int8",
    replace(LAYER, op="relu"): "activating",
    replace(LAYER, op="gelu_tanh_residual"): "activating",
    GROUPS: "grouped",
    replace(GROUPS, dtype="float8_e4m3fn", op="grouped_scaled_row"): "grouped",
}
IN_STEPS = [replace(LAYER, op=op) for op in ("gelu", "swiglu", "residual")]
REFUSED = [
    *IN_STEPS,
    replace(LAYER, op="relu", bias=False),
    replace(ROWS, layout="nn"),
    replace(ROWS, n=250),
    replace(ROWS, align_a=4),
    replace(ROWS, out_dtype="float32"),
    replace(ROWS, dtype="int8"),
    replace(BLOCKS, m=62),
    replace(BLOCKS, k=384),
    replace(FP8, op="scaled_1x128"),
    replace(INT8, m=16),
    replace(GROUPS, op="grouped_k"),
    replace(GROUPS, dtype="float16"),
    replace(GROUPS, n=60),
]


def kernel_of(shape, arch="sm_90"):
    return torch_kernels.kernel_for(request_for(shape).problem, ARCHS[arch])


@pytest.mark.parametrize("shape", [*KERNELS, *REFUSED], ids=str)
def test_a_kernel_is_named_only_for_what_it_takes(shape, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    assert kernel_of(shape) == KERNELS.get(shape)


def test_older_gpus_and_libraries_have_fewer_kernels(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert [kernel_of(ROWS, arch) for arch in ("sm_86", "sm_89")] == [None, "scaled"]
    assert [kernel_of(INT8, arch) for arch in ("sm_75", "sm_80")] == [None, "int8"]
    assert kernel_of(GROUPS, "sm_89") is kernel_of(BLOCKS) is None


def runs_here(shape):
    """The CPU has no kernels for these, and its fused GELU is another."""
    needs_gpu = any(word in shape.op for word in ("row", "block", "grouped", "gelu_tanh"))
    return pytest.param(shape, marks=[pytest.mark.gpu] * needs_gpu, id=str(shape))


@pytest.mark.parametrize("shape", [runs_here(x) for x in (*KERNELS, *IN_STEPS)])
def test_torch_computes_the_same_call(shape):
    operands = samples.operands(shape, DEVICE)
    call, tensors, _ = call_of(shape, samples.Arguments(*operands))
    asked = request.Request.of(*tensors, call=call)
    kernel = torch_kernels.kernel_for(asked.problem, asked.arch() or ARCHS["sm_90"])
    if kernel != KERNELS.get(shape):
        pytest.skip("this GPU lacks that kernel")
    result = torch_product(normalise(asked.problem), kernel)(tensors, (), None)
    assert contest.reference_for(shape, operands).judge(result).fault is None


@pytest.fixture
def left_to_torch(monkeypatch):
    """As on a GPU for which torch is the first choice."""
    if not HAS_GPU:
        monkeypatch.setattr(request.Request, "arch", lambda _self: ARCHS["sm_75"])
    with hybrid.options(arch="sm_75"):
        yield
    gemm.forget_plans()


@pytest.mark.usefixtures("left_to_torch")
def test_a_layer_runs_on_torchs_fused_kernel_for_each_count_of_tokens():
    weight, bias = integers((48, 64), torch.float16), integers((48,), torch.float16)
    for tokens in 100, 101, 102:
        x = integers((2, tokens, 64), torch.float16)
        with torch.profiler.profile() as profile, expect_calls("torch"):
            y = hybrid.linear(x, weight, bias, activation="relu")
        assert "aten::_addmm_activation" in {event.name for event in profile.events()}
        assert_exact(y, (x.double() @ weight.double().T + bias).relu())
        assert y._base is None


@pytest.mark.usefixtures("left_to_torch")
def test_the_time_of_torchs_kernel_never_counts_as_ours():
    shape, device = replace(LAYER, op="relu"), torch.device(DEVICE)
    contender = contest.ours("hybrid", shape, device, changed())
    with pytest.raises(contest.LeftToTorchError):
        contender.call(*samples.operands(shape, device))
