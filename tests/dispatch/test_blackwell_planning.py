"""The tilings that the planner generates for Blackwell."""

import itertools

import pytest
import torch

from hybrid.dispatch import health
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.epilogue.graph import Preset
from hybrid.dispatch.problem.epilogue.presets import graph_of
from hybrid.dispatch.problem.formats import FORMATS, TF32
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.validation import normalise
from tests.cute_kernels.tilings import ALL_OF_BLACKWELL
from tests.dispatch.problems import fused_problem, meta, problem
from tests.support import grouped_request, scaled_request

ARCH, OPTIONS = ARCHS["sm_100"], Options("cute")


def offered(call):
    return planner.candidates(REGISTRY["sm100"], normalise(call), ARCH, OPTIONS)


@pytest.mark.parametrize(
    ("sizes", "tiling", "swapped"),
    [
        ((8192, 8192, 8192), "256x256 2cta", False),
        ((512, 37 * 192, 8192), "256x192 2cta", False),  # one full wave of 74 pairs
        ((8, 148 * 128, 4096), "128x32 1cta", True),
        ((192, 74 * 256, 4096), "256x192 2cta", True),
    ],
)
def test_tiles_fill_the_gpu(sizes, tiling, swapped):
    choice = planner.make_plan(problem(*sizes), ARCH, OPTIONS).choice
    assert (str(choice.tiling), choice.swapped) == (tiling, swapped)


@pytest.mark.parametrize(
    ("rows_each", "tiling", "swapped"), [(4096, "256x256 2cta", False), (8, "x32 1cta", True)]
)
def test_tiles_suit_a_mean_group(rows_each, tiling, swapped):
    a, b = (
        meta(*shape, dtype=torch.bfloat16) for shape in ((64 * rows_each, 4096), (64, 4096, 4096))
    )
    call = grouped_request(a, b, meta(64, dtype=torch.int32)).problem
    choice = planner.make_plan(call, ARCH, OPTIONS).choice
    assert str(choice.tiling).endswith(tiling)
    assert (choice.swapped, choice.split) == (swapped, None)


def test_an_unusual_width_is_offered_only_where_it_saves_a_tile():
    tilings = {c.choice.tiling for c in offered(problem(4096, 320, 4096))}
    assert {t.tile_n for t in tilings if t.cluster_ctas == 1} == {32, 64, 96, 128, 160, 256}


@pytest.mark.parametrize(
    "fusion", [Op(), Op(activation="silu", gated=True), Op(row_sums="sum")], ids=str
)
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=["plain", "promoted"])
def test_every_candidate_is_a_kernel_that_the_emulator_tries(fusion, out_dtype):
    for m, n in itertools.product((1, 100, 200, 3000), (16, 320, 7168)):
        call = fused_problem(m, n, 8192, fusion)
        for candidate in offered(call.with_matrices({"out": call.out._replace(dtype=out_dtype)})):
            assert planner.realise(candidate, ARCH).config.tiling in ALL_OF_BLACKWELL


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_problem_that_has_no_kernel_goes_to_triton(batch_invariant):
    call = problem(4096, 512, 4096, dtype=torch.float32, fusion=Op(row_sums="sum"))
    plan = planner.make_plan(call.with_format(TF32), ARCH, Options(batch_invariant=batch_invariant))
    assert (plan.backend, plan.rejected["sm100"]) == ("triton", "none of its tilings fits sm_100")


def microscaled(name, m=4096, n=4096, k=4096, swizzled=True, **keywords):
    own = FORMATS[name]
    a = meta(m, k // own.packing, dtype=own.dtype)
    b = meta(k // own.packing, n, dtype=own.dtype, layout="t")
    blocks = k // own.scale_block
    shapes = (m, blocks), (blocks, n)
    if swizzled:
        shapes = ((-(-lines // 128) * -(-blocks // 4) * 512,) for lines in (m, n))
    scales = (meta(*shape, dtype=own.scale_dtype) for shape in shapes)
    return scaled_request(a, b, *scales, **keywords).problem


@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("keywords", "reason"),
    [({}, None), ({"swizzled": False}, "swizzled tiles"), ({"k": 2912}, "padding along K")],
)
def test_microscales_are_repacked_only_where_they_must_be(arch, name, keywords, reason):
    plan = planner.make_plan(microscaled(name, **keywords), ARCHS[arch], Options())
    assert plan.kernel == "sm100"
    assert [reason in repack.reason for repack in plan.repacks] == [True, True] * bool(reason)


def test_swizzling_needs_triton(monkeypatch):
    monkeypatch.setattr(health, "failure", {"triton": "it cannot build"}.get)
    assert planner.make_plan(microscaled("nvfp4"), ARCH, Options()).kernel == "sm100"
    plan = planner.make_plan(microscaled("nvfp4", swizzled=False), ARCH, Options())
    assert plan.rejected["sm100"] == "Triton swizzles the scales, and it cannot build"


def gated(call):
    out = call.out._replace(cols=call.n // 2)
    return call.with_graph(graph_of(Preset(activation="silu", gated=True))).with_matrices(
        {"out": out}
    )


def test_a_gates_microscales_take_the_widest_tile_or_go_to_triton():
    for options in Options(), Options(batch_invariant=True):
        plan = planner.make_plan(gated(microscaled("mxfp8", m=16)), ARCH, options)
        assert (plan.kernel, plan.choice.tiling.tile_n) == ("sm100", 256)
    plan = planner.make_plan(gated(microscaled("mxfp8", out_dtype=torch.float32)), ARCH, Options())
    assert "too wide for promoted sums" in plan.rejected["sm100"]
