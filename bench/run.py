"""Run the benchmark: `python -m bench.run`."""

import datetime
import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from hybrid.cli.common import note, progress, run_alone, the_gpu
from hybrid.cli.harness import contest, machine
from hybrid.cli.harness.compiling import compile_ahead
from hybrid.cli.harness.planning import plans_for
from hybrid.dispatch.planning import tuning
from hybrid.dispatch.problem.arch import arch_of_device
from hybrid.dispatch.problem.options import Options, changed

from . import cases, peers, report, yardsticks
from .cases import SUSTAINED, Case
from .draw import draw
from .limits import Limits, limits_of
from .measuring import Timer
from .rehearsals import Rehearsal, rehearse
from .results import RESULTS_FILE, CaseResult, Results

PEER_DISTRIBUTIONS = "quack-kernels", "sgl-deep-gemm", "humming-kernels"
NEW_SEEDS = 10**6


def run(
    count: Annotated[
        int | None, typer.Option("--draw", min=1, help="Draw this many shapes as the cases.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Of the draw. By default, a new one.")] = None,
    weights: Annotated[
        bool, typer.Option("--weights", help="Draw quantised weights, and time their peers too.")
    ] = False,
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
    with_peers: Annotated[
        bool | None, typer.Option("--peers/--no-peers", help="By default, on except for a draw.")
    ] = None,
    peer: Annotated[list[str] | None, typer.Option(help="Only this peer. May be repeated.")] = None,
    cases_file: Annotated[Path, typer.Option("--cases")] = cases.CASES_FILE,
    out: Annotated[
        Path | None,
        typer.Option(help="Saved after every case. By default, results.json or draw-SEED.json."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Time only the cases that the saved run lacks.")
    ] = False,
) -> None:
    """Time hybrid, untuned, beside torch and the installed peers. Exits with 1 if ours fails."""
    if count is None:
        if seed is not None or weights:
            raise ValueError(f"--{'weights' if weights else 'seed'} needs --draw COUNT")
        chosen, out = cases.load(cases_file, group or ()), out or RESULTS_FILE
    else:
        if cases_file != cases.CASES_FILE:
            raise ValueError("--draw and --cases both choose the cases: give one")
        if resume and seed is None:
            raise ValueError("--resume needs the draw's --seed")
        seed = random.randrange(NEW_SEEDS) if seed is None else seed
        chosen = cases.in_groups(draw(count, seed, weights), group or ())
        out = out or RESULTS_FILE.with_name(f"{'weights' if weights else 'draw'}-{seed}.json")
    if with_peers is None:
        with_peers = count is None or weights or bool(peer)
    if sustained or SUSTAINED.group in (group or ()):
        chosen.append(SUSTAINED)
    variants = our_variants(backend or (), batch_invariant)
    wanted = peers.named(peer or ()) if with_peers else []
    device = the_gpu()
    os.environ[tuning.PATH_VARIABLE] = os.devnull
    out.parent.mkdir(parents=True, exist_ok=True)

    arch = arch_of_device(device.index)
    absent = {name: why for name, why in peers.absent(arch.capability).items() if name in wanted}
    present = [name for name in wanted if name not in absent]
    today, versions = datetime.date.today().isoformat(), machine.versions(*PEER_DISTRIBUTIONS)
    results = Results(str(arch.device_name), today, versions, list(variants), present, absent)
    results.targets, results.rate_targets = yardsticks.TARGETS, yardsticks.RATE_TARGETS
    results.seed, results.planned = seed, len(chosen)
    if resume and out.exists():
        results.carry_on_from(Results.read(out))
        timed = {(case.group, case.shape) for case in results.cases}
        chosen = [case for case in chosen if (case.group, str(case.shape)) not in timed]
        results.planned = len(timed) + len(chosen)

    with_yardsticks = count is None  # in a draw they would cost compiles, and have no target
    with Timer(variants, device, with_yardsticks) as timer:
        rehearsals = _prepare(chosen, list(variants.values()), present, device, with_yardsticks)
        for case in progress(chosen, "Timing"):
            results.cases.append(_measure(case, timer, rehearsals, limits_of(arch)))
            results.write(out)
    report.show(results)
    note(f"The results are in {out}.")
    if any(o.failed for case in results.cases for o in case.outcomes if o.name in variants):
        raise typer.Exit(1)


def our_variants(backends: Sequence[str], batch_invariant: bool) -> dict[str, Options]:
    variants = {"hybrid": changed()} | {name: changed(backend=name) for name in backends}
    if "torch" in variants:
        raise ValueError("--backend must be cute or triton: torch is always timed")
    return variants | ({"invariant": changed(batch_invariant=True)} if batch_invariant else {})


def _prepare(
    chosen: Sequence[Case],
    variants: Sequence[Options],
    names: Sequence[str],
    device: torch.device,
    with_yardsticks: bool,
) -> list[Rehearsal]:
    """Compile everything on all cores, so that no compile disturbs a timing."""
    start = time.monotonic()
    products = (yardsticks.bare_product, yardsticks.aligned_product) if with_yardsticks else ()
    easier = filter(None, (product(case.shape) for case in chosen for product in products))
    plans = [*plans_for([case.shape for case in chosen], device, variants)]
    plans += plans_for(easier, device, variants[:1])
    ours = compile_ahead(plans)
    shapes = dict.fromkeys(case.shape for case in chosen if case != SUSTAINED)
    rehearsals = rehearse(names, list(shapes), device)
    counts = f"{ours} kernels of ours and {len(rehearsals)} calls of peers"
    note(f"Prepared {counts} in {time.monotonic() - start:.0f} s.")
    return rehearsals


def _measure(
    case: Case, timer: Timer, rehearsals: Sequence[Rehearsal], limits: Limits | None
) -> CaseResult:
    shape, aligned = case.shape, yardsticks.aligned_product(case.shape)
    rehearsed = [r for r in rehearsals if r.shape == shape and case != SUSTAINED]
    outcomes = timer.measure(case, [r.contender for r in rehearsed if not r.fault])
    outcomes += (
        contest.Outcome(r.contender.name, r.contender.kernel, fault=r.fault)
        for r in rehearsed
        if r.fault
    )
    floor_us, other_flops = limits and limits.floor_us(shape), aligned.flops if aligned else None
    return CaseResult(
        case.group, str(shape), case.note, shape.flops, floor_us, outcomes, other_flops
    )


if __name__ == "__main__":
    run_alone(run)
