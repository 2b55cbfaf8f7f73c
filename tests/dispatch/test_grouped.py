"""Grouped products as the dispatcher sees them: checks, plans, and offsets that change."""

import re

import pytest
import torch

import hybrid
from hybrid.dispatch.planning.planner import make_plan
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.validation import Requirements, normalise, validate
from hybrid.ops import calls
from tests import groups, support
from tests.dispatch.problems import gathered_problem, meta, plan_on
from tests.groups import LAYER, OFFSETS, SCALED, TOTAL, Case
from tests.quantised import BF16, E4M3, FP32, name_of, wide_values
from tests.support import assert_exact, by_kernel, expect_calls, grouped_request

SHAPES = {
    "m": ((300, 256), (4, 256, 200)),
    "n": ((4, 304, 256), (256, 200)),
    "k": ((304, 256), (256, 200)),
}


def request(ragged="m", scales=None, layout="nt", dtype=BF16, **changes):
    a, b = (
        meta(*shape, dtype=E4M3 if scales else dtype, layout=major)
        for shape, major in zip(SHAPES[ragged], layout, strict=True)
    )
    arguments = {"a": a, "b": b, "offs": meta(4, dtype=torch.int32)}
    if scales:
        arguments |= {"scale_a": meta(*scales[0]), "scale_b": meta(*scales[1])}
    return grouped_request(**arguments | changes)


@pytest.mark.parametrize(
    ("ragged", "scales", "words", "steps"),
    [
        ("m", ((300,), (4, 200)), "row and column", (0, 200)),
        ("m", ((300, 1), (4, 1, 200)), "row and column", (0, 200)),
        ("m", ((), (4,)), "tensor", (0, 1)),
        ("m", ((300, 2), (4, 2, 2)), "1x128 by 128x128", (0, 4)),
        ("n", ((4, 304), (200,)), "row and column", (304, 0)),
        ("n", ((4, 304, 2), (2, 200)), "1x128 by 1x128", (608, 0)),
        ("k", ((4 * 304,), (4 * 200,)), "row and column", (304, 200)),
    ],
)
def test_each_group_finds_its_scales(ragged, scales, words, steps):
    problem = request(ragged, scales).problem
    assert f"{ragged.upper()} ragged in 4 groups, float8_e4m3fn nt, {words} scales" in str(problem)
    assert (*problem.a.scales.matrix.batch_strides, *problem.b.scales.matrix.batch_strides) == steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offs": None}, "offs is needed when a and b have 2 and 3 dimensions"),
        ({"a": meta(4, 300, 256, dtype=BF16)}, "offs must be None"),
        ({"offs": meta(4, dtype=torch.int64)}, "offs must be int32, not int64"),
        ({"offs": meta(4, 1, dtype=torch.int32)}, "offs must have 1 dimension, not 2"),
        ({"offs": meta(5, dtype=torch.int32)}, "b and offs must have as many groups, not 4 and 5"),
        ({"offs": torch.zeros(4, dtype=torch.int32)}, "offs must be on a's device"),
        ({"a": meta(256, dtype=BF16)}, "must have 2 or 3 dimensions, not 1 and 3"),
        ({"a": meta(300, 255, dtype=BF16)}, "has K = 255"),
        ({"a": meta(300, 256)}, "the same dtype, not float32 and bfloat16"),
        ({"dtype": E4M3}, "scale_a and scale_b are needed for float8_e4m3fn"),
        ({"scale_a": meta()}, "must be given together, and scale_b is None"),
        ({"scales": ((300,), (200,))}, "(300,) or (300, 1) with (4, 200) or (4, 1, 200)"),
        ({"ragged": "k", "scales": ((304, 2), (2, 2))}, "(1216,) with (800,)"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        request(**changes)


@pytest.mark.parametrize(
    ("ragged", "layout", "repacked"), [("m", "tn", ["a"]), ("n", "tn", ["b"]), ("k", "tn", [])]
)
def test_tma_never_starts_a_line_at_a_group(ragged, layout, repacked):
    problem = normalise(request(ragged, layout=layout).problem)
    _, repacks = validate(problem, Requirements(frozenset({"bfloat16"}), "tma"))
    assert [(r.operand, r.word) for r in repacks] == [(name, "transposed") for name in repacked]


def test_groups_without_rows_cost_no_traffic():
    problem = request(a=meta(2, 256, dtype=BF16)).problem
    assert problem.traffic_bytes == 2 * (2 * 256 + 2 * 256 * 200 + 2 * 200)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("ragged", SHAPES)
def test_a_plan_is_one_launch_whatever_the_options(ragged, dtype):
    plan = plan_on("sm_80", request(ragged, dtype=dtype), split_k=4)
    assert (plan.backend, plan.choice.split, plan.fallback) == ("triton", None, None)


@pytest.mark.parametrize(("rows", "tile_m"), [(512, 16), (131072, 128)])
def test_tiles_suit_the_size_of_a_group(rows, tile_m):
    a, b = meta(rows, 2048, dtype=BF16), meta(128, 2048, 1536, dtype=BF16, layout="t")
    plan = plan_on("sm_80", grouped_request(a, b, meta(128, dtype=torch.int32)))
    assert plan.choice.tiling.tile_m == tile_m


@pytest.mark.parametrize("backend", support.BACKENDS)
def test_offsets_may_have_gaps(backend):
    (a, b, offs, *_), reference = groups.inputs(Case("m", (16, 72, 136)), (5, 14))
    with expect_calls(backend):
        result = by_kernel(calls.grouped(a, b, offs.repeat_interleave(2)[::2], backend=backend))
    assert_exact(result, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton"])
@pytest.mark.parametrize("case", [LAYER[0], LAYER[2], SCALED[2]], ids=name_of)
def test_a_cuda_graph_follows_its_offsets(case, backend):
    (a, b, offs, *scales), _ = groups.inputs(case, OFFSETS["uneven"])
    left, right = wide_values(a), wide_values(b)
    if case.scaling:
        left, right = left * scales[0], right * scales[1]
    graph = torch.cuda.CUDAGraph()
    with hybrid.options(backend=backend), torch.cuda.graph(graph):
        result = by_kernel(calls.grouped(a, b, offs, *scales))
    for offsets in OFFSETS["uneven"], OFFSETS["hostile"], [0] * 7, [TOTAL] * 7:
        offs.copy_(torch.tensor(offsets, dtype=torch.int32))
        graph.replay()
        assert_exact(result, groups.expected(case.ragged, left, right, offsets))


@pytest.mark.parametrize(
    ("arch", "changes", "kernel"),
    [
        ("sm_90", {}, "sm90"),
        ("sm_90", {"layout": "n"}, "sm90"),
        ("sm_80", {"gated": True}, "triton"),
        # These are left to a copy and a grouped product, which is then planned as any other.
        ("sm_100", {}, "torch"),
        ("sm_90", {"width": 2047}, "torch"),
        ("sm_80", {"gated": True, "layout": "n"}, "torch"),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_only_a_gpus_first_backend_gathers_and_with_no_repack(arch, changes, kernel, tokens):
    plan = make_plan(gathered_problem(tokens, **changes), ARCHS[arch], Options())
    assert (plan.kernel, plan.repacks) == (kernel, ())
