"""The winners of `hybrid tune`, per GPU model, and the plans that they stand for."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from .. import health
from ..backends.base import Backend
from ..backends.registry import backends_of
from ..files import locked, write_atomically
from ..problem import Problem
from ..problem.arch import Arch
from ..problem.options import Options
from ..problem.plan import Plan
from ..problem.validation import UnusableError, normalise
from .planner import Candidate, candidates, realise, torch_plan
from .shape import Shape

VERSION = 1
PATH_VARIABLE = "HYBRID_TUNING_FILE"

# "winner" is a plan's label, or "torch", which for a fused call means torch's unfused equivalent.
# The rest is for people.
Entry = dict[str, Any]


class TuningFileError(ValueError):
    """A tuning file that is damaged, or is from a newer release."""


class TuningWarning(UserWarning):
    """The tuning file cannot be used, and the cost model plans alone."""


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


def torch_may_win(shape: Shape) -> bool:
    """Not with scales or groups. Its kernels refuse many such calls, which then take a slow way."""
    return not (shape.work.scaling or shape.work.ragged)


def tuned_plan(
    problem: Problem, arch: Arch, options: Options, allow_copies: bool = True
) -> Plan | None:
    """The stored winner, if there is one, it is still a candidate, and the options allow it."""
    entries = _tuned_gpus(os.environ.get(PATH_VARIABLE)).get(gpu_model(arch))
    # Winners differ from one M to the next, and so would a row's bits.
    if not entries or options.batch_invariant:
        return None
    shape = Shape.of(problem)
    if (entry := next((entries[key] for key in shape.tuning_keys if key in entries), None)) is None:
        return None
    winner, reason = entry["winner"], "`hybrid tune` measured it fastest on this GPU"
    if winner == "torch":
        is_free = admits_torch(options) and torch_may_win(shape)
        return torch_plan(normalise(problem), arch, reason) if is_free else None
    for backend in _allowed_backends(arch, options):
        if not winner.startswith(f"{backend.name} "):
            continue
        offer = functools.partial(backend.named, winner)
        # A file that was edited may name a kernel that cannot run, which raises a ValueError.
        with contextlib.suppress(ValueError):
            for found in candidates(
                backend, normalise(problem), arch, options, allow_copies, offer
            ):
                if (plan := realise(found, arch)).label == winner:
                    return replace(plan, reason=reason)
    return None


def is_empty() -> bool:
    """Whether the tuning file has no winner for any GPU."""
    return not any(_tuned_gpus(os.environ.get(PATH_VARIABLE)).values())


def all_candidates(problem: Problem, arch: Arch, options: Options) -> Iterator[Candidate]:
    """All that is worth timing, of every backend that works here and that the options allow."""
    for backend in _allowed_backends(arch, options):
        with contextlib.suppress(UnusableError):
            yield from candidates(
                backend, normalise(problem), arch, options, offer=backend.alternatives
            )


def _allowed_backends(arch: Arch, options: Options) -> Iterator[Backend]:
    for backend in backends_of(arch):
        if options.backend in (None, backend.language) and not health.failure(backend.language):
            yield backend


def require_writable() -> Path:
    """Raise `TuningFileError` unless `store` could add to the file. Returns its real path."""
    path = tuning_path().resolve()
    if path.exists() and not path.is_file():
        raise TuningFileError(f"the tuning file {path} is not a regular file")
    _read(path)
    folder = next(parent for parent in path.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise TuningFileError(f"the tuning file {path} cannot be written in {folder}")
    return path


def store(arch: Arch, entries: Mapping[Shape, Entry]) -> None:
    """Add or replace entries, and keep everything else that the file holds."""
    path = require_writable()
    with locked(path):
        document = _read(path)
        tuned = document["gpus"].setdefault(gpu_model(arch), {})
        tuned.update((str(shape), entry) for shape, entry in entries.items())
        write_atomically(path, json.dumps(document, indent=2).encode() + b"\n")
    _tuned_gpus.cache_clear()


@functools.cache
def _tuned_gpus(_path_variable: str | None) -> dict[str, dict[str, Entry]]:
    """Read once for each value of the variable, so that planning does not touch the disk."""
    try:
        return dict(_read(tuning_path())["gpus"])
    except TuningFileError as error:
        warnings.warn(f"hybrid plans without tuning, as {error}", TuningWarning, stacklevel=2)
        return {}


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes() if path.exists() else b""
        document = json.loads(data) if data else {"version": VERSION, "gpus": {}}
        fault = _fault(document)
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        fault = f"is damaged ({error})"
    if fault:
        advice = f"It is left untouched: move it away, or set {PATH_VARIABLE} to another path."
        raise TuningFileError(f"the tuning file {path} {fault}. {advice}")
    return dict(document)


def _fault(document: Any) -> str | None:
    match document:
        case {"version": int(version)} if version > VERSION:
            return f"is from a newer release (format {version}; this one reads format {VERSION})"
        case {"version": int(version), "gpus": dict(gpus)} if version == VERSION:
            for model, entries in gpus.items():
                if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
                    return f"is damaged (an entry for {model} names no winner)"
            return None
    return f'is damaged (it lacks "version": {VERSION}, or "gpus")'


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("winner"), str)
