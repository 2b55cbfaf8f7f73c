"""A draw as a shapes file: `python -m bench.draw COUNT --seed S > shapes.csv`. Needs no GPU."""

import csv
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from hybrid.cli.common import run_alone
from hybrid.cli.harness.draw import GROUPS, WEIGHT_GROUPS, draw
from hybrid.cli.shapes import COLUMNS

__all__ = ["GROUPS", "WEIGHT_GROUPS", "draw"]


def write(
    count: Annotated[int, typer.Argument(min=1)], seed: Annotated[int, typer.Option()] = 0
) -> None:
    """Print the shapes that `bench.run --draw COUNT --seed S` would time."""
    writer = csv.DictWriter(sys.stdout, ("group", *COLUMNS, "note"), lineterminator="\n")
    writer.writeheader()
    for group, shape, note in draw(count, seed):
        writer.writerow({"group": group, **asdict(shape), "note": note})


if __name__ == "__main__":
    run_alone(write)
