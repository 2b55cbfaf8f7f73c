"""Writing files that several processes share."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

LOCK_TIMEOUT_S = 300  # after which a process goes on without the lock


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock that goes with a file, if the folder lets us have one. It leaves no trace."""
    lock = Path(f"{os.path.realpath(path)}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            # Cache entries are executable code, so nobody else may write to their folder.
            lock.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(lock, timeout=LOCK_TIMEOUT_S))
            # It goes while still held. A waiter that then locks the removed file starts again.
            stack.callback(_remove, lock)
        yield


def require_replaceable(path: Path) -> None:
    """A rename would pay no heed to what the file is, or to its mode."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the whole new one. Its mode, owner and symbolic links stay."""
    path = Path(os.path.realpath(path))
    require_replaceable(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        with contextlib.suppress(OSError):  # the file may be new, or its file system have no modes
            _copy_permissions(path, draft)
        draft.replace(path)


def _copy_permissions(old: Path, new: Path) -> None:
    shutil.copystat(old, new)  # with any access control list
    os.utime(new)
    status = old.stat()
    os.chown(new, -1, status.st_gid)
    os.chown(new, status.st_uid, -1)  # last, as only root may give a file away


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
