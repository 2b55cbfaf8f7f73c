"""When a bias gradient comes from the weight gradient's kernel."""

import functools
from dataclasses import replace

import pytest
import torch

import hybrid
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.validation import UnusableError
from tests.hybrid.fused import BF16, F32, kernels
from tests.hybrid.pytorch import assert_all_exact, doubled, small, through, with_gradients
from tests.support import runs_triton

pytestmark = runs_triton
LAYER = [(2, 8, 16), (24, 16), (24,)]
FUNCTIONS = {"linear": torch.nn.functional.linear, "addmm": torch.addmm}


def reductions_in(name, shapes, dtype=BF16, **keywords):
    """How many kernels had one. Gradients must be exact, and in their operands' layouts."""
    inputs = [small(*shape, dtype=dtype, grad=True) for shape in shapes]
    with through("direct", "triton"), kernels() as fusions:
        results = with_gradients(functools.partial(getattr(hybrid, name), **keywords), *inputs)
    reference = functools.partial(FUNCTIONS[name], **keywords)
    assert_all_exact(results, with_gradients(reference, *doubled(inputs)))
    assert all(x.is_contiguous() and x.dtype == dtype for x in results)
    assert len(fusions) == 3
    return fusions.count("sum")


@pytest.mark.parametrize(
    ("name", "shapes", "keywords", "count"),
    [
        ("linear", LAYER, {}, 1),
        ("linear", [(16,), (24, 16), (24,)], {"dtype": torch.float16}, 1),
        ("addmm", [(1, 24), (8, 16), (16, 24)], {}, 1),
        ("linear", LAYER, {"dtype": F32}, 0),
        ("addmm", [(8, 1), (8, 16), (16, 8)], {}, 0),
        ("addmm", [(24,), (8, 16), (16, 24)], {"alpha": 2}, 0),
    ],
    ids=str,
)
def test_which_calls_have_one(name, shapes, keywords, count):
    assert reductions_in(name, shapes, **keywords) == count


def refuse(_plan):
    raise UnusableError("it fuses no work around the product")


@pytest.mark.parametrize("change", [lambda plan: replace(plan, backend="cute"), refuse])
def test_a_reduction_never_changes_the_back_end(monkeypatch, change):
    def plan(request, original=Request.plan):
        return change(original(request)) if request.problem.row_sums else original(request)

    monkeypatch.setattr(Request, "plan", plan)
    assert reductions_in("linear", LAYER) == 0
    assert reductions_in("addmm", [(24,), (8, 16), (16, 24)]) == 0


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_under_split_k(mode):
    with hybrid.options(split_k=2, split_k_mode=mode):
        assert reductions_in("linear", [(256, 16), (24, 16), (24,)]) == 1


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_fused_layer_has_one_unless_a_graph_is_recorded(create_graph):
    inputs = [small(*shape, grad=True) for shape in LAYER]
    result = hybrid.gated_linear(*inputs, backend="triton")
    with kernels() as fusions:
        torch.autograd.grad(result, inputs, result, create_graph=create_graph)
    assert fusions.count("sum") == (not create_graph)
