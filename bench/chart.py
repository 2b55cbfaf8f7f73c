"""The chart of a run: `python -m bench.chart [RESULTS.json]`. Needs no GPU."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hybrid.cli.common import run_alone

from .results import ALL, LOSING, RESULTS_FILE, Results

OUR_COLOURS = "#0b5cad", "#4aa3df", "#2a9d8f", "#7b5ea7"
PEER_COLOURS = "#e08a1e", "#8a8a8a", "#c8443c"
LOSING_COLOUR, UNCOUNTED_COLOUR = PEER_COLOURS[2], PEER_COLOURS[1]
BAR_INCHES = 0.19
GROUP_GAP = 3  # in bars


def chart(
    results_file: Annotated[Path, typer.Argument()] = RESULTS_FILE,
    out: Annotated[Path | None, typer.Option(help="By default, an SVG beside the results.")] = None,
    every_shape: Annotated[
        bool | None,
        typer.Option("--every-shape/--by-group", help="By default, every shape of a draw."),
    ] = None,
) -> None:
    """Draw the speed-ups over torch."""
    results, out = Results.read(results_file), out or results_file.with_suffix(".svg")
    if every_shape is None:
        every_shape = results.seed is not None
    (draw_every_shape if every_shape else draw)(results).savefig(out, dpi=150)
    typer.echo(out)


def draw(results: Results) -> Figure:
    """A bar from torch's 1.0 to each geometric mean, and a dot for each case."""
    colours = dict(zip(results.ours, OUR_COLOURS, strict=False))
    colours |= zip(results.peers, PEER_COLOURS, strict=False)
    drawn = (name for name in colours if any(results.summary(g, name) for g in results.groups))
    colours = {name: colours[name] for name in drawn}
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    row, centres = 0, {}
    for group in results.groups:
        first = row
        for name in (name for name in colours if results.summary(group, name)):
            _draw_row(axes, row, results, group, name, colours[name])
            row += 1
        for text in _shares(results, group):
            axes.text(1, row, f" {text}", va="center", color=OUR_COLOURS[0], fontsize=8)
            row += 1
        centres[group] = (first + row - 1) / 2
        axes.axhline(row, color="#dddddd", linewidth=0.6)
        row += 1

    figure.set_size_inches(8, 1.5 + BAR_INCHES * row)
    axes.set_ylim(row - 1, -1)
    axes.set_yticks(list(centres.values()), list(centres))
    axes.tick_params(axis="y", length=0)
    axes.set_xscale("log")
    _mark_speedups(axes.xaxis)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed-up over torch. Bars are geometric means, and dots are cases.")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(f"{results.card}, torch {results.versions['torch']}", fontsize=10)
    keys = [Line2D([], [], color=colour, linewidth=6) for colour in colours.values()]
    columns = len(keys) if len(keys) <= 6 else 4
    figure.legend(keys, list(colours), loc="outside upper center", ncols=columns, frameon=False)
    return figure


def draw_every_shape(results: Results) -> Figure:
    """A bar from torch's 1.0 for each case, slowest first within its group."""
    figure, name = Figure((11, 4.5), layout="constrained"), results.ours[0]
    axes = figure.subplots()
    start, centres, uncounted = 0, {}, list[int]()
    for group in results.groups:
        summary, count = results.summary(group, name), len(results.cases_in(group))
        speedups = sorted(summary.speedups) if summary else []
        places = range(start + count - len(speedups), start + count)
        colours = [LOSING_COLOUR if speedup < LOSING else OUR_COLOURS[0] for speedup in speedups]
        axes.bar(places, [speedup - 1 for speedup in speedups], 0.8, 1, color=colours)
        uncounted += range(start, places.start)
        centres[f"{group}  {summary.mean:.2f}" if summary else group] = start + (count - 1) / 2
        start += count + GROUP_GAP
        axes.axvline(start - (GROUP_GAP + 1) / 2, color="#dddddd", linewidth=0.6)
    if uncounted:
        label = "not counted: left to torch, or not timed"
        axes.plot(uncounted, [1] * len(uncounted), "x", color=UNCOUNTED_COLOUR, label=label)
        axes.legend(frameon=False)

    axes.use_sticky_edges = False
    axes.set_xlim(-GROUP_GAP, start - GROUP_GAP)
    axes.set_xticks(list(centres.values()), list(centres), rotation=40, ha="right", fontsize=9)
    axes.set_yscale("log")
    _mark_speedups(axes.yaxis)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"A bar for each shape, red under {LOSING}, and each group's geometric mean")
    axes.set_ylabel("Speed-up over torch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{results.card}, torch {results.versions['torch']}\n{_headline(results)}")
    return figure


def _headline(results: Results) -> str:
    shapes = f"{len(results.cases)} shapes"
    shapes += "" if results.seed is None else f" drawn from seed {results.seed}"
    if (summary := results.summary(ALL, results.ours[0])) is None:
        return shapes
    losses = f"{summary.under(LOSING)} of {summary.timed} under {LOSING}"
    return f"{shapes}: mean {summary.mean:.2f}, worst {summary.worst:.2f}, {losses}"


def _draw_row(axes: Axes, row: int, results: Results, group: str, name: str, colour: str) -> None:
    summary = results.summary(group, name)
    assert summary is not None
    cases = [speedup for speedup in results.speedups(group, name) if speedup]
    axes.barh(row, summary.mean - 1, left=1, height=0.8, color=colour, alpha=0.55)
    axes.plot(cases, [row] * len(cases), "o", color=colour, markersize=3)
    part = f" ({summary.timed} of {summary.cases})" if summary.timed < summary.cases else ""
    place = axes.get_yaxis_transform()
    axes.text(1.01, row, f"{summary.mean:.2f}{part}", transform=place, va="center", color=colour)


def _shares(results: Results, group: str) -> Iterator[str]:
    for yardstick in results.rate_targets:
        cases = results.cases_in(group)
        if shares := [f"{x:.2f}" for c in cases if (x := c.share(results.ours[0], yardstick))]:
            yield f"{' and '.join(shares)} of our {yardstick}'s rate"


def _mark_speedups(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    ticks = [x for x in (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12) if low <= x <= high]
    axis.set_ticks(ticks, [f"{x:g}" for x in ticks])
    axis.minorticks_off()


if __name__ == "__main__":
    run_alone(chart)
