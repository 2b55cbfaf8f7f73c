"""Writing files that several processes share."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

LOCK_TIMEOUT_S = 300  # after which a process goes on without the lock


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock that goes with a cache file, if the folder lets us have one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            # Entries are executable code, so nobody else may write to their folder.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=LOCK_TIMEOUT_S))
        yield


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the whole new one, never a part."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)
