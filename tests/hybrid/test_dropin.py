"""The switch, the operators that it reaches, and how far `options` carry under it."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.dispatch.planning import request
from hybrid.dispatch.runtime.gemm import forget_plans
from tests.hybrid.pytorch import (
    assert_all_exact,
    both_ways,
    doubled,
    expect_ours,
    small,
    through,
    with_gradients,
)
from tests.support import (
    ARCH,
    DEVICE,
    HAS_GPU,
    assert_exact,
    expect_calls,
    output_of,
    runs_triton,
)

pytestmark = runs_triton
# A back end that never runs these GEMMs without being asked, and one that may.
UNUSUAL, USUAL = ("torch", "triton") if HAS_GPU else ("triton", "torch")


@pytest.fixture(autouse=True)
def _ends_disabled():
    yield
    hybrid.disable()


def is_reached():
    before = sum(hybrid.stats().calls.values())
    torch.bmm(small(2, 8, 8), small(2, 8, 8))
    reached = sum(hybrid.stats().calls.values()) - before
    assert reached == hybrid.is_enabled()
    return reached


def test_enable_and_disable_are_idempotent():
    for switch in hybrid.disable, hybrid.enable, hybrid.enable, hybrid.disable, hybrid.disable:
        switch()
        assert is_reached() == (switch is hybrid.enable)


@pytest.mark.parametrize("outside", [hybrid.enable, hybrid.disable])
def test_override_nests_and_is_undone_after_an_exception(outside):
    def fail():
        with hybrid.override():
            with hybrid.override():
                hybrid.disable()
                assert not is_reached()
            assert is_reached()
            raise KeyError

    outside()
    with pytest.raises(KeyError):
        fail()
    assert is_reached() == (outside is hybrid.enable)


def test_blocks_may_end_in_any_order():
    first, second = hybrid.override(), hybrid.override()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert is_reached()
    second.__exit__(None, None, None)
    assert not is_reached()


def test_importing_and_enabling_are_silent_and_light():
    printed = output_of(
        """
        import os, sys, warnings, torch
        os.dup2(1, 2)
        warnings.simplefilter("error")
        loaded = set(sys.modules)
        import hybrid
        with hybrid.override(), hybrid.options(sm_count=1):
            pass
        heavy = {"cutlass", "tvm_ffi", "triton", "torch._dynamo"} & (set(sys.modules) - loaded)
        print(sorted(heavy), torch.cuda.is_initialized())
        """
    )
    assert printed == "[] False\n"


MATRIX, BATCH, VECTOR = (16, 16), (2, 16, 16), (16,)
ROUTES = {
    "@": (lambda a, b: a @ b, [MATRIX, MATRIX], 1),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [BATCH, BATCH], 1),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 1), [BATCH, MATRIX], 1),
    "multi_dot": (lambda *x: torch.linalg.multi_dot(x), [MATRIX] * 3, 2),
    "mv": (torch.mv, [MATRIX, VECTOR], 1),
    "mv.out": (lambda a, v: torch.mv(a, v, out=v.new_empty(0)), [MATRIX, VECTOR], 1),
    "addmv": (lambda *x: torch.addmv(*x, alpha=2, beta=3), [VECTOR, MATRIX, VECTOR], 1),
    "addmv_": (torch.Tensor.addmv_, [VECTOR, MATRIX, VECTOR], 1),
    "addmv.out": (lambda *x: torch.addmv(*x, out=x[0].clone()), [VECTOR, MATRIX, VECTOR], 1),
    "addmm_": (lambda c, a, b: c.addmm_(a, b, beta=2), [MATRIX] * 3, 1),
    "addmm.out": (lambda *x: torch.addmm(*x, out=x[1].clone()), [VECTOR, MATRIX, MATRIX], 1),
    "baddbmm_": (torch.Tensor.baddbmm_, [BATCH] * 3, 1),
    "baddbmm.out": (lambda *x: torch.baddbmm(*x, out=x[1].clone()), [VECTOR, BATCH, BATCH], 1),
    "matmul.out": (lambda a, b: torch.matmul(a, b, out=a.clone()), [BATCH, MATRIX], 1),
    "addbmm": (torch.addbmm, [MATRIX, BATCH, BATCH], 2),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_reaches_our_kernels(route):
    function, shapes, count = ROUTES[route]
    inputs = [small(*shape) for shape in shapes]
    expected = function(*doubled(inputs))
    with through("enabled"), expect_ours(count):
        assert_exact(function(*inputs), expected)


def test_an_update_in_place_does_not_broadcast():
    with through("enabled"), pytest.raises(RuntimeError):
        small(16).addmm_(small(16, 16), small(16, 16))


def test_torchs_fused_activation_stays_with_torch_and_is_counted():
    bias, a, b = small(16), small(16, 16), small(16, 16)
    expected = torch._addmm_activation(bias, a, b, use_gelu=True)
    with through("enabled"), expect_calls("torch"):
        assert torch.equal(torch._addmm_activation(bias, a, b, use_gelu=True), expected)


def test_a_module_and_its_backward_pass():
    layer, x = torch.nn.Linear(16, 24, device=DEVICE), small(2, 8, 16, dtype=torch.float32)
    layer.weight.data, layer.bias.data = small(24, 16).float(), small(24).float()
    inputs = x.requires_grad_(), *layer.parameters()
    with through("enabled"), expect_ours(3):
        results = with_gradients(lambda x, *_: layer(x), *inputs)
    assert_all_exact(results, with_gradients(torch.nn.functional.linear, *doubled(inputs)))


@pytest.mark.parametrize("grad", [False, True])
def test_a_call_left_to_torch_is_not_taken_back_or_counted_twice(grad):
    a, b = small(2, 8, 16, grad=grad), small(2, 16, 8, grad=grad)
    with through("enabled"), expect_calls("torch", 3 if grad else 1):
        result = hybrid.matmul(a, b, backend="torch")
        if grad:
            result.sum().backward()


def test_a_block_that_chose_torch_keeps_the_backward_pass_of_our_function():
    a = small(16, 16, grad=True)
    with through("enabled"), expect_calls("torch", 3):
        with hybrid.options(backend="torch"):
            result = hybrid.linear(a[None], a, a[0]).relu_()
        result.sum().backward()


@pytest.mark.gpu
@pytest.mark.skipif(HAS_GPU and ARCH.capability < 80, reason="cannot run code for an A100")
def test_only_faster_leaves_an_untuned_a100_to_torch():
    a = small(256, 256)
    with hybrid.options(arch="sm_80"), hybrid.override(only_faster=True):
        with expect_calls("torch"):
            assert_exact(a @ a, a.cpu().double().mm(a.cpu().double()).cuda())
        with hybrid.override(), expect_calls("triton"):
            a @ a
        with expect_calls("triton"):
            hybrid.matmul(a, a)


def test_only_faster_reaches_the_planner_and_is_restored(monkeypatch):
    seen, plan = [], request.Request.plan
    monkeypatch.setattr(request.Request, "plan", lambda r: seen.append(r.only_faster) or plan(r))
    forget_plans()
    with hybrid.override(only_faster=True):
        small(8, 16) @ small(16, 8)
        with hybrid.override():
            small(8, 16) @ small(16, 8)
        small(16, 16) @ small(16, 8)
    assert seen == [True, False, True]


@pytest.mark.gpu
def test_sms_are_left_free():
    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device=DEVICE)
    assert hybrid.explain(a, a, sm_count=20).arch.sm_count == 20
    torch._C._set_sm_carveout_experimental(16)
    try:
        assert hybrid.explain(a, a).arch.sm_count == ARCH.sm_count - 16
    finally:
        torch._C._set_sm_carveout_experimental(None)


class Opaque(torch.autograd.Function):
    """As a user's own function, whose backward pass makes new calls."""

    @staticmethod
    def forward(ctx, function, a, b):
        ctx.function, ctx.operands = function, (a, b)
        return function(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.operands
        return None, ctx.function(grad, b.T), ctx.function(a.T, grad)


FORWARDS = {
    "plain": (lambda f, a, b: f.mm(a, b), 2),
    "folded": (lambda f, a, b: f.linear(a[None], b, b[0]).relu_()[0], 2),
    "custom function": (lambda f, a, b: Opaque.apply(f.mm, a, b), 2),
    "reentrant checkpoint": (lambda f, a, b: checkpoint(f.mm, a, b, use_reentrant=True), 3),
}


@both_ways
@pytest.mark.parametrize("forward", FORWARDS)
def test_options_hold_for_a_backward_pass_after_their_block(way, forward):
    function, count = FORWARDS[forward]
    a, b, cotangent = small(16, 16, grad=True), small(16, 16, grad=True), small(16, 16)
    with through(way, backend=None) as functions:
        with hybrid.options(backend=UNUSUAL):
            inside = function(functions, a, b)
        outside = function(functions, a, b)
        with hybrid.options(backend=USUAL), expect_calls(UNUSUAL, count):
            inside.backward(cotangent)
        before = hybrid.stats().calls[UNUSUAL]
        outside.backward(cotangent)
        assert hybrid.stats().calls[UNUSUAL] == before


@both_ways
def test_options_hold_for_a_double_backward_on_another_thread(way):
    a, b, cotangent = small(16, 16, grad=True), small(16, 16, grad=True), small(16, 16, grad=True)
    with through(way, backend=None) as functions, ThreadPoolExecutor(1) as pool:
        with hybrid.options(backend=UNUSUAL):
            result = functions.mm(a, b)
        (first,) = torch.autograd.grad(result, a, cotangent, create_graph=True)
        with expect_calls(UNUSUAL, 2):
            pool.submit(first.backward, small(16, 16)).result()


def test_enabling_inside_a_block():
    a = small(16, 16, grad=True)
    with hybrid.options(backend=UNUSUAL):
        hybrid.enable()
        result = a @ a
    with expect_calls(UNUSUAL, 2):
        result.backward(small(16, 16))


def test_recomputation_on_autograds_thread_has_the_options_of_backward():
    a = small(16, 16, grad=True)
    with hybrid.override(), hybrid.options(backend=UNUSUAL), expect_calls(UNUSUAL, 4):
        result = checkpoint(lambda x: (x @ x).sin(), a, use_reentrant=False)
        # Like autograd's thread for a GPU, an empty context has none of Python's state.
        contextvars.Context().run(result.backward, small(16, 16))


def test_a_block_inside_a_backward_pass_comes_first():
    def multiply(a, b):
        with hybrid.options(backend="triton"):
            return hybrid.mm(a, b)

    def forward_by_torch(a, b):
        return multiply(a, b) if torch._C._current_autograd_node() else hybrid.mm(a, b)

    with hybrid.options(backend="torch"):
        result = Opaque.apply(forward_by_torch, small(16, 16, grad=True), small(16, 16, grad=True))
    with expect_calls("triton", 2):
        result.backward(small(16, 16))


def test_options_stay_in_their_thread_while_enable_does_not():
    a = small(16, 16, grad=True)
    thread = threading.Thread(target=lambda: (a @ a).backward(small(16, 16)))
    usual = expect_ours(3) if HAS_GPU else expect_calls("torch", 3)
    with hybrid.override(), hybrid.options(backend=UNUSUAL), usual:
        thread.start()
        thread.join()
