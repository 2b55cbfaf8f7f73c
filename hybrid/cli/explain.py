"""`hybrid explain`."""

import json
from typing import Annotated

import typer

from ..dispatch.problem.options import using
from . import shapes
from .common import ArchOption, BackendOption, BatchInvariantOption, planning_target
from .harness.planning import request_for

Size = Annotated[str, typer.Argument(show_default=False)]


def explain(
    m: Size,
    n: Size,
    k: Size,
    dtype: Annotated[str, typer.Option(help="Such as bf16, fp32, tf32, fp8 or int8.")] = "bfloat16",
    layout: Annotated[
        str, typer.Option(help="A then B: n is row-major, t transposed.", show_default="nn")
    ] = "",
    batch: Annotated[str, typer.Option(help="How many matrices, or groups.")] = "1",
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias to each row.")] = False,
    op: Annotated[str, typer.Option(help="Such as swiglu or weights_int4_g128.")] = "matmul",
    arch: ArchOption = None,
    backend: BackendOption = None,
    batch_invariant: BatchInvariantOption = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Show how (M x K) @ (K x N) would run, and why. Needs no GPU."""
    shape = shapes.parse(m, n, k, dtype=dtype, layout=layout, batch=batch, bias=str(bias), op=op)
    device, options = planning_target(
        arch=arch, backend=backend, batch_invariant=batch_invariant or None
    )
    with using(options):
        plan = request_for(shape, device).plan()
    typer.echo(json.dumps(plan.to_dict(), indent=2) if as_json else plan)
