"""Running one check in a child process, where a fault or a hang cannot reach the user's.

The child first compiles and loads, then creates the `STARTED` file in its working folder, launches,
and writes its `Outcome`. Only what happens after `STARTED` says anything about the kernels.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from .. import health
from ..compiler import cache
from ..files import write_atomically

CHILD = "-m", f"{__package__}.child"
STARTED, OUTCOME, LOG = "started", "outcome.json", "log"

# Together these stay below the time for which other processes wait on the verdict's lock.
PREPARE_LIMIT_S = 200.0
RUN_LIMIT_S = 45.0
EXIT_LIMIT_S = 10.0
POLL_S = 0.05

# Sent by a user, a job scheduler or the out-of-memory killer, and never by a faulty kernel.
OUTSIDE_SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP


class Outcome(NamedTuple):
    fault: str | None = None
    conclusive: bool = True  # whether it holds beyond this process

    @staticmethod
    def failed(why: str) -> "Outcome":
        return Outcome(f"failed: {why}")

    @staticmethod
    def could_not_run(why: str) -> "Outcome":
        return Outcome(f"could not run: {why}", conclusive=False)

    def write(self, folder: Path) -> None:
        write_atomically(folder / OUTCOME, json.dumps(self).encode())


def run_check(backend: str, kind: str, device: int, model: str) -> Outcome:
    """Check one kind of a backend's kernels on a device, which must be a `model`."""
    command = [sys.executable or "", *CHILD, backend, kind, str(device), model]
    try:
        with tempfile.TemporaryDirectory(prefix="hybrid-self-check-") as folder:
            return _supervise(command, Path(folder))
    except OSError as error:
        return Outcome.could_not_run(health.summary(error))


def _supervise(command: list[str], folder: Path) -> Outcome:
    with open(folder / LOG, "wb") as log:
        child = subprocess.Popen(
            command,
            cwd=folder,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        if not _wait(child, folder / STARTED, PREPARE_LIMIT_S):
            return Outcome.could_not_run(f"it was not ready after {PREPARE_LIMIT_S:g} s")
        if not _wait(child, folder / OUTCOME, RUN_LIMIT_S):
            return Outcome.failed(f"a kernel had not finished after {RUN_LIMIT_S:g} s")
        if (folder / OUTCOME).exists():
            return Outcome(*json.loads((folder / OUTCOME).read_bytes()))
        return _outcome_of_crash(child.returncode, folder)
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            child.wait(EXIT_LIMIT_S)


def _wait(child: "subprocess.Popen[bytes]", file: Path, limit_s: float) -> bool:
    """Whether the child made the file, or ended, within the limit."""
    deadline = time.monotonic() + limit_s
    while child.poll() is None and not file.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
    return True


def _outcome_of_crash(status: int, folder: Path) -> Outcome:
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last_words = (folder / LOG).read_text(errors="replace").strip().splitlines()[-1:]
    why = f"its process ended ({'; '.join([str(ending), *last_words])})"
    if (folder / STARTED).exists() and -status not in OUTSIDE_SIGNALS:
        return Outcome.failed(why)
    return Outcome.could_not_run(why)


def _environment() -> dict[str, str]:
    """The child sees the same packages, cache and devices, and none of the user's options."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Blocking launches would keep a kernel from running beside its neighbour.
        if not name.startswith("HYBRID_") and name != "CUDA_LAUNCH_BLOCKING"
    }
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "HYBRID_CACHE_DIR": str(cache.cache_dir().absolute()),
    }
