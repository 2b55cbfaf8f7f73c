"""`fused_matmul` on our kernels, against the same function in float64."""

import functools
import io
import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import hybrid
from tests import groups
from tests.epilogues import (
    FP16,
    FP32,
    assert_close,
    block,
    check,
    check_scaled_gate,
    near_ties,
    normal,
    operands,
    random_epilogue,
    swiglu,
)
from tests.hybrid.pytorch import OUR_BACKEND, expect_ours, fresh_compiler, through  # noqa: F401
from tests.quantised import SCALINGS
from tests.support import BACKENDS, DEVICE, HAS_GPU, expect_calls, integers, runs_triton

pytestmark = runs_triton
BF16 = torch.bfloat16
M, N, K = 40, 48, 32


@pytest.fixture(autouse=True)
def our_kernels():
    with through("direct"):
        yield


def block_inputs(m=M, dtype=FP16, batch=()):
    shapes = (N,), (m, 1), (*batch, m, N)
    return *operands(m, N, K, dtype, batch), *(normal(*shape, dtype=dtype) for shape in shapes)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_a_block_is_one_gemm_and_its_gradients_are_two(dtype, batch):
    with expect_ours(3):
        y, squares = check(block, *block_inputs(M, dtype, batch))
    assert (y.dtype, squares.dtype) == (dtype, FP32)


@pytest.mark.parametrize("seed", range(200 if HAS_GPU else 40))
@pytest.mark.parametrize("backend", BACKENDS)
def test_random_epilogues(backend, seed):
    m, n, k = (333, 528, 136) if HAS_GPU else (M, N, K)
    fn, args = random_epilogue(seed, m, n)
    a, b = min((operands(m, n, k) for _ in range(3)), key=lambda pair: near_ties(fn, *pair, *args))
    with hybrid.options(backend=backend), expect_calls(backend, 3):
        check(fn, a, b, *args)


@pytest.mark.parametrize("seed", range(10))
def test_random_epilogues_as_plain_torch(seed):
    fn, args = random_epilogue(seed, M, N)
    with hybrid.options(backend="torch"), expect_calls("torch", 3):
        check(fn, *operands(M, N, K, FP32), *args)


@pytest.mark.parametrize("op", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("dims", [-1, 1, (0, 2), (1, 2), ()], ids=str)
@pytest.mark.parametrize("is_gated", [False, True], ids=["whole", "gated"])
def test_reductions(op, dims, is_gated):
    def fn(acc, matrix):
        x = swiglu(acc + matrix) if is_gated else acc + matrix
        return getattr(x, op)(dims), getattr(x, op)(dims, keepdim=True)

    check(fn, *operands(19, 38, 16, FP32, (2,)), normal(2, 19, 38))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_maximum_shows_a_nan_and_ignores_what_lies_past_the_edge(backend):
    (a, b), bias = operands(19, 40, 16), torch.full((19, 40), -100.0, device=DEVICE)
    bias[3, 5] = torch.nan
    maxima = hybrid.fused_matmul(
        a, b, lambda acc, x: ((acc + x).amax(0), (acc + x).amax(1)), bias, backend=backend
    )
    for dim, found in enumerate(maxima):
        torch.testing.assert_close(found, (a.float() @ b.float() + bias).amax(dim), equal_nan=True)


def test_a_result_has_the_dtype_of_its_cast():
    def fn(acc, mask):
        x = acc.masked_fill(mask, 7)
        return x, x.float(), x.bfloat16(), x > 0, x.half() * 3

    results = check(fn, *operands(M, N, K), normal(M, N) > 0, grad=False)
    assert [x.dtype for x in results] == [FP16, FP32, BF16, torch.bool, FP16]


def test_a_gate_beside_results_as_wide_as_the_product():
    def fn(acc, bias, scale):
        x = acc + bias
        return swiglu(x) * scale, x.tanh(), x.sum(-1), x.sum(0)

    check(fn, *operands(M, N, K, FP32), normal(N), normal(N // 2))


@pytest.mark.parametrize(
    ("a", "b"), [((K,), (K, N)), ((M, K), (2, K, N)), ((0, K), (K, N)), ((M, 0), (0, N))], ids=str
)
def test_vectors_batches_and_empty_products(a, b):
    def fn(acc, bias):
        return (acc + bias).tanh(), (acc + bias).sum(-1)

    check(fn, integers(a, FP32) / 8, integers(b, FP32).detach(), normal(N))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_fp8_with_a_gate(backend, scaling):
    with hybrid.options(backend=backend), expect_calls(backend):
        check_scaled_gate(M, scaling)


def test_gradients_reach_what_was_quantised():
    x, w = (t.sign() for t in operands(M, N, K, BF16))  # which FP8 holds exactly

    def quantised(a, b, fn, *args):
        (a, scale_a), (b, scale_b) = hybrid.quantize(a), hybrid.quantize(b)
        return hybrid.fused_matmul(a, b, fn, *args, scale_a=scale_a, scale_b=scale_b)

    check(lambda acc, bias: swiglu(acc / 4 + bias), x, w, normal(N), fused_matmul=quantised)


@pytest.mark.parametrize("backend", BACKENDS)
def test_grouped_swiglu_with_a_weight_for_each_row(backend):
    offsets = 0, 3, 3, 21, M
    a, b = operands(M, N, K)[0], integers((len(offsets), K, N), FP16, "t").detach()
    offs = torch.tensor(offsets, dtype=torch.int32, device=DEVICE)

    def times(a, b):
        bounds = itertools.pairwise((0, *offsets))
        return torch.cat([a[start:end] @ x for (start, end), x in zip(bounds, b, strict=True)])

    grouped = functools.partial(hybrid.fused_matmul, offs=offs, backend=backend)
    with expect_calls(backend, 3):
        check(lambda x, w: swiglu(x) * w, a, b, normal(M, 1), fused_matmul=grouped, times=times)


@pytest.mark.parametrize("ragged", ["m", "n", "k"])
@pytest.mark.parametrize("backend", [*BACKENDS, "torch"])
def test_every_ragged_mode_with_hostile_offsets(backend, ragged):
    def fn(acc, bias):
        x = (acc / 8 + bias).tanh().float()
        return x, x.sum(-1), x.amax(-2)

    sizes = [groups.TOTAL if mode == ragged else 24 for mode in "mnk"]
    (a, b, offs, *_), product = groups.inputs(groups.Case(ragged, sizes), groups.OFFSETS["hostile"])
    bias = normal(sizes[1])
    results = hybrid.fused_matmul(a, b, fn, bias, offs=offs, backend=backend)
    assert_close(results, fn(product, bias))


def test_autocast_casts_the_operands_and_no_argument():
    a, b, *args = block_inputs(dtype=FP32)
    with torch.autocast(DEVICE, BF16), expect_ours(1):
        results = hybrid.fused_matmul(a, b, block, *args)
    expected = hybrid.fused_matmul(a.bfloat16(), b.bfloat16(), block, *args)
    assert results[0].dtype == BF16
    assert all(map(torch.equal, results, expected))


def test_second_derivatives():
    def curvature(function, inputs):
        inputs = [x.requires_grad_() for x in inputs]
        loss = sum(x.sum() for x in function(*inputs))
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in gradients), inputs)

    inputs = block_inputs(dtype=FP32)
    ours = curvature(lambda a, b, *args: hybrid.fused_matmul(a, b, block, *args), inputs)
    torchs = curvature(lambda a, b, *args: block(a @ b, *args), [x.double() for x in inputs])
    assert_close(ours, torchs)


def test_torch_func_transforms():
    def derivatives(function, a, b, *args):
        def loss(a):
            return function(a, b, *args)[1].sum()

        per_sample = torch.func.vmap(torch.func.grad(loss))(torch.stack([a, -a]))
        return per_sample, torch.func.jvp(loss, (a,), (a.flip(0),))[1]

    inputs = block_inputs(dtype=FP32)
    ours = derivatives(lambda a, b, *args: hybrid.fused_matmul(a, b, block, *args), *inputs)
    torchs = derivatives(lambda a, b, *args: block(a @ b, *args), *(x.double() for x in inputs))
    assert_close(ours, torchs)


def test_float64_and_subclasses_run_as_plain_torch():
    a, b, *args = block_inputs(dtype=FP32)
    with hybrid.options(backend="torch"):
        wide = check(block, *(x.double() for x in (a, b, *args)))
        wrapped = hybrid.fused_matmul(TwoTensor(a.clone(), a.clone()), b, block, *args)
    assert [x.dtype for x in wide] == [torch.float64] * 2
    assert_close([x.a for x in wrapped], wide)


def test_a_new_number_or_size_needs_no_new_kernel():
    def config(m, number):
        a, b = (torch.empty(x, dtype=BF16, device="meta") for x in ((m, 4096), (4096, 4096)))
        plan = hybrid.explain(a, b, fn=torch.mul, args=[number], arch="sm_90", backend="cute")
        return plan.config

    assert config(8192, 1.0) == config(8192, 0.0) == config(8191, -3)


def scaled_block(a, b, *args):
    y, squares = hybrid.fused_matmul(a, b, block, *args, backend=OUR_BACKEND)
    return hybrid.fused_matmul(y, b.T, lambda acc, s, c: acc * c / (s + 1), squares[:, None], 0.5)


def test_one_compiled_graph_serves_every_size_forward_and_backward():
    def reference(acc, b, *args):
        y, squares = block(acc, *args)
        return y @ b.T * 0.5 / (squares[:, None] + 1)

    backend = "inductor" if HAS_GPU else "aot_eager"
    compiled = torch.compile(scaled_block, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in 40, 56:
            inputs = [x.clone().requires_grad_() for x in block_inputs(m, FP32)]
            a, b, *args = wide = [x.detach().double().requires_grad_() for x in inputs]
            with expect_ours(6):
                result = compiled(*inputs)
                gradients = torch.autograd.grad(result.sum(), inputs)
            expected = reference(a @ b, b, *args)
            assert_close(
                [result, *gradients], [expected, *torch.autograd.grad(expected.sum(), wide)]
            )


def test_an_exported_program_needs_no_function():
    class Block(torch.nn.Module):
        def forward(self, a, b, bias, gate, residual):
            y, squares = hybrid.fused_matmul(a, b, block, bias, gate, residual)
            return hybrid.fused_matmul(y, b.T, torch.mul, 0.5), squares

    inputs, file = tuple(x.clone() for x in block_inputs()), io.BytesIO()
    torch.export.save(torch.export.export(Block(), inputs), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert "torch.ops.hybrid.fused_matmul" in loaded.graph_module.code
    with expect_ours(2):
        results = loaded.module()(*inputs)
    assert all(map(torch.equal, results, Block()(*inputs)))


def test_opcheck():
    def exact(acc, bias, gate, residual):
        y = (acc + bias).relu() * gate + residual
        return y, y.sum(-1)

    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            calls.append((function, args))
            return function(*args, **(kwargs or {}))

    a, b, *args = (x.mul(8).round().requires_grad_() for x in block_inputs(dtype=FP32))
    with Recorder():
        hybrid.fused_matmul(a, b, exact, *args)
    ((operator, arguments),) = calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_first_call_and_its_gradients_can_be_captured():
    def step():
        results = hybrid.fused_matmul(a, b, block, *args)
        return *results, *torch.autograd.grad(results[1].sum(), (a, b, *args))

    a, b, *args = (x.clone().requires_grad_() for x in block_inputs(77, BF16))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    a.data.neg_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize(
    ("args", "error", "cause"),
    [
        ([normal(N + 1)], RuntimeError, r"args\[0\] \(49,\) does not broadcast to \(40, 48\)"),
        ([normal(2, M, N)], RuntimeError, r"args\[0\] .* does not broadcast"),
        (["one"], TypeError, r"args\[0\] must be a real number or tensor, or None, not str"),
        ([torch.ones(N, device="meta")], RuntimeError, r"args\[0\] must be on a's device"),
    ],
)
def test_a_bad_argument_is_named(args, error, cause):
    with pytest.raises(error, match=cause):
        hybrid.fused_matmul(*operands(M, N, K), torch.add, *args)


def test_an_odd_width_has_no_halves():
    with pytest.raises(RuntimeError, match="even width to have two halves, not 47"):
        hybrid.fused_matmul(*operands(M, 47, K), functional.glu)
