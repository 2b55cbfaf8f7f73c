"""A new count of tokens borrows its bucket's plan, and nothing but host time shows it."""

import pytest
import torch

import hybrid
from hybrid.dispatch.planning import planner, tuning
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.tokens import BUCKETED, Buckets, with_tokens
from hybrid.dispatch.runtime import gemm
from tests.dispatch.problems import problem
from tests.hybrid.pytorch import OUR_BACKEND, planned
from tests.support import DEVICE, HAS_GPU, assert_exact, expect_calls, normal, runs_triton

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
FIRST, SECOND, WIDTH = 34, 38, 32  # two counts of one bucket, however narrow
# On a GPU, also counts whose plans have many tiles, or many slices of K.
COUNTS = [(FIRST, SECOND), *[(SECOND, FIRST), (1026, 1030), (4102, 4098)] * HAS_GPU]


@pytest.fixture(autouse=True)
def _our_kernels():
    with hybrid.options(backend=OUR_BACKEND):
        yield


def offsets(count):
    return torch.tensor([5, count], dtype=torch.int32, device=DEVICE)


def with_row_scales(x, w):
    scales = x[:, :1].float(), w[:1].float()
    return hybrid.scaled_mm(x.to(FP8), w.to(FP8).T, *scales)


# Each takes tokens of (count, width) and a square weight.
CALLS = {
    "bias": lambda x, w: hybrid.addmm(w[0], x, w.T),
    "alpha and out": lambda x, w: hybrid.addmm(x, x, w, alpha=2, out=torch.empty_like(x)),
    "out is the input": lambda x, w: hybrid.mm(y := x.clone(), w, out=y),
    "sequences": lambda x, w: hybrid.linear(x.view(2, -1, len(w)), w),
    "weight gradient": lambda x, _: hybrid.mm(x.T, 2 * x),
    "unaligned float32": lambda x, w: hybrid.mm(x[:, :27].float(), w[:27, :27].float()),
    "float32 gradient": lambda x, _: hybrid.mm(x[:, :7].float().T, x[:, :27].float()),
    "residual": lambda x, w: hybrid.linear(x, w, w[0], activation="relu", residual=x),
    "gate": lambda x, w: hybrid.gated_linear(x, w),
    "row scales": with_row_scales,
    "groups": lambda x, w: hybrid.grouped_mm(x, torch.stack([w, -w]).mT, offsets(len(x))),
    "groups of K": lambda x, _: hybrid.grouped_mm(x.T, 2 * x, offsets(len(x))),
}


class TestCalls:
    pytestmark = runs_triton

    @pytest.mark.parametrize("width", [WIDTH, *[1024] * HAS_GPU])
    @pytest.mark.parametrize("counts", COUNTS)
    @pytest.mark.parametrize("name", CALLS)
    def test_a_borrowed_plan_gives_the_bits_of_a_new_one(self, name, counts, width):
        (first, second), call = (normal((count, width), BF16) for count in counts), CALLS[name]
        weight = normal((width, width), BF16)
        with planned() as requests:
            call(first, weight)
            borrowed = call(second, weight)
        assert len(requests) == 1
        assert not borrowed.isnan().any()
        assert_exact(borrowed, call(second, weight))

    @pytest.mark.parametrize(
        "call",
        [
            lambda x, w, fixed: hybrid.addmm(fixed, x, w),
            lambda x, w, fixed: hybrid.addmm(fixed[:1].expand_as(fixed), x, w),
            lambda x, w, fixed: hybrid.linear(x, w, residual=fixed),
            lambda x, _, fixed: hybrid.mm(x.T, fixed),
            lambda x, w, _: hybrid.bmm(x[:, None], w.expand(FIRST, -1, -1)),
        ],
    )
    def test_a_tensor_that_keeps_the_old_count_is_refused(self, call):
        weight, fixed = normal((WIDTH, WIDTH), BF16), normal((FIRST, WIDTH), BF16)
        call(normal((FIRST, WIDTH), BF16), weight, fixed)
        with pytest.raises(RuntimeError):
            call(normal((SECOND, WIDTH), BF16), weight, fixed)

    def test_the_count_that_makes_a_product_symmetric_is_planned(self):
        x = normal((SECOND, WIDTH), torch.float32)
        with planned() as requests:
            hybrid.mm(x[:FIRST], x.T)
            hybrid.mm(x, x.T)
        assert [request.problem.symmetric for request in requests] == [False, True]

    def test_a_stored_winner_comes_before_a_borrowed_plan(self, monkeypatch, tmp_path):
        monkeypatch.setenv("HYBRID_TUNING_FILE", str(tmp_path / "tuning.json"))
        x, weight = normal((SECOND, WIDTH), BF16), normal((WIDTH, WIDTH), BF16)
        request = Request.of(x, weight)
        tuning.store(request.arch(), {Shape.of(request.problem): {"winner": "torch"}})
        with planned() as requests:
            hybrid.mm(x[:FIRST], weight)
            hybrid.mm(x, weight)
        assert len(requests) == 2

    def test_a_family_outlives_its_calls_in_the_cache(self, monkeypatch):
        monkeypatch.setattr(gemm, "CACHED_PLANS", 3)
        x, weight = normal((39, WIDTH), BF16), normal((WIDTH, WIDTH), BF16)
        with planned() as requests, expect_calls(hybrid.explain(x, weight).backend, 7):
            for count in range(33, 40):
                hybrid.mm(x[:count], weight)
        assert len(requests) == 1


@pytest.mark.parametrize("narrowest", [8, 256])
def test_buckets_cover_every_count_once_and_end_on_an_odd_one(narrowest):
    around = Buckets("m", narrowest).around
    for count in [*range(1, 1100), *range(BUCKETED.stop - 2, BUCKETED.stop + 2)]:
        bucket = around(count)
        assert count in bucket
        assert around(bucket[0]) == around(bucket[-1]) == bucket
        assert len(bucket) == 1 or bucket[-1] % 2
        assert bucket[0].bit_length() == bucket[-1].bit_length()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize(("layout", "width"), [("nt", 72), ("nn", 7), ("tn", 64), ("tn", 7)])
@pytest.mark.parametrize("count", [50, 300, 2050, 32770])
def test_a_bucket_has_one_plan_and_one_stand_in(count, layout, width, dtype, arch):
    sizes = (width, width, count) if layout == "tn" else (count, width, width)
    first, arch = problem(*sizes, layout, dtype), ARCHS[arch]
    buckets = Buckets.of(first, arch)
    bucket = buckets.around(count)
    plans = [
        planner.make_plan(with_tokens(first, buckets.mode, x), arch, Options())
        for x in (bucket[0], count, bucket[-1])
    ]
    assert len({plan.label for plan in plans}) == 1
    if plans[0].buckets:
        assert len({(plan.config, plan.workspace) for plan in plans}) == 1
        assert len({x and x.config for x in map(planner.stand_in, plans)}) == 1
