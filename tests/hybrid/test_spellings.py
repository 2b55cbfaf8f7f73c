"""One product, however it is written: its symmetry, a row's bits, and its tensors' names."""

import warnings

import pytest
import torch
from torch.nn import functional as F

import hybrid
from tests.hybrid.pytorch import (
    assert_all_exact,
    both_ways,
    doubled,
    expect_ours,
    fresh_compiler,  # noqa: F401
    planned,
    small,
    through,
    with_gradients,
)
from tests.support import DEVICE, HAS_GPU, expect_calls, output_of, runs_triton

pytestmark = runs_triton
COMPILER = "inductor" if HAS_GPU else "aot_eager"


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


MATRIX, BATCH = (24, 40), (2, 24, 40)
GRAMS = {
    "x @ x.T": (lambda x: x @ x.T, MATRIX),
    "x.T @ x": (lambda x: x.T @ x, MATRIX),
    "a slice": (lambda x: x[1:, ::2] @ x[1:, ::2].T, MATRIX),
    "mT": (lambda x: x @ x.mT, BATCH),
    "mT first": (lambda x: torch.bmm(x.mT, x), BATCH),
    "heads": (lambda x: x @ x.mT, (2, *BATCH)),
    "a batch of one": (lambda x: x[None] @ x.T, MATRIX),
    "einsum": (lambda x: torch.einsum("ik,jk->ij", x, x), MATRIX),
    "einsum of columns": (lambda x: torch.einsum("bki,bkj->bij", x, x), BATCH),
    "einsum over two": (lambda x: torch.einsum("bki,bkj->ij", x, x), BATCH),
    "linear": (lambda x: F.linear(x, x), MATRIX),
    "tensordot": (lambda x: torch.tensordot(x, x, ([1], [1])), MATRIX),
    "inner": (lambda x: torch.inner(x, x), MATRIX),
    "cov": (torch.cov, MATRIX),
    "out": (lambda x: torch.mm(x, x.T, out=x.new_empty(0)), MATRIX),
    "hybrid.matmul": (lambda x: hybrid.matmul(x, x.mT), BATCH),
    "hybrid.linear": (lambda x: hybrid.linear(x, x), MATRIX),
    "hybrid.addmm": (lambda x: hybrid.addmm(x[0, 0], x, x.T, beta=0, alpha=0.3), MATRIX),
    "vmap": (torch.vmap(lambda x: hybrid.matmul(x, x.T)), BATCH),
}


def assert_planned_as_symmetric(function, x):
    with through("enabled"), planned() as requests:
        result = function(x)
    assert {request.problem.symmetric for request in requests} == {True}
    assert torch.equal(result, result.mT)


@pytest.mark.parametrize("name", GRAMS)
def test_a_matrix_by_its_transpose_is_known_as_symmetric(name):
    function, shape = GRAMS[name]
    assert_planned_as_symmetric(function, randn(*shape, dtype=torch.float32))


@pytest.mark.parametrize("name", ["x @ x.T", "einsum", "hybrid.matmul", "hybrid.linear"])
def test_it_is_in_compiled_code_too(name):
    function, shape = GRAMS[name]
    compiled = torch.compile(function, fullgraph=True, backend=COMPILER)
    assert_planned_as_symmetric(compiled, randn(*shape, dtype=torch.float32))


@pytest.mark.parametrize("name", ["hybrid.matmul", "hybrid.linear"])
def test_our_functions_cast_a_matrix_and_its_transpose_once(name):
    function, shape = GRAMS[name]
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_planned_as_symmetric(function, randn(*shape, dtype=torch.float32))


@pytest.mark.parametrize("stop", ["neither", "a", "b"])
def test_operands_that_share_a_cast_keep_their_own_gradients(stop):
    def gram(multiply, x):
        return multiply(x.detach() if stop == "a" else x, (x.detach() if stop == "b" else x).T)

    x = small(*MATRIX, dtype=torch.float32, grad=True)
    with through("direct"), torch.autocast(DEVICE, torch.bfloat16):
        results = with_gradients(lambda x: gram(hybrid.matmul, x), x)
    assert_all_exact(results, with_gradients(lambda x: gram(torch.mm, x), *doubled([x])))


@pytest.mark.parametrize("shape", [MATRIX, pytest.param((1000, 4096), marks=pytest.mark.gpu)])
def test_copies_that_torchs_autocast_makes_apart_still_give_a_symmetric_result(shape):
    x = randn(*shape, dtype=torch.float32)
    with through("enabled"), torch.autocast(DEVICE, torch.bfloat16), expect_ours(1):
        result = x @ x.T
    assert torch.equal(result, result.T)


@pytest.mark.parametrize(
    "multiply",
    [torch.mm, lambda a, b: torch.ops.hybrid.fused_gemm(a, b, None, None, None, False, None)],
    ids=["mm", "fused_gemm"],
)
def test_a_symmetric_plan_is_not_reused_for_two_matrices(multiply):
    x, y = small(*MATRIX, dtype=torch.float32), small(*MATRIX, dtype=torch.float32)
    with through("enabled"), planned() as requests:
        results = multiply(x, x.T), multiply(x, y.T)
    assert [request.problem.symmetric for request in requests] == [True, False]
    assert_all_exact(results, [x.double() @ z.double().T for z in (x, y)])


# From x of (4, 6, 64), a weight and a bias to the layer's result for each sequence's last token.
LAYERS = {
    "a slice": lambda f, x, w, b: f.linear(x[:, -1:], w, b)[:, 0],
    "transposed": lambda f, x, w, b: f.linear(x.transpose(0, 1), w, b)[-1],
    "four dimensions": lambda f, x, w, b: f.linear(x[None, :, 3:], w, b)[0, :, -1],
    "strided vectors": lambda f, x, w, b: torch.stack(
        [f.linear(row, w, b) for row in x[:, -1].T.contiguous().T]
    ),
    "a strided bias": lambda f, x, w, b: f.linear(x, w, b.repeat_interleave(2)[::2])[:, -1],
    "a bias of one row": lambda f, x, w, b: f.linear(x[:, 3:], w, b[None])[:, -1],
    "out": lambda f, x, w, b: F.linear(x, w, b, out=x.new_empty(0))[:, -1],
}


@both_ways
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_rows_do_not_depend_on_the_layout_of_their_batch(way, mode, name):
    with mode(), hybrid.override(), through(way) as f, hybrid.options(batch_invariant=True):
        x, weight, bias = randn(4, 6, 64), randn(32, 64), randn(32)
        alone = f.linear(x[2, -1:], weight, bias)[0]
        with expect_ours():
            assert torch.equal(LAYERS[name](f, x, weight, bias)[2], alone)


def test_a_rewritten_layer_has_its_gradients():
    def layer(x, weight, bias):
        return F.linear(x[:, -1:], weight, bias)

    inputs = small(4, 6, 16, grad=True), small(8, 16, grad=True), small(8, grad=True)
    with through("enabled"), hybrid.options(batch_invariant=True), expect_ours(3):
        results = with_gradients(layer, *inputs)
    assert_all_exact(results, with_gradients(layer, *doubled(inputs)))


def test_the_rewrites_end_with_their_block():
    x, weight, bias = randn(4, 6, 64)[:, -1:], randn(32, 64), randn(32)
    with through("enabled"):
        before = F.linear(x, weight, bias)
        with hybrid.options(batch_invariant=True):
            inside = F.linear(x, weight, bias)
        assert torch.equal(F.linear(x, weight, bias), before)
        with expect_calls("torch", 0):
            bias @ bias
    assert not torch.equal(inside, before)


def test_a_row_by_a_vector_is_ours_as_many_rows_are():
    rows, vector = randn(8, 512, dtype=torch.float32), randn(512, dtype=torch.float32)
    with through("enabled"), hybrid.options(batch_invariant=True), expect_ours(9):
        assert torch.equal(torch.stack([row @ vector for row in rows]), rows @ vector)


@pytest.mark.parametrize("use_gelu", [False, True])
def test_torchs_fused_activation_is_ours_in_batch_invariant_mode(use_gelu):
    bias, a, b = small(16), small(16, 16), small(16, 16)
    expected = torch._addmm_activation(bias, a, b, use_gelu=use_gelu)
    with through("enabled"), hybrid.options(batch_invariant=True), expect_ours(1):
        torch.testing.assert_close(torch._addmm_activation(bias, a, b, use_gelu=use_gelu), expected)


@pytest.mark.gpu
def test_the_variable_alone_rewrites_a_layer():
    code = """
        import torch, hybrid
        hybrid.enable()
        layer = torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(4, 16, 1024, device="cuda").bfloat16()
        print(torch.equal(layer(x[:, -1:])[:1], layer(x[:1, -1:])))
    """
    assert output_of(code, HYBRID_BATCH_INVARIANT=1) == "True\n"


NAMED = {
    "matmul": (hybrid.matmul, torch.matmul),
    "mm": (hybrid.mm, torch.mm),
    "addmm": (lambda a, b: hybrid.addmm(a[:, :1], a, b), lambda a, b: torch.addmm(a[:, :1], a, b)),
    "fused": (lambda a, b: hybrid.linear(a, b.t(), activation="relu"), lambda a, b: (a @ b).relu()),
}


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
@pytest.mark.parametrize("name", NAMED)
def test_named_tensors_keep_their_names(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls them experimental
        a, b = small(8, 16).refine_names("m", "k"), small(16, 8).refine_names("k", "n")
    ours, torchs = NAMED[name]
    if name == "addmm":
        a = a.rename("m", None)
    with through("direct"):
        result, expected = ours(a, b), torchs(a, b)
    with through("enabled"):
        assert (a @ b).names == ("m", "n")
    assert result.names == expected.names == ("m", "n")
    assert torch.equal(result.rename(None), expected.rename(None))
