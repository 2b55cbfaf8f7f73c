"""The tables of a run: `python -m bench.report [RESULTS.json]`. Needs no GPU."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from hybrid.cli.common import figure, print_table, run_alone
from hybrid.cli.harness.equivalents import AS_GIVEN

from .results import ALL, LOSING, LOSING_BADLY, RESULTS_FILE, CaseResult, Results, Summary


def report(results_file: Annotated[Path, typer.Argument()] = RESULTS_FILE) -> None:
    """Print the tables of a saved run."""
    show(Results.read(results_file))


def show(results: Results) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    typer.echo(f"{results.card}, {results.date}: {versions}")
    if results.seed is not None:
        typer.echo(f"Shapes drawn from seed {results.seed}.")
    if len(results.cases) < (results.planned or 0):
        typer.echo(f"The run ended after {len(results.cases)} of its {results.planned} cases.")
    for names, groups in itertools.groupby(results.groups, results.contenders_in):
        cases = (case for group in groups for case in results.cases_in(group))
        print_table(
            (
                "group",
                "shape",
                ">torch us",
                ">us",
                ">TFLOP/s",
                ">of limit",
                *_right(names),
                "kernel",
            ),
            (_case_row(case, results.ours[0], names) for case in cases),
        )
    for title, bound, targets, measure in (
        ("time as a multiple", ">at most", results.targets, CaseResult.ratio),
        ("rate as a share", ">at least", results.rate_targets, CaseResult.share),
    ):
        if rows := list(_yardstick_rows(results, targets, measure)):
            typer.echo(f"Our {title} of a yardstick's")
            print_table(("shape", "yardstick", ">us", bound, *_right(results.ours)), rows)
    if len(results.contenders) > 1:
        typer.echo("Speed-up over torch: geometric mean (worst case)")
        print_table(
            ("group", *_right(results.contenders)),
            (
                (group, *(_summary_cell(results, group, name) for name in results.contenders))
                for group in results.groups
            ),
        )
    if results.lead(ALL, results.ours[0]):
        typer.echo("Speed-up over the fastest peer of each case: geometric mean (worst case)")
        print_table(
            ("group", *_right(results.ours)),
            (
                (group, *(_summary_text(results.lead(group, name)) for name in results.ours))
                for group in results.groups
            ),
        )
    for name in results.ours:
        typer.echo(f"Speed-up of {name} over torch, in the cases that our own kernels ran")
        bounds = (f"under {bound:.2f}" for bound in (LOSING, LOSING_BADLY))
        print_table(
            ("group", *_right(("cases", "counted", "mean", "worst", *bounds))),
            (_losses_row(results, group, name) for group in (*results.groups, ALL)),
        )
    for name, reason in results.left_out.items():
        typer.echo(f"Left out: {name}, as {reason}.")
    for case in results.cases:
        if (torchs := case.outcomes[0]).us and torchs.kernel != AS_GIVEN:
            typer.echo(f"The baseline of {case.shape} is {torchs.kernel}.")
    _show_faults(results)


def _right(headings: Sequence[str]) -> list[str]:
    return [f">{heading}" for heading in headings]


def _case_row(case: CaseResult, variant: str, names: Sequence[str]) -> tuple[str, ...]:
    """Times, share and kernel are those of one of our variants."""
    ours = case.best(variant)
    assert ours is not None
    return (
        case.group,
        case.shape,
        figure(case.outcomes[0].us, ".1f"),
        figure(ours.us, ".1f"),
        figure(ours.us and case.flops / ours.us / 1e6, ".0f"),
        figure(ours.us and case.floor_us and case.floor_us / ours.us, ".0%"),
        *(figure(case.speedup(name), ".3f") for name in names),
        ours.kernel,
    )


def _yardstick_rows(
    results: Results,
    targets: dict[str, float],
    measure: Callable[[CaseResult, str, str], float | None],
) -> Iterator[tuple[str, ...]]:
    for case, (yardstick, target) in itertools.product(results.cases, targets.items()):
        if unit := case.best(yardstick):
            ratios = (figure(measure(case, name, yardstick), ".3f") for name in results.ours)
            yield case.shape, yardstick, figure(unit.us, ".1f"), f"{target:.2f}", *ratios


def _summary_cell(results: Results, group: str, name: str) -> str:
    took_part = name in results.contenders_in(group)
    return _summary_text(results.summary(group, name)) if took_part else ""


def _summary_text(summary: Summary | None) -> str:
    if summary is None:
        return "-"
    part = f", {summary.timed} of {summary.cases}" if summary.timed < summary.cases else ""
    return f"{summary.mean:.3f} ({summary.worst:.3f}){part}"


def _losses_row(results: Results, group: str, name: str) -> tuple[str, ...]:
    cases = str(len(results.cases_in(group)))
    if (summary := results.summary(group, name)) is None:
        return group, cases, "0", "-", "-", "-", "-"
    losses = (summary.under(bound) for bound in (LOSING, LOSING_BADLY))
    shares = (f"{count} ({count / summary.timed:.0%})" for count in losses)
    return group, cases, str(summary.timed), f"{summary.mean:.3f}", f"{summary.worst:.3f}", *shares


def _show_faults(results: Results) -> None:
    """Each of ours, and each of a peer's once, since one cause may stop all of its cases."""
    peers: Counter[str] = Counter()
    for case in results.cases:
        for outcome in case.outcomes:
            if outcome.fault and outcome.name in results.ours:
                verdict = "FAILED" if outcome.failed else "Not counted"
                typer.echo(f"{verdict}: {outcome.name} on {case.shape}: {outcome.fault}")
            elif outcome.fault and outcome.name == "torch":
                typer.echo(f"No speed-up: torch did not run {case.shape}: {outcome.fault}")
            elif outcome.fault:
                peers[f"{outcome.name} {outcome.kernel}: {outcome.fault}"] += 1
    for fault, count in peers.items():
        typer.echo(f"Skipped in {count} cases: {fault}")


if __name__ == "__main__":
    run_alone(report)
