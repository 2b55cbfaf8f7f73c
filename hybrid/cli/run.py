"""`hybrid run`: an unchanged script with the drop-in on, and then where its GEMMs went."""

import atexit
import multiprocessing
import os
import runpy
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from ..dispatch import stats
from ..dispatch.planning.request import Request
from ..dispatch.problem.plan import Plan
from ..dispatch.runtime.gemm import observe
from ..dropin import enable
from . import shapes
from .shapes import Shape, SheetError

TABLE_ROWS = 40


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A script and its arguments.")
    ],
    module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, as for python -m.")
    ] = False,
    record: Annotated[
        Path | None,
        typer.Option(metavar="SHAPES.csv", dir_okay=False, help="Add the shapes to this file."),
    ] = None,
    only_faster: Annotated[
        bool, typer.Option("--only-faster", help="Leave to torch what we are not known to win.")
    ] = False,
    autotune: Annotated[
        bool, typer.Option("--autotune", help="Time the shapes in use, and keep their winners.")
    ] = False,
) -> None:
    """Run an unchanged script with the drop-in on, then show where its GEMMs went."""
    target = command[0]
    # Modules and sibling files are found where `python` itself would look.
    sys.path.insert(0, os.getcwd() if module else str(Path(target).resolve().parent))
    _require_program(target, module)
    if record is not None:
        record = record.resolve()  # the script may change directory
        _require_recordable(record)
    if autotune:
        os.environ["HYBRID_AUTOTUNE"] = "1"  # so it reaches every thread and every worker
    Recorder(record, only_faster)
    sys.argv[:] = command
    sys.exit(_execute(target, module))


class Recorder:
    """Turns the drop-in on, counts this process's GEMMs, and reports them when it exits."""

    def __init__(self, record: Path | None, only_faster: bool) -> None:
        self._arguments = record, only_faster
        self._calls: dict[tuple[Shape, str], stats.Counter] = defaultdict(stats.Counter)
        self._is_worker = False
        enable(only_faster)
        observe(self._counter_for)
        # Waiting for the exit takes in the script's threads and its own exit handlers.
        atexit.register(self._report, os.getpid())
        # Every process that multiprocessing spawns unpickles this, and so starts its own.
        process: Any = multiprocessing.current_process()
        process._config["hybrid.recorder"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, self._arguments, {"_is_worker": True}

    def _counter_for(self, request: Request, plan: Plan) -> Callable[[], object]:
        return self._calls[Shape.of(request.problem), plan.label].add

    def _report(self, process: int) -> None:
        calls = Counter({key: count.total for key, count in list(self._calls.items())})
        # A forked child has only its parent's counts, and a data loader's worker has none.
        if os.getpid() != process or (self._is_worker and not calls):
            return
        console = Console(stderr=True, highlight=False, markup=False)
        if not console.is_terminal:
            console.width = 200  # a log has no edge to wrap at
        if (record := self._arguments[0]) is not None:
            try:
                shapes.record(record, _by_shape(calls))
            except (SheetError, OSError) as error:
                console.print(f"hybrid: the shapes were not recorded: {error}", soft_wrap=True)
        console.print(_table(calls) if calls else "hybrid: no GEMM ran on a GPU.")
        if calls:
            console.print(_compiling(stats.stats()))


def _require_program(target: str, is_module: bool) -> None:
    if is_module and (target.startswith(".") or not _is_importable(target.partition(".")[0])):
        raise typer.BadParameter(f"there is no module {target}", param_hint="-m")
    if not is_module and not os.path.exists(target):
        raise typer.BadParameter(f"there is no file {target}", param_hint="SCRIPT")


def _is_importable(package: str) -> bool:
    return package in sys.modules or find_spec(package) is not None


def _require_recordable(path: Path) -> None:
    """Better now than after hours of training."""
    try:
        shapes.record(path, {})
    except (SheetError, OSError) as error:
        raise typer.BadParameter(str(error), param_hint="--record") from None


def _execute(target: str, is_module: bool) -> int:
    """The exit status, unless the program sets its own with `sys.exit`."""
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        # Left alone, the command-line library would take an EOFError or an OSError for its own.
        sys.excepthook(type(error), error, _without_our_frames(error).__traceback__)
        return 1
    return 0


def _without_our_frames(error: Exception) -> Exception:
    entry = error.__traceback__
    for frame, _ in traceback.walk_tb(entry):
        if entry is None or frame.f_globals.get("__name__") not in (__name__, "runpy"):
            break
        entry = entry.tb_next
    return error.with_traceback(entry)


def _compiling(counts: stats.Stats) -> str:
    return (
        f"hybrid: {counts.compiles:,} kernels compiled, {counts.compile_wait_s:.1f} s waited for "
        f"them, {counts.stand_in_calls:,} calls served by a stand-in"
    )


def _by_shape(calls: Counter[tuple[Shape, str]]) -> Counter[Shape]:
    totals: Counter[Shape] = Counter()
    for (shape, _), count in calls.items():
        totals[shape] += count
    return totals


def _table(calls: Counter[tuple[Shape, str]]) -> Table:
    """The shapes that did the most arithmetic come first."""
    rank = os.environ.get("RANK")
    title = f"hybrid: {calls.total():,} GEMMs" + (f" on rank {rank}" if rank else "")
    columns = "shape (batch*MxNxK)", Column("calls", justify="right"), "kernel"
    table = Table(*columns, title=title, title_justify="left", box=None)
    ranked = sorted(calls.items(), key=lambda item: -item[0][0].flops * item[1])
    for (shape, kernel), count in ranked[:TABLE_ROWS]:
        table.add_row(str(shape), f"{count:,}", kernel)
    if rest := ranked[TABLE_ROWS:]:
        table.add_row(f"{len(rest):,} smaller shapes", f"{sum(n for _, n in rest):,}", "")
    return table
