"""The commands, as a user types them."""

import json

import pytest
import torch
from typer.testing import CliRunner

import hybrid
from hybrid.cli import app, bench, check, common, precompile, tune
from hybrid.cli.harness import contest, samples, tuner
from hybrid.cli.harness.planning import META, plans_for
from hybrid.cli.shapes import Shape
from hybrid.dispatch import health
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.planning import tuning, winners
from hybrid.dispatch.problem.arch import arch_of_device
from hybrid.dispatch.problem.options import Options
from hybrid.dispatch.runtime.gemm import forget_plans
from hybrid.dispatch.runtime.kernels import kernels_of
from tests.stopwatch import interpreted_timing
from tests.support import ARCH, DEVICE, HAS_GPU, expect_calls, output_of, runs_triton

no_gpu = pytest.mark.skipif(HAS_GPU, reason="is about machines with no GPU")
SMALL = Shape(48, 64, 256, layout="nt")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYBRID_TUNING_FILE", str(tmp_path / "tuning.json"))
    (tmp_path / "small.csv").write_text("m,n,k,layout\n48,64,256,nt\n")
    (tmp_path / "bad.csv").write_text("m,n,k\n1,2,3\n4,five,6\n")
    yield tmp_path
    forget_plans()


def invoke(line, status=0):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize(
    ("arch", "backend", "reason"),
    [
        ("sm_90", "cute", "WGMMA"),
        ("sm_100", "cute", "self-check"),
        *((arch, "triton", "shared memory") for arch in ("sm_80", "sm_86", "sm_89", "sm_120")),
        ("sm_75", "torch", "no tensor-core code"),
    ],
)
def test_explain_names_each_architectures_back_end(arch, backend, reason):
    plan = json.loads(invoke(f"explain 4096 4096 4096 --arch {arch} --json").stdout)
    assert (plan["arch"], plan["backend"]) == (arch, backend)
    assert reason in plan["reason"]


@pytest.mark.parametrize("options", ["", "--bias --batch 3 --layout tn --op gelu"])
@pytest.mark.parametrize(
    ("dtype", "name"),
    [("fp64", "float64"), ("torch.cfloat", "complex64"), ("complex128",) * 2, ("long", "int64")],
)
def test_explain_says_why_another_dtype_goes_to_torch(dtype, name, options):
    plan = json.loads(invoke(f"explain 64 64 64 --dtype {dtype} {options} --json").stdout)
    assert plan["backend"] == "torch"
    assert name in plan["rejected"]["triton"]


def test_commands_plan_without_the_dsl_where_it_is_not_installed(monkeypatch):
    monkeypatch.setattr(common, "find_spec", lambda _: None)
    monkeypatch.setattr(health, "_failures", {})
    monkeypatch.setattr(health, "_mentioned", {})
    assert invoke("explain 512 512 512 --arch sm_80").stderr == ""
    result = invoke("explain 512 512 512 --arch sm_90 --json")
    assert json.loads(result.stdout)["backend"] == "triton"
    assert "the CuTe DSL is not installed" in result.stderr


def test_explain_takes_the_shapes_files_words_and_restores_torchs_flags():
    before = torch.backends.cuda.matmul.fp32_precision
    output = invoke("explain 8 16 32 --dtype TF32 --layout tn --batch 3").stdout
    assert "3 x (8 x 32) @ (32 x 16), tf32 tn" in output
    assert torch.backends.cuda.matmul.fp32_precision == before


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--op swiglu_residual --layout nt", "bfloat16 nt, gated silu, residual"),
        ("--dtype fp8", "float8_e4m3fn nn, tensor scales"),
        (
            "--dtype e5m2/e4m3 --op scaled_block",
            "float8_e5m2 by float8_e4m3fn nn, 1x128 by 128x128",
        ),
        ("--dtype i8 --layout nt", "int8 nt"),
        ("--dtype i8 --layout tn --backend cute", "int8 tn"),  # which the kernel sees as nt
        ("--op grouped_k --batch 4", "K ragged in 4 groups"),
    ],
)
def test_explain_takes_an_op(options, problem):
    assert problem in invoke(f"explain 8 256 384 {options}").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("explain 1 2 x", "k must be a whole number, not 'x'"),
        ("explain 0 2 3", "m must be from 1 to"),
        ("explain 2147483647 2147483647 2147483647", "too large"),
        ("explain 1 2 3 --dtype int4", "dtype must be one of"),
        ("explain 1 2 3 --dtype fp64 --op grouped", "float64 takes no scales or groups"),
        ("check --report missing/report.json", "No such file or directory"),
        ("explain 1 2 3 --op softmax", "op must be matmul, or"),
        ("explain 1 2 3 --arch h100", "arch must be one of"),
        ("explain 1 2 3 --arch sm_80 --backend cute", "no kernel for sm_80"),
        ("precompile missing.csv", "missing.csv: No such file"),
        ("precompile small.csv --arch sm_80 --dump bad.csv", "File exists"),
        ("bench bad.csv", "bad.csv, line 3: n must be a whole number, not 'five'"),
        ("bench --backend cublas", "backend must be one of"),
        ("tune bad.csv", "bad.csv, line 3"),
        ("tune .", "Is a directory"),
        pytest.param("bench", "needs a GPU", marks=no_gpu),
        pytest.param("tune small.csv", "needs a GPU", marks=no_gpu),
    ],
)
def test_bad_input_gets_one_line(line, cause):
    (message,) = invoke(line, status=2).output.splitlines()
    assert cause in message


def test_tune_refuses_a_newer_file_before_it_times_anything(folder):
    (folder / "tuning.json").write_text('{"version": 99}')
    assert "newer release" in invoke("tune small.csv", status=2).stderr
    assert (folder / "tuning.json").read_text() == '{"version": 99}'


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=runs_triton)])
def test_check_passes_on_each_back_end(device):
    """Those of the card itself, whichever GPU's code `HYBRID_ARCH` asks for."""
    names = arch_of_device(0).backends if device == "cuda" else ["triton"]
    rows = [line.split() for line in output_of(["-m", "hybrid", "check"]).splitlines()]
    passed = {row[0] for row in rows if row[-1:] == ["ok"]}
    assert passed == {REGISTRY[name].language for name in names}


@no_gpu
def test_check_exits_with_1_on_a_mismatch(monkeypatch):
    run = contest.run
    monkeypatch.setattr(contest, "run", lambda *args: [x * 1.01 for x in run(*args)])
    monkeypatch.setattr(check, "CASES", [check.Case(SMALL)])
    with interpreted_timing(monkeypatch, check, ()):
        assert "FAILED: its error is" in invoke("check", status=1).stdout


def test_check_forces_each_back_end_that_has_a_kernel():
    cases = [check.Case(s, options._replace(arch="sm_90")) for s, options in check.GPU_CASES]
    runnable = check._runnable(cases, ["cute", "triton"], META)
    assert [s for s, options in runnable if options.backend == "triton"] == [s for s, _ in cases]
    on_cute = {(s.dtype, s.op) for s, options in runnable if options.backend == "cute"}
    assert on_cute >= {("bfloat16", ""), ("bfloat16", "swiglu"), ("tf32", ""), ("float32", "")}
    in_parts = {s.op for s, o in runnable if next(plans_for([s], META, [o])).fallback}
    assert in_parts == {"", "reduce_sumsq_of_bfloat16"}


@pytest.mark.parametrize(
    ("arch", "instruction"), [("sm_100", "tcgen05.mma"), ("sm_80", "mma.sync")]
)
def test_precompile_dumps_ptx_and_fills_the_cache(folder, monkeypatch, arch, instruction):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(folder / "cache"))
    (folder / "odd.csv").write_text("m,n,k\n4096,4096,4099\n")
    command = f"precompile odd.csv --arch {arch} --dump ptx --jobs 1"
    assert invoke(command).stdout.startswith("2 kernels compiled, 0 already")  # one pads A
    assert any(instruction in path.read_text() for path in folder.glob("ptx/*.ptx"))
    assert len(list(folder.glob("ptx/*copy*.ptx"))) == 1
    if arch == "sm_80":
        assert invoke(command).stdout.startswith("0 kernels compiled, 2 already")


def test_precompile_says_when_everything_goes_to_torch():
    assert "go to torch: Triton emits no" in invoke("precompile --arch sm_75").stderr


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_the_default_shapes_need_several_kernels_but_not_too_many(arch):
    plans = plans_for(precompile.common_shapes("bf16"), META, [Options(arch=arch)])
    assert 6 <= len(kernels_of(plans)) <= 80


@no_gpu
def test_bench_prints_the_gpus_times_the_eager_ones_and_the_kernel(monkeypatch):
    with interpreted_timing(monkeypatch, bench, (30, 20)):
        (row,) = (r for r in invoke("bench small.csv").stdout.splitlines() if str(SMALL) in r)
    assert row.split()[3:10] == ["30.0", "20.0", "1.50", "0", "40.0", "30.0", "1.33"]
    assert "triton" in row


@no_gpu
@pytest.mark.parametrize(("times", "place"), [((9, 8, 5, 7), 1), ((4, 8, 5, 7), None)])
def test_tune_stores_the_fastest(folder, monkeypatch, times, place):
    with interpreted_timing(monkeypatch, tune, times):
        plans = tuner.shortlist(SMALL, torch.device("cpu"), 3)
        invoke("tune small.csv --candidates 3")
        used = hybrid.explain(*samples.operands(SMALL, "cpu")[:2]).label
    (entries,) = json.loads((folder / "tuning.json").read_text())["gpus"].values()
    winner = winners.describe(plans[place]) if place else {"kernel": "torch"}
    assert entries == {str(SMALL): {"winner": winner, "us": min(times), "torch_us": times[0]}}
    assert used == plans[place or 0].label  # a forced back end is not torch's to take


@no_gpu
@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        ("bfloat16", "bias_gelu_slopes_residual"),
        ("bfloat16", "reduce_sumsq"),
        ("bfloat16", "grouped"),
        ("float8_e4m3fn", "scaled_tensor"),
    ],
)
def test_tune_times_each_kind_of_op(folder, monkeypatch, dtype, op):
    (folder / "fused.csv").write_text(f"m,n,k,dtype,op\n48,64,64,{dtype},{op}\n")
    with interpreted_timing(monkeypatch, tune, (9, 8, 5)):
        invoke("tune fused.csv --candidates 2")
    (entries,) = json.loads((folder / "tuning.json").read_text())["gpus"].values()
    assert entries[str(Shape(48, 64, 64, dtype=dtype, op=op))]["us"] == 5


@no_gpu
def test_a_plan_that_writes_nothing_cannot_win(folder, monkeypatch):
    monkeypatch.setattr(
        tuner.executor, "bind", lambda _, result, __: lambda a, *_: a.new_empty(result.shape)
    )
    with interpreted_timing(monkeypatch, tune, (9, 1, 1)):
        assert "was left out" in invoke("tune small.csv --candidates 2", status=1).stderr
    assert not (folder / "tuning.json").exists()


@pytest.mark.gpu
def test_a_call_after_tuning_runs_the_winner(folder):
    invoke("tune small.csv --candidates 3")
    (entries,) = json.loads(tuning.tuning_path().read_text())["gpus"].values()
    a, b, _ = samples.operands(SMALL, DEVICE)
    plan = hybrid.explain(a, b)
    assert winners.describe(plan) == entries[str(SMALL)]["winner"]
    is_for_this_card = arch_of_device(0) == ARCH  # another GPU's plan has no tuning
    assert ("hybrid tune" in invoke("explain 48 64 256 --layout nt").stdout) == is_for_this_card
    with expect_calls(plan.backend):
        hybrid.matmul(a, b)


@pytest.mark.gpu
def test_bench_times_every_kind_of_row(folder):
    rows = "512,512,512,1,bf16,yes,fp32\n64,64,64,8,fp16,yes,\n256,256,256,1,tf32,no,\n"
    for op in "bias_gelu_tanh", "swiglu_slopes", "residual", "reduce_sum":
        rows += f"512,512,512,1,bf16,no,,{op}\n"
    rows += "512,512,512,1,fp8,no,,scaled_row\n512,512,512,4,bf16,no,,grouped\n"
    (folder / "kinds.csv").write_text(f"m,n,k,batch,dtype,bias,out_dtype,op\n{rows}")
    output = invoke("bench kinds.csv").stdout
    assert "over the 9 that both ran" in output
    assert output.endswith("over 8.\n")  # only autograd saves slopes
