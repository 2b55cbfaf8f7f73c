"""The layers' benchmark, at toy sizes. Without a GPU, its clock and its gauge are stand-ins."""

import pickle

import pytest
import torch

import hybrid
from bench.decoding import stored_bytes
from bench.layers import contest, models, operations
from bench.layers.__main__ import COLUMNS, PARTS, rows
from bench.layers.contest import Case
from tests.hybrid.tiny_models import SIZES
from tests.support import DEVICE, HAS_GPU, runs_triton

pytestmark = runs_triton
CASES = [
    Case("quantize", operations.quantizing, (8, 16), "", in_graph=True, compares=False),
    Case("loss", operations.loss, (8, 16, 40), ""),
    Case("experts", operations.experts, ((8, 16, 8, 2, 4), False), ""),
    Case("experts that train", operations.experts, ((8, 16, 8, 2, 4), True), ""),
    Case("layers", models.llama, (SIZES, (2, 8), False, False), ""),
    Case("model", models.llama, (SIZES, (2, 8), True, False), ""),
]


@pytest.fixture(autouse=True)
def instruments(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(contest, "_race", lambda steps, _: [1000.0] * len(steps))
        for name in "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated":
            monkeypatch.setattr(torch.cuda, name, lambda: 0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_ours_does_the_baselines_work(case):
    baseline, *ours = outcomes = contest.run(case, torch.device(DEVICE), [])
    assert all(x.ms for x in outcomes), outcomes
    assert {x.name.partition(",")[0] for x in ours} == {"hybrid"}
    for outcome in ours if case.compares else ():
        assert baseline.error == 0 <= outcome.error < (0.3 if "int4" in outcome.name else 0.03)
    assert {len(row) for row in rows(outcomes)} == {len(COLUMNS)}


def test_a_missing_peer_loses_only_its_row(monkeypatch):
    monkeypatch.setitem(operations.LOSS_PEERS, "QuACK", ("no_such_peer:loss", {}))
    _, ours, peer = contest.run(CASES[1], torch.device(DEVICE), ["QuACK"])
    assert ours.ms
    assert (peer.ms, peer.note) == (None, "ModuleNotFoundError: No module named 'no_such_peer'")


def test_the_cases_reach_a_worker():
    assert pickle.loads(pickle.dumps(PARTS)) == PARTS


def test_a_quantised_layer_counts_as_its_codes_and_scales():
    layer = torch.nn.Sequential(torch.nn.Linear(256, 64, bias=False, dtype=torch.bfloat16))
    hybrid.convert(layer, weights="int4")
    assert 64 * 256 // 2 + 64 * 2 * 2 <= stored_bytes(layer) < 0.3 * 64 * 256 * 2
