"""`moe`, against a loop over the experts in float64."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hybrid
from hybrid.layers.routing import route
from hybrid.quant.weights import operators
from tests.hybrid.eight_bit import restored
from tests.hybrid.layers import COMPILER, assert_all_near, leaf
from tests.hybrid.pytorch import (
    assert_all_exact,
    doubled,
    expect_ours,
    fresh_compiler,  # noqa: F401
    planned,
    through,
    with_gradients,
)
from tests.support import DEVICE, HAS_GPU, on_gpu_but, runs_triton
from tests.triton_kernels.steps import launched, names_of

pytestmark = runs_triton
BF16, F32 = torch.bfloat16, torch.float32
EXPERTS, WIDTH, INNER = 4, 24, 16


def gpt_oss(gate, up):
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * (1.702 * gate).sigmoid()


GATES = {"silu": lambda gate, up: functional.silu(gate) * up, "gpt_oss": gpt_oss}


def reference(index, x, gate_up, down, weights, *biases, activation="silu", interleaved=False):
    out = torch.zeros_like(x)
    for expert in range(len(down)):
        first, second = (bias[expert] for bias in biases) if biases else (None, None)
        both = functional.linear(x, gate_up[expert], first)
        halves = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
        y = functional.linear(GATES[activation](*halves), down[expert], second)
        out = out + y * weights.where(index == expert, 0).sum(1, keepdim=True)
    return out


def ours(index, x, gate_up, down, weights, *biases, **keywords):
    named = dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))
    return hybrid.moe(x, gate_up, down, index, weights, **named, **keywords)


def inputs_of(dtype=BF16, tokens=9, has_biases=False, width=WIDTH, inner=INNER):
    """Expert 2 has no token, some tokens meet one expert twice, and some slots are skipped."""
    choices = torch.tensor([0, 0, 1, 1, 3, 3, EXPERTS, -1, 259], device=DEVICE)
    index = choices[torch.randint(len(choices), (tokens, 3))]
    shapes = (tokens, width), (EXPERTS, 2 * inner, width), (EXPERTS, width, inner), index.shape
    shapes += ((EXPERTS, 2 * inner), (EXPERTS, width)) * has_biases
    return index, [leaf(*shape, dtype=dtype) for shape in shapes]


def check(index, leaves, tolerance, function=ours, **keywords):
    results = with_gradients(functools.partial(function, index, **keywords), *leaves)
    exact = with_gradients(functools.partial(reference, index, **keywords), *doubled(leaves))
    assert_all_near(results, exact, tolerance)
    return results


def test_a_swiglu_mixture_is_six_products():
    with launched() as steps, expect_ours(6):
        results = check(*inputs_of(), BF16)
    assert names_of(steps) == ["sort_choices", "sum_rows", "copy_rows", "sum_rows"]
    assert all(x.dtype == BF16 for x in results)
    assert not results[2][2].any()


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_first_product_gathers_its_rows_and_no_copy_is_saved(interleaved):
    (index, leaves), shapes = inputs_of(), []

    def pack(x):
        shapes.append(x.shape if all(x.stride()) else None)
        return x

    saving = torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)
    with through("direct"), planned() as requests, expect_ours(2), saving:
        ours(index, *leaves, interleaved=interleaved)
    assert requests[0].problem.gathered
    assert (len(index), WIDTH) in shapes
    assert (index.numel(), WIDTH) not in shapes


@pytest.mark.gpu
def test_on_hopper_many_rows_are_copied():
    with through("direct"), planned() as requests:
        check(*inputs_of(tokens=800, inner=512), BF16)
    assert requests[0].problem.gathered == (torch.cuda.get_device_capability() != (9, 0))


def test_rows_that_no_kernel_gathers_are_copied_for_one():
    with through("direct"), expect_ours(6):
        check(*inputs_of(width=WIDTH - 1), BF16)


def test_tokens_that_change_before_the_backward_pass_are_noticed():
    index, (x, *others) = inputs_of()
    with through("direct"):
        out = ours(index, tokens := x.clone(), *others)
        tokens.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_flops_are_counted_for_every_row():
    index, leaves = inputs_of()
    with FlopCounterMode(display=False) as counter:
        ours(index, *leaves)
    assert counter.get_total_flops() == 2 * index.numel() * WIDTH * 3 * INNER


@pytest.mark.parametrize("backend", on_gpu_but(["ours", "torch"], 1))
@pytest.mark.parametrize("interleaved", [False, True])
def test_biases_and_the_clamped_gate(backend, interleaved):
    index, leaves = inputs_of(F32, has_biases=True)
    leaves[3].data[index == EXPERTS] = torch.nan  # nothing reads the weight of a skipped expert
    with launched() if backend == "ours" else hybrid.options(backend="torch"):
        check(index, leaves, 1e-5, activation="gpt_oss", interleaved=interleaved)


@pytest.mark.parametrize("scaling", ["tensor", "row", "1x128", "128x128"])
def test_fp8_weights(scaling):
    index, (x, gate_up, down, weights) = inputs_of(width=136, inner=72)
    pairs = [hybrid.quantize(w.detach() / 12, scaling) for w in (gate_up, down)]
    results = with_gradients(lambda x, w: ours(index, x, *pairs, w), x, weights)
    wide = [restored(*pair) for pair in pairs]
    exact = with_gradients(lambda x, w: reference(index, x, *wide, w), *doubled([x, weights]))
    assert_all_near(results, exact, 0.07)  # each of two roundings to e4m3 costs 3 to 4%


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "keywords"),
    [("int4", {}), ("fp8", {}), ("mxfp4", {"activation": "gpt_oss", "interleaved": True})],
    ids=str,
)
def test_quantised_weights(format, keywords):
    index, (x, gate_up, down, *rest) = inputs_of(has_biases=bool(keywords), width=64, inner=32)
    packed = [hybrid.quantize_weight(w.detach() / 8, format) for w in (gate_up, down)]
    with through("direct"), expect_ours(), planned() as requests:
        results = with_gradients(lambda x, *r: ours(index, x, *packed, *r, **keywords), x, *rest)
    assert sum(request.problem.b.format.bits < 16 for request in requests) == 2
    wide = [w.dequantize().double() for w in packed]
    exact = with_gradients(
        lambda x, *r: reference(index, x, *wide, *r, **keywords), *doubled([x, *rest])
    )
    assert_all_near(results, exact, BF16)


@pytest.mark.parametrize("keywords", [{}, {"interleaved": True}], ids=str)
def test_inference_over_quantised_weights_skips_the_dispatcher_and_keeps_the_bits(keywords):
    index, (x, gate_up, down, *rest) = inputs_of(has_biases=bool(keywords), width=64, inner=32)
    packed = [hybrid.quantize_weight(w.detach() / 8, "int4") for w in (gate_up, down)]
    with through("direct"):
        recorded = ours(index, x, *packed, *rest, **keywords)
        with torch.no_grad(), mock.patch.object(operators, "multiply", side_effect=AssertionError):
            assert torch.equal(ours(index, x, *packed, *rest, **keywords), recorded)


@pytest.mark.parametrize(
    ("tokens", "top_k", "count", "dtype"),
    [(1, 1, 1, torch.int64), (1400, 3, 5, torch.int32), (9, 8, 300 if HAS_GPU else 7, torch.int64)],
)
def test_the_kernel_sorts_the_choices_as_torch_does(tokens, top_k, count, dtype):
    index = torch.randint(-2, count + 2, (top_k, tokens), dtype=dtype, device=DEVICE).T
    index[0, 0] = torch.iinfo(dtype).min  # whose low 32 bits may name an expert
    with launched() as steps:
        found = route(index, count)
    with hybrid.options(backend="torch"):
        expected = route(index, count)
    assert names_of(steps) == ["sort_choices"]
    assert [x.tolist() for x in found] == [x.tolist() for x in expected]


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_token_has_an_expert(tokens):
    index, leaves = inputs_of(tokens=tokens, has_biases=True)
    results = with_gradients(functools.partial(ours, index.fill_(EXPERTS)), *leaves)
    assert results[0].shape == (tokens, WIDTH)
    assert not any(x.any() for x in results)


def test_second_derivatives():
    index, leaves = inputs_of(torch.float64, tokens=3, width=2, inner=2)
    assert torch.autograd.gradgradcheck(functools.partial(ours, index), leaves, fast_mode=True)


def test_second_derivatives_through_a_kernel_that_gathers():
    def curvature(function, *leaves):
        grads = torch.autograd.grad(function(index, *leaves).sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in grads), leaves)

    index, leaves = inputs_of(F32, tokens=3)
    with through("direct"):
        assert_all_near(curvature(ours, *leaves), curvature(reference, *doubled(leaves)), 1e-5)


def test_autocast_and_checkpointing():
    function = torch.autocast(DEVICE, BF16)(
        functools.partial(checkpoint, ours, use_reentrant=False)
    )
    # At this width the cotangent varies by token, or a bias's gradient would be one sum, repeated.
    out, *grads = check(*inputs_of(F32, has_biases=True, width=32), 2**-5, function)
    assert [out.dtype, *{grad.dtype for grad in grads}] == [BF16, F32]


@pytest.mark.parametrize(
    "keywords", on_gpu_but([{}, {"activation": "gpt_oss", "interleaved": True}], 0), ids=str
)
def test_one_graph_serves_every_size(keywords):
    def layer(*tensors, **_):
        return ours(*tensors, **keywords)

    function = torch.compile(layer, fullgraph=True, dynamic=True, backend=COMPILER)
    for tokens in 9, 11:
        with torch._dynamo.config.patch(error_on_recompile=tokens > 9):
            check(*inputs_of(F32, tokens, bool(keywords)), 1e-5, function, **keywords)


def test_no_value_is_read_on_the_host():
    index, leaves = inputs_of(has_biases=True)
    with torch._subclasses.FakeTensorMode() as mode:
        out = ours(*(mode.from_tensor(x) for x in (index, *leaves)))
        out.sum().backward()
    assert out.shape == leaves[0].shape


@pytest.mark.gpu
def test_a_large_layer_repeats_its_bits_and_follows_the_router_in_a_cuda_graph():
    index, leaves = inputs_of(tokens=3001, width=1024, inner=384)
    with expect_ours():
        assert_all_exact(check(index, leaves, BF16), check(index, leaves, BF16))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            out = ours(index, *leaves)
        index.copy_(index.flip(0))
        graph.replay()
        assert torch.equal(out, ours(index, *leaves))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "tanh"}, "activation must be one of"),
        ({"x": torch.ones(1, 5, 4)}, "x must have 2 dimensions"),
        ({"down": None}, "down must be a Tensor"),
        ({"down": torch.ones(2, 3, 4)}, r"down must have shape \(2, 4, 4\)"),
        ({"gate_up": torch.ones(2, 4, 6)}, r"gate_up must have shape \(2, 6, 4\)"),
        ({"gate_up": torch.ones(2, 6, 4).half()}, "gate_up must have x's dtype"),
        ({"expert_index": torch.zeros(5, 1)}, "expert_index must be int64"),
        ({"expert_weights": torch.ones(5)}, "expert_weights must have shape"),
        ({"down_bias": torch.ones(4)}, "down_bias must have shape"),
    ],
)
def test_a_mistake_is_named(changes, message):
    given = {"x": torch.ones(5, 4), "gate_up": torch.ones(2, 6, 4), "down": torch.ones(2, 4, 3)}
    given |= {"expert_index": torch.zeros(5, 1).long(), "expert_weights": torch.ones(5, 1)}
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        hybrid.moe(**given | changes)
