"""`python -m bench.portable search | autotune | weights`, on this GPU, with an older one's code."""

from typing import Annotated, Any

import typer

from hybrid.cli.common import plain_app, the_gpu, with_plain_errors
from hybrid.cli.harness.compiling import compile_ahead
from hybrid.dispatch.problem.options import changed, using

from . import autotune, search, weights

app = plain_app("Time the Triton kernels as an older GPU's code.")


def _add_command(name: str, part: Any) -> None:
    """A part has `shapes`, the `plans` that it may run for each, and a `report`."""

    def command(
        count: Annotated[int, typer.Option(min=1, help="How many shapes to draw.")] = 30,
        seed: int = 0,
        arch: Annotated[str, typer.Option(help="Whose code to generate.")] = "sm_80",
    ) -> None:
        device, shapes = the_gpu(), part.shapes(count, seed)
        with using(changed(arch=arch, compile="wait")):
            compile_ahead(plan for shape in shapes for plan in part.plans(shape, device))
            part.report(shapes, device)

    app.command(name, help=part.__doc__)(with_plain_errors(command))


_add_command("search", search)
_add_command("autotune", autotune)
_add_command("weights", weights)

if __name__ == "__main__":
    app()
