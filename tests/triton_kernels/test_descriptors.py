"""The portable kernel's loads by TMA: compiled on a GPU that has it, and otherwise interpreted."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import pytest
import torch

from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import planner, winners
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.lowering import Layout
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.problem.plan import Choice
from hybrid.dispatch.runtime import executor
from hybrid.triton_kernels.config import Tiling
from tests import groups, quantised, support
from tests.dispatch.problems import fused_problem, lowered, problem
from tests.quantised import name_of
from tests.support import (
    assert_exact,
    assert_guards_intact,
    embedded,
    integers,
    normal,
    plan_with,
    run_plan,
)

TRITON, OPTIONS = REGISTRY["triton"], Options("triton")
BF16, FP32 = torch.bfloat16, torch.float32
TILING = Tiling(64, 128, 64, 4, 3, tma=True)
PERSISTENT = Tiling(128, 128, 64, 8, 5, tma=True, persistent=True)
LARGE = 4096, 4096, 4096


def product(choice, a, b, dtype=BF16):
    out = embedded((a @ b).shape, dtype)
    plan = plan_with(TRITON, choice, a, b, out, sm_count=3)
    assert not plan.repacks
    run_plan(plan, a, b, out)
    assert_guards_intact(out)
    return out


@pytest.mark.skipif(support.HAS_GPU and not support.ARCH.has_tma, reason="this GPU has no TMA")
class TestProducts:
    pytestmark = support.runs_triton

    @pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
    def test_lines_that_end_inside_a_vector(self, layout):
        a, b = integers((77, 133), BF16, layout[0], 3), integers((133, 141), BF16, layout[1], 3)
        assert_exact(product(Choice(TILING), a, b), a.double() @ b.double())

    @pytest.mark.parametrize("split", [None, "serial", "parallel"])
    def test_batches_that_repeat_either_operand(self, split):
        a, b = integers((2, 1, 40, 200), BF16), integers((3, 200, 72), BF16, "t")
        choice = Choice(TILING, False, split, 3 if split else 1)
        assert_exact(product(choice, a, b), a.double() @ b.double())

    def test_promoted_sums_have_the_bits_of_loads_through_pointers(self):
        a, b = normal((40, 4200), BF16), normal((4200, 72), BF16, "t")
        results = (product(Choice(x), a, b, FP32) for x in (TILING, replace(TILING, tma=False)))
        assert_exact(*results)

    @pytest.mark.parametrize("layout", support.on_gpu_but(["nt", "nn", "tn", "tt"], 0, 2))
    @pytest.mark.parametrize("k", support.on_gpu_but([136, 24, 1000], 0))
    @pytest.mark.parametrize("warps", support.on_gpu_but([4, 8], 0))
    def test_a_persistent_program_takes_several_tiles_of_several_matrices(self, layout, k, warps):
        a, b = integers((2, 136, k), BF16, layout[0]), integers((k, 152), BF16, layout[1])
        choice = Choice(replace(PERSISTENT, warps=warps))
        assert_exact(product(choice, a, b), (a.double() @ b.double()).to(BF16))

    @pytest.mark.gpu
    @pytest.mark.parametrize("changes", [{}, {"warps": 4}, {"tile_n": 256, "stages": 3}], ids=str)
    def test_persistent_programs_give_the_bits_of_the_others(self, changes):
        tiling = replace(PERSISTENT, **changes)
        a, b = normal((1100, 712), BF16), normal((712, 2104), BF16, "t")
        assert_exact(product(Choice(tiling), a, b), product(Choice(TILING), a, b))

    @pytest.mark.parametrize(
        "case", support.on_gpu_but([quantised.INTEGER[0], quantised.SCALED[3]], 0), ids=name_of
    )
    def test_8_bit_operands(self, case):
        quantised.check(TRITON, case, Choice(TILING))

    @pytest.mark.parametrize("case", [groups.LAYER[1], groups.PLAIN[3]], ids=name_of)
    def test_groups(self, case):
        groups.check(TRITON, case, groups.OFFSETS["hostile"], Choice(TILING))
        groups.check_isolation(TRITON, case, Choice(TILING))

    @pytest.mark.gpu
    def test_a_launch_may_be_a_threads_first_work(self):
        a, b, out = integers((64, 64), BF16), integers((64, 128), BF16), embedded((64, 128), BF16)
        plan = plan_with(TRITON, Choice(TILING), a, b, out)
        execute = executor.bind(plan, [Layout.of(out)], out.device)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(execute, (a, b), (), (out,)).result()
        assert_exact(out, a.double() @ b.double())


def planned(some, name="sm_120", **options):
    return planner.make_plan(some, ARCHS[name], Options("triton", **options)).choice.tiling


@pytest.mark.parametrize("name", list(ARCHS))
def test_a_long_product_takes_tma_where_the_gpu_has_it(name):
    assert planned(problem(*LARGE), name).tma == (ARCHS[name].capability >= 90)


def test_other_products_keep_their_pointers():
    assert not planned(problem(512, 512, 512)).tma
    assert not planned(problem(*LARGE, dtype=FP32)).tma
    assert not planned(problem(*LARGE), batch_invariant=True).tma
    for op in Op(activation="silu", gated=True), Op(row_sums="sum"):
        assert not planned(fused_problem(*LARGE, op)).tma


@pytest.mark.parametrize("sizes", [LARGE, (512, 512, 512)], ids=str)
def test_a_tuner_is_offered_both_kinds_of_load(sizes):
    offered = {x.tiling for _, x in TRITON.alternatives(problem(*sizes), ARCHS["sm_90"], OPTIONS)}
    large = [x for x in offered if x.fills_warpgroups and not x.persistent]
    assert large
    assert all(replace(x, tma=not x.tma) in offered for x in large)


def test_a_stored_winner_takes_tma_only_where_it_can_run():
    winner = winners.winner_of("triton", tiling=asdict(TILING))
    restored = winners.restore(winner, problem(*LARGE), ARCHS["sm_120"], OPTIONS)
    assert restored.choice.tiling == TILING
    assert winners.restore(winner, problem(*LARGE), ARCHS["sm_89"], OPTIONS) is None
    assert winners.restore(winner, problem(4096, 4096, 4099), ARCHS["sm_120"], OPTIONS) is None


def test_only_a_light_epilogue_leaves_room_for_a_persistent_kernel():
    winner = winners.winner_of("triton", tiling=asdict(PERSISTENT))

    def persists(some, name="sm_90"):
        is_offered = any(
            x.tiling.persistent for _, x in TRITON.alternatives(some, ARCHS[name], OPTIONS)
        )
        assert is_offered == bool(winners.restore(winner, some, ARCHS[name], OPTIONS))
        return is_offered

    assert persists(problem(*LARGE))
    assert persists(fused_problem(*LARGE, Op(activation="silu"), bias=True))
    assert not persists(problem(*LARGE), "sm_120")
    operand = Layout.contiguous(BF16, (2048, 2048))
    assert not persists(lowered(operand, operand, operand._replace(dtype=FP32)))
    assert not persists(fused_problem(*LARGE, Op(), residual=True))
    assert not persists(fused_problem(*LARGE, Op.parse("gelu_slopes")))


@pytest.mark.parametrize(("activation", "warps"), [(None, 4), ("gelu", 8)])
def test_a_persistent_square_tile_has_a_second_warpgroup_only_for_an_activation(activation, warps):
    some = fused_problem(*LARGE, Op(activation=activation), bias=True)
    offered = [x.tiling for _, x in TRITON.alternatives(some, ARCHS["sm_90"], OPTIONS)]
    assert {(x.tile_n, x.warps) for x in offered if x.persistent} == {(128, warps), (256, 8)}
