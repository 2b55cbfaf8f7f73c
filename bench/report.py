"""The tables of a run: `python -m bench.report [RESULTS.json]`. Needs no GPU."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from hybrid.cli.common import figure, print_table, run_alone

from .results import RESULTS_FILE, CaseResult, Results, Summary


def report(results_file: Annotated[Path, typer.Argument()] = RESULTS_FILE) -> None:
    """Print the tables of a saved run."""
    show(Results.read(results_file))


def show(results: Results) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    typer.echo(f"{results.card}, {results.date}: {versions}")
    speedups = [f">{name}" for name in results.contenders]
    print_table(
        ("group", "shape", ">torch us", ">us", ">TFLOP/s", ">of limit", *speedups, "kernel"),
        (_case_row(case, results) for case in results.cases),
    )
    typer.echo("Speed-up over torch: geometric mean (worst case)")
    print_table(
        ("group", *speedups),
        (
            (group, *(_summary_cell(results.summary(group, name)) for name in results.contenders))
            for group in results.groups
        ),
    )
    for name, reason in results.left_out.items():
        typer.echo(f"Left out: {name}, as {reason}.")
    _show_faults(results)


def _case_row(case: CaseResult, results: Results) -> tuple[str, ...]:
    """Times, share and kernel are those of the first of our variants."""
    ours = case.best(results.ours[0])
    assert ours is not None
    return (
        case.group,
        case.shape,
        figure(case.outcomes[0].us, ".1f"),
        figure(ours.us, ".1f"),
        figure(ours.us and case.flops / ours.us / 1e6, ".0f"),
        figure(ours.us and case.floor_us and case.floor_us / ours.us, ".0%"),
        *(figure(case.speedup(name), ".3f") for name in results.contenders),
        ours.kernel,
    )


def _summary_cell(summary: Summary | None) -> str:
    if summary is None:
        return "-"
    part = f", {summary.timed} of {summary.cases}" if summary.timed < summary.cases else ""
    return f"{summary.mean:.3f} ({summary.worst:.3f}){part}"


def _show_faults(results: Results) -> None:
    """Each of ours, and each of a peer's once, since one cause may stop all of its cases."""
    peers: Counter[str] = Counter()
    for case in results.cases:
        for outcome in case.outcomes:
            if outcome.fault and outcome.name in results.ours:
                verdict = "FAILED" if outcome.failed else "Not counted"
                typer.echo(f"{verdict}: {outcome.name} on {case.shape}: {outcome.fault}")
            elif outcome.fault:
                peers[f"{outcome.name} {outcome.kernel}: {outcome.fault}"] += 1
    for fault, count in peers.items():
        typer.echo(f"Skipped in {count} cases: {fault}")


if __name__ == "__main__":
    run_alone(report)
