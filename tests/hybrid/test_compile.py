"""The registered operator under opcheck, `torch.compile` and `torch.export`."""

import io

import pytest
import torch

import hybrid
from hybrid.ops import gemm_op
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
from tests.support import DEVICE, assert_exact, expect_calls, runs_triton

pytestmark = runs_triton
BF16, F32 = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    # A cached graph would outlive a change to our derivatives.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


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
