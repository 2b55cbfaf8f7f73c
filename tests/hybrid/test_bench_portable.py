"""The Triton kernels' benchmark and the fit of their cost model, with times that the tests set."""

import json
from dataclasses import asdict

import pytest

import hybrid
from bench import fit
from bench.portable import search
from hybrid.cli.harness.planning import META
from hybrid.dispatch.backends.triton.cost import RATES
from hybrid.dispatch.planning import planner, winners
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options

A100 = ARCHS["sm_80"]


def test_the_search_judges_the_pick_by_the_best_and_by_inductors_best(monkeypatch, capsys):
    def times_of(_shape, contenders, _device):
        assert len(contenders) == 3
        return [1.0, 10.0, 12.0, 8.0]  # torch, the pick, Inductor's and the search's

    monkeypatch.setattr(search, "_finalists", lambda _shape, field, _device: field[:1])
    monkeypatch.setattr(search, "times_of", times_of)
    with hybrid.options(arch="sm_80"):
        search.report([Shape(2000, 4096, 4096, layout="nt")], META)
    over_best, over_inductor = capsys.readouterr().out.splitlines()[-2:]
    assert "mean 0.800, worst 0.80, 1 of 1 under" in over_best
    assert "mean 1.200, worst 1.20, 0 of 1 under" in over_inductor


def test_inductors_configs_are_cut_to_the_product_and_to_shared_memory():
    with hybrid.options(arch="sm_86"):
        _, configs, searched = search._field(Shape(20, 4096, 4096, layout="nt"), META)
    assert {(plan.choice.tiling.tile_m, plan.choice.slices) for plan in configs} == {(32, 1)}
    assert len(configs) > 5
    assert any(plan.choice.slices > 1 for plan in searched)
    for tiling in (plan.choice.tiling for plan in configs + searched):
        assert tiling.smem_bytes(2) * (1 - 1 / tiling.stages) <= ARCHS["sm_86"].smem_bytes


def test_the_fit_starts_from_the_planners_estimates_and_finds_a_made_up_cards_rates(tmp_path):
    rows = []
    for shape in (Shape(m, 1024, 2048, layout="nt") for m in (8, 90, 3000)):
        found = planner.candidates(fit.TRITON, fit._problem(shape), A100, Options())
        us = [(winners.describe(planner.realise(x, A100)), x.estimate_us) for x in found[:6]]
        rows.append({"shape": asdict(shape), "torch_us": 1.0, "us": us})
    card = {name: getattr(A100, name) for name in fit.CARD}
    stored = {"arch": "sm_80", "kernel": "triton", "card": card, "rows": rows}
    (path := tmp_path / "timings.json").write_text(json.dumps(stored))
    arch, samples = fit.load(path)
    true = RATES._replace(late_reduction=2 * RATES.late_reduction)
    for sample in samples:
        assert fit.estimates(sample, arch, RATES) == pytest.approx([x.us for x in sample.timed])
        times = fit.estimates(sample, arch, true)
        sample.timed[:] = (x._replace(us=us) for x, us in zip(sample.timed, times, strict=True))
    fitted = fit.fit_rates(samples, arch, RATES)
    assert fitted.late_reduction > 1.2 * RATES.late_reduction
    for sample in samples:
        expected = [x.us for x in sample.timed]
        assert fit.estimates(sample, arch, fitted) == pytest.approx(expected, rel=0.05)
