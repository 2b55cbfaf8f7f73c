"""Autotuning, by a clock that the tests set. The kernels run, interpreted if there is no GPU."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import hybrid
from hybrid.cli.harness import samples
from hybrid.cli.harness.equivalents import equivalents
from hybrid.cli.harness.planning import request_for
from hybrid.dispatch.health import BuildError
from hybrid.dispatch.planning import autotuning, request, tuning, winners
from hybrid.dispatch.planning.shape import Shape
from hybrid.dispatch.problem.arch import ARCHS, INTERPRETER
from hybrid.dispatch.problem.validation import normalise
from hybrid.dispatch.runtime import autotune, gemm, race
from hybrid.dispatch.runtime.torch_product import torch_product
from tests.dispatch import mock_gpus
from tests.support import (
    DEVICE,
    HAS_GPU,
    assert_exact,
    assert_guards_intact,
    expect_calls,
    integers,
    request_of,
    runs_triton,
)

pytestmark = runs_triton
BF16 = torch.bfloat16
USES = 3
H100 = replace(ARCHS["sm_90"], device_name="Mock H100", device_capability=90)
SHAPE = Shape(1000, 1024, 4096, layout="nt")
FP8 = replace(SHAPE, dtype="float8_e4m3fn", op="scaled_row")
GROUPED = replace(SHAPE, batch=4, op="grouped")
WITH_TORCHS_KERNELS = FP8, GROUPED, replace(SHAPE, dtype="int8")


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(autotune, "USES", USES)
    monkeypatch.setattr(autotuning, "CANDIDATES", 2)
    monkeypatch.setattr(autotune.health, "_mentioned", {})
    restart()
    yield tuning.tuning_path()
    restart()


def restart():
    """Forget what a new process would not know."""
    autotune._trial_of.cache_clear()
    tuning._loaded.cache_clear()
    gemm.forget_plans()


@pytest.fixture
def clock(monkeypatch):
    """Runs each contender once. They take `times`, in the order in which they first come."""

    class Clock:
        times, races, is_capturing = (9, 8, 5), 0, False

        def __init__(self, *_arguments):
            Clock.races += 1
            self.calls = []

        @staticmethod
        def can_time(_device):
            return not Clock.is_capturing

        def now_us(self):
            return 0

        def measure(self, call, burst):
            if call not in self.calls:
                self.calls.append(call)
                call(*burst[-1])
            return Clock.times[self.calls.index(call)]

    monkeypatch.setattr(race, "Clock", Clock)
    if not HAS_GPU:  # so that no back end need be forced, which would rule torch out
        monkeypatch.setattr(request.Request, "arch", lambda _self: INTERPRETER)
    with hybrid.options(autotune=True, arch="sm_80" if HAS_GPU else None):
        yield Clock


def operands(m=48):
    return integers((m, 64), BF16), integers((64, 80), BF16)


def use(a, b, times=USES, multiply=hybrid.matmul):
    for _ in range(times):
        assert_exact(multiply(a, b), a.double() @ b.double())


def stored(file):
    (listed,) = json.loads(file.read_text())["autotuned"].values()
    return listed


@pytest.mark.parametrize(
    ("times", "place"), [((9, 8, 5), 2), ((9, 4, 5), 1), ((5, 8, 9), 0), ((5, 4.99, 4.99), 0)]
)
def test_a_shape_in_use_is_timed_once_and_the_fastest_is_kept(file, clock, times, place):
    clock.times, (a, b) = times, operands()
    call = request.Request.of(a, b)
    subject = call.subject(call.arch())
    winner = subject.contenders(subject.entrants())[place]
    assert (winner.backend == "torch") == (place == 1)

    use(a, b, USES - 1)
    assert not file.exists()
    with expect_calls(winner.backend, USES + 1):  # and so none of those that were timed
        use(a, b, USES + 1)
    entry = {"m_range": [41, 48], "m": 48, "us": times[place], "torch_us": times[1]}
    assert stored(file) == {"Mx80x64 bfloat16 nn": [entry | {"winner": winners.describe(winner)}]}

    restart()
    use(a, b)
    assert clock.races == 1
    with hybrid.options(autotune=False):
        plan = hybrid.explain(a, b)
    assert (plan.label, plan.reason) == (winner.label, autotuning.REASON)


def test_nearby_values_of_m_are_counted_together_and_share_the_winner(clock):
    clock.times = 9, 4, 5
    for m in 40, 49, 41, 44, 47:
        use(*operands(m), times=1)
    assert clock.races == 1
    for m, backend in (41, "torch"), (48, "torch"), (40, "triton"), (49, "triton"):
        with expect_calls(backend):
            use(*operands(m), times=1)


@pytest.mark.parametrize("options", [{"autotune": False}, {"batch_invariant": True}], ids=str)
def test_nothing_is_timed_or_watched(clock, options):
    with hybrid.options(**options):
        use(*operands())
    assert clock.races == autotune._trial_of.cache_info().currsize == 0


def test_once_tuned_a_call_runs_what_it_would_without_autotuning(clock):
    use(*operands())
    (run,) = gemm._runs.values()
    assert not isinstance(getattr(run.func, "__self__", None), autotune._Watch)


def test_timing_is_put_off_during_a_capture(clock):
    clock.is_capturing = True
    use(*operands(), times=USES + 1)
    assert clock.races == 0
    clock.is_capturing = False
    use(*operands(), times=1)
    assert clock.races == 1


def test_a_call_does_not_wait_for_the_candidates_to_compile(clock, monkeypatch):
    job = SimpleNamespace(is_done=False, is_stranded=False)
    monkeypatch.setattr(autotune, "unloaded", lambda *_: ["a kernel"])
    monkeypatch.setattr(autotune, "pool", SimpleNamespace(start=lambda *_: job, wait=len))
    with hybrid.options(compile="auto"):
        use(*operands(), times=USES + 1)
        assert clock.races == 0
        job.is_done = True
        use(*operands(45), times=1)
    assert clock.races == 1


@pytest.mark.parametrize("times", [(9, 4, 5), (9, 8, 5)], ids=["torch", "ours"])
def test_an_update_in_place_happens_once_for_each_call(clock, times):
    clock.times, (a, b), total = times, operands(), integers((48, 80), BF16, pad=8, offset=1)
    expected = total.double()
    for _ in range(USES):
        hybrid.addmm(total, a, b, out=total)
        expected = (expected + a.double() @ b.double()).to(BF16).double()
    assert clock.races == 1
    assert_exact(total, expected)
    assert_guards_intact(total)


def test_copies_keep_layouts_alignments_and_aliases():
    x = integers((6, 5), BF16, "t", pad=3, offset=3)
    given = x, x.T, (x[:1].expand(4, 5), None), 2.0
    first, second = race._copies(given, 2)
    for copy, own in zip((*first[:2], first[2][0]), (*given[:2], given[2][0]), strict=True):
        assert torch.equal(copy, own)
        assert (copy.stride(), copy.data_ptr() % 16) == (own.stride(), own.data_ptr() % 16)
    assert first[0].data_ptr() == first[1].data_ptr() not in (x.data_ptr(), second[0].data_ptr())
    with pytest.raises(TypeError, match="dict"):
        race._copies(({"out": x},), 1)


@pytest.mark.parametrize(("times", "backend"), [((9, 8, 5), "triton"), ((9, 4, 5), "torch")])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_under_only_faster_the_measurement_decides(clock, times, backend, dtype):
    clock.times, (a, b) = (*times, 9), (x.to(dtype) for x in operands())
    expected = a.double() @ b.double()
    with hybrid.override(only_faster=True):
        with expect_calls("torch", USES - 1):
            results = [a @ b for _ in range(USES - 1)]
        with expect_calls(backend, 2):
            results += a @ b, a @ b
    for result in results:
        assert_exact(result, expected)


@pytest.mark.parametrize(("times", "backend"), [((9, 8, 5), "triton"), ((9, 4, 5), "torch")])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_fused_call_is_timed_on_torch_too(file, clock, times, backend, has_bias):
    clock.times, (a, b), bias = times, operands(), integers((80,), BF16) if has_bias else None
    expected = (a.double() @ b.double() + (bias if has_bias else 0)).relu()
    for _ in range(2 * USES):  # the product of torch's steps is then tuned in turn
        assert_exact(hybrid.linear(a, b.T, bias, activation="relu"), expected)
    with expect_calls(backend):
        assert_exact(hybrid.linear(a, b.T, bias, activation="relu"), expected)
    assert next(x["torch_us"] for (x,) in stored(file).values()) == times[1]


def test_our_own_grouped_call_is_timed_among_our_kernels(file, clock):
    (a, b), offs = operands(), torch.tensor([20, 40], dtype=torch.int32, device=DEVICE)
    expected = torch.nn.functional.pad(a[:40].double() @ b.double(), (0, 0, 0, 8))
    for _ in range(USES):
        assert_exact(hybrid.grouped_mm(a, torch.stack([b, b]), offs), expected)
    (entry,) = stored(file)["2*Mx80x64 bfloat16 nn grouped"]
    assert (entry["us"], entry["torch_us"]) == (8, None)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU or torch.cuda.get_device_capability()[0] != 9, reason="needs sm_90")
@pytest.mark.parametrize("shape", WITH_TORCHS_KERNELS, ids=str)
def test_torchs_operator_can_win_its_call_back(clock, shape):
    clock.times, device = (9, 4, 5, 9), torch.device(DEVICE)
    given, (call,) = samples.operands(shape, device), next(equivalents(shape, device)).calls
    expected = call(*given)
    with hybrid.override():
        with expect_calls("triton", USES - 1):
            for _ in range(USES - 1):
                call(*given)
        with expect_calls("torch", 2):
            results = call(*given), call(*given)
    assert all(torch.equal(result, expected) for result in results)


def test_a_failure_costs_one_warning_and_never_the_call(file, clock, monkeypatch):
    def run_out_of_memory(*_arguments):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(race, "_copies", run_out_of_memory)
    with pytest.warns(tuning.TuningWarning, match="could not autotune 48x80x64.*no room") as caught:
        use(*operands(), times=2 * USES)
    assert len(caught) == clock.races == 1
    assert not file.exists()


def test_a_candidate_that_does_not_build_is_left_out(file, clock, monkeypatch):
    loads = iter([None, BuildError("triton", "it is broken")])

    def load(kernels, device, load=autotune.load):
        if error := next(loads):
            raise error
        load(kernels, device)

    monkeypatch.setattr(autotune, "load", load)
    use(*operands())
    ((entry,),) = stored(file).values()
    assert entry["us"] == 8
    assert not autotune.health.failure("triton")


@pytest.mark.parametrize(("load_us", "loaded"), [(0, 4), (race.BUDGET_US, 2)])
def test_slow_loads_leave_out_the_least_likely_candidates(clock, monkeypatch, load_us, loaded):
    loads = []
    monkeypatch.setattr(autotuning, "CANDIDATES", 4)
    monkeypatch.setattr(autotune, "load", lambda *arguments: loads.append(arguments))
    monkeypatch.setattr(autotune.executor, "bind", lambda *_: lambda *_: None)
    monkeypatch.setattr(clock, "now_us", lambda _self: len(loads) * load_us)
    monkeypatch.setattr(clock, "measure", lambda *_: 1.0)
    a, b = operands()
    call = request.Request.of(a, b)
    subject = call.subject(call.arch())
    timed = autotune._timed(call, subject.contenders(subject.entrants()), ((a, b), (), None))
    assert (len(loads), len(timed)) == (loaded, loaded + 1)


def test_a_file_that_cannot_be_written_is_left_alone(file, clock):
    clock.times = 9, 4, 5
    file.write_text('{"version": 99}')
    with pytest.warns(tuning.TuningWarning) as caught:
        use(*operands())
    assert "for this process only" in str(caught[-1].message)
    assert hybrid.explain(*operands()).backend == "torch"
    assert file.read_text() == '{"version": 99}'


@pytest.mark.parametrize(
    ("a", "b", "addend"),
    [
        ((5, 7), (7, 3), None),
        ((7,), (7, 3), (3,)),
        ((5, 7), (7,), (5,)),
        ((2, 5, 7), (7, 3), (3,)),
        ((2, 5, 7), (2, 7, 3), (5, 1)),
        ((2, 1, 5, 7), (4, 7, 3), None),
    ],
)
def test_torch_is_timed_on_the_same_product(a, b, addend):
    a, b = integers(a, BF16, offset=1), integers(b, BF16, "nt"[len(b) > 1], pad=2)
    expected = a.double() @ b.double()
    if addend is not None:
        addend = integers(addend, BF16)
        expected = 2 * expected - addend.double()
    tensors = (a, b) if addend is None else (a, b, addend)
    multiply = torch_product(normalise(request_of(a, b, addend).problem))
    assert_exact(multiply(tensors, (2.0, -1.0), None).view(expected.shape), expected)


# Planning, for a made-up card


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(request, "arch_of_device", lambda _index: H100)


def call_of(shape=SHAPE, only_faster=False, may_split=True, **options):
    with hybrid.options(arch="sm_90", **options):
        call = request_for(shape, torch.device("cuda", 0))
    return replace(call, only_faster=only_faster, may_split=may_split)


def keep(call, place):
    subject = call.subject(H100)
    plans = subject.contenders(subject.entrants())
    subject.keep([(plan, 1 if plan is plans[place] else 2) for plan in plans])
    return plans[place]


def is_autotuned(*arguments, **keywords):
    return call_of(*arguments, **keywords).plan().reason == autotuning.REASON


def test_nearby_ranges_cover_every_m_once_and_are_narrow():
    for m in range(1, 5000):
        served = autotuning.nearby(m)
        assert m in served
        assert autotuning.nearby(served[0]) == autotuning.nearby(served[-1]) == served
        assert len(served) <= max(min(8, served[0]), served[0] // 8)


def test_a_winner_serves_no_m_that_needs_another_row_of_tiles(h100):
    def with_m(m):
        return replace(SHAPE, m=m)

    call, label = call_of(with_m(4200)), "sm90 128x256x64 coop2"
    plan = winners.restore(tuning.winner_named(label), call.problem, H100, call.options)
    call.subject(H100).keep([(plan, 1.0)])
    assert [is_autotuned(with_m(m)) for m in (4096, 4097, 4224, 4225)] == [False, True, True, False]
    assert call_of(with_m(4097)).plan().label == label


def test_a_winner_is_not_shared_with_an_m_that_misaligns_a(h100):
    keep(call_of(shape := replace(SHAPE, layout="tn")), 1)
    assert [is_autotuned(replace(shape, m=m)) for m in (992, 996)] == [True, False]


@pytest.mark.parametrize("narrower", [{"backend": "triton"}, {"split_k": 1}, {"may_split": False}])
def test_the_winner_of_a_narrowed_field_is_kept_apart(h100, narrower):
    winner = keep(call_of(**narrower), -1)
    assert call_of(**narrower).plan().label == winner.label
    assert not is_autotuned()


def test_only_faster_takes_no_call_on_which_torch_was_not_timed(h100):
    keep(call_of(shape := replace(FP8, layout="nn")), -1)
    assert is_autotuned(shape)
    assert not is_autotuned(shape, only_faster=True)


def test_torch_wins_groups_only_for_its_own_operator(h100):
    ours = call_of(GROUPED)
    torchs = replace(ours, is_torchs=True)
    assert keep(ours, 1).backend == "cute"
    assert keep(torchs, 1).backend == torchs.plan().backend == "torch"
    assert ours.plan().backend == "cute"


def test_the_entries_of_hybrid_tune_come_first_and_are_never_replaced(file, h100):
    retired = {"winner": "sm90 128x256x64 coop2 cluster2x1, stream-K"}
    tuning.store(H100, {SHAPE: retired, (other := replace(SHAPE, m=999)): {"winner": "torch"}})
    keep(call_of(), -1)
    assert is_autotuned()
    assert call_of(other).plan().backend == "torch"
    assert json.loads(file.read_text())["gpus"][tuning.gpu_model(H100)][str(SHAPE)] == retired


def test_ranks_take_the_winner_of_the_first_to_finish(file, h100):
    first = keep(call := call_of(), -1)
    tuning.loaded()["autotuned"].clear()  # as a rank that read the file before that
    assert keep(call, 1).backend == "torch"
    assert call.plan().label == first.label
    assert [len(entries) for entries in stored(file).values()] == [1]


def test_concurrent_writers_lose_nothing(file, h100):
    calls = [call_of(replace(SHAPE, m=2**power)) for power in range(4, 12)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda call: keep(call, 1), calls))
    assert [len(entries) for entries in stored(file).values()] == [8]


def test_a_damaged_list_of_winners_is_named(file, h100):
    listed = {"Mx1x1": [{"m_range": [1], "winner": {"kernel": "torch"}}]}
    file.write_text(json.dumps({"version": 2, "gpus": {}, "autotuned": {"H": listed}}))
    with pytest.warns(tuning.TuningWarning, match="Mx1x1 on H: it must list winners"):
        assert not is_autotuned()


# The race and its clock, on a made-up GPU


class Stream:
    """A host and a GPU, each with its own time. Work starts once it is launched and its turn."""

    host_us = gpu_us = 0.0

    def launch(self, host_us, gpu_us):
        self.host_us += host_us
        self.gpu_us = max(self.gpu_us, self.host_us) + gpu_us

    def synchronize(self):
        self.host_us = max(self.host_us, self.gpu_us)


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = stream.synchronize

        def record(self):
            stream.launch(2, 0)
            self.us = stream.gpu_us

        def query(self):
            return self.us <= stream.host_us

        def elapsed_time(self, end):
            return (end.us - self.us) / 1000

    monkeypatch.setattr(race, "_Event", Event)
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: stream.host_us / 1e6))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock_gpus.H100)
    monkeypatch.setattr(mock_gpus.H100, "L2_cache_size", 2**20, raising=False)
    monkeypatch.setattr(torch.Tensor, "amax", lambda _: stream.launch(8, 35))
    return stream


def race_on(stream, costs):
    """Each cost is a call's microseconds on the host and on the GPU."""
    calls = [lambda _, cost=cost: stream.launch(*cost) for cost in costs]
    estimate_us = costs[0][1]
    clock = race.Clock(torch.device("cpu"), estimate_us)
    return race.race(calls, (torch.ones(1),), estimate_us, clock, race.BUDGET_US)


@pytest.mark.parametrize("host_us", [10, 150])
@pytest.mark.parametrize("gpu_us", [2, 40, 900, 9000])
def test_a_race_measures_the_gpu_alone_and_keeps_to_its_budget(stream, host_us, gpu_us):
    expected = [gpu_us * factor for factor in (1, 0.95, 1.02, 0.9, 1.5, 1.05, 1.01)]
    times = race_on(stream, [(host_us, us) for us in expected])
    timed = [us for us in times if us is not None]
    assert len(timed) == len(expected) or (gpu_us == 9000 and len(timed) >= 2)
    assert timed == pytest.approx(expected[: len(timed)], rel=race.NEGLIGIBLE)
    assert stream.host_us < 1.4 * race.BUDGET_US


def test_a_host_that_cannot_get_ahead_gives_no_time(stream):
    with pytest.raises(RuntimeError, match="could not launch"):
        race_on(stream, [(5000, 3), (5000, 3)])


@pytest.mark.parametrize("is_capturing", [False, True])
def test_the_clock_refuses_a_capture(monkeypatch, is_capturing):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    assert race.Clock.can_time(torch.device("cuda", 0)) != is_capturing
    assert not race.Clock.can_time(torch.device("cpu"))


# By the GPU's own clock


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::hybrid.dispatch.planning.tuning.TuningWarning")
@pytest.mark.parametrize("arch", [None, "sm_80"])
@pytest.mark.parametrize("m", [4, 600])
def test_a_real_race_on_a_side_stream(file, arch, m):
    with hybrid.options(autotune=True, arch=arch), torch.cuda.stream(torch.cuda.Stream()):
        a, b = integers((m, 1024), BF16), integers((1024, 1536), BF16, "t")
        before = torch.cuda.memory_allocated()
        use(a, b)
        assert hybrid.explain(a, b).reason == autotuning.REASON
        assert torch.cuda.memory_allocated() - before < race.LEAST_FILLER_BYTES
    ((entry,),) = stored(file).values()
    assert 0 < entry["us"] <= autotuning.MARGIN * entry["torch_us"] + 0.002


@pytest.mark.gpu
def test_a_real_capture_is_not_timed(file):
    (a, b), graph = operands(), torch.cuda.CUDAGraph()
    with hybrid.options(autotune=True):
        with torch.cuda.graph(graph):
            results = [hybrid.matmul(a, b) for _ in range(2 * USES)]
        assert not file.exists()
        use(a, b, times=1)
    assert file.exists()
    graph.replay()
    assert_exact(results[-1], a.double() @ b.double())
