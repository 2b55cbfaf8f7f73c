"""The self-check: right, wrong, crashing and hanging children, and the trials that they run."""

import json
import os
import textwrap
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hybrid
from hybrid.cute_kernels.sm100.config import HolderState
from hybrid.dispatch.backends.blackwell.candidates import Candidate
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.health import BackendWarning
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.problem import bf16x3
from hybrid.dispatch.problem.arch import ARCHS, INTERPRETER
from hybrid.dispatch.problem.epilogue.presets import graph_of
from hybrid.dispatch.problem.validation import FP8_DTYPES
from hybrid.dispatch.runtime import binding
from hybrid.dispatch.self_check import check_device, child, supervisor, verdicts
from hybrid.dispatch.self_check.kinds import KINDS, kinds_of
from hybrid.dispatch.self_check.neighbour import Neighbour
from hybrid.dispatch.self_check.sample import SAMPLE, sample_for
from hybrid.dispatch.self_check.suite import trials
from hybrid.dispatch.self_check.supervisor import Outcome
from hybrid.dispatch.self_check.trial import BoundTrial
from hybrid.triton_kernels.config import Tiling
from tests.cute_kernels.tilings import entries
from tests.dispatch import mock_gpus
from tests.dispatch.mock_gpus import B200, B300, H100, first_call, request
from tests.dispatch.problems import meta
from tests.support import ARCH, DEVICE, needs_cute, output_of, runs_triton, scaled_request

# Children that keep to the protocol, or break it, without the seconds that importing torch takes.
PRELUDE = """
import json, os, pathlib, signal, sys, time
backend, kind, device, model = sys.argv[1:]
with open(os.environ["LAUNCH_LOG"], "a") as log:
    print(json.dumps([os.getpid(), kind, int(device)]), file=log)
start = pathlib.Path("started").touch
def report(fault, conclusive=True):
    pathlib.Path("draft").write_text(json.dumps([fault, conclusive]))
    os.rename("draft", "outcome.json")
"""
RIGHT = "start(); report(None)"
WRONG = "start(); report('failed: 7 elements were wrong')"
FOREVER = "time.sleep(600)"


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Mock GPUs, of which 0 and 2 are the same model. `.children(code)` sets what checks run."""
    log = tmp_path / "launches"
    log.touch()
    monkeypatch.setenv("LAUNCH_LOG", str(log))
    for name in "sm100", "triton":
        mock_gpus.bind_nothing(monkeypatch, REGISTRY[name])

    def launches():
        return [json.loads(line) for line in log.read_text().splitlines()]

    with mock_gpus.installed(monkeypatch, tmp_path / "cache", B200, B300, B200, H100):
        yield SimpleNamespace(
            children=lambda code: monkeypatch.setattr(supervisor, "CHILD", ("-c", PRELUDE + code)),
            restart=lambda: mock_gpus.restart(monkeypatch),
            checks=lambda: [(kind, device) for _, kind, device in launches()],
            pids=lambda: [pid for pid, *_ in launches()],
            cache=tmp_path / "cache",
        )


@pytest.mark.filterwarnings("error")
def test_a_pass_selects_cute_and_is_kept(gpus, caplog):
    gpus.children(RIGHT)
    assert [first_call(2).backend, first_call(0, m=8192).backend] == ["cute", "cute"]
    gpus.restart()
    assert first_call(0).backend == "cute"
    assert gpus.checks() == [("plain", 2)]
    assert caplog.text.count("checking the plain kernels on Mock B200") == 1


@pytest.mark.parametrize(
    ("code", "limit", "reason", "is_kept"),
    [
        (WRONG, None, "failed: 7 elements were wrong", True),
        ("start(); os.abort()", None, "failed: .*Abort", True),
        ("start(); sys.exit('illegal instruction')", None, "failed: .*1; illegal instr", True),
        ("start()", None, "failed: .*exit status 0", True),
        (f"start(); {FOREVER}", "RUN_LIMIT_S", "failed: .*not finished after 2 s", True),
        (FOREVER, "PREPARE_LIMIT_S", "could not run: .*not ready after 2 s", False),
        ("import missing_module", None, "could not run: .*missing_module", False),
        ("start(); os.kill(os.getpid(), signal.SIGKILL)", None, "could not run: .*Killed", False),
        ("report('could not run: no memory', False)", None, "could not run: no memory", False),
    ],
)
def test_any_other_outcome_selects_triton(gpus, monkeypatch, code, limit, reason, is_kept):
    gpus.children(code)
    if limit:
        monkeypatch.setattr(supervisor, limit, 2)
    with pytest.warns(BackendWarning, match=reason) as warned:
        plans = [first_call(m=m) for m in (4096, 1, 300)] + [request().plan()]
    assert len(warned) == 1
    assert {plan.backend for plan in plans} == {"triton"}
    assert "self-check of its plain kernels" in plans[-1].rejected["sm100"]
    (pid,) = gpus.pids()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)

    gpus.restart()
    gpus.children(RIGHT)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert first_call().backend == ("triton" if is_kept else "cute")
    assert len(warned) == is_kept


def test_a_child_that_cannot_be_started(gpus, monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    with pytest.warns(BackendWarning, match="could not run: FileNotFoundError"):
        assert first_call().backend == "triton"


def test_the_real_child_reports_a_missing_device(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.warns(BackendWarning, match=r"could not run: \w+Error: .*(CUDA|NVIDIA)"):
        assert first_call().backend == "triton"


def test_each_kind_earns_its_own_verdict(gpus):
    gpus.children(f"if kind == 'serial split-K': {WRONG}\nelse: {RIGHT}")
    with (
        hybrid.options(split_k=4, split_k_mode="serial"),
        pytest.warns(BackendWarning, match="serial split-K kernels failed"),
    ):
        assert first_call(m=256, n=256).backend == "triton"
    with hybrid.options(split_k=4, split_k_mode="parallel"):
        assert first_call(m=256, n=256).backend == "cute"
    assert first_call(scaled=True).backend == "cute"
    kinds = ["plain", "serial split-K", "parallel split-K", "addend"]
    assert gpus.checks() == [(kind, 0) for kind in kinds]


@pytest.mark.parametrize(
    ("call", "kinds"),
    [
        ({"fusion": Op(activation="gelu")}, ["fused epilogue"]),
        ({"fusion": Op(activation="silu", gated=True)}, ["fused epilogue", "gated"]),
        ({"fusion": Op(row_sums="sum")}, ["row sums"]),
        ({"out_dtype": torch.float32}, ["float32 output", "promoted"]),
        # Its repacks make this a product of bfloat16.
        ({"dtype": torch.float32}, ["float32 output", "promoted", "float32 parts"]),
    ],
    ids=str,
)
def test_a_call_needs_each_of_its_kinds(gpus, monkeypatch, call, kinds):
    monkeypatch.setattr("hybrid.dispatch.runtime.copies.bind", lambda *_: None)
    gpus.children(f"if kind == {kinds[-1]!r}: {WRONG}\nelse: {RIGHT}")
    with pytest.warns(BackendWarning, match=f"its {kinds[-1]} kernels failed"):
        assert first_call(**call).backend == "triton"
    assert first_call().backend == "cute"
    assert [kind for kind, _ in gpus.checks()] == ["plain", *kinds]


@pytest.mark.parametrize(
    ("keywords", "kinds"),
    [
        ({}, []),
        ({"bias": meta(4096), "out_dtype": torch.float16}, ["addend"]),
        ({"out_dtype": torch.float32, "fast_accum": True}, ["float32 output"]),
        ({"out": meta(4096, 4096), "accumulate": True}, ["float32 output", "addend", "promoted"]),
    ],
)
def test_an_fp8_call_needs_its_own_kind_and_those_of_its_epilogue(gpus, keywords, kinds):
    gpus.children(f"if kind == 'FP8': {WRONG}\nelse: {RIGHT}")
    a = meta(4096, 4096, dtype=torch.float8_e4m3fn)
    call = scaled_request(a, a.T, meta(), meta(), **keywords)
    with pytest.warns(BackendWarning, match="its FP8 kernels failed"):
        plan, *_ = binding._bind_first_that_builds(replace(call, device=torch.device("cuda", 0)))
    assert (plan.backend, first_call().backend) == ("triton", "cute")
    assert [kind for kind, _ in gpus.checks()] == ["plain", *kinds, "FP8"]


def test_a_verdict_belongs_to_a_model_a_driver_and_a_version(gpus, monkeypatch):
    gpus.children(RIGHT)
    first_call(0), first_call(1)
    assert gpus.checks() == [("plain", 0), ("plain", 1)]
    for count, version in enumerate(["driver_version", "software_version"], 3):
        monkeypatch.setattr(verdicts, version, lambda: "newer")
        gpus.restart()
        first_call(0)
        assert len(gpus.checks()) == count


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[]", b'{"fault": 0}'])
def test_a_damaged_verdict_is_earned_again(gpus, damage):
    gpus.children(RIGHT)
    first_call()
    (verdict,) = gpus.cache.rglob("*.json")
    verdict.write_bytes(damage)
    gpus.restart()
    assert first_call().backend == "cute"
    assert len(gpus.checks()) == 2


def test_an_unusable_cache_folder_only_loses_the_verdict(gpus):
    gpus.children(RIGHT)
    gpus.cache.write_text("a file, where the folder should be")
    assert [first_call().backend, first_call(m=8192).backend] == ["cute", "cute"]
    assert len(gpus.checks()) == 1


@pytest.mark.filterwarnings("ignore::hybrid.dispatch.health.BackendWarning")
def test_forcing_and_explaining_run_no_check(gpus):
    gpus.children(WRONG)
    assert [first_call(backend="cute").backend, request().plan().backend] == ["cute", "cute"]
    assert gpus.checks() == []
    assert [first_call().backend, first_call(backend="cute").backend] == ["triton", "cute"]


@pytest.mark.filterwarnings("ignore::hybrid.dispatch.health.BackendWarning")
def test_check_device_replaces_the_verdicts(gpus):
    gpus.children(WRONG)
    assert first_call().backend == "triton"
    gpus.children(f"if kind == 'TF32': {WRONG}\nelse: {RIGHT}")
    assert check_device(0) == dict.fromkeys(KINDS) | {"TF32": "failed: 7 elements were wrong"}
    gpus.restart()
    assert first_call().backend == "cute"
    assert check_device(3) == {}
    assert len(gpus.checks()) == 1 + len(KINDS)


def test_eight_ranks_check_once(gpus):
    ranks = """
        import multiprocessing, sys
        from hybrid.dispatch.self_check import supervisor, verdicts

        def earn(rank):
            record = verdicts.Verdicts("sm100", "Mock B200")
            together.wait()
            return record.earn("plain", rank)

        supervisor.CHILD = "-c", sys.argv[1]
        context = multiprocessing.get_context("fork")
        together = context.Barrier(8)
        with context.Pool(8) as pool:
            print(pool.map(earn, range(8), chunksize=1))
    """
    assert output_of(ranks, f"{PRELUDE}time.sleep(0.5); {RIGHT}").strip() == str([None] * 8)
    assert len(gpus.checks()) == 1


# The trials


def sample_of(backend, kind):
    """Hopper has no sample, as it needs no check. Its GPUs can still try the checking itself."""
    if backend.name != "sm90":
        return sample_for(kind)
    sample = entries(Op(gated=kind.graphs[0].gated, row_sums=kind.row_sums[0]), backend)
    return [entry for entry in sample if not (entry.swapped and kind.graphs[0].reduces)]


def suite_of(backend, name, device="meta"):
    backend, arch = REGISTRY[backend], ARCHS[f"sm_{backend[2:]}"]
    kind = KINDS[name]
    suite = trials(backend, sample_of(backend, kind), kind, arch, torch.device(device))
    if device != "meta":
        return suite
    with torch.device(device):  # so that no values are drawn
        return list(suite)


@pytest.mark.parametrize("name", KINDS)
def test_blackwells_trials_are_of_their_kind_in_every_form(name):
    kind, suite = KINDS[name], list(suite_of("sm100", name))
    plans = [trial.plan for trial in suite]
    # A kind's trials may rest on earlier kinds, but a later one's fault must not fail it.
    for plan in plans:
        assert kinds_of(plan.problem, plan.choice)[-1] == name
        assert -(-plan.problem.k // plan.config.worker_tile[2]) > plan.config.stages
        assert bool(plan.repacks) == (
            kind.is_bf16x3 or kind.graphs[0].reduces or kind.is_microscaled
        )
    sample = sample_for(kind)
    # Only a kernel that leaves some of TMEM's 512 columns can run beside the holder.
    beside_holder = {plan.config.ctas for plan in plans if plan.config.tmem_columns < 512}
    ctas = {entry.tiling.cluster_ctas for entry in sample}
    assert beside_holder == (set() if name == "gated microscales" else ctas)
    assert {plan.choice.swapped for plan in plans} == {entry.swapped for entry in sample}
    assert {trial.graph for trial in suite} == set(kind.graphs)
    assert {trial.scaling for trial in suite} - {None} == set(kind.scalings)
    assert {plan.problem.ragged for plan in plans} == set(kind.ragged)
    assert {plan.problem.row_sums for plan in plans} == set(kind.row_sums)
    unusable = {"parallel"} if name == "gated" else set()
    assert {plan.choice.split for plan in plans} == set(kind.splits) - unusable


@pytest.mark.parametrize("name", [name for name in KINDS if not KINDS[name].is_microscaled])
def test_hopper_has_trials_of_every_kind(name):
    plans = [trial.plan for trial in suite_of("sm90", name)]
    assert plans
    assert all(name in kinds_of(plan.problem, plan.choice) for plan in plans)


def test_int8_is_not_checked_where_there_is_none():
    missing = {name for name, kind in KINDS.items() if not kind.exists_on(ARCHS["sm_103"])}
    assert missing == {"int8", "scaled int8"}


def test_the_fp8_trials_have_every_mix_major_and_scaling():
    problems = [trial.plan.problem for trial in suite_of("sm100", "FP8")]
    assert {problem.dtype for problem in problems} == FP8_DTYPES
    assert {problem.layout for problem in problems} == {"nn", "nt", "tn", "tt"}
    scalings = {"row and column scales", "row scales", "tensor scales"}
    assert {str(problem).split(", ")[2] for problem in problems} == scalings


def test_the_trials_of_parts_are_exact_and_need_every_product():
    def cut(values):
        for _ in range(bf16x3.PARTS):
            yield (part := values.bfloat16().double())
            values = values - part

    trial = next(suite_of("sm100", "float32 parts", "cpu"))
    a, b = trial.a[0].double(), trial.b[0].double()
    a_parts, b_parts = list(cut(a)), list(cut(b))
    products = [a_parts[i] @ b_parts[j] for i, j in bf16x3.PRODUCTS]
    assert torch.equal(sum(products), a @ b)
    assert all(product.any() for product in products)
    assert (a.abs() @ b.abs()).max() < 2**24


def raising(error):
    def fault(_):
        raise error

    return fault


@pytest.mark.parametrize(
    ("fault", "is_beside", "reason", "conclusive"),
    [
        (lambda out: out.view[1, -1, -1].add_(512), False, "1 elements of out were wrong (", True),
        (lambda out: out.buffer[0, 0, :2].zero_(), False, "2 elements of out were wrong", True),
        (lambda out: out.view[0, 0].fill_(torch.nan), True, "beside a kernel", True),
        (raising(RuntimeError("CUDA error: misaligned address")), False, "misaligned", True),
        (raising(RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")), False, "could not run", False),
    ],
)
def test_a_faulty_kernel_is_found(monkeypatch, fault, is_beside, reason, conclusive):
    backend, arch = REGISTRY["sm100"], ARCHS["sm_100"]
    trial = next(trials(backend, SAMPLE[-1:], KINDS["plain"], arch, torch.device("cpu")))
    calls = []

    def execute(tensors, _scalars, outputs):
        (a, b), (out,) = tensors, outputs
        out.copy_(a.float() @ b.float())
        calls.append(out)
        if len(calls) == 1 + is_beside:
            fault(trial.outputs[0])

    monkeypatch.setattr("hybrid.dispatch.runtime.executor.bind", lambda *_: execute)
    outcome = child.judge([BoundTrial(trial)], SimpleNamespace(beside=lambda run: run()))
    assert reason in outcome.fault
    assert outcome.conclusive == conclusive


def triton_trials(monkeypatch, name):
    """One for each fusion of the kind. They are short, as the interpreter is slow."""
    for constant, value in ("K", 72), ("LONG_K", 72), ("WHOLE_TILES", 1):
        monkeypatch.setattr(f"hybrid.dispatch.self_check.suite.{constant}", value)
    monkeypatch.setattr("hybrid.dispatch.backends.accuracy.LONGEST_PLAIN_K", 64)
    entry = Candidate(Tiling(32, 32, 32, warps=4, stages=2), splits=("serial", "parallel"))
    count = max(len(KINDS[name].graphs), len(KINDS[name].row_sums), len(KINDS[name].ragged))
    sample, device = [entry] * count, torch.empty(0, device=DEVICE).device
    return trials(REGISTRY["triton"], sample, KINDS[name], ARCH or INTERPRETER, device)


# These resemble other kinds' trials, so the slow interpreter is spared them.
COMBINED = {"scaled int8", "groups", "block scales", "gated block scales", "MXFP8", "MXFP4"}
COMBINED |= {"microscales in groups", "gated microscales"}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=pytest.mark.gpu if x in COMBINED else runs_triton) for x in KINDS],
)
def test_a_sound_kernel_passes(monkeypatch, kind):
    assert {BoundTrial(trial).run() for trial in triton_trials(monkeypatch, kind)} == {None}


@pytest.mark.parametrize(
    ("kind", "mistake", "output"),
    [
        pytest.param(*case, marks=runs_triton)
        for case in [
            ("fused epilogue", {"activation": None}, "out"),
            ("gated", {"activation": "silu"}, "out"),
            ("row sums", {"row_sums": "sumsq"}, "row_sums"),
        ]
    ],
    ids=str,
)
def test_a_kernel_with_the_wrong_fusion_is_found(monkeypatch, kind, mistake, output):
    trial = next(triton_trials(monkeypatch, kind))
    problem = trial.plan.problem
    if "row_sums" in mistake:
        problem = problem._replace(**mistake)
    else:
        problem = problem.with_graph(graph_of(problem.graph.preset._replace(**mistake)))
    config, _ = REGISTRY["triton"].configure(problem, trial.plan.arch, trial.plan.choice)
    plan = replace(trial.plan, config=config)
    assert f"of {output} were wrong" in BoundTrial(replace(trial, plan=plan)).run()


# On Hopper, the real child with the Hopper kernel. Only the holder, which needs TMEM, is replaced.

REAL_CHILD = """
    from hybrid.dispatch.self_check import child, neighbour, suite
    from tests.dispatch.test_self_check import idle_neighbour, sample_of
    import sys

    def first_and_last(*arguments):
        first, *_, last = suite.trials(*arguments)
        return first, last

    child.trials = first_and_last
    child.sample_for = lambda kind: sample_of(child.REGISTRY[sys.argv[1]], kind)
    if sys.argv[1] != "sm100":
        neighbour.Neighbour.holding_tmem = lambda *_: idle_neighbour()
    child.main()
"""


def idle_neighbour(last_state=HolderState.INTACT):
    def hold(states):
        states.fill_(HolderState.HOLDING)
        torch.cuda._sleep(50_000_000)
        states.fill_(last_state)

    return Neighbour(hold, threads=128)


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=needs_cute) for kind in KINDS])
def test_the_real_child_passes_this_gpus_kernel_during_a_graph_capture(monkeypatch, kind):
    backend = REGISTRY[ARCH.backends[0]]
    if not KINDS[kind].exists_on(ARCH) if ARCH.unproven_backend else KINDS[kind].is_microscaled:
        pytest.skip(f"{ARCH.name} has no such kernels")
    monkeypatch.setattr(supervisor, "CHILD", ("-c", textwrap.dedent(REAL_CHILD)))
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outcome = supervisor.run_check(backend.name, kind, 0, ARCH.device_name)
        counter += 1
    graph.replay()
    assert outcome == Outcome()
    assert counter.item() == 1


@pytest.mark.gpu
def test_harm_to_the_neighbour_is_a_fault():
    assert idle_neighbour().beside(lambda: None) is None
    assert "overwritten" in idle_neighbour(HolderState.OVERWRITTEN).beside(lambda: None)


@pytest.mark.gpu
@pytest.mark.skipif(not (ARCH and ARCH.unproven_backend), reason="needs TMEM")
@pytest.mark.parametrize("ctas", [1, 2])
def test_a_gemm_really_runs_while_the_holder_holds(ctas):
    backend, device = REGISTRY[ARCH.unproven_backend], torch.device("cuda", 0)
    entry = next(e for e in SAMPLE if (e.tiling.cluster_ctas, e.tiling.tile_n) == (ctas, 128))
    trial = BoundTrial(next(trials(backend, [entry], KINDS["plain"], ARCH, device)))
    neighbour = Neighbour.holding_tmem(backend, ARCH)

    def run():
        fault = trial.run()
        assert neighbour.count(HolderState.HOLDING) == ARCH.sm_count * 128
        return fault

    assert trial.run() is None
    assert neighbour.beside(run) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="the holder would run")
def test_the_holder_takes_the_arguments_that_it_is_passed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(Neighbour, "__init__", lambda _, hold, threads: hold(torch.zeros(threads)))
    with pytest.raises(RuntimeError, match="Cuda Runtime Error"):  # which is past the type checks
        Neighbour.holding_tmem(REGISTRY["sm100"], ARCHS["sm_100"])
