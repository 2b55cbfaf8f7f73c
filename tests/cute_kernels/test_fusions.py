"""The fused and float32 kernels of this machine's CuTe backend, against float64."""

import itertools

import pytest
import torch

from hybrid.dispatch.planning.op_names import Op
from tests import support
from tests.cute_kernels.tilings import BACKEND, choices, kinds
from tests.epilogues import check_stores
from tests.fusions import EPILOGUES, check_epilogue, check_reduction

pytestmark = support.needs_cute

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FEW_SMS = 4  # so that each worker takes several tiles
SUMS = Op(row_sums="sum")


def ragged_sizes(choice, k_steps=5, cut=0):
    tile_m, tile_n, tile_k = choice.tiling.worker_tile
    m, n = tile_m + 24 - cut, 2 * tile_n + 8 - cut
    return *((n, m) if choice.swapped else (m, n)), k_steps * tile_k - 24


@pytest.mark.parametrize(
    ("case", "choice"), [(case, c) for case in EPILOGUES for c in kinds(case[0])], ids=str
)
def test_every_epilogue(case, choice):
    check_epilogue(BACKEND, choice, ragged_sizes(choice), case, batch=(2,), sm_count=FEW_SMS)


@pytest.mark.parametrize("choice", [c for c in choices(EPILOGUES[3][0]) if not c.split], ids=str)
def test_every_gated_tiling(choice):
    check_epilogue(BACKEND, choice, ragged_sizes(choice), EPILOGUES[3], sm_count=FEW_SMS)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("case", EPILOGUES[1::3], ids=str)
def test_epilogues_of_odd_sizes_are_stored_directly(case, swapped):
    unsplit = [c for c in choices(case[0]) if (c.swapped, c.split) == (swapped, None)]
    if not unsplit:
        pytest.skip("this backend never swaps a gated product")
    choice = unsplit[-1]
    sizes = ragged_sizes(choice, cut=3)
    plan = check_epilogue(BACKEND, choice, sizes, case, "nn", FP16, sm_count=FEW_SMS)
    assert not plan.config.spec.tma_store


@pytest.mark.parametrize("choice", kinds(EPILOGUES[1][0])[:3], ids=str)
def test_a_float32_residual_gives_float32_results(choice):
    sizes = ragged_sizes(choice)
    check_epilogue(BACKEND, choice, sizes, EPILOGUES[1], out_dtype=FP32, sm_count=FEW_SMS)


@pytest.mark.parametrize("allows_tf32", [False, True])
@pytest.mark.parametrize("case", EPILOGUES[1::3], ids=str)
def test_epilogues_of_float32(case, allows_tf32):
    short_steps = [c for c in choices(case[0]) if c.tiling.worker_tile[2] == 64]
    choice = next(c for c in reversed(short_steps) if not (c.swapped or c.split))
    with support.allowing_tf32(allows_tf32):
        check_epilogue(BACKEND, choice, ragged_sizes(choice), case, "nn", FP32, sm_count=FEW_SMS)


@pytest.mark.parametrize(
    ("choice", "op", "layout"),
    list(
        zip(
            choices(SUMS),
            itertools.cycle(["sum", "sumsq"]),
            itertools.cycle(["nt", "tt", "tnt", "tn", "nnt"]),
        )
    ),
    ids=str,
)
def test_every_reduction(choice, op, layout):
    sizes = ragged_sizes(choice, k_steps=11)
    check_reduction(BACKEND, choice, sizes, op, layout, batch=(2,), sm_count=FEW_SMS)


@pytest.mark.parametrize("dtypes", [(FP16, FP16, FP32), (BF16, FP32, FP32)], ids=str)
@pytest.mark.parametrize("split", [None, "serial", "parallel"])
def test_reductions_with_promoted_sums(split, dtypes):
    choice = next(c for c in reversed(choices(SUMS)) if c.split == split)
    plan = check_reduction(BACKEND, choice, (150, 24, 2104), "sumsq", "nn", dtypes)
    assert plan.config.spec.promote_every


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_reduction_in_eight_slices(mode):
    choice = next(c for c in choices(SUMS) if c.split == mode)._replace(slices=8)
    check_reduction(BACKEND, choice, (1024, 1024, 8192), "sum")


@pytest.mark.parametrize("gated", [False, True], ids=["whole", "gated"])
@pytest.mark.parametrize("turn", range(4))
def test_every_kind_of_store(turn, gated):
    usable = [c for c in choices(Op(gated=gated)) if not c.swapped and c.split != "parallel"]
    # A subtile has to hold whole runs.
    for choice in [c for c in usable if c.tiling.tile_n % (16 << gated) == 0][turn::4]:
        check_stores(BACKEND, choice, (333, 264, 776), gated)
