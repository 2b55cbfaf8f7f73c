"""Stored winners and `only_faster`, planned for made-up cards."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import hybrid
from hybrid.cli.harness import tuner
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch import health
from hybrid.dispatch.planning import request, tuning
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.arch import ARCHS

CARDS = [
    replace(ARCHS[name], device_name=card, device_capability=ARCHS[name].capability)
    for name, card in [("sm_90", "H"), ("sm_90", "another H"), ("sm_80", "A"), ("sm_120", "R")]
]
HOPPER, OTHER_HOPPER, AMPERE, _ = CARDS
SHAPE = Shape(512, 1024, 4096, layout="nt")


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(request, "arch_of_device", CARDS.__getitem__)
    monkeypatch.setenv("HYBRID_TUNING_FILE", str(tmp_path / "new folder" / "tuning.json"))
    return tuning.tuning_path()


def device_of(card):
    return torch.device("cuda", CARDS.index(card))


def plan(shape=SHAPE, card=HOPPER, only_faster=False, **options):
    with hybrid.options(**options):
        return replace(request_for(shape, device_of(card)), only_faster=only_faster).plan()


def store(winner, shape=SHAPE, card=HOPPER):
    tuning.store(card, {shape: {"winner": winner}})


def runner_up(card=HOPPER):
    return tuner.shortlist(SHAPE, device_of(card))[1].label


@pytest.mark.parametrize("shape", [SHAPE, Shape(300, 1001, 203, bias=True), Shape(8, 512, 512, 4)])
def test_every_shortlisted_plan_is_found_again(shape):
    shortlist = tuner.shortlist(shape, device_of(HOPPER), limit=1000)
    assert shortlist[0].label == plan(shape).label
    assert {candidate.backend for candidate in shortlist} == {"cute", "triton"}
    for candidate in shortlist[::3]:
        store(candidate.label, shape)
        tuned = plan(shape)
        assert (tuned.config, tuned.choice) == (candidate.config, candidate.choice)
        assert "hybrid tune" in str(tuned)


@pytest.mark.parametrize(
    "shape",
    [replace(SHAPE, op="swiglu"), Shape(8192, 24, 8192, dtype="tf32", op="sumsq_of_bfloat16")],
    ids=str,
)
def test_a_fused_shape_has_its_own_winner(shape):
    untuned, *_, last = tuner.shortlist(shape, device_of(HOPPER))
    store("torch", replace(shape, op=""))
    assert plan(shape).label == untuned.label
    for winner in last.label, "torch":
        store(winner, shape)
        assert plan(shape).label == winner


def test_each_scaling_and_grouping_has_its_own_winner():
    ops = "scaled_tensor", "scaled_row", "scaled_row_fast", "scaled_block", "scaled_1x128"
    listed = [replace(SHAPE, dtype="float8_e4m3fn", op=op) for op in ops]
    listed += (replace(SHAPE, batch=4, op=op) for op in ("", "grouped", "grouped_n", "grouped_k"))
    for shape in (*listed, replace(SHAPE, dtype="int8")):
        assert "hybrid tune" not in plan(shape).reason
        store(winner := tuner.shortlist(shape, device_of(HOPPER))[-1].label, shape)
        assert plan(shape).label == winner


@pytest.mark.parametrize(
    "changes", [{"dtype": "float8_e4m3fn", "op": "scaled_block"}, {"batch": 4, "op": "grouped"}]
)
def test_scaled_and_grouped_calls_are_never_tuned_to_torch(changes):
    store("torch", shape := replace(SHAPE, **changes))
    assert plan(shape).backend == "cute"


def test_a_winner_holds_only_for_its_shape_and_card():
    store("torch")
    assert plan().backend == "torch"
    changes = {"m": 513}, {"layout": "nn"}, {"dtype": "float16"}, {"bias": True}, {"align_a": 2}
    others = [plan(replace(SHAPE, **change)) for change in changes]
    others += plan(card=OTHER_HOPPER), plan(sm_count=100), plan(arch="sm_80")
    assert "torch" not in [other.backend for other in others]


@pytest.mark.parametrize(
    "options",
    [{"backend": "cute"}, {"backend": "triton"}, {"split_k": 5}, {"batch_invariant": True}],
    ids=str,
)
@pytest.mark.parametrize("winner", ["torch", "the other back end"])
def test_options_win_over_tuning(options, winner):
    expected = plan(**options)
    other = {"cute": "triton", "triton": "cute"}[expected.backend]
    store("torch" if winner == "torch" else plan(backend=other, split_k=1).label)
    assert plan(**options) == expected


def test_a_winner_on_a_dropped_back_end_is_passed_over(monkeypatch):
    store(plan().label)
    monkeypatch.setattr(health, "failure", {"cute": "it is broken"}.get)
    assert plan().backend == "triton"


@pytest.mark.parametrize(
    ("shape", "winner"),
    [
        (SHAPE, "sm90 256x144x64 coop2 cluster1x2, swapped"),
        (SHAPE, "sm90 128x192x64 pingpong cluster2x1"),
        (SHAPE, "sm90 192x192x64 coop3, cluster split-K x6"),
        (SHAPE, "sm90 64x64x128 coop1 in order, parallel split-K x8"),
        (SHAPE, "sm90 64x16x128 coop1 stages5, swapped"),
        (replace(SHAPE, k=4099), "sm90 128x128x64 coop2 cluster2x1, padded a, padded b"),
        (replace(SHAPE, op="swiglu"), "sm90 128x64x64 coop1, swapped, serial split-K x2"),
        (replace(SHAPE, op="reduce_sum"), "sm90 128x72x128 coop2 streaming, cluster split-K x2"),
        (replace(SHAPE, dtype="float32"), "sm90 128x96x64 coop2 cluster2x1, split a, split b"),
        (replace(SHAPE, batch=4, op="grouped"), "sm90 64x32x128 coop1, swapped"),
        (
            replace(SHAPE, dtype="float8_e4m3fn", op="scaled_row"),
            "sm90 256x128x64 coop2 cluster2x1 stages3",
        ),
    ],
    ids=str,
)
def test_a_winner_of_the_first_release_is_honoured_though_it_is_not_generated(shape, winner):
    store(winner, shape)
    assert plan(shape).label == winner


def test_the_winner_of_a_plain_shape_serves_its_symmetric_form():
    square = replace(SHAPE, n=SHAPE.m)
    store(winner := "sm90 64x48x128 coop1", square)
    assert plan(replace(square, op="symmetric")).label == winner


@pytest.mark.parametrize(
    "winner",
    [
        "sm90 128x256x64 coop2 cluster2x1, stream-K",
        "sm90 256x256x64 coop2",
        "sm90 0x0x0 coop0",
        "sm90 128x128x64 coop2, cluster split-K x16",
        "sm90 128x128x64 coop2, parallel split-K x60",
        "sm90 64x64x128 coop1, serial split-K x999",
        "sm90 128x128x64 coop2, triangle",
        "sm90 128x128x64 coop2, padded a",
    ],
)
def test_a_winner_that_cannot_run_is_passed_over(winner):
    untuned = plan()
    store(winner)
    assert plan() == untuned


def test_a_stale_entry_is_ignored_and_kept_whole(file):
    untuned, stale = plan(), {"winner": "sm90 a retired tiling", "us": 1.5, "by": ["hand"]}
    tuning.store(HOPPER, {SHAPE: stale})
    store("torch", Shape(1, 2, 3))
    store("torch", card=AMPERE)
    assert plan() == untuned
    assert json.loads(file.read_text())["gpus"][tuning.gpu_model(HOPPER)][str(SHAPE)] == stale


def test_concurrent_writers_lose_nothing(file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: store("torch", Shape(m, 8, 8)), range(1, 17)))
    assert len(json.loads(file.read_text())["gpus"][tuning.gpu_model(HOPPER)]) == 16


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 1, "gpus": {"H', "is damaged"),
        (b"\xff\x00\x81", "is damaged"),
        (b"[]", "is damaged"),
        pytest.param(b"[" * 100_000, "is damaged", id="nested lists"),
        pytest.param(b'{"a":' * 100_000, "is damaged", id="nested objects"),
        (b'{"version": 1, "gpus": []}', "is damaged"),
        (b'{"version": 1, "gpus": {"H": {"1x1x1": 3}}}', "names no winner"),
        (b'{"version": 2}', "is from a newer release"),
    ],
)
def test_an_unusable_file_warns_once_and_is_left_untouched(file, content, cause):
    file.parent.mkdir()
    file.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert plan().backend == plan().backend == "cute"
    (warning,) = caught
    assert cause in str(warning.message)
    assert str(file) in str(warning.message)
    with pytest.raises(tuning.TuningFileError, match=cause):
        store("torch")
    assert file.read_bytes() == content


def test_tuning_is_a_measured_reason():
    store(label := runner_up(AMPERE), card=AMPERE)
    assert plan(card=AMPERE, only_faster=True).label == label
    store("triton a retired tiling", card=AMPERE)
    assert plan(card=AMPERE, only_faster=True).backend == "torch"
