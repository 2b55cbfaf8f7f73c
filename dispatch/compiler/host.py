"""Sharing a host with other processes that compile, such as the other ranks of a job."""

import contextlib
import fcntl
import functools
import os
import tempfile
from pathlib import Path

from .cache import Cache

MOST_SLOTS = 8
WORKER_BYTES = 2**29  # with both compilers loaded
CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class Locks:
    """Numbered locks between processes, as bytes of one empty file.

    They end with their process, and a fork does not inherit them. Where the file cannot be had or
    locked, every lock is free.
    """

    def __init__(self, path: Path) -> None:
        self._file = -1
        with contextlib.suppress(OSError):
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def acquire(self, number: int) -> bool:
        return self._set(number, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def release(self, number: int) -> None:
        self._set(number, fcntl.LOCK_UN)

    def _set(self, number: int, command: int) -> bool:
        try:
            fcntl.lockf(self._file, command, 1, number)
        except (BlockingIOError, PermissionError):
            return False
        except (OSError, ValueError):
            pass
        return True


@functools.cache
def slots() -> Locks:
    """A worker holds one of the first `slot_count()` for as long as it lives."""
    return Locks(Path(tempfile.gettempdir(), f"hybrid-gemm-{os.getuid()}.slots"))


@functools.cache
def claims(cache: Cache) -> Locks:
    """A process holds an entry's while it compiles that, so that no other does."""
    with contextlib.suppress(OSError):
        cache.create()
    return Locks(cache.folder.with_suffix(".lock"))


@functools.cache
def slot_count() -> int:
    """Workers leave most of the machine to the user's program."""
    return min(MOST_SLOTS, capacity(cores=1 / 2, memory=1 / 8))


def capacity(cores: float, memory: float) -> int:
    """How many workers fit in these shares of the machine."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it says "max"
            memory_bytes = min(memory_bytes, int(Path(path).read_text()))
    count = min(cores * len(os.sched_getaffinity(0)), memory * memory_bytes / WORKER_BYTES)
    return max(int(count), 1)
