"""`hybrid tune`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..dispatch.files import require_replaceable
from ..dispatch.planning import tuning
from ..dispatch.problem.options import changed, using
from . import shapes
from .common import figure, note, print_table, progress, the_gpu
from .harness import tuner
from .harness.compiling import compile_ahead
from .harness.contest import Outcome
from .harness.planning import request_for


def tune(
    shapes_file: Annotated[Path, typer.Argument(metavar="SHAPES.csv", show_default=False)],
    candidates: Annotated[
        int, typer.Option(min=1, help="How many plans to time for each shape.")
    ] = tuner.CANDIDATES,
) -> None:
    """Time each shape's candidates and torch, and store the winners."""
    listed = shapes.read(shapes_file)
    require_replaceable(tuning.require_writable())
    device = the_gpu()

    rows, untuned = [], 0
    # Batch-invariant mode never uses a winner, so its few plans are not the ones to time.
    with using(changed(batch_invariant=False)):
        shortlists = {shape: tuner.shortlist(shape, device, candidates) for shape in listed}
        note(f"Compiling the candidates of {len(listed)} shapes, unless they are cached.")
        compile_ahead(plan for plans in shortlists.values() for plan in plans)
        for shape, plans in progress(shortlists.items(), "Tuning"):
            try:
                outcomes = tuner.tune(shape, plans, device)
            except torch.OutOfMemoryError:
                note(f"warning: {shape} does not fit in this GPU's free memory")
                outcomes = []
            for outcome in outcomes:
                if outcome.failed:
                    note(f"warning: {shape}: {outcome.kernel} was left out, as {outcome.fault}")
            if winner := tuner.winner(request_for(shape, device), outcomes):
                rows.append((str(shape), *_figures(outcomes, winner), winner.kernel))
            else:
                rows.append((str(shape), "-", "-", "-", "-", "none: no plan of ours was timed"))
                untuned += 1

    print_table(("shape", ">torch us", ">untuned us", ">tuned us", ">speed-up", "winner"), rows)
    typer.echo(f"{len(listed) - untuned} winners stored in {tuning.tuning_path()}")
    if untuned:
        raise typer.Exit(1)


def _figures(outcomes: Sequence[Outcome], winner: Outcome) -> tuple[str, ...]:
    torchs, untuned, *_ = outcomes
    times = (figure(outcome.us, ".1f") for outcome in (torchs, untuned, winner))
    return *times, figure(winner.speedup_over(torchs), ".2f")
