"""One compiling process, as its parent sees it.

The child sends None once it has started. It answers each (kernel, cache) with the kernel's files,
or with the text of the compiler's error.
"""

import contextlib
import fcntl
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

from .cache import Cache, Files
from .kernel import Kernel

CHILD = Path(__file__).with_name("child.py")
INTERPRET_VARIABLE = "TRITON_INTERPRET"
ENDING_LIMIT_S = 2.0
# What a process brings on itself. Any other signal comes from outside.
FAULTS = signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP


class Ending(NamedTuple):
    was_killed: bool  # by a user, a job scheduler or the out-of-memory killer
    description: str


class Worker:
    def __init__(self) -> None:
        """Raises OSError if no process can be made."""
        if getattr(sys, "frozen", False):
            raise OSError("a frozen program's executable would run that program again")
        self.has_started = False
        # The child has this folder only during a compile, so an idle one leaves nothing behind.
        self._scratch = Path(tempfile.gettempdir(), f"hybrid-compiler-{uuid.uuid4().hex}")
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as childs:
            self._log = ours.enter_context(tempfile.TemporaryFile(buffering=0))
            self.connection, far_end = multiprocessing.Pipe()
            tripwire, self._lifeline = multiprocessing.Pipe(duplex=False)
            for near, far in (self.connection, far_end), (self._lifeline, tripwire):
                ours.enter_context(near)
                childs.enter_context(far)
            # Not through `multiprocessing`, which imports the user's script and refuses a daemon.
            self._process = subprocess.Popen(
                _command(far_end.fileno()),
                env=_environment(self._scratch),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(far_end.fileno(), tripwire.fileno()),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            _kill_on_hangup(tripwire.fileno(), self._process.pid)
            ours.pop_all()

    def send(self, kernel: Kernel, cache: Cache) -> None:
        with contextlib.suppress(OSError):  # it has died, as `receive` will find
            self.connection.send((kernel, cache))

    def receive(self) -> Files | str | None:
        """The next message. Raises EOFError or OSError if the process has ended."""
        message: Files | str | None = self.connection.recv()
        self.has_started = True
        return message

    def stop(self, is_ending: bool = False) -> Ending:
        """End the process and its children. One that `is_ending` is first left to say how."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(ENDING_LIMIT_S if is_ending else 0)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.disown()
        words = [signal.strsignal(-status) if status < 0 else f"exit status {status}", *last_words]
        shutil.rmtree(self._scratch, ignore_errors=True)
        was_killed = status < 0 and -status not in FAULTS
        return Ending(was_killed, f"the compiler's process ended ({'; '.join(map(str, words))})")

    def disown(self) -> None:
        """Close this process's ends. A fork must, or the worker would live as long as it does."""
        self.connection.close()
        self._lifeline.close()
        self._log.close()
        self._process.poll()  # in a fork this finds no such child, and so never warns of one


def _command(connection: int) -> list[str]:
    folders = map(os.path.abspath, (str(Path(__file__).parents[2]), *sys.path))
    return [sys.executable or "", str(CHILD), str(connection), *folders]


def _environment(scratch: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != INTERPRET_VARIABLE}
    return inherited | {
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        "CUTE_DSL_ARCH": "sm_100a",  # the DSL's default, which spares it a call of cuInit
        "OPENBLAS_NUM_THREADS": "1",  # numpy would start one for each core
        "PYTHONWARNINGS": "ignore",  # or "error" would make a deprecation a failure
        "TMPDIR": str(scratch),
    }


def _kill_on_hangup(reader: int, group: int) -> None:
    """Have Linux kill a process group when a pipe's writer closes, however that comes about.

    This reaches ptxas too, and needs nothing of a worker that is deep inside a compiler.
    """
    with contextlib.suppress(OSError):  # then a worker ends when it finds its connection closed
        fcntl.fcntl(reader, fcntl.F_SETOWN, -group)
        fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
