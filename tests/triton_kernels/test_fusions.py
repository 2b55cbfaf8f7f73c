"""The Triton kernels' fused epilogues and reductions: compiled on a GPU, else interpreted."""

import itertools

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.plan import Choice
from hybrid.triton_kernels.config import Tiling
from tests import support
from tests.epilogues import check_stores
from tests.fusions import EPILOGUES, check_epilogue, check_reduction

pytestmark = support.runs_triton

TRITON = REGISTRY["triton"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TILING = Tiling(64, 64, 32, 4, 2)
CHOICES = [Choice(TILING), *(Choice(TILING, False, mode, 3) for mode in ("serial", "parallel"))]
OLDER = ["sm_86"] if support.HAS_GPU and support.ARCH.capability > 86 else []


@pytest.fixture(params=[None, *OLDER], autouse=True)
def arch(request):
    with hybrid.options(backend="triton", arch=request.param):
        yield


@pytest.mark.parametrize("case", EPILOGUES, ids=str)
@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_epilogues(choice, case):
    check_epilogue(TRITON, choice, (24, 72, 136), case, batch=(2,))


@pytest.mark.parametrize(
    ("case", "layout", "dtype"),
    list(zip(EPILOGUES, itertools.cycle(["nn", "tt", "tn"]), itertools.cycle([FP32, FP16]))),
    ids=str,
)
def test_epilogues_on_odd_sizes_and_other_types(case, layout, dtype):
    for sizes in (67, 37, 45), (1, 1, 1):
        check_epilogue(TRITON, CHOICES[0], sizes, case, layout, dtype)


def test_a_float32_residual_gives_float32_results():
    check_epilogue(TRITON, CHOICES[0], (24, 72, 136), EPILOGUES[1], out_dtype=FP32)


@pytest.mark.parametrize("case", EPILOGUES[1::3], ids=str)
def test_epilogues_after_a_product_in_parts(case):
    check_epilogue(TRITON, CHOICES[0], (24, 40, 72), case, "nn", FP32, form="bf16x3")


@pytest.mark.parametrize(("op", "layout"), [("sum", "tnt"), ("sumsq", "nt")])
@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_reductions(choice, op, layout):
    check_reduction(TRITON, choice, (72, 72, 131), op, layout, batch=(2,))


@pytest.mark.parametrize(
    ("dtypes", "k", "form"),
    [
        ((FP16, FP16, FP32), 2100, None),  # promoted
        ((FP32, FP32, FP32), 100, None),
        ((FP16, FP32, FP32), 100, None),
        ((BF16, FP32, FP32), 100, None),
        ((BF16, FP32, FP32), 600, "bf16x3"),
    ],
    ids=str,
)
def test_reductions_of_other_types(dtypes, k, form):
    for choice in CHOICES[::2]:
        check_reduction(TRITON, choice, (20, 24, k), "sumsq", "nn", dtypes, (2,), form=form)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_reduction_in_eight_slices(mode):
    choice = Choice(Tiling(128, 128, 32, 8, 4), False, mode, 8)
    check_reduction(TRITON, choice, (1024, 1024, 8192), "sum")


@pytest.mark.parametrize("gated", [False, True], ids=["whole", "gated"])
@pytest.mark.parametrize(
    "choice",
    [Choice(Tiling(16, 32, 32, 4, 2)), Choice(Tiling(64, 128, 64, 4, 2), False, "serial", 2)],
    ids=str,
)
def test_every_kind_of_store(choice, gated):
    check_stores(REGISTRY["triton"], choice, (35, 19, 72), gated)
