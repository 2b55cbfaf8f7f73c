"""The portable kernel's generated tilings, and those that tuning files name."""

import itertools

import pytest
import torch

from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner
from hybrid.dispatch.problem import Fusion
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options
from hybrid.triton_kernels.config import Tiling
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
            assert Tiling.parse(str(choice.tiling)) == choice.tiling


@pytest.mark.parametrize("name", ["sm_80", "sm_86", "sm_90", "sm_100"])
@pytest.mark.parametrize("kind", [{}, {"dtype": FP32}, {"dtype": FP32, "tf32": True}], ids=str)
def test_batch_invariant_mode_has_one_tile_for_every_m_and_every_repack(name, kind):
    for n, k in (24, 4096), (4096, 4099), (70, 40):
        choices = itertools.chain.from_iterable(
            offered(problem(m, n, k, **kind), name, batch_invariant=True) for m in (1, 50, 9000)
        )
        assert len({choice.tiling for choice in choices}) == 1


def test_only_a_kernel_with_one_set_of_sums_has_four_warps_on_a_large_tile():
    def warps(some):
        return {x.tiling.warps for x in offered(some, "sm_80") if x.tiling.area == 128 * 128}

    assert warps(problem(4096, 4096, 4096)) == {4}
    assert warps(fused_problem(4096, 4096, 4096, Fusion(reduction="sum"))) == {8}


@pytest.mark.parametrize(
    ("name", "some", "label"),
    [
        ("sm_80", problem(4096, 4096, 4096), "128x128x64 warps8 stages3"),
        ("sm_86", problem(8, 4096, 4096), "16x64x128 warps4 stages4"),
        ("sm_86", problem(8, 8, 4096), "128x256x32 warps8 stages3, parallel split-K x64"),
        (
            "sm_90",
            problem(380, 384, 1792, dtype=FP32),
            "128x128x32 warps8 stages3, parallel split-K x14",
        ),
        ("sm_90", problem(512, 512, 512, dtype=FP32), "128x64x32 warps8 stages2, split a, split b"),
        ("sm_90", problem(64, 64, 64, dtype=FP32), "64x64x32 warps4 stages3 bf16x3"),
    ],
)
def test_a_stored_winner_is_built_although_it_is_not_generated(name, some, label):
    def offer(*arguments):
        return TRITON.named(f"triton {label}", *arguments)

    found = planner.candidates(TRITON, some, ARCHS[name], Options(), offer=offer)
    assert f"triton {label}" in [planner.realise(x, ARCHS[name]).label for x in found]


@pytest.mark.parametrize(
    "label",
    [
        "64x64x32 warps4 stages3 bf16x3",
        "256x256x256 warps8 stages4",
        "64x64x64 warps4 stages4, triangle",
        "64x64",
    ],
)
def test_a_name_that_does_not_suit_the_problem_gives_no_choice(label):
    some = problem(512, 512, 512)
    assert list(TRITON.named(f"triton {label}", some, ARCHS["sm_80"], Options())) == []
