"""Stored winners and `only_faster`, planned for made-up cards."""

import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hybrid
from hybrid.cli import shapes
from hybrid.cli.harness import tuner
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch import health, self_check
from hybrid.dispatch.planning import request, tuning, winners
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.arch import ARCHS

NAMES = {"Mock H100": 90, "another H100": 90, "Mock A100": 80, "Mock B200": 100, "Mock L40S": 89}
CARDS = [
    replace(ARCHS[f"sm_{capability}"], device_name=name, device_capability=capability)
    for name, capability in NAMES.items()
]
HOPPER, OTHER_HOPPER, AMPERE, BLACKWELL, _ = CARDS
# Release 0.1.0 wrote both files. Its winners are drawn from its shortlists, and were not timed.
DATA = Path(__file__).parent / "data"
SHAPE = Shape(512, 1024, 4096, layout="nt")
SQUARE = {"tile_m": 128, "tile_n": 128, "tile_k": 64}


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
    """A plan, its data, or a label of version 1."""
    winner = winner if isinstance(winner, str | dict) else winners.describe(winner)
    tuning.store(card, {shape: {"winner": winner}})


def runner_up(card=HOPPER):
    return tuner.shortlist(SHAPE, device_of(card))[1]


@pytest.mark.parametrize(
    ("shape", "card", "kernels"),
    [
        (SHAPE, HOPPER, {"sm90", "triton", "thin"}),
        (Shape(300, 1001, 203, bias=True), HOPPER, {"sm90", "triton", "thin"}),
        (Shape(8, 512, 512, 4), BLACKWELL, {"sm100", "triton", "thin"}),
        (Shape(512, 512, 512, dtype="tf32"), HOPPER, {"sm90", "triton", "thin"}),
        (Shape(768, 768, 512, dtype="float32", layout="nt", op="symmetric"), HOPPER, {"triton"}),
        (Shape(16, 512, 1024, layout="nt", op="weights_int4_g128"), HOPPER, {"sm90", "triton"}),
    ],
    ids=lambda value: str(value) if isinstance(value, Shape) else "",
)
def test_every_shortlisted_plan_is_found_again(shape, card, kernels):
    shortlist = tuner.shortlist(shape, device_of(card), limit=1000)
    assert shortlist[0].label == plan(shape, card).label
    assert {candidate.kernel for candidate in shortlist} >= kernels
    for candidate in shortlist:
        store(candidate, shape, card)
        tuned = plan(shape, card)
        assert (tuned.config, tuned.choice) == (candidate.config, candidate.choice)
        assert tuned.repacks == candidate.repacks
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
    for winner, label in (last, last.label), ("torch", "torch"):
        store(winner, shape)
        assert plan(shape).label == label


def test_each_scaling_and_grouping_has_its_own_winner():
    ops = "scaled_tensor", "scaled_row", "scaled_row_fast", "scaled_block", "scaled_1x128"
    listed = [replace(SHAPE, dtype="float8_e4m3fn", op=op) for op in ops]
    listed += (replace(SHAPE, batch=4, op=op) for op in ("", "grouped", "grouped_n", "grouped_k"))
    for shape in (*listed, replace(SHAPE, dtype="int8")):
        assert "hybrid tune" not in plan(shape).reason
        store(winner := tuner.shortlist(shape, device_of(HOPPER))[-1], shape)
        assert plan(shape).label == winner.label


@pytest.mark.parametrize(
    "changes", [{"dtype": "float8_e4m3fn", "op": "scaled_1x128"}, {"batch": 4, "op": "grouped"}]
)
def test_a_call_that_torch_has_no_kernel_for_is_never_tuned_to_it(changes):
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
    store("torch" if winner == "torch" else plan(backend=other, split_k=1))
    assert plan(**options) == expected


@pytest.mark.filterwarnings("ignore::hybrid.dispatch.health.BackendWarning")
def test_a_winner_whose_kind_failed_its_self_check_is_passed_over(monkeypatch):
    store(winner := "sm100 128x192 1cta, serial split-K x2", card=BLACKWELL)
    assert plan(card=BLACKWELL).label == winner
    verdicts = SimpleNamespace(faults=lambda: {"serial split-K": "failed"})
    monkeypatch.setattr(self_check, "verdicts_of", lambda _arch: verdicts)
    monkeypatch.setattr(health, "_mentioned", {})
    assert plan(card=BLACKWELL).choice.split != "serial"


def test_a_winner_on_a_dropped_back_end_is_passed_over(monkeypatch):
    store(plan())
    monkeypatch.setattr(health, "failure", {"cute": "it is broken"}.get)
    assert plan().backend == "triton"


@pytest.mark.parametrize(
    ("options", "is_honoured"),
    [
        ({"split_k": 3}, True),
        ({"split_k_mode": "serial"}, True),
        ({"split_k": 1}, False),
        ({"split_k": 4}, False),
        ({"split_k_mode": "parallel"}, False),
    ],
    ids=str,
)
def test_a_split_winner_runs_where_the_options_agree_with_it(options, is_honoured):
    store(winner := "triton 32x128x64 warps2 stages5, serial split-K x3")  # which is not generated
    assert (plan(**options).label == winner) == is_honoured


def test_a_file_of_version_1_is_honoured_and_nothing_in_it_is_lost(file):
    file.parent.mkdir()
    shutil.copy(DATA / "tuning_v1.json", file)
    old = json.loads(file.read_text())["gpus"]
    listed = {str(shape): shape for shape in shapes.read(DATA / "shapes_v1.csv")}
    entries = [
        (card, listed[key], entry["winner"])
        for card in CARDS
        for key, entry in old.get(tuning.gpu_model(card), {}).items()
    ]
    assert len(entries) == sum(map(len, old.values())) > 100

    def is_retired(shape, label):
        """The last two would now be less accurate than the untuned plan."""
        is_short_bf16x3 = shape.k < 16 and "triton" in label and "split b" in label
        return "stream-K" in label or is_short_bf16x3 or (shape.m == 1 and shape.dtype == "tf32")

    def check():
        for card, shape, label in entries:
            planned = plan(shape, card)
            is_honoured = "hybrid tune" in planned.reason and planned.label == label
            assert is_honoured != is_retired(shape, label), (card.name, str(shape), label)

    check()
    assert file.read_bytes() == (DATA / "tuning_v1.json").read_bytes()
    store("torch", card=OTHER_HOPPER)
    check()
    document = json.loads(file.read_text())
    assert document["version"] == 2
    for model, key, before in ((m, *item) for m, own in old.items() for item in own.items()):
        after = document["gpus"][model][key]
        assert after | {"winner": before["winner"]} == before
        is_stream_k = "stream-K" in before["winner"]
        assert after["winner"] == before["winner"] if is_stream_k else "kernel" in after["winner"]


def test_a_winner_holds_the_choices_of_tiling_and_nothing_of_the_call(file):
    store("sm90 64x16x128 coop1 stages5, swapped, cluster split-K x2, padded a, padded b", SHAPE)
    store(plan(odd := replace(SHAPE, k=4099, op="gelu"), AMPERE, backend="triton"), odd, AMPERE)
    (hopper,), (ampere,) = (own.values() for own in json.loads(file.read_text())["gpus"].values())
    assert hopper["winner"] == {
        "kernel": "sm90",
        "tiling": {"tile_m": 64, "tile_n": 16, "tile_k": 128, "consumers": 1, "stages": 5},
        "swapped": True,
        "split": "cluster",
        "slices": 2,
        "repacks": {"a": "padded", "b": "padded"},
    }
    assert not any(word in json.dumps(ampere) for word in ("gelu", "bfloat16"))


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
        "sm90 128x128x64 coop2, padded a",
        "sm100 128x128 1cta",
        "triton 256x256x256 warps8 stages4",
        "triton 64x64x64 warps3 stages4",
        "triton 64x64x64 warps4 stages0",
        "triton 64x64x64 warps4 stages4, swapped",
        "triton 64x64x64 warps4 stages4, cluster split-K x2",
        {"kernel": "a later one"},
        {"kernel": "thin", "tiling": SQUARE},
        {"kernel": "sm90"},
        {"kernel": "sm90", "tiling": SQUARE | {"later": 1}},
        {"kernel": "sm90", "tiling": SQUARE, "later": 1},
        {"kernel": "sm90", "tiling": SQUARE, "triangle": True},
        {"kernel": "sm90", "tiling": SQUARE, "slices": 2},
        {"kernel": "sm90", "tiling": SQUARE, "split": "stream", "slices": 2},
        {"kernel": "triton", "tiling": SQUARE | {"warps": 4, "stages": 3}, "triangle": True},
        {"kernel": "triton", "tiling": SQUARE | {"warps": 4, "stages": 3, "bf16x3": True}},
    ],
    ids=str,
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


def entry_of(winner):
    return json.dumps({"version": 2, "gpus": {"H": {"1x1x1": {"winner": winner}}}}).encode()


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
        (entry_of({"kernel": "sm90", "tiling": {"tile_m": "128"}}), "1x1x1 on H: tiling must"),
        (entry_of({"kernel": "sm90", "swapped": "false"}), "swapped must be true or false"),
        (entry_of({"kernel": "sm90", "slices": 0}), "slices must"),
        (entry_of({"tiling": {}}), "kernel must"),
        (b'{"version": 3}', "is from a newer release"),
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
    store(winner := runner_up(AMPERE), card=AMPERE)
    assert plan(card=AMPERE, only_faster=True).label == winner.label
    store("triton a retired tiling", card=AMPERE)
    assert plan(card=AMPERE, only_faster=True).backend == "torch"
