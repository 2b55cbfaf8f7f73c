"""A matrix times its own transpose: the mirror kernel, and the portable kernel's triangle."""

import itertools

import pytest
import torch

import hybrid
from hybrid.dispatch import health
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.backends.triton.portable import _lower_tiles
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.problem.arch import ARCHS, INTERPRETER
from hybrid.dispatch.problem.lowering import Layout, lower
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.plan import Choice
from hybrid.dispatch.runtime import copies
from hybrid.triton_kernels.config import Tiling
from tests import support
from tests.dispatch.problems import problem
from tests.support import assert_exact, assert_guards_intact, embedded, integers, normal

pytestmark = support.runs_triton

TRITON = REGISTRY["triton"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("has_triton", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "pad"),
    [
        ((2, 2), FP32, "n", 0),
        ((192, 192), BF16, "n", 0),
        ((2, 200, 200), FP16, "t", 8),
        ((2, 3, 67, 67), torch.int32, "n", 2),
    ],
    ids=str,
)
def test_mirror(monkeypatch, has_triton, shape, dtype, layout, pad):
    if not has_triton:
        monkeypatch.setattr(health, "failure", lambda _: "it is broken")
    out = embedded(shape, dtype, layout, pad)
    out.copy_(torch.randn(shape) * 1000)
    expected = out.tril() + out.tril(-1).mT
    square = lower(*[Layout.of(out)] * 3)
    stream = torch.cuda.current_stream().cuda_stream if support.HAS_GPU else 0
    copies.bind_mirror(square, support.ARCH if support.HAS_GPU else INTERPRETER, 0)(out, stream)
    assert torch.equal(out, expected)
    assert_guards_intact(out)
    assert has_triton != bool(health.failure("triton"))


@pytest.mark.parametrize(
    ("tile", "split", "layout"),
    [((32, 32), None, "n"), ((16, 64), "parallel", "t"), ((64, 32), "serial", "n")],
    ids=str,
)
def test_a_triangle_and_its_mirror_make_the_whole_product(tile, split, layout):
    x, out = integers((2, 72, 70), BF16, layout), embedded((2, 72, 72), BF16, layout)
    choice = Choice(Tiling(*tile, 32, 4, 2), False, split, 2 if split else 1, triangle=True)
    support.run_plan(support.plan_with(TRITON, choice, x, x.mT, out), x, x.mT, out)
    assert_exact(out, x.double() @ x.double().mT)
    assert_guards_intact(out)


def test_a_result_with_many_batch_dimensions_is_mirrored_in_its_buffer():
    x = integers((2, 2, 2, 20, 8), FP16)
    out = embedded((2, 2, 2, 20, 20), FP16).permute(2, 1, 0, 3, 4)
    plan = support.plan_with(TRITON, Choice(Tiling(16, 16, 32, 4, 2), triangle=True), x, x.mT, out)
    assert [repack.operand for repack in plan.repacks] == ["out"]
    assert_exact(support.run_plan(plan, x, x.mT, out), x.double() @ x.double().mT)


def test_float32_in_parts_is_mirrored():
    x, out = normal((40, 300), FP32), embedded((40, 40), FP32)
    plan = support.plan_with(TRITON, Choice(Tiling(64, 64, 32, 4, 2)), x, x.T, out, form="bf16x3")
    assert torch.equal(support.run_plan(plan, x, x.T, out), out.T)
    support.assert_accurate(out, x, x.T, x @ x.T)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_the_planners_pick_is_exactly_symmetric(dtype):
    x = normal((1024, 2048) if support.HAS_GPU else (70, 100), dtype)
    with hybrid.options(backend="triton"):
        for result in hybrid.matmul(x, x.T), hybrid.matmul(x.T, x):
            assert torch.equal(result, result.T)


def test_the_count_of_lower_tiles():
    for n, tile_m, tile_n in itertools.product((2, 64, 65, 200, 513), *[(16, 64, 256)] * 2):
        corners = itertools.product(range(0, n, tile_m), range(0, n, tile_n))
        touching = sum(col < row + tile_m for row, col in corners)
        assert _lower_tiles(problem(n, n, 8), Tiling(tile_m, tile_n, 32, 4, 2)) == touching


@pytest.mark.parametrize(("n", "k", "is_triangle"), [(4096, 14336, True), (128, 128, False)])
def test_a_triangle_is_taken_where_it_gains(n, k, is_triangle):
    plan = make_plan(problem(n, n, k, symmetric=True), ARCHS["sm_80"], Options())
    assert plan.choice.triangle == plan.mirrors == is_triangle
