"""float32 split into bfloat16 parts in registers: compiled on a GPU, and otherwise interpreted."""

import math

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.planner import make_plan, stand_in
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.plan import Choice
from hybrid.triton_kernels.config import Tiling
from tests import groups, support
from tests.dispatch.problems import problem
from tests.fusions import EPILOGUES, check_epilogue
from tests.support import DEVICE, assert_accurate, assert_exact, embedded, integers, normal
from tests.triton_kernels.tensor_cores import truncating_sums

pytestmark = support.runs_triton

TRITON = REGISTRY["triton"]
FP32 = torch.float32
LARGEST, SMALLEST = torch.finfo(FP32).max, 2.0**-149
SQUARE, NARROW = Tiling(64, 64, 32, 4, 3, True), Tiling(32, 64, 32, 4, 3, True)
SYMMETRIC = Tiling(64, 64, 32, 4, 3, True, True)
OLDER = ["sm_80"] if support.HAS_GPU and support.ARCH.capability > 80 else []


@pytest.fixture(params=[None, *OLDER], autouse=True)
def arch(request):
    with hybrid.options(backend="triton", arch=request.param), truncating_sums():
        yield


def product(a, b, choice=Choice(SQUARE), general=False):  # noqa: B008 (immutable)
    out = embedded((*a.shape[:-1], b.shape[-1]), FP32)
    plan = support.plan_with(TRITON, choice, a, b, out)
    support.run_plan(stand_in(plan) if general else plan, a, b, out)
    support.assert_guards_intact(out)
    return out


@pytest.mark.parametrize("tiling", [SQUARE, SYMMETRIC], ids=str)
@pytest.mark.parametrize("k", [16, 45, 400])
def test_accuracy(tiling, k):
    a, b = normal((60, k), FP32), normal((k, 50), FP32, "t")
    assert_accurate(product(a, b, Choice(tiling)), a, b, a @ b)
    a, b = a.abs(), b.abs()  # truncations of one sign do not cancel
    assert_accurate(product(a, b, Choice(tiling)), a, b, a @ b)


@pytest.mark.parametrize(
    ("layout", "pad", "offset", "split"),
    [("nn", 3, 0, None), ("tt", 3, 0, "parallel"), ("nt", 0, 1, "serial"), ("tn", 1, 2, None)],
)
def test_odd_sizes_and_alignments(layout, pad, offset, split):
    a = integers((37, 69), FP32, layout[0], pad, offset)
    b = integers((69, 21), FP32, layout[1], pad, offset)
    result = product(a, b, Choice(NARROW, False, split, 2 if split else 1))
    assert_exact(result, a.double() @ b.double())


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_a_warpgroups_b_may_come_a_value_at_a_time(layout, tf32):
    a, b = integers((150, 101), FP32, layout[0], 0, 1), integers((101, 75), FP32, layout[1], 0, 1)
    with support.allowing_tf32(tf32):
        result = product(a, b, Choice(Tiling(64, 64, 32, 4, 3, bf16x3=not tf32)))
    assert_exact(result, a.double() @ b.double())


def test_it_reads_only_the_operands():
    a, b = integers((37, 21), FP32, "t", 3), integers((21, 21), FP32, "n", 3)
    a[0, 0] = LARGEST  # which takes the rare paths too
    with support.reading_only(a, b):
        product(a, b)


def test_every_bit_of_every_magnitude_is_carried():
    scales = 2.0 ** torch.arange(-152, 126, 4.5, device=DEVICE, dtype=torch.float64)
    a, eye = (
        (normal((len(scales), 32), FP32) * scales[:, None]).float(),
        torch.eye(32, device=DEVICE),
    )
    a[0, 0], a[-1, 0] = SMALLEST, -LARGEST
    assert torch.equal(product(a, eye), a)
    assert torch.equal(product(eye, a.T), a.T)


@pytest.mark.parametrize(
    ("a_scale", "b_scale"), [(1e30, 1), (1e36, 1e-36), (1e17, 1e17), (1e-15, 1e-15)]
)
def test_accuracy_at_extreme_magnitudes(a_scale, b_scale):
    a, b = normal((20, 48), FP32) * a_scale, normal((48, 24), FP32) * b_scale
    assert_accurate(product(a, b), a, b, a @ b)


@pytest.mark.parametrize("tiling", [SQUARE, NARROW], ids=str)
def test_non_finite_values_and_overflow_come_out_as_in_torch(tiling):
    a, b = integers((24, 70), FP32), integers((70, 32), FP32)
    a[0, 0], a[1, 69], a[2, 5], b[7, 3] = math.inf, -math.inf, math.nan, math.inf
    a[3, 1], a[3, 40] = math.inf, math.inf  # opposite signs in B make a NaN of these
    a[4], b[:, 9] = 0, 0
    a[4, 9], b[9, 9], b[0, 9] = 2.0**100, -(2.0**100), SMALLEST
    a.view(torch.int32)[5, 2] = 0x7F800001  # a NaN whose leading bits are those of Inf
    b[9, :9], b[9, 10:], a[5:, 9], a[:4, 9] = 1, 1, 1, 1
    assert_exact(product(a, b, Choice(tiling)), a.double() @ b.double())


def test_a_rare_value_changes_no_other_elements_bits():
    a, b = normal((24, 70), FP32), normal((70, 32), FP32)
    before = product(a, b)
    a[0, 0], b[5, 0] = math.nan, 1e35
    assert torch.equal(product(a, b)[1:, 1:], before[1:, 1:])


@pytest.mark.parametrize("peak", [1.0, 1e18])
def test_the_symmetric_form_is_exactly_symmetric(peak):
    x = normal((70, 72), FP32)
    x[3] *= peak
    result = product(x, x.T.clone(), Choice(SYMMETRIC))  # a copy, so that nothing is mirrored
    assert torch.equal(result, result.T)


@pytest.mark.parametrize("tiling", [SQUARE, SYMMETRIC], ids=str)
def test_the_general_kernel_has_the_same_bits(tiling):
    a, b = normal((20, 100), FP32), normal((100, 24), FP32)
    a[0, 0], choice = 1e33, Choice(tiling, False, "parallel", 2)
    assert torch.equal(product(a, b, choice), product(a, b, choice, general=True))


@pytest.mark.parametrize("case", EPILOGUES[1::3], ids=str)
def test_epilogues(case):
    check_epilogue(TRITON, Choice(SQUARE), (24, 24, 40), case, "nn", FP32)


@pytest.mark.parametrize(
    "case",
    [
        groups.Case("m", (groups.TOTAL, 24, 40), dtypes=(FP32, FP32), out_dtype=FP32),
        groups.Case("k", (24, 40, groups.TOTAL), "tn", dtypes=(FP32, FP32), out_dtype=FP32),
    ],
    ids=["m", "k"],
)
def test_groups(case):
    groups.check(TRITON, case, choice=Choice(Tiling(128, 64, 32, 8, 3, True)))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize(
    "sizes", [(1000, 1001, 1003), (2048, 1024, 512), (50_000, 20, 96)], ids=str
)
def test_every_tiling_at_full_occupancy(sizes, layout):
    """A race between a step's registers and its WGMMAs would show only on a busy GPU."""
    m, n, k = sizes
    a, b = normal((m, k), FP32, layout[0]), normal((k, n), FP32, layout[1])
    plan = hybrid.explain(a, b)
    offered = TRITON.alternatives(problem(m, n, k, layout, FP32), plan.arch, Options())
    first, *others = (product(a, b, x) for _, x in offered if x.tiling.bf16x3 and x.slices == 1)
    assert_accurate(first, a, b, a @ b)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("sizes", "batch"),
    [
        ((380, 384, 600), ()),
        ((900_000, 54, 45), ()),
        ((4096, 24, 4096), ()),
        ((330, 330, 64), (168,)),
    ],
    ids=str,
)
def test_small_tall_and_batched_products_are_split_in_registers(name, sizes, batch):
    plan = make_plan(problem(*sizes, dtype=FP32, batch=batch), ARCHS[name], Options())
    assert (plan.kernel, plan.repacks) == ("triton", ())
    assert plan.choice.tiling.bf16x3


def test_batch_invariant_rows_have_the_bits_of_a_symmetric_product():
    plans = [
        make_plan(some, ARCHS["sm_90"], Options(batch_invariant=True))
        for some in (problem(m, 300, 512, dtype=FP32, symmetric=m == 300) for m in (1, 300, 9000))
    ]
    assert {plan.choice.tiling for plan in plans} == {SYMMETRIC}


@pytest.mark.parametrize("layout", ["nn", "tn"])
def test_small_tf32_products_are_not_copied(layout):
    plan = make_plan(problem(300, 512, 448, layout, FP32, tf32=True), ARCHS["sm_90"], Options())
    assert plan.repacks == ()
