"""Shapes drawn from a seed, and the run, the report and the chart of a draw."""

from collections import Counter
from dataclasses import asdict

import pytest
import torch

from bench import cases, chart, measuring, report, run, weight_peers
from bench.draw import GROUPS, WEIGHT_GROUPS, draw, write
from bench.results import CaseResult, Results
from hybrid.cli.harness.contest import Outcome
from hybrid.cli.shapes import Shape
from hybrid.dispatch.problem.arch import ARCHS
from tests.stopwatch import interpreted_timing
from tests.support import HAS_GPU, output_of

no_gpu = pytest.mark.skipif(HAS_GPU, reason="its times are made up")


def test_a_seed_gives_one_draw_whose_start_is_the_smaller_draw():
    assert draw(250, 7)[:40] == draw(40, 7)
    assert len({case.shape for case in draw(250, 7)} & {case.shape for case in draw(250, 8)}) < 10


def test_the_groups_keep_their_shares_and_no_shape_comes_twice():
    drawn = draw(2000, 0)
    assert Counter(case.group for case in drawn) == {g: 8 * GROUPS[g].share for g in GROUPS}
    assert len({case.shape for case in drawn}) == 2000
    assert {case.group for case in drawn[:20]} == set(GROUPS)


def test_every_peer_can_take_a_drawn_int4_weight():
    drawn = draw(100, 0, weights=True)
    assert {case.group for case in drawn} == set(WEIGHT_GROUPS)
    for case in drawn:
        assert list(weight_peers.humming(case.shape))
        assert bool(list(weight_peers.quack(case.shape))) == case.group.startswith("int4")


def test_a_draw_is_a_file_of_legal_calls_that_fit_a_gpu(tmp_path, capsys):
    write(2000, 1)
    (tmp_path / "draw.csv").write_text(capsys.readouterr().out)
    listed = cases.load(tmp_path / "draw.csv")
    assert listed == draw(2000, 1)
    assert max(case.shape.input_bytes + case.shape.result_bytes for case in listed) < 4e9


@pytest.fixture
def results():
    """Torch takes 10 us throughout."""

    def case(group, us):
        ours = Outcome("hybrid", "k", us)
        if us is None:
            ours = Outcome("hybrid", "torch", fault="it went to torch", declined=True)
        return CaseResult(group, "s", "", 10**9, None, [Outcome("torch", "torch", 10), ours])

    times = [("tall", 20), ("train", 5), ("tall", None), ("tall", 10.5), ("lora", None)]
    listed = [case(*pair) for pair in times]
    return Results("card", "day", {"torch": "2"}, ["hybrid"], [], {}, listed, seed=3, planned=9)


def test_the_report_gives_the_losses_and_leaves_out_what_torch_ran(results, capsys):
    report.show(results)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    first = lines.index("group cases counted mean worst under 0.97 under 0.90") + 2
    assert lines[first : first + 4] == [
        "train 1 1 2.000 2.000 0 (0%) 0 (0%)",
        "lora 1 0 - - - -",
        "tall 3 2 0.690 0.500 2 (100%) 1 (50%)",
        "all 5 3 0.984 0.500 2 (67%) 1 (33%)",
    ]
    assert "The run ended after 5 of its 9 cases." in lines


def test_the_chart_of_a_draw_has_a_mark_for_every_shape(results, tmp_path):
    (axes,) = chart.draw_every_shape(results).axes
    assert [bar.get_y() + bar.get_height() for bar in axes.patches] == [2, 0.5, 10 / 10.5]
    assert [len(line.get_xdata()) for line in axes.lines if line.get_marker() == "x"] == [2]
    results.write(tmp_path / "draw.json")
    chart.chart(tmp_path / "draw.json")
    title = "5 shapes drawn from seed 3: mean 0.98, worst 0.50, 2 of 3 under 0.97"
    assert title in (tmp_path / "draw.svg").read_text()


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The shapes that a run has timed, in a draw whose shapes are small."""

    def small_draw(count, seed, _weights):
        shape = Shape(16, 16, 16, op="residual")
        sized = (Shape(**asdict(shape) | {"k": 16 * (1 + i)}) for i in range(count))
        return [case._replace(shape=s) for case, s in zip(draw(count, seed), sized, strict=True)]

    def compare(shape, contenders, *arguments):
        seen.append((shape.k, [contender.name for contender in contenders]))
        return real(shape, contenders, *arguments)

    seen, real = [], measuring.contest.compare
    monkeypatch.setenv("HYBRID_TUNING_FILE", "")
    monkeypatch.setattr(run, "RESULTS_FILE", tmp_path / "results.json")
    monkeypatch.setattr(run, "draw", small_draw)
    monkeypatch.setattr(run, "arch_of_device", lambda _: ARCHS["sm_90"])
    monkeypatch.setattr(measuring.contest, "compare", compare)
    with interpreted_timing(monkeypatch, run, (9, 6, 4)):
        yield seen


@no_gpu
def test_a_draw_times_ours_alone_into_a_file_of_its_own_and_can_be_resumed(timed, tmp_path):
    run.run(count=1, seed=5)
    run.run(count=2, seed=5, resume=True)
    assert timed == [(16, ["hybrid"]), (32, ["hybrid"])]
    (path,) = tmp_path.iterdir()
    saved = Results.read(path)
    assert (path.name, saved.seed, saved.planned) == ("draw-5.json", 5, 2)
    assert saved.speedups("all", "hybrid") == [1.5, 1.5]
    with pytest.raises(ValueError, match="--resume needs the same seed: 5 then, and 6 now"):
        run.run(count=2, seed=6, resume=True, out=path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"seed": 1}, "--seed needs --draw"),
        ({"count": 9, "cases_file": "x.csv"}, "give one"),
        ({"count": 9, "resume": True}, "needs the draw's --seed"),
        ({"count": 9, "group": ["large"]}, "--group must be one of serve_65_2k"),
    ],
)
def test_a_run_refuses_options_that_do_not_go_together(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        run.run(**arguments)


@pytest.mark.gpu
def test_a_shape_of_every_group_is_timed(tmp_path):
    output_of(["-m", "bench.run"], "--draw", "20", "--seed", "0", "--out", tmp_path / "r.json")
    saved = Results.read(tmp_path / "r.json")
    assert (saved.card, saved.groups) == (torch.cuda.get_device_name(), list(GROUPS))
    assert all(case.outcomes[0].us for case in saved.cases)
