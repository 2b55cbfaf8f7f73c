"""`hybrid run` starts a script as Python would, and reports its GEMMs."""

import csv
import re
import textwrap

import pytest
from typer.testing import CliRunner

import hybrid
from hybrid.cli import app
from tests.support import DEVICE, HAS_GPU, run_python, runs_triton

pytestmark = runs_triton
INTERPRETED = {} if HAS_GPU else {"TRITON_INTERPRET": 1, "HYBRID_BACKEND": "triton"}

SCRIPT = f"""
    import multiprocessing, os, sys, torch
    import hybrid, sibling

    def multiply(rows):
        a = torch.ones(rows, 32, dtype=torch.bfloat16, device="{DEVICE}")
        assert (a @ a.new_ones(32, 24) == 32).all()

    if __name__ == "__main__":
        print(sys.argv[1:])
        worker = multiprocessing.get_context("spawn").Process(target=multiply, args=[16])
        worker.start()
        os.chdir("/")
        multiply(16), multiply(16), multiply(8)
        a = torch.ones(32, 32, dtype=torch.bfloat16, device="{DEVICE}")
        hybrid.gated_linear(a, a)
        fp8, one = a.to(torch.float8_e4m3fn), a.new_ones((), dtype=torch.float32)
        hybrid.scaled_mm(fp8, fp8.T, one, one)
        hybrid.grouped_mm(a, a.T, a.new_tensor([16, 32], dtype=torch.int32))
        worker.join()
        sys.exit(7 + worker.exitcode)
"""


def test_a_script_with_a_worker(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    (tmp_path / "sibling.py").touch()
    record, arguments = tmp_path / "shapes.csv", ["--record", "x", "-m", "--help", "--", "y"]
    command = "--record", record, tmp_path / "script.py", *arguments
    finished = run_python(["-m", "hybrid", "run"], *command, **INTERPRETED)

    assert (finished.returncode, finished.stdout) == (7, f"{arguments}\n"), finished.stderr
    rows = re.findall(r"(\d+)x24x32 bfloat16 nn +(\d+) +(\w+)", finished.stderr)
    assert sorted(row[:2] for row in rows) == [("16", "1"), ("16", "2"), ("8", "1")]
    assert re.search(
        r"\d+ kernels compiled, [\d.]+ s waited for them, 0 calls served", finished.stderr
    )
    assert "torch" not in [row[2] for row in rows]
    with record.open() as file:
        recorded = {(row["m"], row["op"] or "", row["calls"]) for row in csv.DictReader(file)}
    ops = "swiglu", "scaled_tensor", "grouped_k"
    assert recorded == {("16", "", "3"), ("8", "", "1"), *(("32", op, "1") for op in ops)}


def test_autotune_reaches_the_script(tmp_path):
    code = "from hybrid.dispatch.problem import options\nprint(options.current_options().autotune)"
    (script := tmp_path / "script.py").write_text(code)
    assert run_python(["-m", "hybrid", "run", "--autotune", script]).stdout == "True\n"


def test_a_module_that_fails(tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text("import sys\nraise EOFError(sys.argv[1])")
    monkeypatch.chdir(tmp_path)
    finished = run_python(["-m", "hybrid", "run", "-m", "failing", "word"])
    assert finished.returncode == 1
    assert re.findall(r'File ".*/(.*)"', finished.stderr) == ["failing.py"]
    assert "EOFError: word\nhybrid: no GEMM" in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no file absent.py"),
        (["-m", "absent.module"], "no module absent.module"),
        (["--record", "notes.csv", "script.py"], "notes.csv"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the command's own change to it is undone
    (tmp_path / "script.py").write_text("raise SystemExit(9)")
    (tmp_path / "notes.csv").write_text("not,shapes\n")
    result = CliRunner().invoke(app, ["run", *arguments], env={"COLUMNS": "1000"})
    assert result.exit_code == 2
    assert message in result.output
    assert not hybrid.is_enabled()
