"""The FP8, int8 and grouped kernels of this machine's CuTe backend, against float64."""

import itertools

import pytest
import torch

from hybrid.cute_kernels.sm90.tiling import Tiling
from hybrid.dispatch.problem.plan import Choice
from tests import epilogues, groups, quantised, support
from tests.cute_kernels.tilings import BACKEND, PLAIN, PROMOTED_FP8, RAGGED, TWO_SLABS
from tests.quantised import E4M3, E5M2, FP32, INT8, Case, name_of

pytestmark = support.needs_cute

on_hopper = pytest.mark.skipif(BACKEND.name != "sm90", reason="these tilings are Hopper's")
FEW_SMS = 4  # so that each worker takes several tiles
SIZES = 536, 392, 1424  # several tiles each way, and more steps than any ring has stages
MANY_GROUPS = tuple(itertools.accumulate((i * i) % 9 for i in range(100)))  # four windows of them


def choices(entries, suits=lambda tiling: True):
    return [
        Choice(tiling, swapped, split, 3 if split else 1)
        for tiling, swapped, splits in entries
        for split in (*splits[:1], None)
        if suits(tiling)
    ]


def promotes(tiling):
    budget = 128 if tiling.consumers == 3 else 192
    return not tiling.pingpong and tiling.accumulator_registers + tiling.tile_n // 2 <= budget


def suits_int8(tiling):
    return tiling.tile_n <= 32 or tiling.tile_n % 16 == 0


def ids(value):
    return name_of(value) if isinstance(value, Case | groups.Case) else str(value)


@pytest.mark.parametrize(
    "case",
    quantised.SCALED + quantised.UNALIGNED + quantised.WEIGHT_GRADIENTS + quantised.INTEGER,
    ids=ids,
)
def test_the_planners_choice(case):
    if INT8 in case.dtypes and support.ARCH.name == "sm_103":
        pytest.skip("its tensor cores have no int8")
    quantised.check(BACKEND, case)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_value(dtype):
    quantised.check_every_value(BACKEND, dtype)


PROMOTED = [
    Case((536, 392, 1296), "block", scale_layout="packed"),  # its last step may have one block
    Case(SIZES, "row", (E4M3, E5M2), bias=FP32),
    Case(SIZES, "block", (E5M2, E4M3), out_dtype=FP32, accumulate=True, scale_layout="t"),
]


@on_hopper
@pytest.mark.parametrize(
    ("choice", "case"),
    [
        *zip(choices(PLAIN, promotes), itertools.cycle(PROMOTED)),
        *itertools.product(choices(PROMOTED_FP8), PROMOTED[:2]),
    ],
    ids=ids,
)
def test_every_promoted_tiling(choice, case):
    quantised.check(BACKEND, case, choice, sm_count=FEW_SMS)


@on_hopper
def test_packed_scales_may_end_within_a_vector():
    case = Case((299, 136, 1296), "block", scale_layout="packed")
    plan = quantised.check(BACKEND, case, choices(PROMOTED_FP8)[0], sm_count=FEW_SMS)
    assert plan.config.scale_rings[0].kind == "packed"


@on_hopper
@pytest.mark.parametrize(
    ("scaling", "layout", "packed"),
    [("block", "n", ["scale_a"]), ("line", "t", ["scale_a", "scale_b"])],
)
def test_scales_are_packed_by_a_repack(scaling, layout, packed):
    case = Case((1025, 521, 2064), scaling, scale_layout=layout)
    plan = quantised.check(BACKEND, case, sm_count=2)
    assert [repack.operand for repack in plan.repacks] == packed


UNPROMOTED = [
    Case(SIZES, None, (INT8, INT8), out_dtype=torch.int32),
    Case(SIZES, "row", (INT8, INT8)),
    Case(SIZES, "tensor", fast_accum=True),
]


@on_hopper
@pytest.mark.parametrize(
    ("choice", "case"),
    [
        *zip(
            [Choice(*entry[:2]) for entry in PLAIN if suits_int8(entry.tiling)],
            itertools.cycle(UNPROMOTED),
        ),
        *(
            (Choice(*PLAIN[-1][:2], split, 3), case)
            for split, case in itertools.product(PLAIN[-1].splits, UNPROMOTED[:2])
        ),
    ],
    ids=ids,
)
def test_every_unpromoted_tiling(choice, case):
    quantised.check(BACKEND, case, choice, sm_count=FEW_SMS)


@pytest.mark.parametrize("case", groups.PLAIN + groups.UNALIGNED + groups.SCALED, ids=ids)
def test_the_planners_choice_for_groups(case):
    for offsets in groups.OFFSETS.values():
        groups.check(BACKEND, case, offsets)


@on_hopper
@pytest.mark.parametrize(
    ("case", "choice"),
    [
        (case, choice)
        for case in (*groups.PLAIN, groups.SCALED[1], groups.SCALED[5])
        for choice in choices(RAGGED[case.ragged])
        if not case.scaling or promotes(choice.tiling)
    ]
    + [(groups.SCALED[0], Choice(TWO_SLABS))],
    ids=ids,
)
def test_every_grouped_tiling(case, choice):
    for offsets in *groups.OFFSETS.values(), MANY_GROUPS:
        groups.check(BACKEND, case, offsets, choice, sm_count=FEW_SMS)


@on_hopper
@pytest.mark.parametrize(
    ("choice", "keywords"),
    [
        (Choice(Tiling(128, 256, cluster_m=2)), {}),
        (Choice(Tiling(128, 256)), {"gated": True}),
        (Choice(Tiling(128, 128, pingpong=True)), {"offsets": (3, 150, 290)}),
        (Choice(Tiling(256, 128, cluster_n=2)), {}),
        (Choice(Tiling(64, 128, consumers=1), False, "cluster", 3), {}),
        (Choice(Tiling(128, 128), False, "serial", 2), {}),
    ],
    ids=ids,
)
def test_fp8_results(choice, keywords):
    epilogues.check_quantized(BACKEND, choice, (300, 640, 392), **keywords, sm_count=FEW_SMS)


@on_hopper
@pytest.mark.parametrize(
    "choice",
    [
        Choice(Tiling(128, 256, cluster_m=2)),
        Choice(Tiling(128, 128, pingpong=True)),
        Choice(Tiling(192, 128, consumers=3)),
        Choice(Tiling(256, 64)),
        Choice(Tiling(64, 40, 128, consumers=1)),
        Choice(Tiling(64, 8, 128, consumers=1), True),
        Choice(Tiling(128, 72, cluster_n=2), True),
    ],
    ids=ids,
)
def test_gathered_rows(choice):
    for offsets in *groups.OFFSETS.values(), MANY_GROUPS:
        groups.check_gathered(BACKEND, choice, offsets, sm_count=FEW_SMS)


@pytest.mark.parametrize("case", groups.PLAIN, ids=ids)
def test_groups_keep_their_nans_to_themselves(case):
    groups.check_isolation(BACKEND, case)


@pytest.mark.parametrize("case", [groups.SCALED[i] for i in (0, 1, 5)], ids=ids)
def test_the_scales_of_what_is_in_no_group_are_not_used(case):
    groups.check_unused_scales(BACKEND, case)
