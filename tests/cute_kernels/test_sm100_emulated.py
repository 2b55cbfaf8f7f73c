"""Each kind of Blackwell kernel in the emulator, and broken ones that it must catch.

In every launch, the first cluster finds part of TMEM held by a neighbour. `--emulate sm_100` adds
every tiling and the self-check's trials here, and the tables of the other files in this folder.
"""

import math
from functools import partial
from unittest import mock

import pytest
import torch

from hybrid.cute_kernels.sm100.config import HolderState, Tiling, widest_tile
from hybrid.dispatch.backends.blackwell.candidates import WIDEST_SPLIT
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.plan import Choice
from hybrid.dispatch.self_check import suite
from hybrid.dispatch.self_check.kinds import KINDS, kinds_of
from hybrid.dispatch.self_check.neighbour import Neighbour
from hybrid.dispatch.self_check.sample import sample_for
from hybrid.dispatch.self_check.trial import BoundTrial
from tests import groups, microscaled, quantised, support
from tests.cute_kernels.binaries import local_memory_bytes
from tests.cute_kernels.blackwell import (
    check_gated_groups,
    check_microscaled,
    check_microscaled_fusion,
)
from tests.cute_kernels.emulated import check_product, edited_ptx, needs_no_gpu
from tests.cute_kernels.tilings import ALL_OF_BLACKWELL
from tests.emulator import switch
from tests.emulator.errors import DeadlockError, KernelError
from tests.epilogues import check_stores
from tests.fusions import EPILOGUES, check_epilogue, check_reduction
from tests.quantised import E4M3, INT8

pytestmark = needs_no_gpu
on_request = pytest.mark.skipif(
    "config.getoption('emulate') != 'sm_100'", reason="needs --emulate sm_100"
)

BACKEND = REGISTRY["sm100"]
FP16, FP32 = torch.float16, torch.float32
ONE, NARROW, PAIR = Tiling(128, 64), Tiling(128, 32), Tiling(256, 128)
SIZES = 280, 136, 712  # ragged each way, and more steps than any ring has stages


@pytest.fixture(autouse=True)
def blackwell():
    with switch.emulating("sm_100"):
        yield


def product(choice, sizes=SIZES, **options):
    return check_product(BACKEND, choice, sizes, **options)


def tf32(choice, **options):
    with support.allowing_tf32():
        return product(choice, dtype=FP32, **options)


def epilogue(choice, case, sizes=SIZES):
    return check_epilogue(BACKEND, choice, sizes, case, sm_count=2)


def row_sums(choice, op, layout):
    return check_reduction(BACKEND, choice, SIZES, op, layout, batch=(2,), sm_count=2)


def eight_bits(choice, **case):
    return quantised.check(BACKEND, quantised.Case((280, 144, 400), **case), choice, sm_count=2)


def in_groups(choice, case, offsets=groups.OFFSETS["uneven"]):
    return groups.check(BACKEND, case, offsets, choice, sm_count=2)


BLOCKS = groups.Case("m", (groups.TOTAL, 336, 272), dtypes=(E4M3, E4M3), scaling="block")
LONG_BLOCKS = quantised.Case((280, 144, 1296), "line", bias=FP32)  # laps the ring of scales
WEIGHT_GRADIENT = groups.Case("k", (152, 72, groups.TOTAL), "nn")  # one operand of each major

# The self-check's kinds, each with a case of that kind. The layouts and the tilings go round.
CASES = {
    "plain": partial(product, Choice(PAIR)),
    "TF32": partial(tf32, Choice(Tiling(256, 256)), sizes=(280, 264, 136), layout="tn"),
    "direct store": partial(product, Choice(ONE), layout="nn", dtype=FP16, pad=3),
    "float32 output": partial(product, Choice(ONE, True), layout="tt", out_dtype=FP32),
    "serial split-K": partial(product, Choice(PAIR, False, "serial", 3), layout="tnt"),
    "parallel split-K": partial(product, Choice(NARROW, True, "parallel", 2), sizes=(24, 136, 712)),
    "promoted": partial(product, Choice(PAIR), sizes=(136, 72, 4168), out_dtype=FP32),
    "promoted serial split-K": partial(
        product, Choice(ONE, False, "serial", 3), sizes=(24, 72, 392), dtype=FP32
    ),
    "float32 parts": partial(product, Choice(ONE), sizes=(24, 72, 136), dtype=FP32),
    "addend": partial(epilogue, Choice(NARROW, True), EPILOGUES[0], (40, 136, 200)),
    "fused epilogue": partial(epilogue, Choice(ONE), EPILOGUES[1], (152, 72, 200)),
    "gated": partial(epilogue, Choice(PAIR), EPILOGUES[4], (152, 72, 200)),
    "stores from registers": partial(
        check_stores, BACKEND, Choice(PAIR), (152, 72, 72), sm_count=2
    ),
    "row sums": partial(row_sums, Choice(Tiling(128, 96)), "sumsq", "tt"),
    "FP8": partial(eight_bits, Choice(PAIR), dtypes=(quantised.E4M3, quantised.E5M2), layout="nn"),
    "int8": partial(
        eight_bits,
        Choice(PAIR),
        scaling=None,
        dtypes=(INT8, INT8),
        layout="nn",
        out_dtype=torch.int32,
    ),
    "scaled int8": partial(
        eight_bits, Choice(ONE, True, "serial", 2), dtypes=(INT8, INT8), layout="tt"
    ),
    "groups": partial(in_groups, Choice(PAIR), groups.LAYER[0]),
    "groups along K": partial(in_groups, Choice(PAIR), WEIGHT_GRADIENT),
    "block scales": partial(quantised.check, BACKEND, LONG_BLOCKS, Choice(PAIR), sm_count=2),
    "block scales in groups": partial(in_groups, Choice(NARROW), groups.SCALED[4]),
    "gated block scales": partial(check_gated_groups, BLOCKS),  # its up starts within a block
    "MXFP8": partial(
        check_microscaled, Choice(ONE, True), microscaled.Case("mxfp8", (136, 136, 384), True)
    ),
    "MXFP4": partial(
        check_microscaled, Choice(Tiling(256, 192)), microscaled.Case("mxfp4", (136, 400, 416))
    ),
    "NVFP4": partial(  # three tiles, in accumulators that overlap
        check_microscaled,
        Choice(Tiling(256, 256)),
        microscaled.Case("nvfp4", (136, 536, 320), swizzled=True, two_levels=True),
    ),
    "microscales in groups": partial(
        check_microscaled_fusion, "mxfp8", (304, 72, 160), False, "m", groups.OFFSETS["hostile"]
    ),
    "gated microscales": partial(check_microscaled_fusion, "nvfp4", (136, 336, 64), gated=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(kind):
    plan = CASES[kind]()
    assert kind in kinds_of(plan.problem, plan.choice)
    assert local_memory_bytes(BACKEND.compile(plan.config, plan.arch)["kernel.cubin"]) == 0


@on_request
@pytest.mark.parametrize("tiling", ALL_OF_BLACKWELL, ids=str)
def test_every_tiling_that_can_be_generated(tiling):
    """B's width decides its swizzle where N is contiguous, and that in each size of element."""
    sizes = tiling.tile_m + 24, 2 * tiling.tile_n + 16, 656
    product(Choice(tiling), sizes, layout="nn")
    product(Choice(tiling, True), sizes, layout="nt")
    tf32(Choice(tiling), sizes=sizes, layout="nn")
    case = quantised.Case(sizes, layout="nn")
    quantised.check(BACKEND, case, Choice(tiling), sm_count=2)
    if tiling.tile_n % 64 == 0:
        epilogue(Choice(tiling), EPILOGUES[4], sizes)
    if tiling.cluster_ctas == 1:
        row_sums(Choice(tiling), "sum", "nt")
    if tiling.tile_n <= WIDEST_SPLIT:
        product(Choice(tiling, False, "serial", 3), sizes)
        product(Choice(tiling, True, "parallel", 3), (24, 136, 656))


@on_request
@pytest.mark.parametrize("tiling", ALL_OF_BLACKWELL, ids=str)
def test_every_tiling_with_groups_and_scales(tiling):
    swapped = tiling.tile_n % 64 > 0
    in_groups(Choice(tiling, swapped), groups.LAYER[0])
    in_groups(Choice(tiling), groups.Case("k", (264, 264, groups.TOTAL), "nn"))
    eight_bits(Choice(tiling), dtypes=(INT8, INT8), layout="tn")
    if tiling.tile_n <= widest_tile(promotes=True, reduces=False):
        eight_bits(Choice(tiling, swapped), scaling="block")
        in_groups(Choice(tiling, not swapped), BLOCKS._replace(scaling="line"))


@on_request
@pytest.mark.parametrize("tiling", [ONE, PAIR], ids=str)
@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("dtype", [E4M3, FP16, FP32], ids=str)
def test_groups_along_k_in_each_size_and_major(dtype, layout, tiling):
    scaling, sizes = "row" if dtype == E4M3 else None, (144, 80, groups.TOTAL)
    case = groups.Case("k", sizes, layout, (dtype, dtype), scaling, FP32)
    with support.allowing_tf32():
        for offsets in groups.OFFSETS.values():
            in_groups(Choice(tiling), case, offsets)
        groups.check_isolation(BACKEND, case, Choice(tiling))


@on_request
@pytest.mark.parametrize(
    "case",
    [BLOCKS._replace(scaling=x) for x in ("row", "line")]
    + [groups.Case(x, (groups.TOTAL, 336, groups.TOTAL)) for x in "mk"],
    ids=quantised.name_of,
)
def test_gates_in_groups(case):
    check_gated_groups(case)


@on_request
def test_scaled_int8_is_promoted_before_it_can_saturate():
    quantised.check_long_int8(BACKEND)


@on_request
@pytest.mark.parametrize("kind", KINDS)
def test_the_self_check_passes(monkeypatch, kind):
    monkeypatch.setattr(switch, "MAX_MULTIPLICATIONS", math.inf)  # or the long ones would skip
    sample = sample_for(KINDS[kind])
    trials = suite.trials(BACKEND, sample, KINDS[kind], switch.emulated, torch.device("cpu"))
    faults = {str(bound): bound.run() for bound in map(BoundTrial, trials)}
    assert set(faults.values()) == {None}, faults


def test_the_self_checks_neighbour_finds_its_columns_intact():
    with (
        mock.patch.object(Neighbour, "__init__", return_value=None) as made,
        mock.patch("torch.cuda.current_stream", return_value=mock.Mock(cuda_stream=0)),
    ):
        Neighbour.holding_tmem(BACKEND, switch.emulated)
        hold, threads = made.call_args.args
        hold(states := torch.zeros(threads, dtype=torch.int32))
    assert (states == HolderState.INTACT).all()


def without_wait(before):
    """Makes the last wait on an mbarrier before each such instruction pass at once."""
    wait = r"mbarrier\.try_wait\S+ (\w+),[^;]*;"
    return rf"{wait}(?=(?:(?!mbarrier\.try_wait)[\s\S])*?{before})", r"mov.pred \1, 1;"


def with_count(barrier, count):
    """Changes the count of an mbarrier, which is numbered back from the last."""
    init = r"mbarrier\.init"
    others = rf"(?:(?!{init})[\s\S])*"
    return (
        rf"({init}\S+\s+\[.*\]), .*;(?=(?:{others}{init}){{{barrier}}}{others}\Z)",
        rf"\1, {count};",
    )


# Each is an edit of the PTX of the plain case, and what must come of it.
FAULTS = {
    "a constant base": (
        (r"(tcgen05\.alloc[\s\S]*?)ld\.shared\.\w32\s+(%r\d+),.*;", r"\1 mov.b32 \2, 0;"),
        (KernelError, "TMEM columns 0 to 128, which are another kernel's"),
    ),
    "a release too many": (with_count(1, 9), (DeadlockError, "lacks 1 of 9 arrivals")),
    "a release too few": (
        with_count(1, 4),
        (KernelError, "a tcgen05.ld of TMEM .* while an MMA's"),
    ),
    "a stage's bytes counted for one CTA": (
        (r"(mbarrier\.arrive\.expect_tx.*\]), .*;", r"\1, 24576;"),
        (KernelError, "changed in flight"),
    ),
    "no wait for a full stage": (without_wait(r"tcgen05\.mma"), (KernelError, "in flight")),
    "no wait for an empty stage": (
        without_wait(r"mbarrier\.arrive\.expect_tx"),
        (KernelError, "more arrivals at the mbarrier"),
    ),
    "no wait for the sums": (
        without_wait(r"tcgen05\.ld"),
        (DeadlockError, "warp 4, at `mbarrier.try_wait"),
    ),
    "no wait for an empty accumulator": (
        without_wait(r"mbarrier\.try_wait(?:(?!mbarrier\.try_wait)[\s\S])*?tcgen05\.mma"),
        (KernelError, "a tcgen05.ld of TMEM .* while an MMA's"),
    ),
    "no wait for a load from TMEM": (
        (r"tcgen05\.wait::ld\S+", ""),
        (KernelError, "while a tcgen05.ld of them is in flight"),
    ),
    "a commit that leaves out the peer": (
        (r"(tcgen05\.commit.*\]), .*;", r"\1, 1;"),
        (DeadlockError, r"CTA 1 of its cluster\), warp 0, at `mbarrier.try_wait"),
    ),
    "another warp's lanes": (
        (r"(tcgen05\.ld.*\[%r\d+)\]", r"\1+2097152]"),
        (KernelError, "this warp cannot reach TMEM lanes"),
    ),
    "TMEM that is never freed": (
        (r"tcgen05\.dealloc.*;", ""),
        (KernelError, "exits without freeing its TMEM"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_kernel_fails(fault):
    edit, (error, message) = FAULTS[fault]
    with edited_ptx(*edit), pytest.raises(error, match=message):
        product(Choice(PAIR), (536, 264, 136))


HANDSHAKE = r"mbarrier\.try_wait\.parity\.acquire\.cluster\S+ (%?\w+),[^;]*;"
# The same for the barriers that only some kinds have: the kind, and an edit of its case.
FURTHER_FAULTS = {
    "no handshake": ("groups along K", (HANDSHAKE, r"mov.pred \1, 1;")),
    "no copy of the microscales": ("MXFP8", (r"tcgen05\.cp\..*;", "")),
    "no wait for the overlap": (
        "NVFP4",
        without_wait(r"mbarrier\.try_wait(?:(?!mbarrier\.try_wait)[\s\S])*?tcgen05\.cp"),
    ),
    "no wait for the scales": ("block scales", without_wait(r"ld\.shared\S*\.[bf]32")),
    "no wait until they are read": ("block scales", without_wait(r"cp\.async\.ca")),
}


@pytest.mark.parametrize("fault", FURTHER_FAULTS)
def test_a_broken_kernel_of_a_further_kind_fails(fault):
    kind, edit = FURTHER_FAULTS[fault]
    with edited_ptx(*edit), pytest.raises((KernelError, AssertionError)):
        CASES[kind]()
