"""The portable kernel's generated tilings."""

import itertools
from dataclasses import replace

import pytest
import torch

from hybrid.cli.harness.planning import request_for
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.plan import Choice
from hybrid.dispatch.problem.validation import normalise
from hybrid.triton_kernels.config import Tiling
from tests import weights
from tests.dispatch.problems import fused_problem, problem

TRITON = REGISTRY["triton"]
BF16, FP32 = torch.bfloat16, torch.float32


def offered(some, name, **options):
    found = planner.candidates(TRITON, some, ARCHS[name], Options("triton", **options))
    return [candidate.choice for candidate in found]


@pytest.mark.parametrize("name", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100"])
def test_every_size_has_tilings_and_none_is_twice_its_size(name):
    for m, n, dtype in itertools.product((1, 24, 100, 5000), (8, 24, 100, 5000), (BF16, FP32)):
        for choice in offered(problem(m, n, 256, dtype=dtype), name):
            assert choice.tiling.tile_m < max(2 * m, 17)
            assert choice.tiling.tile_n < max(2 * n, 17)


@pytest.mark.parametrize("name", ["sm_80", "sm_86", "sm_90", "sm_100"])
@pytest.mark.parametrize("kind", [{}, {"dtype": FP32}, {"dtype": FP32, "tf32": True}], ids=str)
def test_batch_invariant_mode_has_one_tile_for_every_m_and_every_repack(name, kind):
    for n, k in (24, 4096), (4096, 4099), (70, 40):
        choices = itertools.chain.from_iterable(
            offered(problem(m, n, k, **kind), name, batch_invariant=True) for m in (1, 50, 9000)
        )
        assert len({choice.tiling for choice in choices}) == 1


@pytest.mark.parametrize("name", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100"])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_narrow_loads_leave_a_tiling_that_needs_no_repack(name, batch_invariant):
    sizes = itertools.product((1, 23, 50, 100, 5001), (1, 13, 23, 100, 5001), (17, 203))
    options = Options("triton", batch_invariant=batch_invariant)
    for size, layout, dtype in itertools.product(sizes, ("nt", "nn", "tn"), (BF16, FP32)):
        some = normalise(problem(*size, layout, dtype))
        assert planner.candidates(TRITON, some, ARCHS[name], options, allow_copies=False)


@pytest.mark.parametrize("keys", [702, 708])
def test_waves_of_narrow_loads_take_short_steps_under_wgmma(keys):
    def tilings(heads):
        some = normalise(problem(keys, 128, keys, "nn", batch=(heads,)))
        found = planner.candidates(TRITON, some, ARCHS["sm_90"], Options(), allow_copies=False)
        return {(x.choice.tiling.tile_m, x.choice.tiling.tile_k) for x in found}

    assert max(tilings(100)) == (64, 32)
    assert (128, 64) in tilings(10)


def test_only_a_kernel_with_one_set_of_sums_has_four_warps_on_a_large_tile():
    def warps(some):
        return {x.tiling.warps for x in offered(some, "sm_80") if x.tiling.area == 128 * 128}

    assert warps(problem(4096, 4096, 4096)) == {4}
    assert warps(fused_problem(4096, 4096, 4096, Op(row_sums="sum"))) == {8}


@pytest.mark.parametrize(
    ("name", "width"),
    [("sm_80", 64), ("sm_80", 128), ("sm_86", 64), ("sm_90", 64), ("sm_120", 64)],
)
def test_a_single_wave_has_more_of_k_in_flight_and_no_masked_step(name, width):
    def ring(m, n, k):
        choices = offered(problem(m, n, k, "nt"), name, split_k=1)
        tiling = next(x for x, *_ in choices if (x.tile_m, x.tile_n) == (64, width))
        assert k % tiling.tile_k == 0
        return tiling.stages * tiling.tile_k

    assert ring(64, 1024, 4096) >= ring(64, 1024, 1600) > ring(64, 16384, 4096)


def test_a_split_costs_more_where_its_second_kernel_cannot_start_early():
    def cost_of_splitting(name):
        arch = replace(ARCHS["sm_80"], capability=ARCHS[name].capability)
        found = planner.candidates(TRITON, problem(16, 256, 4096, "nt"), arch, Options("triton"))
        us = {x.choice.slices > 1: x.estimate_us for x in found if x.choice.tiling.tile_n == 64}
        return us[True] - us[False]

    assert cost_of_splitting("sm_80") > cost_of_splitting("sm_120") + 1


@pytest.mark.parametrize(("k", "splits"), [(768, False), (5120, True)])
def test_a_weight_that_leaves_sms_idle_is_split_unless_it_is_short(k, splits):
    shape = Shape(12, 5120, k, layout="nt", op="weights_int4_g128")
    chosen = planner.make_plan(request_for(shape).problem, ARCHS["sm_80"], Options())
    assert (chosen.choice.slices > 1) == splits


def test_only_a_weights_tile_has_eight_rows():
    assert weights.plan("int4_g128", 8, "sm_80").choice.tiling.tile_m == 8
    assert weights.plan("int4_g128", 9, "sm_80").choice.tiling.tile_m == 16
    with pytest.raises(ValueError, match="packed weight"):
        TRITON.configure(problem(8, 64, 64), ARCHS["sm_80"], Choice(Tiling(8, 64, 64, 4, 3)))


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_unaligned_float32_is_offered_wgmma_with_registers_to_spare(layout):
    some = normalise(problem(5001, 67, 69, layout, FP32))
    offers = (x for _, x in TRITON.alternatives(some, ARCHS["sm_90"], Options()))
    configs = [TRITON.configure(some, ARCHS["sm_90"], x)[0] for x in offers if x.tiling.bf16x3]
    assert min(x.registers for x in configs if x.tiling.fills_warpgroups) >= 128


@pytest.mark.parametrize(("m", "n", "vector"), [(50_000, 40, 2), (500, 40, 4), (50_000, 400, 4)])
def test_a_small_float32_b_that_many_tiles_read_is_copied_through_l1(m, n, vector):
    choice = Choice(Tiling(64, 64, 32, 4, 3, bf16x3=True))
    config, _ = TRITON.configure(problem(m, n, 96, "nt", FP32), ARCHS["sm_90"], choice)
    assert (config.a.vector, config.b.vector) == (4, vector)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_a_large_unaligned_tf32_product_is_copied(layout):
    some = problem(1201, 1003, 999, layout, FP32, tf32=True)
    assert planner.make_plan(some, ARCHS["sm_90"], Options()).repacks
