"""The tuning file, and the plans that the winners of `hybrid tune` in it stand for."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from ..files import locked, write_atomically
from ..problem import Problem
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Plan
from ..problem.validation import normalise
from . import torch_kernels, winners
from .planner import torch_plan
from .shape import Shape
from .tuning_v1 import winner_named

VERSION = 2
PATH_VARIABLE = "HYBRID_TUNING_FILE"

# "winner" is a `Winner`. For a fused call, torch means its unfused equivalent. A version 1 label
# that names no kernel of today stays there as text. The rest is for people.
Entry = dict[str, Any]
# Under "gpus", each GPU model has an entry for each shape. Under "autotuned" it has lists of them.
Document = dict[str, Any]


class TuningFileError(ValueError):
    """A tuning file that is damaged, or is from a newer release."""


class TuningWarning(UserWarning):
    """The tuning file cannot be used, or a shape could not be timed."""


def tuning_path() -> Path:
    if chosen := os.environ.get(PATH_VARIABLE):
        return Path(chosen).expanduser()
    return platformdirs.user_data_path("hybrid-gemm") / "tuning.json"


def gpu_model(arch: Arch) -> str:
    """Timings carry over only to the same card, running the same code on as many SMs."""
    return f"{arch.device_name} ({arch.name}, {arch.sm_count} SMs)"


def admits_torch(options: Options) -> bool:
    """Whether the options leave torch free to take a GEMM. It cannot honour these."""
    return not (
        options.backend or options.split_k or options.split_k_mode or options.batch_invariant
    )


def tuned_plan(
    problem: Problem, arch: Arch, options: Options, allow_copies: bool = True
) -> Plan | None:
    """The stored winner, if there is one, it can run, and the options allow it."""
    entries = loaded()["gpus"].get(gpu_model(arch))
    # Winners differ from one M to the next, and so would a row's bits.
    if not entries or options.batch_invariant:
        return None
    shape = Shape.of(problem)
    if (entry := next((entries[key] for key in shape.tuning_keys if key in entries), None)) is None:
        return None
    winner, reason = entry["winner"], "`hybrid tune` measured it fastest on this GPU"
    if isinstance(winner, str):
        return None
    if winner["kernel"] == "torch":
        is_free = admits_torch(options) and torch_kernels.may_win(problem, arch)
        return torch_plan(normalise(problem), arch, reason) if is_free else None
    plan = winners.restore(winner, problem, arch, options, allow_copies)
    return plan and replace(plan, reason=reason)


def is_empty() -> bool:
    """Whether the tuning file has no winner for any GPU."""
    return not any(any(loaded().get(part, {}).values()) for part in ("gpus", "autotuned"))


def loaded() -> Document:
    """The file as this process read it, with what this process has autotuned since."""
    return _loaded(os.environ.get(PATH_VARIABLE))


def require_writable() -> Path:
    """Raise `TuningFileError` unless `store` could add to the file. Returns its real path."""
    _read(path := _writable_path())
    return path


def store(arch: Arch, entries: Mapping[Shape, Entry]) -> None:
    """Add or replace entries, and keep everything else that the file holds."""
    with editing() as document:
        tuned = document["gpus"].setdefault(gpu_model(arch), {})
        tuned.update((str(shape), entry) for shape, entry in entries.items())
    _loaded.cache_clear()


@contextlib.contextmanager
def editing() -> Iterator[Document]:
    """The file as it is now, which is locked meanwhile and then written back."""
    with locked(path := _writable_path()):
        document = _read(path)
        yield document
        write_atomically(path, f"{_formatted(document)}\n".encode())


def _writable_path() -> Path:
    path = tuning_path().resolve()
    if path.exists() and not path.is_file():
        raise TuningFileError(f"the tuning file {path} is not a regular file")
    folder = next(parent for parent in path.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise TuningFileError(f"the tuning file {path} cannot be written in {folder}")
    return path


@functools.cache
def _loaded(_path_variable: str | None) -> Document:
    """Read once for each value of the variable, so that planning does not touch the disk."""
    try:
        return _read(tuning_path())
    except TuningFileError as error:
        warnings.warn(f"hybrid plans without tuning, as {error}", TuningWarning, stacklevel=2)
        return {"gpus": {}}


def _read(path: Path) -> Document:
    try:
        data = path.read_bytes() if path.exists() else b""
        document: Any = json.loads(data) if data else {"version": VERSION, "gpus": {}}
        fault = _fault(document)
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        fault = f"is damaged ({error})"
    if fault:
        advice = f"It is left untouched: move it away, or set {PATH_VARIABLE} to another path."
        raise TuningFileError(f"the tuning file {path} {fault}. {advice}")
    for entries in document["gpus"].values():
        for entry in entries.values():
            if isinstance(label := entry["winner"], str):
                entry["winner"] = winner_named(label) or label
    return dict(document, version=VERSION)


def _fault(document: Any) -> str | None:
    match document:
        case {"version": int(version)} if version > VERSION:
            return f"is from a newer release (format {version}; this one reads format {VERSION})"
        case {"version": 1 | 2, "gpus": dict(gpus)}:
            fault = _part_fault(gpus, _entry_fault)
            fault = fault or _part_fault(document.get("autotuned", {}), _list_fault)
            return fault and f"is damaged ({fault})"
    return f'is damaged (it lacks "version": {VERSION}, or "gpus")'


def _part_fault(models: Any, fault_of: Callable[[Any], str | None]) -> str | None:
    if not (isinstance(models, dict) and all(isinstance(x, dict) for x in models.values())):
        return "a GPU in it names no winner"
    for model, entries in models.items():
        for key, entry in entries.items():
            if fault := fault_of(entry):
                return f"{key} on {model}: {fault}"
    return None


def _entry_fault(entry: Any) -> str | None:
    match entry:
        case {"winner": str()}:
            return None
        case {"winner": dict(winner)}:
            return winners.fault(winner)
    return "it names no winner"


def _list_fault(entries: Any) -> str | None:
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case {"m_range": [int(), int()], "winner": dict(winner)}:
                if fault := winners.fault(winner):
                    return fault
            case _:
                return "it must list winners, each with an m_range of two whole numbers"
    return None


def _formatted(value: Any, depth: int = 0) -> str:
    """JSON with each entry on a line of its own."""
    indent = "\n" + "  " * depth
    if value and isinstance(value, list) and depth == 3:
        return f"[{','.join(f'{indent}  {json.dumps(x)}' for x in value)}{indent}]"
    if value and isinstance(value, dict) and depth < 3:
        items = (f"{indent}  {json.dumps(k)}: {_formatted(x, depth + 1)}" for k, x in value.items())
        return f"{{{','.join(items)}{indent}}}"
    return json.dumps(value)
