"""Run the benchmark: `python -m bench.run`."""

import contextlib
import datetime
import os
import time
from collections.abc import Sequence
from concurrent.futures import wait
from importlib import metadata
from pathlib import Path
from typing import Annotated

import torch
import typer

from hybrid.cli.common import note, progress, run_alone, the_gpu
from hybrid.dispatch import tuning
from hybrid.dispatch.arch import arch_of_device
from hybrid.dispatch.options import Options, changed
from hybrid.harness import contest
from hybrid.harness.compiling import start_compiling, workers
from hybrid.harness.planning import plans_for
from hybrid.harness.timing import Schedule

from . import cases, peers, report, yardsticks
from .cases import SUSTAINED, Case
from .limits import limits_of
from .results import RESULTS_FILE, CaseResult, Results

SUSTAINED_SCHEDULE = Schedule(rounds=2, turn_us=1.5e6)
DISTRIBUTIONS = "triton", "nvidia-cutlass-dsl", "quack-kernels", "sgl-deep-gemm"


def run(
    group: Annotated[
        list[str] | None, typer.Option(help="Only this group. May be repeated.")
    ] = None,
    backend: Annotated[
        list[str] | None, typer.Option(help="Also time this back end, forced. May be repeated.")
    ] = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Also time batch-invariant mode.")
    ] = False,
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Add seconds of continuous load at 8192^3.")
    ] = False,
    with_peers: Annotated[bool, typer.Option("--peers/--no-peers")] = True,
    cases_file: Annotated[Path, typer.Option("--cases")] = cases.CASES_FILE,
    out: Annotated[Path, typer.Option(help="Saved after every case.")] = RESULTS_FILE,
) -> None:
    """Time hybrid, untuned, beside torch and the installed peers. Exits with 1 if ours fails."""
    chosen, missing_groups = cases.load(cases_file, group or ())
    if sustained or SUSTAINED.group in (group or ()):
        chosen.append(SUSTAINED)
    variants = our_variants(backend or (), batch_invariant)
    device = the_gpu()
    os.environ[tuning.PATH_VARIABLE] = os.devnull
    out.parent.mkdir(parents=True, exist_ok=True)

    arch = arch_of_device(device.index)
    absent = peers.absent(arch.capability) if with_peers else {}
    present = [name for name in peers.PEERS if with_peers and name not in absent]
    left_out = dict.fromkeys(missing_groups, "hybrid has no such operation") | absent
    today = datetime.date.today().isoformat()
    results = Results(str(arch.device_name), today, _versions(), list(variants), present, left_out)
    results.targets = yardsticks.TARGETS

    rehearsals = _prepare(chosen, list(variants.values()), present, device)
    torch.manual_seed(0)
    for case in progress(chosen, "Timing"):
        results.cases.append(_measure(case, variants, rehearsals, device))
        results.write(out)
    report.show(results)
    if any(o.failed for case in results.cases for o in case.outcomes if o.name in variants):
        raise typer.Exit(1)


def our_variants(backends: Sequence[str], batch_invariant: bool) -> dict[str, Options]:
    variants = {"hybrid": changed()} | {name: changed(backend=name) for name in backends}
    if "torch" in variants:
        raise ValueError("--backend must be cute or triton: torch is always timed")
    return variants | ({"invariant": changed(batch_invariant=True)} if batch_invariant else {})


def _prepare(
    chosen: Sequence[Case], variants: Sequence[Options], names: Sequence[str], device: torch.device
) -> list[peers.Rehearsal]:
    """Compile everything on all cores, so that no compile disturbs a timing."""
    start = time.monotonic()
    bare = filter(None, (yardsticks.bare_product(case.shape) for case in chosen))
    plans = [*plans_for([case.shape for case in chosen], device, variants)]
    plans += plans_for(bare, device, variants[:1])
    with workers() as pool:
        # Ours are first in the queue, as importing QuACK patches the CuTe DSL in that worker.
        ours = start_compiling(pool, plans)
        shapes = [case.shape for case in chosen if case != SUSTAINED]
        rehearsals = peers.rehearse(pool, names, list(dict.fromkeys(shapes)), device)
        wait(ours)
        wait(rehearsal.run for rehearsal in rehearsals)
    counts = f"{len(ours)} kernels of ours and {len(rehearsals)} calls of peers"
    note(f"Prepared {counts} in {time.monotonic() - start:.0f} s.")
    return rehearsals


def _measure(
    case: Case,
    variants: dict[str, Options],
    rehearsals: Sequence[peers.Rehearsal],
    device: torch.device,
) -> CaseResult:
    shape = case.shape
    contenders = [contest.ours(name, shape, device, options) for name, options in variants.items()]
    if case == SUSTAINED:
        outcomes = contest.compare(shape, contenders[:1], device, SUSTAINED_SCHEDULE)
    else:
        contenders += yardsticks.beside(shape, device, variants["hybrid"])
        rehearsed = [rehearsal for rehearsal in rehearsals if rehearsal.shape == shape]
        contenders += (rehearsal.contender for rehearsal in rehearsed if not rehearsal.fault)
        outcomes = contest.compare(shape, contenders, device)
        outcomes += (
            contest.Outcome(r.contender.name, r.contender.kernel, fault=r.fault)
            for r in rehearsed
            if r.fault
        )
    limits = limits_of(arch_of_device(device.index))
    floor_us = limits.floor_us(shape) if limits else None
    return CaseResult(case.group, str(shape), case.note, shape.flops, floor_us, outcomes)


def _versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}
    for name in DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


if __name__ == "__main__":
    run_alone(run)
