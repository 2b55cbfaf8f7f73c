"""The Triton kernels on FP8 and int8: compiled on a GPU, and otherwise interpreted."""

import pytest
import torch

from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.arch import ARCHS, INTERPRETER
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.plan import Choice
from hybrid.dispatch.problem.repack import Repack, by_rows
from hybrid.dispatch.runtime import copies
from hybrid.triton_kernels.config import Tiling
from tests import quantised, support
from tests.quantised import E4M3, E5M2, INTEGER, SCALED, Case, check, name_of
from tests.support import on_gpu_but

pytestmark = support.runs_triton

TRITON = REGISTRY["triton"]
TILING = Tiling(64, 128, 64, 4, 3)  # two steps to a block of the scales
# sm_80 and sm_86 decode FP8, with different tilings. sm_89 has FP8 units of its own kind.
OLDER = [
    name
    for name in ("sm_80", "sm_86", "sm_89")
    if support.HAS_GPU and ARCHS[name].capability < support.ARCH.capability
]


@pytest.mark.parametrize("case", [*SCALED, INTEGER[0]], ids=name_of)
def test_scalings_and_epilogues(case):
    check(TRITON, case, Choice(Tiling(128, 128, 128, 8, 3)))


@pytest.mark.parametrize(
    "case",
    [
        *on_gpu_but(quantised.UNALIGNED, 2, 3, 4),
        *on_gpu_but(quantised.WEIGHT_GRADIENTS, 0, 1, 3, 4, 5),
        *INTEGER[1:],
    ],
    ids=name_of,
)
def test_any_size_and_alignment(case):
    check(TRITON, case, split_k=1, sm_count=1)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [SCALED[0], INTEGER[0]], ids=name_of)
def test_the_largest_tile(case):
    check(TRITON, case._replace(sizes=(256, 512, 400)), Choice(Tiling(128, 256, 64, 8, 3)))


@pytest.mark.parametrize("arch", OLDER)
@pytest.mark.parametrize("case", [SCALED[2], SCALED[3], INTEGER[0]], ids=name_of)
def test_older_gpus_code(case, arch):
    check(TRITON, case, arch=arch, split_k=1, sm_count=1)


@pytest.mark.parametrize("form", [None, "k_major"])
def test_operands_as_they_are_or_repacked(form):
    plan = check(TRITON, Case((37, 77, 131), "block", layout="tn"), Choice(TILING), form)
    assert [repack.word for repack in plan.repacks] == (["transposed"] * 2 if form else [])


@pytest.mark.parametrize("mode", ["serial", "parallel"])
@pytest.mark.parametrize(
    "case",
    [
        SCALED[2]._replace(sizes=(24, 72, 272)),
        SCALED[3]._replace(sizes=(24, 72, 272)),
        INTEGER[0]._replace(sizes=(8, 16, 2000)),  # sums of over 2^24
    ],
    ids=name_of,
)
def test_splits(case, mode):
    check(TRITON, case, Choice(TILING, False, mode, 3))


@pytest.mark.parametrize("arch", [None, *OLDER[:1]])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_value(dtype, arch):
    quantised.check_every_value(TRITON, dtype, arch=arch)


@pytest.mark.gpu
def test_scaled_int8_sums_do_not_overflow():
    quantised.check_long_int8(TRITON)


@pytest.mark.parametrize(
    ("shape", "layout", "pad", "offset"),
    [
        ((2, 35, 1030), "n", 1, 1),
        ((17, 513), "n", 0, 3),
        ((131, 70), "n", 1, 2),
        ((2, 133, 261), "t", 0, 1),
        ((128, 256), "t", 0, 0),
        ((70, 19), "n", 0, 1),  # too short for words
    ],
    ids=str,
)
def test_repacks_copy_every_byte_and_read_no_other(shape, layout, pad, offset):
    source = support.embedded(shape, torch.int8, layout, pad, offset).random_(-128, 128)
    repack = Repack.of("a", "", shape[:-2], Layout.of(source).matrix, by_rows)
    buffer = support.embedded((repack.bytes,), torch.int8)
    stream = torch.cuda.current_stream().cuda_stream if support.HAS_GPU else 0
    copy = copies.bind(repack, support.ARCH if support.HAS_GPU else INTERPRETER, 0)
    with support.reading_only(source):
        copy(source, buffer, stream, 0, False)
    assert torch.equal(buffer.view(*shape[:-1], -1)[..., : shape[-1]], source)
    support.assert_guards_intact(buffer)
