"""`grouped_mm` as PyTorch sees it. The kernels have their own tests."""

import pytest
import torch

import hybrid
from tests.hybrid.eight_bit import (
    BF16,
    ENDS,
    F32,
    GROUPED,
    K_BLOCKS,
    N_BLOCKS,
    K,
    M,
    N,
    grouped_reference,
    made_by,
    offsets,
    operands,
    ours_and_torchs,
    powers,
    restored,
    scaled_grouped_reference,
)
from tests.hybrid.pytorch import assert_all_exact, doubled, small, with_gradients
from tests.support import DEVICE, assert_exact, expect_calls, runs_triton

pytestmark = runs_triton
each_form = pytest.mark.parametrize("form", GROUPED)


def multiplying(form="ragged m", **keywords):
    offs = None if form == "batch" else offsets()
    return lambda a, b: hybrid.grouped_mm(a, b, offs, **keywords)


def layer(dtype=BF16, grad=True):
    return operands(*GROUPED["ragged m"][:2], dtype, grad)


@ours_and_torchs
@each_form
def test_results_and_gradients_in_their_operands_layouts(by, form):
    a, b = operands(*GROUPED[form][:2], BF16, grad=True)
    with made_by(by, 3):
        results = with_gradients(multiplying(form), a, b)
    assert_all_exact(results, with_gradients(grouped_reference, *doubled([a, b])))
    assert results[0].is_contiguous()
    assert [x.stride() for x in results[1:]] == [a.stride(), b.stride()]


@ours_and_torchs
@each_form
def test_scales_of_rows_and_columns(by, form):
    a, b = operands(*GROUPED[form][:2])
    scale_a, scale_b = (powers(*shape) for shape in GROUPED[form][2:])
    with made_by(by):
        result = multiplying(form, scale_a=scale_a, scale_b=scale_b)(a, b)
    assert result.dtype == BF16
    assert_exact(result, scaled_grouped_reference(a, b, scale_a, scale_b))


@pytest.mark.parametrize(
    "shapes", [[(), (3,)], [(M, 1), (3, 1, N)], [(M, K_BLOCKS), (3, K_BLOCKS, N_BLOCKS)]], ids=str
)
def test_the_fallback_takes_the_other_scalings(shapes):
    (a, b), (scale_a, scale_b) = operands(*GROUPED["ragged m"][:2]), (powers(*s) for s in shapes)
    with made_by("torch"):
        result = multiplying(scale_a=scale_a, scale_b=scale_b)(a, b)
    scale_b = scale_b.view(3, 1, 1) if scale_b.ndim == 1 else scale_b
    assert_exact(result, grouped_reference(restored(a, scale_a), restored(b, scale_b)))


@ours_and_torchs
def test_offsets_that_decrease_or_pass_the_end_are_cut(by):
    a, b = layer(grad=False)
    with made_by(by):
        result = hybrid.grouped_mm(a, b, offsets([9, -4, 1000]))
    assert_exact(result, grouped_reference(a.double(), b.double(), [9, 9, M]))


@each_form
def test_scales_have_their_gradients(form):
    a, b = operands(*(tuple(min(n, 40 + n % 5) for n in s) for s in GROUPED[form][:2]))
    lines = (a.shape[:-1], b.mT.shape[:-1])
    shapes = [(3 * rows[0],) for rows in lines] if form == "ragged k" else lines
    scales = [powers(*shape).requires_grad_() for shape in shapes]
    with made_by("torch", 3):
        results = with_gradients(
            lambda s, t: multiplying(form, scale_a=s, scale_b=t)(a, b), *scales
        )
    expected = with_gradients(lambda s, t: scaled_grouped_reference(a, b, s, t), *doubled(scales))
    assert_all_exact(results, expected)


def test_a_frozen_operand_costs_no_product():
    a, b = layer()
    with made_by("ours", 2):
        results = with_gradients(multiplying(), a, b.detach())
    assert_all_exact(results, with_gradients(grouped_reference, *doubled([a, b.detach()])))


def test_double_backward():
    def second_derivatives(multiply, a, b, cotangent):
        first, _ = torch.autograd.grad(multiply(a, b), (a, b), cotangent, create_graph=True)
        return torch.autograd.grad(first, (b, cotangent), a.detach())

    inputs = *layer(), small(M, N, grad=True)
    with made_by("ours", 5):
        results = second_derivatives(multiplying(), *inputs)
    assert_all_exact(results, second_derivatives(grouped_reference, *doubled(inputs)))


@pytest.mark.parametrize("form", ["ragged m", "ragged n", "ragged k"])
def test_gradcheck_in_both_modes(form):
    shapes = ([{M: 6, K: 2, N: 3}.get(n, n) for n in shape] for shape in GROUPED[form][:2])
    inputs, offs = operands(*shapes, torch.float64, grad=True), offsets([2, 2, 5])

    def function(a, b):
        return hybrid.grouped_mm(a, b, offs)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_torch_func():
    a, b = layer(grad=False)
    with made_by("ours", 2):
        result = torch.func.grad(lambda b: multiplying()(a, b).mul(2).sum())(b)
    assert_exact(
        result, torch.func.grad(lambda b: 2 * grouped_reference(a.double(), b).sum())(b.double())
    )


def test_options_hold_for_a_backward_pass_after_their_block():
    (a, b), cotangent = layer(), small(M, N)
    with hybrid.options(backend="triton"):
        result = multiplying()(a, b)
    with hybrid.options(backend="torch"), expect_calls("triton", 2):
        result.backward(cotangent)


@pytest.mark.parametrize(
    "function",
    [multiplying, lambda: lambda a, b: torch.ops.hybrid.grouped_gemm(a, b, offsets(), None)],
    ids=["function", "operator"],
)
def test_autocast(function):
    a, b = layer(F32)
    with made_by("ours", 3), torch.autocast(DEVICE, BF16):
        results = with_gradients(function(), a, b)
    assert [x.dtype for x in results] == [BF16, F32, F32]
    assert_all_exact(results, with_gradients(grouped_reference, *doubled([a, b])))


def test_meta_tensors_give_a_shape_and_a_plan():
    a, b, offs = (x.to("meta") for x in (*operands(*GROUPED["ragged k"][:2], BF16), offsets()))
    assert hybrid.grouped_mm(a, b, offs).shape == (len(ENDS), N, K)
    plan = hybrid.explain(a, b, offs=offs, arch="sm_80")
    assert (plan.backend, plan.problem.ragged) == ("triton", "k")


MISTAKES = {
    "offs must be a Tensor": lambda a, b: hybrid.grouped_mm(a, b, ENDS),
    "offs must be int32": lambda a, b: hybrid.grouped_mm(a, b, offsets().long()),
    "offs is needed": lambda a, b: hybrid.grouped_mm(a, b, None),
    "as many groups": lambda a, b: hybrid.grouped_mm(a, b, offsets([M])),
    "given together": lambda a, b: hybrid.grouped_mm(a, b, offsets(), scale_a=powers(M)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        MISTAKES[message](*layer())


@pytest.mark.gpu
def test_a_cuda_graph_of_a_training_step_follows_its_offsets():
    (a, b), offs, graph = layer(), offsets(), torch.cuda.CUDAGraph()
    with made_by("ours", 3), torch.cuda.graph(graph):
        results = with_gradients(lambda a, b: hybrid.grouped_mm(a, b, offs), a, b)
    offs.copy_(offsets(ends := [0, 33, M]))
    graph.replay()
    expected = with_gradients(lambda a, b: grouped_reference(a, b, ends), *doubled([a, b]))
    assert_all_exact(results, expected)
