"""A few Hopper kernels in the emulator, and broken ones that it must catch."""

import pytest
import torch

import hybrid
from hybrid.cute_kernels.sm90.tiling import Tiling
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.problem.plan import Choice
from tests import epilogues, groups, quantised, support
from tests.cute_kernels.emulated import check_product, edited_ptx, needs_no_gpu
from tests.emulator.errors import DeadlockError, KernelError, UnmodelledError
from tests.emulator.switch import emulating
from tests.fusions import EPILOGUES, check_epilogue, check_reduction
from tests.support import assert_exact, integers

pytestmark = needs_no_gpu

BACKEND = REGISTRY["sm90"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL = Tiling(64, 64, consumers=1)
CLUSTERED = Choice(Tiling(128, 64, cluster_m=2))
NARROW = Tiling(64, 16, 128, consumers=1)
SIZES = 152, 136, 296


@pytest.fixture(autouse=True)
def hopper():
    with emulating("sm_90"):
        yield


def check(choice, sizes=SIZES, **options):
    return check_product(BACKEND, choice, sizes, **options)


@pytest.mark.parametrize(
    ("choice", "options"),
    [
        (CLUSTERED, {}),
        (Choice(Tiling(64, 64, pingpong=True)), {"layout": "tn", "dtype": FP16, "pad": 3}),
        (Choice(NARROW, True, "cluster", 3), {"sizes": (24, 136, 488), "layout": "nn"}),
        (Choice(NARROW, True, "serial", 3), {"sizes": (24, 136, 488), "layout": "tt"}),
        (Choice(SMALL, False, "parallel", 2), {}),
    ],
    ids=str,
)
def test_products(choice, options):
    check(choice, **options)


def test_a_row_that_is_its_own_addend_is_added_once():
    a, b, out = integers((1, 64), BF16), integers((64, 72), BF16), integers((1, 72), BF16)
    expected = a.double() @ b.double() + out.double()
    plan = support.plan_with(BACKEND, Choice(SMALL), a, b, out, out, sm_count=1)
    assert_exact(support.run_plan(plan, a, b, out, out), expected)


def test_a_residual_through_the_stages():
    plan = check_epilogue(BACKEND, CLUSTERED, SIZES, (Op(), True, True), sm_count=2)
    assert plan.config.staged_term is not None


@pytest.mark.parametrize(("choice", "gated"), [(CLUSTERED, False), (Choice(SMALL), True)], ids=str)
def test_every_kind_of_store(choice, gated):
    epilogues.check_stores(BACKEND, choice, (88, 72, 72), gated, sm_count=2)


@pytest.mark.parametrize(
    ("choice", "keywords"),
    [
        (Choice(Tiling(128, 256)), {}),
        (Choice(Tiling(64, 256, consumers=1)), {"gated": True, "offsets": (70, 131)}),
    ],
    ids=str,
)
def test_fp8_results(choice, keywords):
    epilogues.check_quantized(BACKEND, choice, (136, 384, 72), **keywords, sm_count=1)


@pytest.mark.parametrize(("m", "scaling"), [(8, "line"), (200, "block")])
def test_block_scales_of_a_gate(m, scaling):
    with hybrid.options(backend="cute", sm_count=2):
        epilogues.check_scaled_gate(m, scaling)


def test_a_random_epilogue():
    fn, args = epilogues.random_epilogue(1, 40, 48)
    with hybrid.options(backend="cute"):
        epilogues.check(fn, *epilogues.operands(40, 48, 32), *args)


@pytest.mark.parametrize("scale_layout", ["n", "packed"])
def test_block_scales(scale_layout):
    case = quantised.Case((72, 136, 400), "block", scale_layout=scale_layout)
    quantised.check(BACKEND, case, Choice(SMALL), sm_count=1)


@pytest.mark.parametrize("case", groups.LAYER[::2], ids=quantised.name_of)
def test_groups_with_hostile_offsets(case):
    groups.check(BACKEND, case, groups.OFFSETS["hostile"], Choice(SMALL), sm_count=2)


@pytest.mark.parametrize(
    ("choice", "offsets", "gated"),
    [(CLUSTERED, "hostile", True), (Choice(NARROW, True), "short", False)],
    ids=str,
)
def test_gathered_rows(choice, offsets, gated):
    groups.check_gathered(BACKEND, choice, groups.OFFSETS[offsets], gated, sm_count=2)


@pytest.mark.parametrize("layout", ["nt", "tt"])
def test_tf32(layout):
    with support.allowing_tf32():
        assert not check(Choice(SMALL), layout=layout, dtype=FP32).repacks


def test_a_gate_with_a_bias_and_slopes():
    check_epilogue(BACKEND, Choice(SMALL), SIZES, EPILOGUES[4], sm_count=2)


def test_row_sums():
    check_reduction(BACKEND, Choice(SMALL), SIZES, "sumsq", sm_count=2)


# Each is an edit of the PTX of `CLUSTERED`, and what must come of it.
FAULTS = {
    "an arrival too many": (
        (r"(mbarrier\.init\S+\s+\[.*\]), .*;", r"\1, 17;"),
        (DeadlockError, r"warp 0, at `mbarrier.try_wait.*\n.*lacks \d+ of 17 arrivals"),
    ),
    "a stage released early": (
        (r"(wgmma\.wait_group\S+)\s+1;", r"\1 2;"),
        (AssertionError, "Mismatched elements"),
    ),
    "sums read early": (
        (r"(wgmma\.wait_group\S+)\s+0;", r"\1 1;"),
        (AssertionError, "Mismatched elements"),
    ),
    "a store of what is not yet staged": (
        (r"bar\.sync\s+%r\d+, 128;", ""),
        (KernelError, "changed in flight"),
    ),
    "an exit before the last store": (
        (r"(cp\.async\.bulk\.wait_group\S*)\s+0;", r"\1 99;"),
        (KernelError, "exits while a TMA store"),
    ),
    "a misaligned store": (
        (r"(stmatrix\S+\s+\[%r\d+)\]", r"\1+8]"),
        (KernelError, "not 16-byte aligned"),
    ),
    "a store out of range": (
        (r"(stmatrix\S+\s+\[%r\d+)\]", r"\1+262144]"),
        (KernelError, "shared bytes .* are outside"),
    ),
    "an unknown instruction": (
        (r"shr\.u32", "rotate.u32"),
        (UnmodelledError, "unknown instruction: rotate"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_kernel_fails(fault):
    edit, (error, message) = FAULTS[fault]
    with edited_ptx(*edit), pytest.raises(error, match=message):
        check(CLUSTERED, sizes=(152, 72, 1000))
