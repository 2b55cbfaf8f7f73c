"""The Triton kernels against float64: compiled on a GPU, and otherwise interpreted.

On a GPU the cases run again as each older GPU's code.
"""

import itertools
import math

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.backends.triton.tilings import demands_of, methods_for, tilings_for
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.plan import Choice
from tests import support
from tests.support import (
    assert_accurate,
    assert_exact,
    assert_guards_intact,
    embedded,
    integers,
    normal,
    plan_with,
    run_plan,
)

pytestmark = support.runs_triton

TRITON = REGISTRY["triton"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OLDER = [
    name
    for name in ("sm_75", "sm_80", "sm_89")
    if support.HAS_GPU and ARCHS[name].capability < support.ARCH.capability
]


@pytest.fixture(params=[None, *OLDER], autouse=True)
def arch(request):
    with hybrid.options(backend="triton", arch=request.param):
        yield


def tilings(dtype):
    x = embedded((4096, 4096), dtype)
    request = Request.of(x, x)
    problem, arch = request.problem, request.arch()
    return tilings_for(problem, arch, demands_of(problem, arch, methods_for(problem, arch)[0]))


def check(choice, a, b, out, addend=None, alpha=1.0, beta=1.0):
    plan = plan_with(TRITON, choice, a, b, out, addend, alpha != 1, sm_count=3)
    run_plan(plan, a, b, out, addend, alpha, beta)
    reference = alpha * a.double() @ b.double()
    assert_exact(out, reference if addend is None else reference + beta * addend.double())
    assert_guards_intact(out)
    return plan


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_every_tiling(dtype):
    for tiling, layout in zip(tilings(dtype), itertools.cycle(["nt", "nn", "tn", "tt"])):
        m, n, k = tiling.tile_m + 24, 2 * tiling.tile_n + 8, 5 * tiling.tile_k
        a, b = integers((m, k), dtype, layout[0]), integers((k, n), dtype, layout[1])
        check(Choice(tiling), a, b, embedded((m, n), dtype))


@pytest.mark.parametrize(
    ("layout", "pad", "offset"),
    [
        *((layout, 3, 0) for layout in ("nn", "nt", "tn", "tt")),  # aligned lines that end early
        ("nt", 0, 0),
        ("tn", 1, 2),
        ("nn", 3, 1),
    ],
)
def test_odd_sizes_and_alignments(layout, pad, offset):
    m, n, k = 37, 77, 261
    a = integers((2, m, k), BF16, layout[0], pad, offset)
    b = integers((2, k, n), BF16, layout[1], pad, offset)
    check(Choice(tilings(BF16)[-1]), a, b, embedded((2, m, n), BF16, layout[1], pad, offset))


def test_no_unit_stride_and_zero_strides():
    a, b = integers((40, 150), FP16)[::2, ::3], integers((1, 30), FP16).expand(50, 30)
    check(Choice(tilings(FP16)[-1]), a, b, embedded((20, 60), FP32)[:, ::2])


@pytest.mark.parametrize("addend_shape", [(72,), (2, 3, 40, 1)], ids=str)
@pytest.mark.parametrize("split", [None, "serial", "parallel"])
def test_splits_with_batches_and_an_epilogue(split, addend_shape):
    tiling = tilings(BF16)[-1]
    k = 7 * tiling.tile_k + 8
    a, b = integers((2, 1, 40, k), BF16), integers((3, k, 72), BF16, "t")
    choice = Choice(tiling, False, split, 3 if split else 1)
    check(choice, a, b, embedded((2, 3, 40, 72), BF16), integers(addend_shape, BF16), 0.5, -3.0)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(BF16, BF16), (FP16, FP16), (FP32, FP32)], ids=str
)
def test_accuracy(dtype, out_dtype):
    a, b = normal((96, 1024), dtype), normal((1024, 80), dtype)
    assert_accurate(hybrid.matmul(a, b, out_dtype=out_dtype), a, b, a @ b)


@pytest.mark.parametrize("split", [None, "serial"])
def test_promoted_sums(split):
    a, b = integers((40, 4200), BF16), integers((4200, 72), BF16, "t")
    choice = Choice(tilings(BF16)[-1], False, split, 2 if split else 1)
    assert check(choice, a, b, embedded((40, 72), FP32)).config.promote_every


def test_tf32_rounds_to_nearest():
    a, b = normal((96, 256), FP32), normal((256, 80), FP32, "t")
    rounded = [((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(FP32).double() for x in (a, b)]
    with support.allowing_tf32():
        result = hybrid.matmul(a, b)
    assert_accurate(result, a, b, rounded[0] @ rounded[1], tf32=True)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_non_finite_values_propagate(dtype):
    a, b = integers((96, 1024), dtype), integers((1024, 80), dtype)
    a[0, 0], a[1, 1023], a[2, 5], b[7, 3] = math.inf, -math.inf, math.nan, math.inf
    assert_exact(hybrid.matmul(a, b), a.double() @ b.double())
