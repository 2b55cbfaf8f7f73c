"""`hybrid check`."""

import itertools
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer

from ..dispatch.backends.registry import REGISTRY
from ..dispatch.compiler.worker import INTERPRET_VARIABLE
from ..dispatch.health import BackendWarning
from ..dispatch.planning.request import interpreting
from ..dispatch.planning.shape import Shape
from ..dispatch.problem.arch import arch_of_device
from ..dispatch.problem.options import Options
from ..dispatch.self_check import check_device
from .common import figure, note, print_table, the_gpu
from .harness import contest, machine, samples
from .harness.compiling import compile_ahead, fresh_processes
from .harness.planning import plans_for, precision_of
from .report import Report

COMPILERS = {"cute": "cutlass", "triton": "triton"}  # the module that each back end needs
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


class Case(NamedTuple):
    shape: Shape
    options: Options = Options()


class Finding(NamedTuple):
    case: str
    outcome: contest.Outcome


# Small enough for the interpreter, and still more than one tile each.
CASES = (
    Case(Shape(256, 384, 320)),
    Case(Shape(200, 264, 136, dtype="float16", layout="nt", bias=True)),
    Case(Shape(1, 40, 1024, layout="nt")),
    Case(Shape(72, 80, 96, batch=3, layout="tt")),
    Case(Shape(129, 67, 203)),
    Case(Shape(128, 128, 1024, layout="tn"), Options(split_k=4, split_k_mode="parallel")),
    Case(Shape(128, 128, 1024, layout="tn"), Options(split_k=4, split_k_mode="serial")),
    Case(Shape(96, 160, 128, dtype="float32")),
    Case(Shape(96, 160, 128, dtype="tf32", layout="nt")),
    Case(Shape(136, 136, 96, layout="nt", op="symmetric")),
    Case(Shape(27, 1, 520, dtype="float32")),
    Case(Shape(1201, 3, 3, dtype="float32", bias=True)),
    Case(Shape(12, 5, 4099, dtype="float32", layout="tn")),
    Case(Shape(17, 13, 19, batch=256, layout="nt")),
    Case(Shape(136, 72, 96, layout="nt", op="bias_gelu_slopes")),
    Case(Shape(136, 72, 96, dtype="float16", op="bias_relu_residual")),
    Case(Shape(136, 144, 96, layout="nt", op="swiglu")),
    Case(Shape(136, 72, 256, layout="tn", op="reduce_sum"), Options(split_k=2)),
    Case(Shape(256, 24, 512, dtype="float32", op="reduce_sumsq_of_bfloat16")),
    Case(Shape(136, 80, 272, dtype=E4M3, layout="nt", op="scaled_row_bias")),
    Case(Shape(136, 144, 512, dtype=E4M3, layout="nt", op="scaled_block")),
    Case(Shape(75, 131, 301, dtype=f"{E5M2} by {E4M3}", layout="tn", op="scaled_1x128")),
    Case(Shape(136, 80, 272, dtype="int8", layout="nt")),
    Case(Shape(200, 72, 96, batch=5, layout="nt", op="grouped")),
    Case(Shape(72, 80, 200, batch=3, layout="tn", op="grouped_k")),
    Case(Shape(200, 80, 144, batch=5, dtype=E4M3, layout="nt", op="grouped_scaled_row")),
    Case(Shape(136, 80, 160, dtype="mxfp8", layout="nt", op="scaled_micro")),
    Case(Shape(72, 144, 160, dtype="nvfp4", layout="nt", op="scaled_swizzled_tensor_bias")),
    Case(Shape(5, 136, 320, layout="nt", op="weights_uint4_g128_bias")),
    Case(Shape(40, 80, 96, batch=3, layout="nt", op="grouped_weights_mxfp4")),
)
GPU_CASES = (
    *CASES,
    Case(Shape(1, 512, 1024, layout="nt")),
    Case(Shape(4096, 4096, 1024, layout="nt")),
    Case(Shape(2048, 2048, 4096, layout="nt", op="symmetric")),
    # Large enough for float32 to be cut into parts, on the GPUs where that gains.
    Case(Shape(2048, 2048, 1024, dtype="float32", layout="nt")),
    Case(Shape(8192, 24, 8192, dtype="float32", op="reduce_sumsq_of_bfloat16")),
)


def check(
    report_file: Annotated[
        Path | None,
        typer.Option(
            "--report",
            metavar="FILE",
            dir_okay=False,
            help="Also time a few shapes, and write all that was found to this JSON file.",
        ),
    ] = None,
) -> None:
    """Compare each back end of this machine with float64. Exits with 1 on a mismatch.

    With no GPU, the Triton kernels run in Triton's interpreter. A GPU that torch cannot use fails.
    """
    report = Report(report_file)
    with report.watching():
        if fault := None if interpreting() else machine.gpu_fault():
            note(f"The GPU cannot be used: {fault}.")
            report.append("errors", fault)
            findings = []
        else:
            findings = _check_gpu(the_gpu(), report) if _has_gpu() else _check_interpreter()
        report.add(checks=[{"case": case, **asdict(outcome)} for case, outcome in findings])
        passed = _show(findings)
        if report_file and not fault and _has_gpu():
            report.add_speed(the_gpu())
    if report_file:
        typer.echo(f"The report is in {report_file}.")
    if not passed:
        raise typer.Exit(1)


def _has_gpu() -> bool:
    return torch.cuda.is_available() and not interpreting()


def _show(findings: Sequence[Finding]) -> bool:
    """Returns whether the check has passed."""
    if not findings:
        note("Nothing could run.")
        return False
    print_table(
        ("back end", "case", "kernel", ">error", "result"),
        (
            (
                o.name,
                case,
                o.kernel,
                figure(o.error, ".1e"),
                f"FAILED: {o.fault}" if o.fault else "ok",
            )
            for case, o in findings
        ),
    )
    if failures := sum(finding.outcome.failed for finding in findings):
        note(f"{failures} of {len(findings)} checks failed.")
    else:
        typer.echo(f"All {len(findings)} checks passed.")
    return not failures


def run_cases(
    cases: Sequence[Case], backends: Sequence[str], device: torch.device
) -> list[Finding]:
    """Every case on each back end that may run it."""
    torch.manual_seed(0)
    findings = []
    for shape, options in _runnable(cases, backends, device):
        contender = contest.ours(str(options.backend), shape, device, options)
        operands = samples.operands(shape, device)
        with precision_of(shape):
            outcome = contest.verify(contender, operands, contest.reference_for(shape, operands))
        findings.append(Finding(str(shape), outcome))
    return findings


def _check_interpreter() -> list[Finding]:
    typer.echo("No GPU is in use: running the Triton kernels in Triton's interpreter.")
    if not find_spec(COMPILERS["triton"]):
        note("Triton is missing, as it is from a CPU build of torch: `pip install triton` adds it.")
        return []
    with fresh_processes(1) as process:
        return process.submit(_interpret_cases).result()


def _interpret_cases() -> list[Finding]:
    """In a process of its own, as Triton cannot both interpret and compile in one."""
    os.environ[INTERPRET_VARIABLE] = "1"
    return run_cases(CASES, ["triton"], torch.device("cpu"))


def _check_gpu(device: torch.device, report: Report) -> list[Finding]:
    arch = arch_of_device(device.index)
    typer.echo(f"{arch.device_name} ({arch.name}), torch {torch.__version__}")
    report.add(gpu=asdict(arch))
    backends = []
    for backend in dict.fromkeys(REGISTRY[name].language for name in arch.backends):
        if find_spec(COMPILERS[backend]):
            backends.append(backend)
        else:
            note(f"The {backend} back end is missing: `import {COMPILERS[backend]}` finds nothing.")

    if "cute" in backends and (fault := machine.dsl_fault()):
        warnings.warn(fault, BackendWarning, stacklevel=1)

    verdicts = check_device(device.index) if "cute" in backends else {}
    report.add(self_check={kind: fault or "passed" for kind, fault in verdicts.items()})
    if any(verdicts.values()):  # such kernels must stay out of this process
        backends.remove("cute")
    runnable = _runnable(GPU_CASES, backends, device)
    compile_ahead(plan for s, options in runnable for plan in plans_for([s], device, [options]))
    self_checks = (
        Finding("self-check", contest.Outcome("cute", kind, fault=fault))
        for kind, fault in verdicts.items()
    )
    return [*self_checks, *run_cases(GPU_CASES, backends, device)]


def _runnable(cases: Sequence[Case], backends: Sequence[str], device: torch.device) -> list[Case]:
    """Each case with each back end forced, unless that one has no kernel for it."""
    pairs = itertools.product(backends, cases)
    forced = (Case(shape, options._replace(backend=name)) for name, (shape, options) in pairs)
    return [case for case in forced if any(plans_for([case.shape], device, [case.options]))]
