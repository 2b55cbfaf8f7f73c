"""What the self-check has found, for this process and on disk."""

import contextlib
import ctypes
import functools
import hashlib
import json
import logging
import threading
from importlib import metadata
from pathlib import Path

from ..compiler import cache
from ..files import locked, write_atomically
from ..problem.arch import Arch
from . import supervisor
from .kinds import KINDS

logger = logging.getLogger("hybrid")


class Verdicts:
    """One backend's verdicts on one GPU model. Each is None for a pass, or else the reason."""

    def __init__(self, backend: str, model: str) -> None:
        self._backend, self._model = backend, model
        key = repr((backend, model, driver_version(), software_version()))
        digest = hashlib.sha256(key.encode()).hexdigest()
        self._folder = cache.cache_dir() / "self-check" / digest
        self._known: dict[str, str | None] = {}
        self._lock = threading.Lock()
        for kind in KINDS:
            self._load(kind)

    def faults(self) -> dict[str, str]:
        """The kinds that are known not to have passed."""
        return {kind: fault for kind, fault in self._known.copy().items() if fault is not None}

    def earn(self, kind: str, device: int, afresh: bool = False) -> str | None:
        """A kind's verdict. Of the threads and processes that lack it, one runs the check."""
        if afresh or kind not in self._known:
            with self._lock, locked(self._path(kind)):
                if afresh or not (kind in self._known or self._load(kind)):
                    self._check(kind, device)
        return self._known[kind]

    def _check(self, kind: str, device: int) -> None:
        # As a log record, this reaches stderr by default, and is no error under `-W error`.
        logger.warning(
            "hybrid: checking the %s kernels on %s in a child process. The verdict is cached.",
            kind,
            self._model,
        )
        outcome = supervisor.run_check(self._backend, kind, device, self._model)
        self._known[kind] = outcome.fault
        if outcome.conclusive:
            with contextlib.suppress(OSError):
                record = json.dumps({"fault": outcome.fault})
                write_atomically(self._path(kind), record.encode())

    def _load(self, kind: str) -> bool:
        try:
            record = json.loads(self._path(kind).read_bytes())
        except (OSError, ValueError):
            return False
        match record:
            case {"fault": None | str() as fault}:
                self._known[kind] = fault
                return True
        return False

    def _path(self, kind: str) -> Path:
        return self._folder / f"{kind.replace(' ', '-')}.json"


_verdicts: dict[tuple[str, str], Verdicts] = {}


def verdicts_of(arch: Arch) -> Verdicts:
    assert arch.unproven_backend is not None
    assert arch.device_name is not None
    key = arch.unproven_backend, arch.device_name
    # `setdefault` gives threads that get here together the same record.
    return _verdicts.get(key) or _verdicts.setdefault(key, Verdicts(*key))


@functools.cache
def driver_version() -> tuple[str, int]:
    """The kernel module's version and the CUDA library's. Reading them starts neither."""
    module, library = "", ctypes.c_int()
    with contextlib.suppress(OSError):
        module = Path("/proc/driver/nvidia/version").read_text()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(library))
    return module, library.value


@functools.cache
def software_version() -> tuple[str, ...]:
    """The kernels, the code that launches them, and their compiler, which is not imported."""
    versions = [cache.source_hash("cute_kernels"), cache.source_hash("dispatch")]
    for package in "nvidia-cutlass-dsl", "apache-tvm-ffi":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    return tuple(versions)
