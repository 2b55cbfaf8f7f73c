"""The Hopper mainloop that decodes a weight in registers.

A few cases always run, in the emulator if there is no GPU. The rest need a Hopper GPU or
`--emulate sm_90`.
"""

import contextlib

import pytest
import torch

import hybrid
from hybrid.cute_kernels.sm90.tiling import Tiling
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner
from hybrid.dispatch.problem.plan import Choice
from tests import weights
from tests.cute_kernels.binaries import local_memory_bytes, most_groups_in_flight, overlaps_wgmmas
from tests.cute_kernels.emulated import edited_ptx, needs_no_gpu
from tests.emulator.errors import KernelError
from tests.emulator.switch import emulating
from tests.quantised import name_of
from tests.support import ARCH, HAS_GPU, assert_exact, expect_calls, integers, needs_cute
from tests.weights import BF16, FP16, SCHEMES, Case, choosing

IS_HOPPER = ARCH is not None and ARCH.name == "sm_90"
on_hopper = [*needs_cute, pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")]


def swapped(*sizes, split=None, slices=1, **settings):
    return Choice(Tiling(*sizes, **settings), True, split, slices)


# N leaves a last tile that moves inward, and K ends inside a step, a group and a run.
SIZES = 13, 296, 600
NARROW = swapped(128, 16, 256, split="cluster", slices=2)
RESIDUAL = torch.empty(4096, 6144, dtype=BF16, device="meta")
ALWAYS = [
    (Case("int4_g128", SIZES, op="bias"), NARROW),
    (Case("nvfp4", (20, 288, 200), op="grouped_gated"), swapped(256, 16, 64)),
]
CHOICES = [
    (Case("uint4_g32", SIZES, FP16), swapped(64, 8, 256, consumers=1)),
    (Case("uint8_g64", SIZES), swapped(192, 16, 256, consumers=3, split="serial", slices=2)),
    (Case("int8", (70, 296, 296), op="residual"), swapped(256, 40, 128)),
    (Case("fp8_g128", (300, 520, 200)), swapped(128, 256, cluster_m=2)),
    (Case("mxfp4", (150, 296, 200), FP16), swapped(64, 64, pingpong=True)),
    (Case("nvfp4", SIZES, op="bias"), swapped(128, 16, 128, split="parallel", slices=3)),
    (Case("int4_g64", (9, 416, 520), op="gated"), swapped(128, 16, 256, consumers=1)),
    (Case("uint4_g128", (90, 160, 264), op="gated"), swapped(128, 48, pingpong=True)),
    (Case("int4", (50, 136, 264), op="grouped"), swapped(128, 24, 128)),
]


@pytest.fixture(autouse=True)
def _hopper():
    if ARCH is not None and not IS_HOPPER:
        pytest.skip("needs sm_90")
    with contextlib.nullcontext() if IS_HOPPER else emulating("sm_90"):
        yield


@pytest.mark.parametrize(
    ("case", "choice"),
    [pytest.param(*x, marks=[pytest.mark.gpu] * HAS_GPU, id=x[0].scheme) for x in ALWAYS]
    + [pytest.param(*x, marks=on_hopper, id=f"{x[0].scheme} {x[1]}") for x in CHOICES],
)
def test_tilings_are_exact(case, choice):
    with choosing(choice):
        weights.check(case, "cute", sm_count=2 * choice.slices)


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=on_hopper) for x in weights.CASES], ids=name_of
)
def test_the_planners_picks_are_exact(case):
    weights.check(case, "cute")


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", [pytest.param(x, marks=on_hopper) for x in SCHEMES])
def test_every_code_is_decoded_exactly(name, dtype):
    with choosing(swapped(128, 32)):
        weights.check_every_code(name, dtype, "cute")


@pytest.mark.parametrize("name", [pytest.param(x, marks=on_hopper) for x in ("mxfp4", "nvfp4")])
def test_a_scale_that_is_nan_shows_in_its_row_alone(name):
    dense = integers((256, 32), BF16)
    dense[7, 3] = torch.nan
    x = integers((32, 32), BF16)
    with choosing(swapped(128, 32)):
        out = hybrid.linear(x, hybrid.quantize_weight(dense, name), backend="cute")
    assert out.isnan().any(0).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("k", [pytest.param(2600, marks=on_hopper)])
def test_long_float32_sums_are_promoted(k):
    (weight, wide), x = weights.exact_weight("uint4_g64", 72, k), integers((9, k), BF16)
    with hybrid.options(backend="cute", split_k=1), expect_calls("cute"):
        assert hybrid.explain(x, weight.T, out_dtype=torch.float32).config.spec.promote_every
        assert_exact(hybrid.mm(x, weight.T, torch.float32), x.double() @ wide.T)


@pytest.mark.parametrize("op", [pytest.param(x, marks=on_hopper) for x in ("bias", "gated")])
def test_the_general_kernel_stands_in(op):
    own = swapped(128, 16, 256, consumers=1, split="cluster", slices=2)
    with choosing(own):
        plan = weights.plan("int4_g128", 13, "sm_90", 288, 600, gated=op == "gated")
    with choosing(planner.stand_in(plan).choice):
        weights.check(Case("int4_g128", (13, 288, 600), op=op), "cute")


@needs_no_gpu
def test_decoding_under_a_wgmma_that_reads_the_registers_is_caught():
    broken = edited_ptx(r"(wgmma\.wait_group\.sync\.aligned\s+)1", r"\g<1>9")
    with broken, choosing(ALWAYS[1][1]), pytest.raises(KernelError, match="in flight"):
        weights.check(ALWAYS[1][0], "cute", sm_count=2)


@pytest.mark.parametrize(
    ("name", "m", "more"),
    [
        ("int4_g128", 4096, {}),
        pytest.param("uint4_g32", 4096, {"residual": RESIDUAL}, marks=on_hopper),
        *(
            pytest.param(name, m, more, marks=on_hopper)
            for name in ("uint4_g32", "uint8", "nvfp4")
            for m, more in ((1, {}), (48, {"gated": True}), (200, {}), (4096, {"gated": True}))
        ),
    ],
)
def test_picks_neither_spill_nor_wait_for_each_wgmma(name, m, more):
    plan = weights.plan(name, m, "sm_90", **more)
    cubin = REGISTRY["sm90"].compile(plan.config, plan.arch)["kernel.cubin"]
    assert local_memory_bytes(cubin) == 0
    assert overlaps_wgmmas(cubin)
    assert most_groups_in_flight(cubin) == 2


@pytest.mark.parametrize(
    ("n", "more", "reason"),
    [(40, {"gated": True}, "multiple of 16"), (64, {"fn": lambda y: y.sum(-1)}, "reduction")],
)
def test_what_it_cannot_decode_goes_to_triton(n, more, reason):
    plan = weights.plan("int4", 8, "sm_90", n, **more)
    assert plan.backend == "triton"
    assert reason in plan.rejected["sm90"]
