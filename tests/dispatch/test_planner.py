"""Planning, for every GPU of the table. None is needed."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.planner import candidates, make_plan, realise
from hybrid.dispatch.problem import Matrix
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.validation import UnusableError
from hybrid.dispatch.problem.workspace import WORKSPACE_LIMIT
from tests.dispatch.problems import fused_problem, fused_problems, problem, problems, seeded

HOPPER = ARCHS["sm_90"]

archs = st.builds(
    dataclasses.replace, st.sampled_from(list(ARCHS.values())), sm_count=st.integers(1, 200)
)
any_options = st.builds(
    Options,
    backend=st.sampled_from([None, None, "triton"]),
    split_k=st.sampled_from([None, None, 1, 2, 7, 1000]),
    split_k_mode=st.sampled_from([None, "serial", "parallel"]),
    batch_invariant=st.booleans(),
)


def plan(*sizes, options=Options(), arch=HOPPER, **details):  # noqa: B008 (immutable)
    return make_plan(problem(*sizes, **details), arch, options)


@seeded
@given(problems | fused_problems(), archs, any_options)
def test_every_problem_gets_a_plan_that_keeps_the_contracts(problem, arch, options):
    chosen = make_plan(problem, arch, options)
    assert chosen == make_plan(problem, arch, options)
    needs_ours = options.backend is not None or options.batch_invariant
    assert (chosen.backend == "torch") == (arch.capability < 80 and not needs_ours)
    assert chosen.workspace.bytes <= WORKSPACE_LIMIT
    assert chosen.reason in str(chosen)
    if chosen.choice is not None and chosen.choice.slices > 1:
        assert not options.batch_invariant
        assert options.split_k_mode in (None, chosen.choice.split)
        assert chosen.choice.slices <= (options.split_k or problem.k)


@seeded
@given(problems | fused_problems(), st.integers(1, 132), any_options)
def test_every_hopper_candidate_is_a_legal_kernel(problem, sm_count, options):
    arch, backend = dataclasses.replace(HOPPER, sm_count=sm_count), REGISTRY["sm90"]
    try:
        forced = options._replace(backend="cute")
        found = candidates(backend, problem, arch, forced, offer=backend.alternatives)
    except UnusableError:
        assert problem.b.matrix.dtype == torch.float32
        return
    for candidate in found[::7] + candidates(backend, problem, arch, forced):
        chosen = realise(candidate, arch)
        assert chosen.choice.slices <= -(-chosen.problem.k // chosen.config.worker_tile[2])
        if chosen.choice.split == "cluster":
            assert chosen.choice.slices * chosen.choice.tiling.cluster_ctas <= 8


def test_a_large_aligned_gemm_needs_nothing_but_its_output():
    chosen = plan(4096, 4096, 4096)
    assert (chosen.backend, chosen.repacks, chosen.workspace.bytes) == ("cute", (), 0)
    assert "triton" in chosen.rejected


def test_few_rows_take_the_narrow_side_of_the_tile():
    choice = plan(4, 5120, 5120).choice
    assert choice.swapped
    assert choice.tiling.tile_n <= 16


def test_a_deep_narrow_product_is_split():
    assert plan(128, 384, 50_000 * 8, "tn").choice.slices > 8


def test_padding_is_weighed_against_loading_directly():
    assert [repack.operand for repack in plan(3001, 3001, 3001).repacks] == ["a", "b"]
    assert plan(17, 19, 21).repacks == ()
    assert plan(3001, 3001, 3001, arch=ARCHS["sm_80"]).repacks


def test_many_broadcast_matrices_are_not_copied():
    shared = problem(64, 64, 64, batch=(500,))
    shared = shared.with_matrices({"a": shared.a.matrix._replace(batch_strides=(0,))})
    assert make_plan(shared, HOPPER, Options()).repacks == ()


def test_without_copies_the_plan_has_none():
    chosen = make_plan(problem(3001, 3001, 3001), HOPPER, Options(), allow_copies=False)
    assert (chosen.backend, chosen.repacks) == ("triton", ())


@pytest.mark.parametrize("backend", ["cute", "triton"])
@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_forced_split_is_cut_down_only_as_far_as_it_must_be(backend, mode):
    options = Options(backend, split_k=8, split_k_mode=mode)
    choice = plan(1024, 1024, 8192, options=options).choice
    assert (choice.split, choice.slices) == (mode, 8)
    assert plan(1024, 1024, 8, options=options).choice.slices == 1
    assert plan(16384, 16384, 8192, options=options).choice.slices == 1


@pytest.mark.parametrize(
    ("fusion", "asked", "mode"),
    [
        (Op(activation="silu", gated=True), None, "serial"),
        (Op(row_sums="sum"), "serial", "serial"),
        (Op(row_sums="sum"), "parallel", "parallel"),
    ],
)
def test_fused_kernels_split_when_asked_to(fusion, asked, mode):
    options = Options("cute", split_k=8, split_k_mode=asked)
    choice = make_plan(fused_problem(1024, 1024, 8192, fusion), HOPPER, options).choice
    assert (choice.split, choice.slices) == (mode, 8)


@pytest.mark.parametrize(
    ("backend", "split", "slices", "rule"),
    [
        ("cute", "serial", 4, "K has 2 steps, which do not make 4 slices"),
        ("triton", "parallel", 4, "K has 2 steps, which do not make 4 slices"),
        ("cute", "cluster", 9, "a cluster has at most 8 CTAs"),
    ],
)
def test_a_split_that_would_leave_a_worker_empty_is_refused(backend, split, slices, rule):
    small = problem(2048, 2048, 128)
    backend = REGISTRY[make_plan(small, HOPPER, Options(backend)).kernel]
    offered = candidates(backend, small, HOPPER, Options())
    candidate = next(c for c in offered if not getattr(c.choice.tiling, "pingpong", False))
    choice = candidate.choice._replace(split=split, slices=slices)
    with pytest.raises(UnusableError, match=rule):
        realise(candidate._replace(choice=choice), HOPPER)


@pytest.mark.parametrize("backend", ["cute", "triton"])
def test_long_sums_into_float32_are_promoted(backend):
    def promoted(k, out_dtype):
        out = Matrix(out_dtype, 4096, 4096, 4096, 1)
        return "promoted" in str(plan(4096, 4096, k, out=out, options=Options(backend)).config)

    assert promoted(4096, torch.float32)
    assert not promoted(2048, torch.float32)
    assert not promoted(4096, torch.bfloat16)


@pytest.mark.parametrize("m", [16, 33, 72])
def test_the_padding_of_partial_sums_counts_towards_the_limit(m):
    by_columns = Matrix(torch.bfloat16, m, 32768, 1, m)
    chosen = plan(m, 32768, 4096, out=by_columns, options=Options(split_k=32))
    assert chosen.choice.slices > 1
    assert chosen.workspace.bytes <= WORKSPACE_LIMIT


@pytest.mark.parametrize("k", [4096, 4099])
def test_batch_invariant_plans_keep_one_back_end_and_one_order_of_k(k):
    plans = [plan(m, 256, k, options=Options(batch_invariant=True)) for m in (1, 9, 200, 9000)]
    assert {(p.backend, p.choice.slices, p.workspace.bytes) for p in plans} == {("cute", 1, 0)}


@pytest.mark.parametrize("sm_count", [1, 2, 3, 101])
def test_a_plan_leaves_the_other_sms_free(sm_count):
    arch = dataclasses.replace(HOPPER, sm_count=sm_count)
    chosen = plan(8192, 8192, 1024, arch=arch)
    seen = chosen.problem.T if chosen.choice.swapped else chosen.problem
    workers = REGISTRY["sm90"].partition(seen.extents, arch, chosen.choice).workers
    assert workers * chosen.choice.tiling.cluster_ctas <= sm_count


@pytest.mark.parametrize(
    ("arch", "dtype", "cause"),
    [("sm_90", torch.float64, "not float64"), ("sm_80", torch.float16, "no kernel for sm_80")],
)
def test_a_forced_back_end_raises_with_the_cause(arch, dtype, cause):
    with pytest.raises(UnusableError, match=f'backend="cute" cannot run .*{cause}'):
        plan(64, 64, 64, dtype=dtype, arch=ARCHS[arch], options=Options("cute"))


def test_explain_prints_the_repacks_and_the_losers():
    a = torch.empty(4095, 4099, dtype=torch.half, device="meta")
    text = str(hybrid.explain(a, a.T, arch="sm_90"))
    assert "a: padded copy" in text
    assert "one is 8198 bytes" in text
    assert "triton: estimated at" in text


@pytest.mark.parametrize("name", [name for name in ARCHS if ARCHS[name].has_tensor_core_code])
def test_a_large_product_gets_large_triton_tiles(name):
    tiling = plan(4096, 4096, 4096, options=Options("triton"), arch=ARCHS[name]).choice.tiling
    assert min(tiling.tile_m, tiling.tile_n) >= 128
