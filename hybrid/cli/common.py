"""What the commands share: options, the GPU that is meant, tables, progress and errors."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Annotated, Any, TypeVar

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from ..dispatch import health
from ..dispatch.backends.registry import backends_of
from ..dispatch.problem.arch import Arch, arch_named, arch_of_device
from ..dispatch.problem.options import Options, changed
from .harness.machine import gpu_fault
from .harness.planning import META

T = TypeVar("T")

ARCH_WITHOUT_GPU = "sm_90"
UNWRAPPED_WIDTH = 1000

ArchOption = Annotated[
    str | None, typer.Option(help="A GPU such as sm_80 or sm_100. By default, this machine's.")
]
BackendOption = Annotated[str | None, typer.Option(help="Force cute, triton or torch.")]
BatchInvariantOption = Annotated[
    bool, typer.Option("--batch-invariant", help="Use batch-invariant mode.")
]


def plain_app(description: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=description is not None,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_alone(command: Callable[..., None]) -> None:
    """Run a function as a program of its own."""
    app = plain_app()
    app.command()(with_plain_errors(command))
    app()


def with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input ends in one line and exit status 2, and a warning takes one line too."""

    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            try:
                command(*args, **kwargs)
            except (ValueError, OSError, torch.OutOfMemoryError) as error:
                note(f"error: {error}")
                raise typer.Exit(2) from None

    return guarded


def note(text: str) -> None:
    typer.echo(text, err=True)


def the_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ValueError(f"timing needs a GPU, and {gpu_fault() or 'torch finds none'}")
    device = torch.device("cuda", torch.cuda.current_device())
    _drop_a_missing_dsl(arch_of_device(device.index))
    return device


def planning_target(**choices: Any) -> tuple[torch.device, Options]:
    """This machine's GPU, with its tuning, unless the options name another architecture."""
    options = changed(**choices)
    here = arch_of_device(torch.cuda.current_device()) if torch.cuda.is_available() else None
    if here and options.arch in (None, here.name):
        return the_gpu(), options
    if options.arch is None:
        note(f"torch finds no GPU, so this is for {ARCH_WITHOUT_GPU}. --arch chooses another.")
    arch = options.arch or ARCH_WITHOUT_GPU
    _drop_a_missing_dsl(arch_named(arch))
    return META, options._replace(arch=arch)


def _drop_a_missing_dsl(arch: Arch) -> None:
    """A program finds this out at its first call. A command plans all of its calls before that."""
    if any(backend.language == "cute" for backend in backends_of(arch)) and not find_spec(
        "cutlass"
    ):
        health.drop("cute", ModuleNotFoundError("the CuTe DSL is not installed"))


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return track(items, description, total, console=Console(stderr=True))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A column whose heading starts with ">" is aligned to the right."""
    headings = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in columns
    )
    table = Table(*headings, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = UNWRAPPED_WIDTH
    console.print(table)


def figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
