"""The harness's judgement, and the benchmark's cases, figures and chart."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import typer

from bench import (
    cases,
    chart,
    epilogues,
    host_time,
    measuring,
    peers,
    rehearsals,
    report,
    run,
    worker,
    yardsticks,
)
from bench.limits import DATA_SHEETS
from bench.results import RESULTS_FILE, CaseResult, Results
from hybrid.cli.harness import contest, samples, timing, unfused
from hybrid.cli.harness.contest import Contender, Outcome
from hybrid.cli.harness.public import public_call
from hybrid.cli.harness.reference import Reference
from hybrid.cli.harness.samples import Arguments
from hybrid.cli.shapes import Shape
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.dispatch.problem.options import Options, using
from tests import fusions
from tests.epilogues import assert_close
from tests.hybrid.pytorch import expect_ours, through
from tests.stopwatch import crash, interpreted_timing
from tests.support import DEVICE, HAS_GPU, expect_calls, output_of, runs_triton

SHAPE = Shape(512, 512, 64)


def nudged(result, by):
    result[3, 5] += by
    return result


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda a, b, _: (a.float() @ b.float()).bfloat16(), None),
        (lambda a, b, _: a[:, :32] @ b[:32] + a[:, 32:] @ b[32:], "its error is"),  # rounds twice
        (lambda a, b, _: nudged(a @ b, 1), "1 of its elements are wrong"),
        (lambda a, b, _: nudged(a @ b, math.nan), "its error is nan"),
        (lambda a, b, _: a.float() @ b.float(), "the result is (512, 512) torch.float32"),
        (lambda a, b, _: b @ b, "RuntimeError"),
    ],
)
def test_only_right_results_pass(call, fault):
    operands = samples.operands(SHAPE, "cpu")
    reference = contest.reference_for(SHAPE, operands)
    outcome = contest.verify(Contender("x", "x", call), operands, reference)
    assert outcome.failed == (fault is not None)
    assert (fault or "") in (outcome.fault or "")


@pytest.mark.parametrize(
    ("op", "spoil", "fault"),
    [
        ("reduce_sum", lambda out, sums: (out, sums), None),
        ("reduce_sum", lambda out, sums: (out, sums.bfloat16().float()), "in the row sums, its"),
        ("reduce_sumsq", lambda out, sums: (out, sums.sqrt()), "in the row sums, its"),
        ("reduce_sumsq", lambda out, sums: out, "must return the result and the row sums"),
        ("bias_relu_slopes", lambda out, slopes: (out, slopes), None),
        ("swiglu_slopes_residual", lambda out, slopes: (out, slopes), None),
        ("gelu_slopes", lambda out, slopes: (out, nudged(slopes, 1)), "in the slopes"),
        ("gelu_slopes", lambda out, slopes: (out.relu(), slopes), "its error is"),
    ],
)
def test_both_results_of_a_fused_call_are_judged(op, spoil, fault):
    shape = Shape(64, 64, 64, op=op)
    operands, fusion = samples.operands(shape, "cpu"), shape.work
    out, slopes = (x.bfloat16() for x in fusions.expected(fusion, *operands))
    sums = (operands[0].double() ** (1 + (op == "reduce_sumsq"))).sum(1).float()
    result = spoil(out, sums if fusion.row_sums else slopes)
    found = contest.reference_for(shape, operands).judge(result).fault
    assert fault in found if fault else found is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "op", ["bias_relu", "bias_gelu", "bias_gelu_tanh", "residual", "bias_geglu_residual", "silu"]
)
def test_each_of_torchs_ways_computes_the_op(op, device):
    """The two forms of GELU differ by up to 5e-4."""
    shape = Shape(64, 64, 64, dtype="float32", op=op)
    operands = samples.operands(shape, device)
    expected, _ = fusions.expected(shape.work, *operands)
    for call in unfused.ways(shape, torch.device(device)):
        torch.testing.assert_close(call(*operands).double(), expected, rtol=0, atol=1e-4)


def test_only_torch_compile_may_round_the_product_before_the_activation():
    shape = Shape(256, 256, 64, op="bias_gelu_tanh")
    operands = samples.operands(shape, "cpu")
    rounded_once = fusions.expected(shape.work, *operands)[0].bfloat16()
    reference, twice = Reference(shape, operands, rounded_once), unfused.expression(shape)
    (compiled,) = peers.PEERS["torch.compile"].contenders(shape)
    assert not contest.verify(compiled._replace(call=twice), operands, reference).failed
    assert contest.verify(Contender("hybrid", "", twice), operands, reference).failed


def in_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("op", ["", "bias", "swiglu"])
@pytest.mark.parametrize("sizes", [(700, 700, 1), (700, 700, 2), (1, 8, 1), (6, 6, 2)])
def test_right_results_pass_at_a_short_k_and_wrong_ones_do_not(sizes, op):
    """There a few products are far larger than the rest, and so are their rounding errors."""
    shape = Shape(*sizes, dtype="tf32", op=op)
    for _ in range(5):
        a, b, bias = operands = samples.operands(shape, "cpu")
        reference = contest.reference_for(shape, operands)
        result = unfused.expression(shape)(in_tf32(a), in_tf32(b), bias)
        assert reference.judge(result).fault is None
        result.view(-1)[result.abs().argmin()] += 0.1 * result.std()
        assert reference.judge(result).fault is not None


def test_a_call_that_went_to_torch_is_not_ours():
    operands = samples.operands(SHAPE, "cpu")
    contender = contest.ours("hybrid", SHAPE, torch.device("cpu"), Options())
    outcome = contest.verify(contender, operands, contest.reference_for(SHAPE, operands))
    assert outcome == Outcome("hybrid", "torch", fault="it went to torch", declined=True)


def test_inputs_outgrow_the_cache_in_every_case():
    for case in cases.load():
        sets = timing.input_sets(case.shape, torch.device("meta"))
        assert sum(a.nbytes + b.nbytes * (b._base is not a) for a, b, *_ in sets) > 150e6


@pytest.mark.parametrize(
    ("schedule", "turns"),
    [(timing.Schedule(), "ab b a a b b a"), (timing.Schedule(pause_s=0), "abbaabba")],
)
def test_turns_rotate_with_a_pause_before_each_and_the_median_counts(monkeypatch, schedule, turns):
    order, times = [], {"a": [99, 10, 50, 12], "b": [99, 40, 44, 1]}

    def enqueue(graph, _replays):
        order.append(graph)
        return 0, times[graph].pop(0)

    monkeypatch.setattr(timing, "_enqueue", enqueue)
    monkeypatch.setattr(timing, "_elapsed_us", lambda start, end: end - start)
    monkeypatch.setattr(timing, "_rest", lambda _: order.append(" "))
    recordings = [timing.Recording("a", 2, 10), timing.Recording("b", 4, 40)]
    assert timing.race(recordings, schedule._replace(rounds=3)) == [6, 10]
    assert "".join(order) == turns


def test_eager_time_is_the_wall_clocks_until_the_gpu_has_finished(monkeypatch):
    clock = SimpleNamespace(host=0, gpu=0)

    def costing(host_us, gpu_us):
        def call():
            clock.host += host_us
            clock.gpu = max(clock.gpu, clock.host) + gpu_us

        return call, [(), ()]

    def synchronize():
        clock.host = max(clock.host, clock.gpu)

    watch = SimpleNamespace(perf_counter=lambda: clock.host / 1e6, sleep=lambda _: None)
    monkeypatch.setattr(timing, "time", watch)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    times = timing.race_eagerly([costing(20, 3), costing(5, 50)], timing.Schedule())
    assert times == pytest.approx([20, 50], rel=0.01)


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=runs_triton)])
@pytest.mark.parametrize(
    "choices",
    [
        {"layout": "nt"},
        {"batch": 2, "bias": True},
        {"dtype": "int8", "layout": "nt"},
        {"op": "symmetric", "layout": "tn"},
        {"op": "bias_gelu_residual"},
        {"op": "bias_swiglu", "layout": "nt"},
        {"op": "reduce_sumsq_of_bfloat16", "dtype": "float32"},
        {"op": "scaled_row_bias_accumulate", "dtype": "float8_e4m3fn", "layout": "nt"},
        {"op": "grouped", "batch": 2, "layout": "nt"},
    ],
    ids=str,
)
def test_the_eager_call_is_the_shapes_own_and_runs_on_our_kernel(choices, device):
    shape = Shape(32, 32, 32, **choices)
    operands, public = samples.operands(shape, device), public_call(shape)
    reference = contest.reference_for(shape, operands)
    with using(Options(backend="triton")), expect_calls("triton"):
        result = public.call(*public.arguments(Arguments(*operands)))
    assert reference.judge(result).fault is None


def test_cases_are_chosen_by_group():
    chosen = cases.load(groups=["int8", "fp8_odd", "grouped"])
    assert [case.group for case in chosen] == ["int8", *["grouped"] * 3, *["fp8_odd"] * 2]
    with pytest.raises(ValueError, match="--group must be one of large, medium"):
        cases.load(groups=["fp4"])
    ops = [case.shape.op for case in cases.load(groups=["fused"])]
    assert ops == ["gelu_tanh", "gelu_tanh", "swiglu", "swiglu", "residual", "reduce_sum"]
    assert cases.load(groups=["prenorm"]) == cases.PRENORM == cases.load()[-2:]


@pytest.mark.parametrize(
    ("shape", "floor_us"),
    [
        (Shape(4096, 4096, 4096), 138.97),
        (Shape(1, 4096, 4096), 10.02),
        (Shape(4096, 4096, 4096, layout="nt", op="symmetric"), 69.48),
        (Shape(4096, 4096, 4096, dtype="int8"), 69.45),
        (Shape(1, 4096, 4096, dtype="float8_e5m2", op="scaled_row"), 5.01),
        (Shape(4096, 4096, 4096, batch=2, op="grouped"), 138.97),
        (Shape(1, 4096, 4096, batch=8, op="grouped"), 10.02),  # seven groups are empty
    ],
)
def test_the_floor_is_that_of_arithmetic_or_of_memory(shape, floor_us):
    assert DATA_SHEETS["NVIDIA H100 80GB HBM3"].floor_us(shape) == pytest.approx(floor_us, abs=0.01)


def test_peers_enter_only_where_they_apply():
    entered = {
        (name, case.group)
        for case in cases.load()
        for name, peer in peers.PEERS.items()
        if any(peer.contenders(case.shape))
    }
    aligned = "large", "medium", "decode", "deep_k"
    others = {("QuACK", "batched"), ("QuACK", "fused"), ("torch.compile", "fused")}
    others.add(("DeepGEMM", "fp8"))
    assert entered == {(n, g) for n in ("QuACK", "DeepGEMM") for g in aligned} | others


def test_peers_are_chosen_by_name():
    assert peers.named(["deepgemm", "QuACK"]) == ["QuACK", "DeepGEMM"]
    with pytest.raises(ValueError, match=r"--peer must be one of QuACK, .* not 'cuBLAS'"):
        peers.named(["cuBLAS"])


def test_deep_gemm_gets_scales_that_it_need_not_copy(monkeypatch):
    def fp8_gemm_nt(a, b, out, compiled_dims):
        seen.extend((x.shape, x.stride()) for x in (*a, *b, out))

    seen, shape = [], Shape(64, 256, 512, dtype="float8_e4m3fn", layout="nt", op="scaled_block")
    monkeypatch.setattr(
        peers, "_deep_gemm_module", lambda: SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt)
    )
    (contender,) = peers.PEERS["DeepGEMM"].contenders(shape)
    assert contender.call(*samples.operands(shape, "cpu")).dtype == torch.bfloat16
    a, scale_a = ((64, 512), (512, 1)), ((64, 4), (1, 64))
    b, scale_b = ((256, 512), (512, 1)), ((2, 4), (4, 1))
    assert seen == [a, scale_a, b, scale_b, ((64, 256), (256, 1))]


def test_quack_gets_each_gate_column_beside_its_up_column():
    shape = Shape(8, 16, 8, layout="nt", op="bias_swiglu")
    _, b, bias = operands = samples.operands(shape, "cpu")
    _, packed, packed_bias = next(peers.PEERS["QuACK"].contenders(shape)).own(operands)
    assert packed.stride() == b.stride()
    for ours, theirs in (b, packed), (bias, packed_bias):
        assert torch.equal(torch.cat([theirs[..., ::2], theirs[..., 1::2]], -1), ours)


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=runs_triton)])
def test_reading_a_once_reads_all_of_it(device):
    shape = Shape(130, 24, 260, dtype="float32", op="reduce_sumsq_of_bfloat16")
    a, b, _ = samples.operands(shape, device)
    for read in yardsticks.beside(shape, torch.device(device), Options()):
        total = read.call(*read.own((a, b, None))).sum()
        assert float(total) == pytest.approx(float(a.view(torch.float32).double().sum()), abs=0.01)


def test_host_times_are_divided_only_by_their_neighbours(monkeypatch):
    """The host slows down for good between the two calls of the second round."""
    order, times = [], iter([10, 9, 9, 13, 13, 11.7])
    monkeypatch.setattr(host_time, "ROUNDS", 3)
    monkeypatch.setattr(host_time, "round_us", lambda c, _: order.append(c) or next(times))
    ours, torchs = host_time.ours("triton")[0], host_time.TORCHS[0]
    assert host_time.measure([ours], {}) == {torchs: (13, 1), ours: pytest.approx((9, 0.9))}
    assert order == [torchs, ours, ours, torchs, torchs, ours]


@pytest.fixture
def results():
    def case(*outcomes):
        return CaseResult("g", "s", "", 10**9, 5.0, [Outcome("torch", "torch", 20), *outcomes])

    went_to_torch = Outcome("hybrid", "torch", fault="it went to torch", declined=True)
    peer = [Outcome("P", "slow", 40), Outcome("P", "bad", fault="boom"), Outcome("P", "fast", 16)]
    listed = [case(Outcome("hybrid", "k", 10), *peer), case(Outcome("hybrid", "k", 40))]
    listed.append(case(went_to_torch))
    return Results("card", "day", {"torch": "2"}, ["hybrid"], ["P"], {"Q": "why"}, listed)


def test_the_report_counts_only_what_was_timed(results, tmp_path, capsys):
    results.write(tmp_path / "results.json")
    report.report(tmp_path / "results.json")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "g s 20.0 10.0 100 50% 2.000 1.250 k" in lines
    assert "g 1.000 (0.500), 2 of 3 1.250 (1.250), 1 of 3" in lines
    assert "g 1.600 (1.600), 1 of 3" in lines  # over the peer's fastest config
    assert "Not counted: hybrid on s: it went to torch" in lines
    assert "Skipped in 1 cases: P bad: boom" in lines
    assert "Left out: Q, as why." in lines


def test_the_saved_run_prints_each_contender_only_where_it_took_part(capsys):
    saved = Results.read(RESULTS_FILE)
    saved.peers = ["DeepGEMM"]
    next(x for x in saved.cases if x.group == "large").outcomes.append(Outcome("DeepGEMM", "k", 9))
    report.show(saved)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    tables = {
        row[0]: heading
        for heading, row in zip(lines, lines[2:], strict=False)
        if row and "kernel" in heading
    }
    assert "DeepGEMM" in tables["large"]
    assert "DeepGEMM" not in tables["medium"]


def test_the_chart_has_a_bar_to_each_mean(results):
    (axes,) = chart.draw(results).axes
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == pytest.approx([1, 1.25])


@pytest.fixture
def cases_file(tmp_path):
    rows = "one,matmul,bfloat16,nt,1,64,128,256\n"
    (tmp_path / "cases.csv").write_text(f"group,op,dtype,layout,batch,m,n,k\n{rows}")
    return tmp_path / "cases.csv"


@pytest.mark.skipif(HAS_GPU, reason="the next test runs it for real")
def test_failing_peers_do_not_stop_a_run(cases_file, tmp_path, monkeypatch):
    def contenders(_shape):
        for kernel, call in {"right": torch.mm, "wrong": lambda a, b: -a @ b, "dead": None}.items():
            yield Contender("QuACK", kernel, lambda a, b, _, call=call: call(a, b))

    monkeypatch.setenv("HYBRID_TUNING_FILE", "")
    monkeypatch.setitem(peers.PEERS, "QuACK", peers.Peer("torch", contenders))
    monkeypatch.setattr(run, "arch_of_device", lambda _: ARCHS["sm_90"])
    out = tmp_path / "new" / "results.json"
    with interpreted_timing(monkeypatch, run, (8, 4, 5, 16)):
        run.run(batch_invariant=True, peer=["quack"], cases_file=cases_file, out=out)
    (case,) = Results.read(out).cases
    assert [case.speedup(name) for name in ("hybrid", "invariant", "QuACK")] == [2, 1.6, 0.5]
    assert [outcome.kernel for outcome in case.outcomes if outcome.failed] == ["wrong", "dead"]


def test_a_peer_that_ends_its_process_takes_no_other_with_it(monkeypatch):
    both = [Contender("QuACK", "dead", crash), Contender("QuACK", "alive", Arguments)]
    monkeypatch.setitem(peers.PEERS, "QuACK", peers.Peer("torch", lambda _: both))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    dead, alive = rehearsals.rehearse(["QuACK"], [SHAPE], torch.device("cpu"))
    assert "terminated abruptly" in dead.fault
    assert alive.fault is None


@pytest.fixture
def fused_file(tmp_path):
    rows = "f,residual,bfloat16,nt,64,128,256\np,reduce_sumsq_of_bfloat16,tf32,nn,64,24,256\n"
    (tmp_path / "fused.csv").write_text(f"group,op,dtype,layout,m,n,k\n{rows}")
    return tmp_path / "fused.csv"


@pytest.mark.skipif(HAS_GPU, reason="the next test runs it for real")
def test_fused_cases_are_timed_beside_their_yardsticks(fused_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HYBRID_TUNING_FILE", "")
    monkeypatch.setattr(run, "arch_of_device", lambda _: ARCHS["sm_90"])
    with interpreted_timing(monkeypatch, run, (12, 6, 5, 4)):
        run.run(with_peers=False, cases_file=fused_file, out=tmp_path / "results.json")
    residual, _ = Results.read(tmp_path / "results.json").cases
    assert residual.speedup("hybrid") == 6 / 5  # the faster of torch's two ways counts
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "64x128x256 bfloat16 nt residual bare GEMM 4.0 1.08 1.250" in lines
    assert "64x24x256 tf32 nn reduce_sumsq_of_bfloat16 read a once 4.0 1.15 1.500" in lines


@pytest.mark.skipif(HAS_GPU, reason="its times are made up")
def test_a_lost_case_does_not_stop_a_run(fused_file, tmp_path, monkeypatch):
    def compare(shape, *arguments):
        if shape.work.residual:
            raise RuntimeError("an illegal memory access")
        return real(shape, *arguments)

    real = contest.compare
    monkeypatch.setenv("HYBRID_TUNING_FILE", "")
    monkeypatch.setattr(run, "arch_of_device", lambda _: ARCHS["sm_90"])
    monkeypatch.setattr(measuring.contest, "compare", compare)
    with interpreted_timing(monkeypatch, run, (12, 6, 5, 4)), pytest.raises(typer.Exit):
        run.run(with_peers=False, cases_file=fused_file, out=tmp_path / "results.json")
    lost, following = Results.read(tmp_path / "results.json").cases
    assert "an illegal memory access" in lost.best("hybrid").fault
    assert following.speedup("hybrid") == 2


def test_a_worker_that_dies_is_replaced(monkeypatch):
    def pool(_count):
        started.append(ThreadPoolExecutor(1))
        return started[-1]

    started = []
    monkeypatch.setattr(worker, "fresh_processes", pool)
    monkeypatch.setattr(measuring, "_measure", lambda *_: [Outcome("torch", "torch", 1)])
    with measuring.Timer({"hybrid": Options()}, torch.device("cpu")) as timer:
        started[0].shutdown()
        lost, following = (timer.measure(cases.SUSTAINED, []) for _ in range(2))
    assert [outcome.failed for outcome in (*lost, *following)] == [True, True, False]
    assert len(started) == 2


@pytest.mark.skipif(HAS_GPU, reason="its times are made up")
def test_an_odd_fp8_case_is_rated_beside_the_aligned_one(tmp_path, monkeypatch, capsys):
    (tmp_path / "odd.csv").write_text("group,dtype,layout,m,n,k\nodd,fp8,nt,127,129,131\n")
    monkeypatch.setenv("HYBRID_TUNING_FILE", "")
    monkeypatch.setattr(run, "arch_of_device", lambda _: ARCHS["sm_90"])
    with interpreted_timing(monkeypatch, run, (12, 5, 4)):
        run.run(with_peers=False, cases_file=tmp_path / "odd.csv", out=tmp_path / "results.json")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "127x129x131 float8_e4m3fn nt scaled_tensor aligned GEMM 4.0 0.70 0.819" in lines
    (axes,) = chart.draw(Results.read(tmp_path / "results.json")).axes
    assert " 0.82 of our aligned GEMM's rate" in [text.get_text() for text in axes.texts]


@pytest.mark.gpu
def test_a_run_times_fused_cases_and_their_yardsticks(fused_file, tmp_path):
    output_of(
        ["-m", "bench.run", "--no-peers"], "--cases", fused_file, "--out", tmp_path / "r.json"
    )
    residual, prenorm = Results.read(tmp_path / "r.json").cases
    assert residual.ratio("hybrid", yardsticks.BARE) > 0
    assert prenorm.ratio("hybrid", yardsticks.READ) > 0


@pytest.mark.gpu
def test_a_run_saves_each_variants_time(cases_file, tmp_path):
    arguments = "--cases", cases_file, "--out", tmp_path / "results.json", "--no-peers"
    output_of(["-m", "bench.run", "--backend", "triton", "--batch-invariant"], *arguments)
    saved = json.loads((tmp_path / "results.json").read_text())
    timed = [outcome["name"] for outcome in saved["cases"][0]["outcomes"] if outcome["us"]]
    assert timed == ["torch", "hybrid", "triton", "invariant"]
    assert saved["card"] == torch.cuda.get_device_name()


def test_the_epilogue_benchmark_compares_equal_work():
    tensors = epilogues.operands(16, 32, 24, torch.device(DEVICE))
    for trains in False, True:
        with through("direct"), expect_ours():
            ours = epilogues.step(epilogues.fused, trains, *tensors)
        assert_close(ours, epilogues.step(epilogues.unfused, trains, *tensors), torch.bfloat16)


def test_the_fp8_epilogue_and_its_rival_compute_the_same():
    x, weight, *_ = (t.detach() for t in epilogues.operands(16, 32, 24, torch.device(DEVICE)))
    with through("direct"), expect_ours():
        ours = epilogues.fused_to_fp8(x, weight)
    torchs = epilogues.unfused_to_fp8(x, weight)
    assert_close([ours[1]], [torchs[1]], torch.bfloat16)
    assert_close([ours[0].float() * ours[1]], [torchs[0].float() * torchs[1]], torch.float8_e4m3fn)
