"""The registered operators under opcheck, `torch.compile` and `torch.export`."""

import functools
import io

import pytest
import torch

import hybrid
from hybrid.ops.operators import fused_gemm_op, gemm_reduce_op
from hybrid.ops.plain.operator import gemm_op
from tests.hybrid import fused
from tests.hybrid.pytorch import (
    OUR_BACKEND,
    TORCH,
    assert_all_exact,
    both_ways,
    doubled,
    expect_ours,
    fresh_compiler,  # noqa: F401
    small,
    through,
    with_gradients,
)
from tests.support import DEVICE, HAS_GPU, assert_exact, expect_calls, runs_triton

pytestmark = runs_triton
BF16, F32 = torch.bfloat16, torch.float32


def layers(functions):
    """Nothing but GEMMs, so that Inductor has no kernel of its own to build."""
    return lambda x, w, v: functions.matmul(functions.linear(x, w), v)


def inputs_with(rows, grad=True, dtype=BF16):
    return [small(*shape, dtype=dtype, grad=grad) for shape in [(rows, 32), (24, 32), (24, 40)]]


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ([(2, 8, 16), (16, 24), (24,)], (2.0, 0.5, None, OUR_BACKEND)),
        ([(16,), (2, 16, 8)], (1.0, 1.0, F32, OUR_BACKEND)),
        ([(2, 8, 16), (16, 24), (8, 1)], (2.0, 1.0, None, "torch")),
    ],
    ids=str,
)
def test_opcheck(shapes, settings):
    a, b, addend, *_ = *(small(*shape, grad=True) for shape in shapes), None
    assert set(torch.library.opcheck(gemm_op, (a, b, addend, *settings)).values()) == {"SUCCESS"}


@both_ways
def test_one_graph_serves_every_size_forward_and_backward(way):
    with through(way) as functions, torch._dynamo.config.patch(error_on_recompile=True):
        compiled = torch.compile(layers(functions), fullgraph=True, dynamic=True)
        cases = [inputs_with(48), inputs_with(56)]
        with expect_ours(12):
            results = [with_gradients(compiled, *inputs) for inputs in cases]
    for result, inputs in zip(results, cases, strict=True):
        assert_all_exact(result, with_gradients(layers(TORCH), *doubled(inputs)))


@pytest.mark.parametrize("options", [{"backend": "triton"}, {"batch_invariant": True}], ids=str)
def test_compiling_after_disable_keeps_torchs_gradients(options):
    """Torch's Python dispatcher remembers under which key it found each of our kernels."""
    inputs = inputs_with(48)
    for op in torch.ops.aten.mm.default, torch.ops.aten.linear.default:
        op._dispatch_cache.clear()  # of what earlier tests found
    with hybrid.override(), hybrid.options(**options):
        torch.compile(layers(TORCH), backend="aot_eager", dynamic=True)(*inputs)
    torch._dynamo.reset()
    compiled = torch.compile(layers(TORCH), backend="aot_eager", dynamic=True)
    results = with_gradients(compiled, *inputs)
    assert_all_exact(results, with_gradients(layers(TORCH), *doubled(inputs)))


@both_ways
def test_options_steer_code_that_is_already_compiled(way):
    inputs, cotangent = inputs_with(48), small(48, 40)
    with through(way, backend=None) as functions:
        compiled = torch.compile(layers(functions), fullgraph=True, dynamic=True)
        for backend in "torch", "triton":
            with expect_calls(backend, 6):
                with hybrid.options(backend=backend):
                    result = compiled(*inputs)
                result.backward(cotangent)


def with_out(f, x, w, v):
    return f.mm(x, w.T, out=x.new_empty(8, 24))


def with_autocast(f, x, w, v):
    with torch.autocast(DEVICE, BF16):
        return f.linear(x.float(), w, v[:, 0].float())


PROGRAMS = {
    "out": with_out,
    "autocast": with_autocast,
    "scalars": lambda f, x, w, v: f.addmm(v[:, 0], x, w.T, alpha=2, beta=-1),
    "batches": lambda f, x, w, v: f.baddbmm(v[:, 0], x[None], w.T[None]),
    "grad": lambda f, x, w, v: torch.func.grad(lambda w: f.linear(x, w).sum())(w),
    "vmap": lambda f, x, w, v: torch.vmap(f.matmul, (None, 0))(w, x),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_compile_whole(program):
    inputs = inputs_with(8, grad=False)
    compiled = torch.compile(PROGRAMS[program], fullgraph=True, backend="aot_eager")
    with through("direct"), expect_ours():
        result = compiled(hybrid, *inputs)
    expected = PROGRAMS[program](TORCH, *inputs)
    assert result.dtype == expected.dtype
    assert_exact(result, expected)


def test_what_no_kernel_covers_is_compiled_as_torchs():
    inputs = inputs_with(8, grad=False, dtype=torch.float64)
    with expect_ours(0):
        result = torch.compile(layers(hybrid), fullgraph=True, backend="eager")(*inputs)
    assert_exact(result, layers(TORCH)(*inputs))


def test_a_mistake_in_compiled_code_has_torchs_message():
    with pytest.raises(RuntimeError, match=r"same reduction dim|cannot be multiplied"):
        torch.compile(hybrid.mm, backend="eager")(small(8, 16), small(8, 16))


@both_ways
def test_eager_code_between_graphs(way):
    def program(a):
        with hybrid.options(backend="triton"):
            return functions.mm(a + 1, a)

    a = small(16, 16)
    with through(way, backend=None) as functions, expect_calls("triton"):
        result = torch.compile(program, backend="eager")(a)
    assert_exact(result, (a.double() + 1) @ a.double())


class Model(torch.nn.Module):
    def __init__(self, w, v):
        super().__init__()
        self.w, self.v = torch.nn.Parameter(w), torch.nn.Parameter(v)

    def forward(self, x):
        return layers(hybrid)(x, self.w, self.v)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict):
    x, *weights = inputs_with(8, grad=False)
    dynamic = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(Model(*weights), (x,), dynamic_shapes=dynamic, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded, x = torch.export.load(io.BytesIO(file.getvalue())), small(24, 32)
    assert [node.target for node in loaded.graph.nodes].count(gemm_op) == 2
    with through("direct"), expect_ours(2):
        result = loaded.module()(x)
    assert_exact(result, layers(TORCH)(*doubled([x, *weights])))


@pytest.mark.parametrize(
    ("op", "shapes", "settings"),
    [
        (fused_gemm_op, [(2, 8, 16), (16, 24), (24,), (8, 24)], ("gelu", False, OUR_BACKEND)),
        (fused_gemm_op, [(8, 16), (16, 24)], (None, None, "silu", True, "torch")),
        (gemm_reduce_op, [(8, 16), (2, 16, 24)], ("sumsq", F32, OUR_BACKEND)),
    ],
    ids=str,
)
def test_opcheck_of_fused_operators(op, shapes, settings):
    tensors = [small(*shape, grad=True) for shape in shapes]
    assert set(torch.library.opcheck(op, (*tensors, *settings)).values()) == {"SUCCESS"}


def block(x, w, bias, v):
    hidden = hybrid.gated_linear(x, w, bias)
    return hybrid.matmul_reduce(hybrid.linear(hidden, v, activation="gelu", residual=x), v, "sumsq")


def block_inputs(rows):
    return fused.Case(None, None, [(rows, 16), (32, 16), (32,), (16, 16)]).inputs(BF16)


# Inductor has the backward pass's element-wise kernels to build, which is slow on a CPU.
FUSED_COMPILER = "inductor" if HAS_GPU else "aot_eager"


def test_one_graph_keeps_the_fused_kernels_at_every_size():
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=FUSED_COMPILER)
    for inputs in block_inputs(40), block_inputs(56):
        with through("direct", "triton"), torch._dynamo.config.patch(error_on_recompile=True):
            with fused.kernels() as fusions:
                results = fused.trained(compiled, *inputs)
            eager = fused.trained(block, *inputs)
        assert fusions[:3] == ["gated silu slopes", "gelu slopes", "sumsq"]
        assert sorted(fusions[3:]) == [""] * 5 + ["sum"]
        fused.assert_all_close(results, doubled(eager), BF16)


def test_compiled_inference_writes_no_slopes():
    inputs = block_inputs(8)
    with through("direct"), torch.no_grad():
        with fused.kernels() as fusions:
            results = torch.compile(block, fullgraph=True)(*inputs)
        assert_all_exact(results, block(*inputs))
    assert fusions == ["gated silu", "gelu", "sumsq"]


def fused_autocast(x, w, v):
    with torch.autocast(DEVICE, BF16):
        return [hybrid.linear(x.float(), w, activation="relu", residual=v[:, 0].float())]


FUSED_PROGRAMS = {
    "autocast": fused_autocast,
    "mixed": lambda x, w, v: hybrid.matmul_reduce(x, w.T.float(), "sum"),
    "grad": lambda x, w, v: [torch.func.grad(lambda w: hybrid.gated_linear(x, w).sum())(w)],
}


@pytest.mark.parametrize("program", FUSED_PROGRAMS)
def test_fused_programs_compile_whole(program):
    function, inputs = FUSED_PROGRAMS[program], inputs_with(8, grad=False)
    with through("direct"), expect_ours():
        results = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
        torch.testing.assert_close(results, function(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_one_exported_graph_serves_inference_and_training(strict):
    layer, x = hybrid.nn.GatedLinear(16, 8, device=DEVICE, dtype=BF16), small(24, 16)
    dynamic = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(layer, (small(8, 16),), dynamic_shapes=dynamic, strict=strict)
    with through("direct"):
        with fused.kernels() as fusions:
            results = [mode()(program.module())(x) for mode in (torch.no_grad, torch.enable_grad)]
        assert_all_exact(results, [layer(x)] * 2)
    assert fusions == ["gated silu", "gated silu slopes"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_records_the_call():
    with through("direct"):
        traced = torch.jit.trace(layers(hybrid), inputs_with(8, grad=False), check_trace=False)
        inputs = inputs_with(8, grad=False)
        result = traced(*inputs)
    assert_exact(result, layers(TORCH)(*doubled(inputs)))


@pytest.mark.gpu
@both_ways
def test_reduce_overhead_replays_our_kernels(way):
    cases = [inputs_with(48) for _ in range(6)]
    expected = [with_gradients(layers(TORCH), *doubled(inputs)) for inputs in cases]
    with through(way) as functions:
        compiled = torch.compile(layers(functions), fullgraph=True, mode="reduce-overhead")
        for step, (inputs, references) in enumerate(zip(cases, expected, strict=True)):
            torch.compiler.cudagraph_mark_step_begin()
            before = hybrid.stats().calls
            assert_all_exact(with_gradients(compiled, *inputs), references)
            after = hybrid.stats().calls
            assert after["torch"] == before["torch"]
            # The first step runs our Python, and the last is only a replay.
            assert step not in (0, 5) or (after == before) == (step == 5)


def test_compiled_autograd_tells_eager_calls_of_one_shape_apart():
    x, weight, bias = (small(*shape, grad=True) for shape in ((8, 16), (24, 16), (24,)))
    calls = [
        lambda: hybrid.addmm(bias, x, weight.T),
        lambda: hybrid.addmm(bias, x, weight.T, alpha=2),
        lambda: hybrid.linear(x, weight, bias, activation="relu"),
    ]
    compiling = functools.partial(
        torch._dynamo.compiled_autograd._enable, torch.compile(backend="aot_eager")
    )
    for call in calls:
        with through("direct"):
            expected = torch.autograd.grad(call().sum(), (x, weight, bias))
            loss = call().sum()
            with compiling(), expect_ours():
                assert_all_exact(torch.autograd.grad(loss, (x, weight, bias)), expected)
