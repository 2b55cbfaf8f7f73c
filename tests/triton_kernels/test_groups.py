"""The grouped Triton kernel: compiled on a GPU, and otherwise interpreted."""

import pytest
import torch

from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.plan import Choice
from hybrid.triton_kernels.config import Tiling
from tests import groups, support
from tests.groups import FP32, LAYER, OFFSETS, PLAIN, SCALED, TOTAL, Case, check
from tests.quantised import INT8, name_of
from tests.support import on_gpu_but

pytestmark = support.runs_triton

TRITON = REGISTRY["triton"]
CHOICE = Choice(Tiling(128, 128, 64, 8, 3))
OTHER_TYPES = [
    Case("m", (TOTAL, 24, 40), dtypes=(FP32, FP32), out_dtype=FP32),
    Case("k", (24, 40, TOTAL), dtypes=(INT8, INT8), scaling="row"),
]


@pytest.mark.parametrize(
    "case",
    [
        *on_gpu_but(PLAIN, 0, 2, 4),
        *on_gpu_but(groups.UNALIGNED, 1, 2),
        *on_gpu_but(SCALED, 0, 4, 5, 6),
        *on_gpu_but(OTHER_TYPES, 1),
    ],
    ids=name_of,
)
def test_products(case):
    check(TRITON, case, choice=CHOICE)


@pytest.mark.parametrize("name", list(OFFSETS)[1:])
@pytest.mark.parametrize("case", [LAYER[0], *on_gpu_but([LAYER[2]]), SCALED[5]], ids=name_of)
def test_any_offsets(case, name):
    check(TRITON, case, OFFSETS[name], CHOICE)


@pytest.mark.parametrize(("name", "gated"), [("uneven", True), ("hostile", False)])
def test_gathered_rows(name, gated):
    groups.check_gathered(TRITON, CHOICE, OFFSETS[name], gated)


def test_more_groups_than_are_read_at_a_time():
    offsets = [0] * 260
    offsets[5], offsets[127], offsets[128], offsets[140], offsets[258] = 3, 9, 10, 4, 14
    check(TRITON, Case("m", (16, 72, 136)), offsets, CHOICE)


@pytest.mark.parametrize("case", [LAYER[0], PLAIN[3], PLAIN[4], SCALED[5]], ids=name_of)
def test_nan_stays_in_its_group(case):
    groups.check_isolation(TRITON, case, CHOICE)


@pytest.mark.parametrize("case", [SCALED[0], SCALED[5]], ids=name_of)
def test_the_scales_of_what_is_in_no_group_are_not_used(case):
    groups.check_unused_scales(TRITON, case, CHOICE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "arch"),
    [(LAYER[0], "sm_80"), (LAYER[2], "sm_86"), (SCALED[5], "sm_86"), (SCALED[1], "sm_89")],
    ids=lambda value: value if isinstance(value, str) else name_of(value),
)
def test_older_gpus_code(case, arch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU runs its own code in the other tests")
    check(TRITON, case, arch=arch, sm_count=1)
