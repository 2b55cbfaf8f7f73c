"""The command."""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from hybrid.cli.common import print_table, run_alone, the_gpu
from hybrid.cli.harness.compiling import fresh_processes
from hybrid.dispatch.health import summary

from . import contest
from .contest import Outcome
from .models import MODELS
from .operations import EXPERTS, LOSS, QUANTIZE

PARTS = {"quantize": QUANTIZE, "loss": LOSS, "experts": EXPERTS, "models": MODELS}
COLUMNS = "", ">ms", ">speed-up", ">peak GB", ">scratch GB", ">error", ""
RESULTS_FILE = Path("bench/layers.json")


def rows(outcomes: list[Outcome]) -> list[list[str]]:
    """The speed-up is over the first, and there is none if that failed."""

    def row(x: Outcome) -> list[str]:
        speed_up = outcomes[0].ms / x.ms if x.ms and outcomes[0].ms else None
        figures = zip((x.ms, speed_up, *x[2:5]), (".3f", ".2f", ".2f", ".2f", ".1e"), strict=True)
        return [x.name, *("" if n is None else format(n, spec) for n, spec in figures), x.note]

    return [row(outcome) for outcome in outcomes]


def layers(
    part: Annotated[list[str] | None, typer.Option(help=", ".join(PARTS))] = None,
    peer: Annotated[list[str] | None, typer.Option(help="Only peers whose names start so.")] = None,
    peers: bool = True,
    out: Path = RESULTS_FILE,
) -> None:
    """Time quantize, the loss, the experts and converted models, beside the installed peers."""
    if unknown := set(part or ()) - set(PARTS):
        raise ValueError(f"--part must be one of {', '.join(PARTS)}, not {unknown.pop()!r}")
    device, cases = the_gpu(), list[dict[str, Any]]()
    results = {"card": torch.cuda.get_device_name(device), "torch": torch.__version__}
    chosen = [(name, case) for name in part or PARTS for case in PARTS[name]]
    for name, case in chosen:
        try:
            with fresh_processes(1) as worker:  # so that a kernel's fault loses only its case
                outcomes = worker.submit(contest.run, case, device, peer if peers else []).result()
        except Exception as error:
            outcomes = [Outcome("all", note=f"the case was lost to {summary(error)}")]
        print(f"{name}: {case.name}. Target: {case.target}")
        print_table(COLUMNS, rows(outcomes))
        cases.append({"part": name, "case": case.name, "rows": [x._asdict() for x in outcomes]})
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps({**results, "cases": cases}, indent=1) + "\n")


if __name__ == "__main__":
    run_alone(layers)
