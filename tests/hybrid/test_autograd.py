"""Derivatives of every order and mode, transforms, autocast and subclasses."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vjp, vmap
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import hybrid
from hybrid.ops.plain.operator import gemm_op
from tests.hybrid.pytorch import (
    OUR_BACKEND,
    TORCH,
    assert_all_exact,
    both_ways,
    doubled,
    expect_ours,
    small,
    through,
    with_gradients,
)
from tests.support import BACKENDS, DEVICE, assert_exact, output_of, runs_triton

pytestmark = runs_triton
BF16, F32 = torch.bfloat16, torch.float32

CASES = [
    ("matmul", [(16,), (16,)], {}),
    ("matmul", [(8, 16), (16,)], {}),
    ("matmul", [(16,), (2, 16, 8)], {}),
    ("matmul", [(2, 8, 16), (16,)], {}),
    ("matmul", [(8, 16), (2, 16, 8)], {}),
    ("matmul", [(2, 1, 8, 16), (2, 16, 8)], {}),
    ("addmm", [(8, 1), (8, 16), (16, 24)], {"alpha": 2, "beta": -0.5}),
    ("addmm", [(24,), (8, 16), (16, 24)], {"beta": 0}),
    ("baddbmm", [(24,), (2, 8, 16), (2, 16, 24)], {"alpha": -1}),
    ("linear", [(2, 8, 16), (24, 16), (24,)], {}),
]
each_case = pytest.mark.parametrize(("name", "shapes", "keywords"), CASES, ids=str)


def check(procedure, name, inputs, keywords, count=None, way="direct"):
    """`procedure(function, *inputs)` gives the same with our function as with torch's."""
    with through(way) as functions, expect_ours(count):
        results = procedure(functools.partial(getattr(functions, name), **keywords), *inputs)
    references = procedure(functools.partial(getattr(TORCH, name), **keywords), *doubled(inputs))
    assert_all_exact(results, references)


@each_case
def test_gradients(name, shapes, keywords):
    check(with_gradients, name, [small(*shape, grad=True) for shape in shapes], keywords, 3)


@pytest.mark.parametrize("wanted", range(3))
def test_only_the_gradients_that_are_needed(wanted):
    inputs = [small(*s, grad=i == wanted) for i, s in enumerate([(8, 16), (24, 16), (24,)])]
    check(with_gradients, "linear", inputs, {}, 1 if wanted == 2 else 2)


def second_gradients(function, *inputs):
    first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(x.sum() for x in first), inputs)


@both_ways
def test_double_backward(way):
    inputs = [small(*shape, dtype=F32, grad=True) for shape in [(2, 8, 16), (24, 16), (24,)]]
    check(second_gradients, "linear", inputs, {}, 9, way)


@pytest.mark.parametrize(
    "shapes", [[(3,), (3,), ()], [(2, 3), (2, 3, 2), (2, 1)], [(2, 1, 1, 3), (2, 3, 2), (2,)]]
)
def test_formulas_against_finite_differences(shapes):
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]

    def function(*tensors):
        return gemm_op(*tensors, 0.7, -1.3, None, None)

    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)


@both_ways
def test_gradients_with_zero_strides(way):
    def gradients_of_sum(function, *inputs):
        return torch.autograd.grad(function(*inputs).sum(), inputs)

    inputs = [small(*shape, dtype=F32, grad=True) for shape in [(2, 64, 256), (32, 256), (32,)]]
    check(gradients_of_sum, "linear", inputs, {}, 3, way)


def test_gradients_of_a_float32_result():
    a, b = small(8, 16, grad=True), small(16, 24, grad=True)
    with through("direct"), expect_ours(3):
        results = with_gradients(functools.partial(hybrid.mm, out_dtype=F32), a, b)
    assert [x.dtype for x in results] == [F32, BF16, BF16]
    assert_all_exact(results, with_gradients(torch.mm, *doubled([a, b])))


def test_backward_makes_no_transposed_copy():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen = []
    x, weight, cotangent = small(2, 8, 16, grad=True), small(24, 16, grad=True), small(2, 8, 24)
    result = hybrid.linear(x, weight, backend=OUR_BACKEND)
    with Operators():
        gradients = torch.autograd.grad(result, (x, weight), cotangent)
    assert [op for op in seen if not op.is_view] == [gemm_op, gemm_op]
    assert all(gradient.is_contiguous() for gradient in gradients)


def test_an_input_changed_before_backward_is_noticed():
    a, b = small(8, 8, grad=True), small(8, 8)
    with through("direct"):
        result = hybrid.mm(a, b)
        hybrid.mm(small(8, 8), small(8, 8), out=b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_the_result_can_be_changed_in_place():
    def procedure(function, *inputs):
        return with_gradients(lambda *x: function(*x).relu_(), *inputs)

    check(procedure, "linear", [small(2, 8, 16, grad=True), small(24, 16, grad=True)], {}, 3)


@both_ways
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_that_record_nothing(way, mode):
    x, weight = small(8, 16), torch.nn.Parameter(small(24, 16))
    with through(way) as functions, mode(), expect_ours(1):
        result = functions.linear(x, weight)
    assert not result.requires_grad
    assert result.is_inference() == (mode is torch.inference_mode)
    assert_exact(result, x.double() @ weight.double().T)


def dual_numbers(function, *inputs):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.flip(-1)) for x in inputs]
        return forward_ad.unpack_dual(function(*duals))


def total(function):
    return lambda *inputs: function(*inputs).square().sum()


TRANSFORMS = {
    "dual numbers": dual_numbers,
    "grad": lambda f, *x: grad(total(f), argnums=(0, 1, 2))(*x),
    "vjp": lambda f, *x: vjp(f, *x)[1](f(*x)),
    "jvp": lambda f, *x: jvp(f, x, tuple(t.flip(-1) for t in x)),
    "jvp of the bias": lambda f, x, w, b: jvp(lambda b: f(x, w, b), (b,), (b,)),
    "jvp of jvp": lambda f, *x: jvp(lambda *y: jvp(f, y, y)[1], x, x),
    "jvp of grad": lambda f, *x: jvp(grad(total(f), argnums=1), x, x),
    "grad of grad": lambda f, *x: [grad(total(grad(total(f))), argnums=1)(*x)],
    "per-sample": lambda f, *x: [vmap(grad(total(f), argnums=1), (0, None, None))(*x)],
    "functionalize": lambda f, *x: [torch.func.functionalize(f)(*x)],
}


@both_ways
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(way, transform):
    inputs = [small(*shape, dtype=F32) for shape in [(3, 4), (8, 4), (8,)]]
    check(TRANSFORMS[transform], "linear", inputs, {}, way=way)


@each_case
@pytest.mark.parametrize("mapped", ["first", "last", "all"])
def test_vmap_is_one_call(name, shapes, keywords, mapped):
    wanted = {"first": [0], "last": [len(shapes) - 1], "all": range(len(shapes))}[mapped]
    dims = tuple(len(shape) if i in wanted else None for i, shape in enumerate(shapes))
    inputs = [small(*s, *([] if d is None else [2])) for s, d in zip(shapes, dims, strict=True)]
    check(lambda f, *x: [vmap(f, dims)(*x)], name, inputs, keywords, 1)


@both_ways
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_autocast(way, dtype):
    inputs = [small(8, 16, grad=True), *(small(*s, dtype=F32, grad=True) for s in [(24, 16), [24]])]
    with through(way) as functions, expect_ours(3):
        results = with_gradients(torch.autocast(DEVICE, dtype)(functions.linear), *inputs)
    assert [x.dtype for x in results] == [dtype, BF16, F32, F32]
    assert_all_exact(results, with_gradients(TORCH.linear, *doubled(inputs)))


def test_what_autocast_leaves_alone():
    a = small(8, 8, dtype=F32)
    with torch.autocast(DEVICE, BF16):
        assert hybrid.mm(a.double(), a.double()).dtype == torch.float64
        assert hybrid.mm(a, a, out=a.clone(), backend=OUR_BACKEND).dtype == F32
        assert gemm_op(a, a, a, 1, 1, None, OUR_BACKEND).dtype == BF16


@both_ways
def test_a_subclass_keeps_its_type(way):
    class Tagged(torch.Tensor):
        pass

    a, b = small(8, 16), small(16, 24)
    with through(way) as functions, expect_ours(1):
        result = functions.matmul(a.as_subclass(Tagged), b)
    assert type(result) is Tagged
    assert_exact(result.as_subclass(torch.Tensor), a.double() @ b.double())


def test_a_subclass_that_intercepts_torchs_function_still_does():
    class Quantised(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, _types, args=(), kwargs=None):
            return function

    assert hybrid.linear(small(8, 8), small(8, 8).as_subclass(Quantised)) is TORCH.linear


def test_a_wrapper_subclass_reaches_our_kernels_under_enable():
    a, b = TwoTensor(small(8, 16), small(8, 16)), small(16, 24)
    with hybrid.override(), expect_ours(2):
        result = hybrid.matmul(a, b, backend=OUR_BACKEND)
    assert_all_exact([result.a, result.b], [a.a.double() @ b.double(), a.b.double() @ b.double()])


FIRST_WORK_OF_A_THREAD = """
    import sys, threading, torch, hybrid

    a = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    cotangent, results = torch.ones_like(a), []
    # With the kernels loaded and memory cached, the launch is a thread's first CUDA call.
    for x, y in (a, a), (a, a.T), (a.T, a):
        hybrid.matmul(x, y, backend=sys.argv[1])
    results += torch.autograd.grad(hybrid.matmul(a, a, backend=sys.argv[1]), a, cotangent)
    call = lambda: results.append(2 * hybrid.matmul(cotangent, cotangent, backend=sys.argv[1]))
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert [bool((x == 128).all()) for x in results] == [True, True]
    assert hybrid.stats().calls[sys.argv[1]] == 7
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_our_launch_as_the_first_cuda_work_of_a_thread(backend):
    output_of(FIRST_WORK_OF_A_THREAD, backend)
