"""Our functions as torch's tools see them: the FLOP counter, the profiler and the compiler."""

import sys
from importlib import import_module

import pytest
import torch
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import hybrid
from hybrid.ops import flops
from tests.hybrid.eight_bit import lossless, offsets, operands, powers
from tests.hybrid.pytorch import (
    assert_all_exact,
    fresh_compiler,  # noqa: F401
    small,
    through,
    with_gradients,
)
from tests.support import DEVICE, HAS_GPU, runs_triton

pytestmark = runs_triton
COMPILER = "inductor" if HAS_GPU else "aot_eager"
M, N, K = 48, 16, 32


def layer(grad=False):
    return small(2, M // 2, K, grad=grad), small(N, K, grad=grad), small(N, grad=grad)


def scaled():
    return *operands((M, K), (K, N)), powers(M, 1), powers(1, N)


# Each is M x N x K, and is named as its operator is.
CALLS = {
    "gemm": lambda: hybrid.linear(*layer()),
    "fused_gemm": lambda: hybrid.gated_linear(*layer()),
    "gemm_reduce": lambda: hybrid.matmul_reduce(small(M, K), small(K, N), "sum"),
    "scaled_gemm": lambda: hybrid.scaled_mm(*scaled(), out=small(M, N)),
    "grouped_gemm": lambda: hybrid.grouped_mm(small(M, K), small(3, K, N), offsets()),
    "scaled_grouped_gemm": lambda: hybrid.grouped_mm(
        *operands((M, K), (3, K, N)), offsets(), scale_a=powers(M), scale_b=powers(3, N)
    ),
}


def counted(function, *arguments):
    with through("direct"), FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", CALLS)
def test_flops_are_counted(name):
    assert counted(CALLS[name]) == 2 * M * N * K


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (hybrid.linear, F.linear),
        (lambda *x: hybrid.linear(*x, activation="gelu"), lambda *x: F.gelu(F.linear(*x))),
        (
            lambda x, w, b: hybrid.matmul(x, x.mT) + w.sum() + b.sum(),
            lambda x, w, b: x @ x.mT + w.sum() + b.sum(),
        ),
    ],
    ids=["linear", "fused", "batched"],
)
def test_a_training_step_has_torchs_count(ours, torchs):
    inputs = layer(grad=True)
    assert counted(with_gradients, ours, *inputs) == counted(with_gradients, torchs, *inputs) > 0


@pytest.mark.parametrize(
    ("name", "shapes", "products"),
    [
        ("grouped_gemm", [(3, M, K), (K, N)], 1),
        ("grouped_gemm", [(M, K), (K, N)], 1),
        ("grouped_gemm", [(3, M, K), (3, K, N)], 3),
        ("layer_gradients", [(M, K), (M, N)], 1),
    ],
)
def test_the_other_formulas(name, shapes, products):
    assert flops.FORMULAS[name](*shapes) == products * 2 * M * N * K


@pytest.mark.parametrize("comes_first", [False, True])
def test_the_counter_may_be_imported_before_or_after(monkeypatch, comes_first):
    finders = [finder for finder in sys.meta_path if not isinstance(finder, flops._AfterImport)]
    monkeypatch.setattr(sys, "meta_path", finders)
    monkeypatch.delitem(sys.modules, flops.COUNTER)
    monkeypatch.delattr(torch.utils, "flop_counter")
    if comes_first:
        assert torch.ops.hybrid.gemm not in import_module(flops.COUNTER).flop_registry
    flops.register()
    assert torch.ops.hybrid.gemm in import_module(flops.COUNTER).flop_registry


@pytest.mark.parametrize("name", CALLS)
def test_the_profiler_shows_a_call_once_with_its_shapes(name):
    with through("direct"), profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        CALLS[name]()
    (event,) = (event for event in trace.events() if event.name.startswith("hybrid::"))
    assert event.name == f"hybrid::{name}"
    assert event.input_shapes[0][-1] == K


def quantised_layer(of_x, of_weight):
    def function(x, weight):
        (x, x_scale), (weight, scale) = hybrid.quantize(x, of_x), hybrid.quantize(weight, of_weight)
        return hybrid.scaled_mm(x, weight.T, x_scale, scale.T if scale.ndim else scale)

    return function


def quantised(scaling):
    def function(x, weight):
        values, scale = hybrid.quantize(x.detach(), scaling)
        return values.float().sum(0) + scale.sum() + x.sum() + weight[0]

    return function


SELECTIONS = {
    "tensor": quantised_layer("tensor", "tensor"),
    "row": quantised_layer("row", "row"),
    "1x128": quantised_layer("1x128", "128x128"),
    "column": quantised("column"),
    "128x128": quantised("128x128"),
    "a batch": lambda x, weight: hybrid.bmm(hybrid.linear(x[:, None], weight), x[:, :N, None]),
    "a residual": lambda x, weight: hybrid.linear(x, weight, residual=x[:, :N]),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_rows_that_depend_on_data_compile_to_one_graph(name):
    def function(x, weight, mask):
        return SELECTIONS[name](x[mask], weight)

    x, weight = small(200, K, grad=True), small(N, K, grad=True)
    compiled = torch.compile(function, fullgraph=True, backend=COMPILER)
    for rows in 130, 1, 0:
        inputs = x, weight, torch.arange(200, device=DEVICE) < rows
        torch.testing.assert_close(*(with_gradients(f, *inputs) for f in (compiled, function)))


UNCAST = {
    "scaled_mm": quantised_layer("row", "row"),
    "out_dtype": lambda x, weight: hybrid.matmul(x, weight.T, out_dtype=torch.float32),
    "matmul_reduce": lambda x, w: hybrid.matmul_reduce(x, w.T, "sum", out_dtype=torch.float32)[0],
}


@pytest.mark.parametrize("name", UNCAST)
def test_a_compiled_backward_pass_is_not_cast_where_its_forward_pass_was_not(name):
    def gradients(function):
        with torch.autocast(DEVICE, torch.float16):
            result = function(x, weight)
        return torch.autograd.grad(result, (x, weight), torch.full_like(result, 2**17))

    x, weight = (lossless(*shape).detach().requires_grad_() for shape in ((M, K), (N, K)))
    with through("direct"):
        expected = gradients(UNCAST[name])
        results = gradients(torch.compile(UNCAST[name], fullgraph=True, backend=COMPILER))
    assert all(result.isfinite().all() for result in results)
    assert_all_exact(results, expected)
