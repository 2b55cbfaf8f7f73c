"""The CuTe kernels of this machine's GPU, against float64."""

import contextlib
import itertools

import pytest
import torch

import hybrid
from hybrid.cute_kernels.spec import ConfigError
from hybrid.dispatch.planning.planner import Candidate, candidates, realise
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.validation import normalise, validate
from tests import support
from tests.cute_kernels import tilings
from tests.cute_kernels.tilings import BACKEND
from tests.dispatch.problems import problem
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

pytestmark = support.needs_cute

LAYOUTS = "nt", "nn", "tn", "tt"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FEW_SMS = 8  # so that each worker takes several tiles, and laps the ring many times

UNSPLIT = [choice for choice in tilings.choices() if not choice.split]
SPLIT = [choice for choice in tilings.choices() if choice.split]
KINDS = tilings.kinds()


def ragged_sizes(choice, k_steps):
    """Several tiles each way, the last of them partial, in whole 16-byte vectors."""
    tile_m, tile_n, tile_k = choice.tiling.worker_tile
    m, n = 2 * tile_m + 24, 4 * tile_n + 8
    return *((n, m) if choice.swapped else (m, n)), k_steps * tile_k - 24


def check(choice, layout="nt", dtype=BF16, out_dtype=None, k_steps=19, batch=(), **out_layout):
    m, n, k = ragged_sizes(choice, k_steps)
    a, b = integers((*batch, m, k), dtype, layout[0]), integers((*batch, k, n), dtype, layout[1])
    out = embedded((*batch, m, n), out_dtype or dtype, **out_layout)
    plan = plan_with(BACKEND, choice, a, b, out, sm_count=FEW_SMS)
    assert not plan.repacks
    assert_exact(run_plan(plan, a, b, out), a.double() @ b.double())
    assert_guards_intact(out)
    return plan


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("choice", UNSPLIT, ids=str)
def test_every_tiling_in_every_layout(choice, layout):
    for k_steps in 1, 2, 3, 19:  # below and above the pipeline's depth
        check(choice, layout, k_steps=k_steps, batch=(2,), pad=8)


@pytest.mark.parametrize(("choice", "layout"), list(zip(SPLIT, itertools.cycle(LAYOUTS))), ids=str)
def test_every_split(choice, layout):
    for slices in 2, 3, 4:
        for k_steps in 4, 5, 19:
            check(choice._replace(slices=slices), layout, k_steps=k_steps, batch=(2,), pad=8)


@pytest.mark.parametrize(
    "variant",
    [
        {"dtype": FP16},
        {"out_dtype": FP32},
        {"pad": 3, "offset": 1},
        {"out_dtype": FP32, "pad": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("choice", KINDS, ids=str)
def test_other_types_and_outputs(choice, variant):
    plan = check(choice, **variant)
    assert not ("pad" in variant and plan.config.spec.tma_store)


@pytest.mark.parametrize("choice", KINDS, ids=str)
def test_promoted_sums(choice):
    tiling = next(e.tiling for e in reversed(tilings.entries()) if e.swapped == choice.swapped)
    assert check(
        choice._replace(tiling=tiling), out_dtype=FP32, k_steps=67
    ).config.spec.promote_every


@pytest.mark.parametrize("choice", UNSPLIT, ids=str)
def test_direct_store_of_odd_sizes(choice):
    m, n, k = ragged_sizes(choice, 3)
    a, b = integers((m - 3, k), BF16), integers((k, n - 5), BF16, "t")
    for pad, offset in (0, 0), (2, 3), (5, 0), (1, 4):
        out = embedded((m - 3, n - 5), BF16, pad=pad, offset=offset)
        plan = plan_with(BACKEND, choice, a, b, out, sm_count=FEW_SMS)
        assert_exact(run_plan(plan, a, b, out), a.double() @ b.double())
        assert_guards_intact(out)


@pytest.mark.parametrize("addend_kind", ["row", "column", "matrix"])
@pytest.mark.parametrize("choice", KINDS, ids=str)
def test_the_epilogue_runs_once(choice, addend_kind):
    m, n, k = ragged_sizes(choice, 7)
    a, b = integers((2, m, k), BF16), integers((2, k, n), BF16, "t")
    addend = integers({"row": (n,), "column": (2, m, 1), "matrix": (m, n)}[addend_kind], BF16)
    out = embedded((2, m, n), BF16)
    plan = plan_with(BACKEND, choice, a, b, out, addend, scaled=True, sm_count=FEW_SMS)
    run_plan(plan, a, b, out, addend, alpha=0.5, beta=-3.0)
    assert_exact(out, 0.5 * a.double() @ b.double() - 3 * addend.double())
    assert_guards_intact(out)


@pytest.mark.parametrize("choice", KINDS[:4], ids=str)
def test_an_output_that_is_its_own_addend_is_added_once(choice):
    m, n, k = ragged_sizes(choice, 4)
    for rows, cols in (m, n), (1, n), (m, 1):
        a, b, out = (
            integers((rows, k), BF16),
            integers((k, cols), BF16, "t"),
            integers((rows, cols), BF16),
        )
        expected = a.double() @ b.double() + out.double()
        assert_exact(
            run_plan(plan_with(BACKEND, choice, a, b, out, out, sm_count=2), a, b, out, out),
            expected,
        )


@pytest.mark.parametrize("choice", KINDS, ids=str)
def test_two_batch_levels_with_broadcasts(choice):
    m, n, k = ragged_sizes(choice, 4)
    a, b = integers((3, 1, m, k), BF16), integers((1, 2, k, n), BF16, "t")
    out = embedded((3, 2, m, n), BF16)
    plan = plan_with(BACKEND, choice, a, b, out, sm_count=FEW_SMS)
    assert not plan.repacks
    assert_exact(run_plan(plan, a, b, out), a.double() @ b.double())


@pytest.mark.parametrize("choice", KINDS, ids=str)
def test_accurate_and_repeatable_on_the_whole_gpu(choice):
    m, n, k = (1536, 6144, 2048) if choice.split is None else (512, 1024, 4096)
    a, b, out = normal((m, k), BF16), normal((k, n), BF16, "t"), embedded((m, n), BF16)
    plan = plan_with(BACKEND, choice, a, b, out)
    first = run_plan(plan, a, b, out).clone()
    assert_accurate(first, a, b, a @ b)
    for _ in range(20):
        assert torch.equal(run_plan(plan, a, b, out.zero_()), first)


def float32_choices(tf32):
    """Those whose tiling can run float32."""
    large, arch = problem(512, 512, 4096, "nt", FP32, tf32=tf32), ARCHS[f"sm_{BACKEND.name[2:]}"]
    candidate = candidates(BACKEND, large, arch, Options("cute"))[0]

    def can_run(choice):
        with contextlib.suppress(ConfigError):
            return realise(candidate._replace(choice=choice), arch)

    return list(filter(can_run, UNSPLIT + SPLIT))


@pytest.mark.parametrize(
    ("choice", "layout"), list(zip(float32_choices(True), itertools.cycle(LAYOUTS))), ids=str
)
def test_tf32(choice, layout):
    m, n, k = ragged_sizes(choice, 5)
    a, b = integers((2, m, k), FP32, layout[0]), integers((2, k, n), FP32, layout[1])
    out = embedded((2, m, n), FP32)
    with support.allowing_tf32(), hybrid.options(backend="cute", sm_count=FEW_SMS):
        request = Request.of(a, b, out=out)
    whole, arch, plans = normalise(request.problem), request.arch(), []
    for way in BACKEND.ways(whole, arch, request.options):
        with contextlib.suppress(ConfigError):  # its B would not run along K
            plans.append(realise(Candidate(0.0, BACKEND, way, validate(whole, way), choice), arch))
    assert plans
    for plan in plans:
        assert_exact(run_plan(plan, a, b, out.fill_(torch.nan)), a.double() @ b.double())
        assert_guards_intact(out)


@pytest.mark.parametrize("choice", float32_choices(False), ids=str)
def test_float32_in_parts(choice):
    m, n, k = ragged_sizes(choice, 4)
    # Values of three parts by values of one, and of two by two, take all six products. They are
    # sparse, so that their sums stay exact.
    for a_scale, b_scale in (2**17 + 2**9 + 1, 1), (1, 2**17 + 2**9 + 1), (2**8 + 1, 2**8 + 1):
        a = integers((m, k), FP32).sign() * (integers((m, k), FP32) == 3) * a_scale
        b = integers((k, n), FP32).sign() * b_scale
        out = embedded((m, n), FP32)
        plan = plan_with(BACKEND, choice, a, b, out, sm_count=FEW_SMS)
        assert_exact(run_plan(plan, a, b, out), a.double() @ b.double())
        assert_guards_intact(out)
