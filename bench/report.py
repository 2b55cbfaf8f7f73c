"""The tables of a run: `python -m bench.report [RESULTS.json]`. Needs no GPU."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from hybrid.cli.common import figure, print_table, run_alone
from hybrid.harness.equivalents import AS_GIVEN

from .results import RESULTS_FILE, CaseResult, Results


def report(results_file: Annotated[Path, typer.Argument()] = RESULTS_FILE) -> None:
    """Print the tables of a saved run."""
    show(Results.read(results_file))


def show(results: Results) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    typer.echo(f"{results.card}, {results.date}: {versions}")
    for names, cases in itertools.groupby(results.cases, lambda c: results.contenders_in(c.group)):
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
    typer.echo("Speed-up over torch: geometric mean (worst case)")
    print_table(
        ("group", *_right(results.contenders)),
        (
            (group, *(_summary_cell(results, group, name) for name in results.contenders))
            for group in results.groups
        ),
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
    if (summary := results.summary(group, name)) is None:
        return "-" if name in results.contenders_in(group) else ""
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
            elif outcome.fault and outcome.name == "torch":
                typer.echo(f"No speed-up: torch did not run {case.shape}: {outcome.fault}")
            elif outcome.fault:
                peers[f"{outcome.name} {outcome.kernel}: {outcome.fault}"] += 1
    for fault, count in peers.items():
        typer.echo(f"Skipped in {count} cases: {fault}")


if __name__ == "__main__":
    run_alone(report)
