"""MXFP8, MXFP4 and NVFP4 on Blackwell's tensor cores, on the GPU or under `--emulate sm_100`."""

import pytest
import torch

import hybrid
from hybrid.cute_kernels.sm100.config import Tiling
from hybrid.dispatch.problem.plan import Choice
from tests import groups, microscaled, quantised, support
from tests.cute_kernels.blackwell import check_microscaled, check_microscaled_fusion
from tests.cute_kernels.tilings import ALL_OF_BLACKWELL, BACKEND
from tests.microscaled import Case

pytestmark = [
    *support.needs_cute,
    pytest.mark.skipif(BACKEND.name != "sm100", reason="only tcgen05 takes these formats"),
]
NAMES = "mxfp8", "mxfp4", "nvfp4"
each_format = pytest.mark.parametrize("name", NAMES)


@pytest.mark.parametrize("case", microscaled.CASES, ids=quantised.name_of)
def test_the_planners_choice(case):
    microscaled.check(case, "cute")


@each_format
@pytest.mark.parametrize("tiling", [x for x in ALL_OF_BLACKWELL if x.tile_n % 64 == 0], ids=str)
def test_every_tiling(name, tiling):
    """Each CTA fills both accumulators and returns to the first."""
    sizes = tiling.tile_m + 24, 2 * tiling.tile_n + 24, 1536
    plan = check_microscaled(Choice(tiling), Case(name, sizes, swizzled=True))
    assert not plan.repacks


@pytest.mark.parametrize("layout", ["nn", "tn", "tt"])
@pytest.mark.parametrize("tiling", [Tiling(256, 64), Tiling(128, 192)], ids=str)
def test_mxfp8_of_either_major(layout, tiling):
    case = Case("mxfp8_e5m2", (272, 400, 272), layout=layout, other="mxfp8")
    plan = check_microscaled(Choice(tiling), case)
    assert [repack.operand for repack in plan.repacks] == ["scale_a", "scale_b"]


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        ("nvfp4", Choice(Tiling(128, 64), True, "parallel", 3)),
        ("mxfp4", Choice(Tiling(256, 128), False, "serial", 3)),
        ("mxfp8", Choice(Tiling(128, 256), False, "serial", 2)),
    ],
    ids=str,
)
def test_splits(name, choice):
    check_microscaled(choice, Case(name, (40, 280, 1056), two_levels=name == "nvfp4"))


@each_format
def test_promoted_sums(name):
    plan = check_microscaled(Choice(Tiling(256, 128)), Case(name, (136, 136, 4352), True))
    assert plan.config.spec.promote_every


@each_format
@pytest.mark.parametrize(("half", "repacked"), [(256, []), (168, ["scale_b"])])
def test_gates(name, half, repacked):
    plan = check_microscaled_fusion(name, (280, 2 * half, 256), gated=True, swizzled=True)
    assert [repack.operand for repack in plan.repacks] == repacked


@pytest.mark.parametrize(
    ("name", "ragged", "gated"),
    [("mxfp8", "m", False), ("mxfp4", "n", False), ("nvfp4", "m", True)],
)
def test_groups(name, ragged, gated):
    for offsets in groups.OFFSETS.values():
        check_microscaled_fusion(name, (groups.TOTAL, groups.TOTAL, 288), gated, ragged, offsets)


@pytest.mark.parametrize(
    "choice", [Choice(Tiling(256, 192)), Choice(Tiling(128, 64), True)], ids=str
)
def test_more_groups_than_are_read_at_once(choice):
    offsets = tuple(range(-3, 264, 2))
    check_microscaled_fusion("nvfp4", (groups.TOTAL, 24, 64), False, "m", offsets, choice=choice)


def test_a_stack_of_products():
    check_microscaled_fusion("mxfp4", (136, 72, 320), stack=3)


@each_format
def test_nan_in_the_padding_of_swizzled_scales_is_not_read(name):
    case = Case(name, (40, 72, 160), swizzled=True)
    (a, b, *scales), expected = microscaled.arguments(case)
    for scale in scales:
        codes = scale.view(torch.uint8)
        codes[codes == 0] = 0xFF  # no scale of the case has this code, and the padding has
    with hybrid.options(backend="cute"):
        support.assert_exact(hybrid.scaled_mm(a, b, *scales, out_dtype=torch.float32), expected)
