"""`hybrid check` on machines where something is amiss, and its report."""

import json
import warnings
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from hybrid.cli import app, check, report
from hybrid.cli.harness import machine
from hybrid.cli.harness.draw import GROUPS, Case
from hybrid.cli.shapes import Shape
from hybrid.dispatch.problem.arch import ARCHS
from tests.stopwatch import interpreted_timing
from tests.support import HAS_GPU

no_gpu = pytest.mark.skipif(HAS_GPU, reason="makes up its machine")
SMALL = Shape(48, 64, 256, layout="nt")


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def install(monkeypatch):
    def install(release, drivers_cuda, torchs_cuda, status=0):
        module = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {release}  Thu Jun  6 2024"
        monkeypatch.setattr(machine, "driver_version", lambda: (module, drivers_cuda))
        monkeypatch.setattr(machine, "_start_driver", lambda: status)
        monkeypatch.setattr(torch.version, "cuda", torchs_cuda)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    return install


@no_gpu
@pytest.mark.parametrize(
    ("state", "words"),
    [
        (
            ("550.90.07", 12040, "13.0"),
            ["driver 550.90.07 (for CUDA 12.4) is too old", "13.0, which needs driver 580 or"],
        ),
        (("470.82", 11040, "12.8"), ["470.82", "needs driver 525 or later"]),
        (("580.65.06", 13000, "14.1"), ["needs a driver for CUDA 14"]),
        (("580.65.06", 13000, None), ["is built without CUDA"]),
        (("580.65.06", 13000, "13.2", 803), ["does not start: cuInit gives error 803"]),
    ],
)
def test_a_gpu_that_torch_cannot_use_fails_the_check(install, tmp_path, state, words):
    install(*state)
    output = invoke("check", "--report", tmp_path / "report.json", status=1).output
    assert "passed" not in output
    (error,) = json.loads((tmp_path / "report.json").read_text())["errors"]
    for text in output, error, invoke("bench", status=2).output:
        assert all(word in text for word in words)


@no_gpu
@pytest.mark.parametrize("status", [None, machine.NO_DEVICE, machine.STUB_LIBRARY])
def test_a_machine_whose_gpus_are_absent_or_hidden_has_no_fault(install, status):
    install("550.90.07", 12040, "13.0", status)
    assert machine.gpu_fault() is None


@pytest.mark.parametrize(("cuda", "is_too_old"), [(12080, True), (12090, False), (13000, False)])
def test_the_dsl_needs_a_newer_driver_than_torch_may(install, cuda, is_too_old):
    install("570.86.15", cuda, "12.8")
    assert ("575.51.03 or later" in (machine.dsl_fault() or "")) == is_too_old


def test_a_torch_with_no_kernels_for_the_gpu_fails_the_check(monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90"])
    monkeypatch.setattr(torch, "ones", ones)
    assert "built for sm_80, sm_90, fails on it" in invoke("check", status=1).output


@no_gpu
def test_check_says_how_to_get_triton(monkeypatch):
    monkeypatch.setattr(check, "find_spec", lambda _: None)
    assert "pip install triton" in invoke("check", status=1).output


@no_gpu
def test_the_report_has_versions_verdicts_errors_and_speed(tmp_path, monkeypatch):
    def check_device(_):
        warnings.warn("it is slow", stacklevel=1)
        return {"plain": None, "gated": "hung"}

    def beside_torch(shape, *arguments):
        if shape != SMALL:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(shape, *arguments)

    real, cases = report.contest.beside_torch, [Case("g", s, "") for s in (Shape(8, 8, 8), SMALL)]
    monkeypatch.setenv("HYBRID_OTHER", "100")
    monkeypatch.setattr(check, "GPU_CASES", [check.Case(SMALL)])
    monkeypatch.setattr(check, "find_spec", lambda _: True)
    monkeypatch.setattr(check, "check_device", check_device)
    monkeypatch.setattr(
        check, "arch_of_device", lambda _: replace(ARCHS["sm_100"], device_name="B")
    )
    monkeypatch.setattr(check, "_has_gpu", lambda: True)
    monkeypatch.setattr(report, "short_draw", lambda: cases)
    monkeypatch.setattr(report.contest, "beside_torch", beside_torch)
    with interpreted_timing(monkeypatch, check, (30, 20)):
        invoke("check", "--report", tmp_path / "report.json", status=1)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["versions"]["torch"], saved["gpu"]["device_name"]) == (torch.__version__, "B")
    assert saved["variables"]["HYBRID_OTHER"] == "100"
    assert "HYBRID_CACHE_DIR" not in saved["variables"]
    assert saved["self_check"] == {"plain": "passed", "gated": "hung"}
    assert "it is slow" in saved["warnings"]
    assert [entry["fault"] for entry in saved["checks"]] == [None, "hung", None]
    lost, timed = saved["speed"]
    assert "out of memory" in lost["fault"]
    assert (timed["speedup"], timed["eager_us"]) == (1.5, [40, 30])


def test_the_report_outlives_an_exception(tmp_path):
    with pytest.raises(KeyError), report.Report(tmp_path / "report.json").watching():
        raise KeyError("sm_130")
    assert json.loads((tmp_path / "report.json").read_text())["errors"] == ["KeyError: 'sm_130'"]


def test_the_reports_draw_is_short_and_still_has_most_kinds():
    cases = report.short_draw()
    assert len(cases) == report.SHAPES
    assert len({case.group for case in cases}) >= len(GROUPS) - 1


@pytest.mark.gpu
def test_a_report_on_this_gpu_has_a_speed_up_for_a_drawn_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "GPU_CASES", [check.Case(SMALL)])
    monkeypatch.setattr(report, "SHAPES", 2)
    invoke("check", "--report", tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["gpu"]["device_name"] == torch.cuda.get_device_name()
    assert [entry["speedup"] > 0 for entry in saved["speed"]] == [True, True]
