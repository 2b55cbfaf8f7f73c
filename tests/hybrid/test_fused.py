"""`linear` with an epilogue, `gated_linear` and `matmul_reduce`, against float64."""

import copy
import functools
from contextlib import nullcontext

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import hybrid
from tests.hybrid.fused import (
    BF16,
    CASES,
    F32,
    assert_all_close,
    check,
    gated,
    kernels,
    linear,
    reduction,
    saved_by,
    trained,
)
from tests.hybrid.pytorch import OUR_BACKEND, doubled, expect_ours, small, through
from tests.support import DEVICE, assert_exact, expect_calls, runs_triton

pytestmark = runs_triton
each_case = pytest.mark.parametrize("name", CASES)
SOME = ["gelu and residual", "swiglu", "sumsq"]
# Any mode sends a call through the operators.
ROUTES = {"eager": nullcontext, "operator": lambda: torch.device(DEVICE)}
each_route = pytest.mark.parametrize("route", ROUTES)


def results_of(function, *inputs):
    return function(*inputs)


@each_case
def test_one_kernel_forward_and_two_products_backward(name):
    check(results_of, CASES[name], BF16, count=1, grad=False)
    check(trained, CASES[name], BF16, count=3)


@pytest.mark.parametrize("name", SOME)
def test_float32_through_the_operators(name):
    with ROUTES["operator"]():
        check(trained, CASES[name], F32, count=3)


@each_route
@each_case
def test_torch_as_the_back_end(route, name):
    case = CASES[name]
    inputs = case.inputs(F32)
    with ROUTES[route](), hybrid.options(backend="torch"), expect_calls("torch", 3):
        results = trained(case.ours, *inputs)
    assert_all_close(results, trained(case.reference, *doubled(inputs)), F32)


@each_route
@pytest.mark.parametrize(
    "case",
    [
        linear("gelu", (0, 16), (24, 16), (24,), (0, 24)),
        linear("silu", (8, 0), (24, 0), (24,), (8, 24)),
        gated("silu", (8, 16), (0, 16)),
        reduction("sum", (8, 0), (0, 24)),
        reduction("sumsq", (8, 16), (16, 0)),
        reduction("sum", (8, 16), (0, 16, 24)),
    ],
    ids=str,
)
def test_empty_dimensions(route, case):
    inputs = case.inputs(F32)
    with ROUTES[route](), through("direct"):
        results = trained(case.ours, *inputs)
    assert_all_close(results, trained(case.reference, *doubled(inputs)), F32)


@pytest.mark.parametrize(
    "shapes",
    [[(16,), (16,)], [(16,), (2, 16, 8)], [(2, 8, 16), (16,)], [(1, 8, 16), (2, 2, 16, 8)]],
)
def test_a_reduction_has_the_shape_of_a(shapes):
    check(trained, reduction("sumsq", *shapes), BF16, count=3)


@each_route
@pytest.mark.parametrize("backend", [OUR_BACKEND, "torch"])
def test_a_16_bit_a_with_a_float32_b(route, backend):
    case, a, b = CASES["sumsq"], small(2, 8, 16, grad=True), torch.randn(16, 24, device=DEVICE)
    inputs = a, b.requires_grad_()
    with ROUTES[route](), through("direct", backend):
        product, sums, grad_a, grad_b = results = trained(case.ours, *inputs)
    assert [x.dtype for x in results] == [F32, F32, BF16, F32]
    *references, of_a, of_b = trained(case.reference, *doubled(inputs))
    assert_all_close([product, sums, grad_b], [*references, of_b], F32)
    assert_all_close([grad_a], [of_a], BF16)


@pytest.mark.parametrize(("result", "count"), [(0, 3), (1, 1)])
def test_an_unused_result_costs_no_product(result, count):
    def procedure(function, a, b):
        return torch.autograd.grad(function(a, b)[result].sum(), a)

    check(procedure, CASES["sumsq"], BF16, count)


@each_route
@pytest.mark.parametrize(
    ("name", "wanted", "kernel", "saved"),
    [
        ("gelu and residual", [], "gelu", 0),
        ("gelu and residual", [3], "gelu", 0),
        ("gelu and residual", [2], "gelu slopes", 4),
        ("relu", [1], "relu", 2),
        ("relu and residual", [0], "relu slopes", 2),
        ("residual", [0], "", 1),
    ],
    ids=str,
)
def test_what_is_kept_for_backward(route, name, wanted, kernel, saved):
    case = CASES[name]
    inputs = [x.requires_grad_(i in wanted) for i, x in enumerate(case.inputs(BF16))]
    with ROUTES[route](), through("direct"), kernels() as fusions:
        assert len(saved_by(case.ours, *inputs)) == saved
        assert fusions == [kernel]
        if wanted:
            results = trained(case.ours, *inputs)
            assert_all_close(results, trained(case.reference, *doubled(inputs)), BF16)


@pytest.mark.parametrize("name", [*SOME, "relu", "relu and residual"])
def test_double_backward(name):
    def procedure(function, *inputs):
        loss = sum(x.square().sum() for x in function(*inputs))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    check(procedure, CASES[name], F32)


def dual_numbers(function, *inputs):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        results = function(*(forward_ad.make_dual(x, x.flip(-1)) for x in inputs))
        return [forward_ad.unpack_dual(x).tangent for x in results]


def total(function):
    return lambda *inputs: sum(x.square().sum() for x in function(*inputs))


TRANSFORMS = {
    "dual numbers": dual_numbers,
    "jvp of grad": lambda f, *x: jvp(grad(total(f), argnums=1), x, x),
    "vmap": lambda f, *x: vmap(lambda first: f(first, *x[1:]))(torch.stack([x[0], -x[0]])),
}


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform, name):
    check(TRANSFORMS[transform], CASES[name], F32, grad=False)


@pytest.mark.parametrize("name", SOME)
def test_batched_gradients(name):
    def procedure(function, *inputs):
        result = function(*inputs)[0]
        cotangents = torch.stack([torch.ones_like(result), result.detach().sign()])
        return torch.autograd.grad(result, inputs, cotangents, is_grads_batched=True)

    inputs = CASES[name].inputs(BF16)
    with through("direct"):
        results = procedure(CASES[name].ours, *inputs)
    assert_all_close(results, procedure(CASES[name].reference, *doubled(inputs)), BF16)


def test_checkpointing():
    def procedure(function, *inputs):
        return trained(functools.partial(checkpoint, function, use_reentrant=False), *inputs)

    check(procedure, CASES["swiglu"], BF16, count=4)


@each_route
@pytest.mark.parametrize(
    ("name", "dtypes"),
    [("relu", [BF16]), ("swiglu", [BF16]), ("sum", [BF16, F32]), ("gelu and residual", [F32])],
    ids=str,
)
def test_autocast(route, name, dtypes):
    case = CASES[name]
    inputs = case.inputs(F32)
    with ROUTES[route](), through("direct"), expect_ours(3):
        results = trained(torch.autocast(DEVICE, BF16)(case.ours), *inputs)
    assert [x.dtype for x in results] == dtypes + [F32] * len(inputs)
    assert_all_close(results, trained(case.reference, *doubled(inputs)), BF16)


@each_route
@pytest.mark.parametrize("name", SOME)
def test_options_reach_the_backward_pass(route, name):
    inputs = CASES[name].inputs(BF16)
    with ROUTES[route](), hybrid.options(backend="triton"):
        results = CASES[name].ours(*inputs)
    with hybrid.options(backend="torch"), expect_calls("triton", 2):
        torch.autograd.grad(results, inputs, results)


@pytest.mark.parametrize("name", SOME)
def test_other_dtypes_and_subclasses_take_the_unfused_form(name):
    case = CASES[name]
    inputs = case.inputs(torch.float64)
    references = case.reference(*inputs)
    assert_all_close(case.ours(*inputs), references, F32)
    pairs = case.ours(TwoTensor(inputs[0].detach(), inputs[0].detach()), *inputs[1:])
    assert_all_close([x.b for x in pairs], references, F32)


def test_a_sparse_input_is_left_to_torch():
    x, weight = small(8, 16, dtype=F32), small(24, 16, dtype=F32)
    result = hybrid.linear(x.to_sparse(), weight, activation="relu")
    assert_exact(result, (x.double() @ weight.double().T).relu())


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mistakes():
    x, w, ours = small(8, 16), small(24, 16), functools.partial
    layer, gate = ours(hybrid.linear, activation="gelu"), hybrid.gated_linear
    return [
        (ValueError, "activation must be one of 'relu', ", ours(layer, x, w, activation="tanh")),
        (ValueError, "activation", ours(layer, x, w, activation=["relu"])),
        (ValueError, "activation", ours(gate, x, w, activation=None)),
        (ValueError, "backend", ours(layer, x, w, backend="cublas")),
        (ValueError, "op must be one of 'sum', 'sumsq'", ours(hybrid.matmul_reduce, x, w.T, "max")),
        (ValueError, "op", ours(hybrid.matmul_reduce, x, w.T, None)),
        (TypeError, "residual must be a Tensor", ours(layer, x, w, residual=1.0)),
        (TypeError, "weight must be a Tensor", ours(layer, x, None)),
        (RuntimeError, "weight must have an even", ours(gate, x, w[:23])),
        (RuntimeError, "weight must have 2 dim", ours(layer, x, w[None])),
        (RuntimeError, "weight must have dtype", ours(layer, x, w.half())),
        (RuntimeError, r"x \(8, 15\) must end in 16", ours(layer, x[:, 1:], w)),
        (RuntimeError, r"bias must have shape \(24,\)", ours(gate, x, w, small(12))),
        (RuntimeError, r"bias \(23,\) does not", ours(layer, x, w, small(23))),
        (RuntimeError, "bias must have dtype", ours(layer, x, w, small(24).float())),
        (RuntimeError, "bias must be on", ours(layer, x, w, meta(24))),
        (RuntimeError, r"residual \(2, 8, 24\)", ours(layer, x, w, residual=small(2, 8, 24))),
        (RuntimeError, "residual must have dtype", ours(layer, x, w, residual=small(24).float())),
        (RuntimeError, "residual must be on", ours(layer, x, w, residual=meta(8, 24))),
        (RuntimeError, "b must have a's dtype", ours(hybrid.matmul_reduce, x.float(), w.T, "sum")),
        (RuntimeError, "cannot be multiplied", ours(hybrid.matmul_reduce, x, w, "sum")),
        (
            RuntimeError,
            "out_dtype",
            ours(hybrid.matmul_reduce, x, w.T, "sum", out_dtype=torch.half),
        ),
    ]


@each_route
@pytest.mark.parametrize("backend", [OUR_BACKEND, "torch"])
def test_errors_name_the_argument(route, backend):
    for error, message, call in mistakes():
        with ROUTES[route](), through("direct", backend), expect_ours(0):  # noqa: SIM117
            with pytest.raises(error, match=message):
                call()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"activation": "gelu", "residual": meta(512, 256)}, "gelu, residual"),
        ({"gated": True, "bias": meta(256)}, "gated silu"),
        ({"reduce": "sumsq"}, "sumsq"),
    ],
)
def test_explain(keywords, words):
    plan = hybrid.explain(meta(512, 128), meta(256, 128).T, arch="sm_80", **keywords)
    assert plan.backend == "triton"
    assert str(plan.problem).endswith(words)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activation": "tanh"}, "activation must be"),
        ({"reduce": "max"}, "reduce must be"),
        ({"reduce": "sum", "gated": True}, "reduce cannot"),
        ({"activation": "relu", "out": meta(8, 8)}, "out cannot"),
    ],
)
def test_explain_refuses_what_no_function_does(keywords, message):
    with pytest.raises(ValueError, match=message):
        hybrid.explain(meta(8, 8), meta(8, 8), **keywords)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "outputs", "case"),
    [(hybrid.nn.Linear, 24, linear("gelu")), (hybrid.nn.GatedLinear, 12, gated("gelu"))],
)
def test_layers_share_state_dicts_with_torchs(kind, outputs, case, bias):
    settings = {"bias": bias, "device": DEVICE, "dtype": BF16}
    ours = kind(16, outputs, activation="gelu", **settings)
    source, target = (torch.nn.Linear(16, 24, **settings) for _ in range(2))
    ours.reset_parameters()
    ours.load_state_dict(source.state_dict())
    target.load_state_dict(ours.state_dict())
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    sizes = f"in_features=16, out_features={outputs}"
    assert repr(ours) == f"{kind.__name__}({sizes}, bias={bias}, activation='gelu')"

    x = small(8, 16)
    with through("direct"), expect_ours(1):
        result = copy.deepcopy(ours)(x)
    assert_all_close([result], case.reference(*doubled([x, *source.parameters()])), BF16)
    with pytest.raises(ValueError, match="activation must be one of"):
        kind(16, outputs, activation="tanh")


def test_a_layer_takes_a_residual():
    layer, x = hybrid.nn.Linear(16, 16, device=DEVICE), small(8, 16, dtype=F32)
    assert isinstance(layer, torch.nn.Linear)
    with through("direct"), expect_ours(1):
        result = layer(x, residual=x)
    assert_all_close([result], linear(None).reference(*doubled([x, *layer.parameters(), x])), F32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        linear("gelu", (4096, 1024), (4096, 1024), (4096,), (4096, 4096)),
        gated("silu", (4096, 1024), (8192, 1024)),
    ],
    ids=str,
)
def test_inference_allocates_only_the_output(case):
    inputs = case.inputs(BF16)
    with torch.no_grad(), hybrid.options(split_k=1):
        case.ours(*inputs)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with expect_ours(1):
            case.ours(*inputs)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
