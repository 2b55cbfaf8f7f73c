"""Running a compiler's or a loader's code in the user's process, where it is easily upset."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from ..health import BuildError, summary

SIGNALS = signal.valid_signals()
SIGACTION_BYTES = 256  # room for any platform's struct

Handler = Callable[[int, FrameType | None], Any]

_lock = threading.RLock()


@contextmanager
def sheltered(backend: str) -> Iterator[None]:
    """One thread at a time, uninterrupted. So whatever is raised inside is the back end's fault."""
    with _lock, signals_deferred():
        try:
            yield
        except Exception as error:
            if "out of memory" in str(error):  # which says nothing about the back end, and may pass
                raise
            raise BuildError(backend, summary(error)) from error


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers run when the block has ended.

    An exception from one would abort the DSL's compiler, or leave an import half done for good.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one runs them
        yield
        return
    handlers: dict[int, Handler] = {n: h for n in SIGNALS if callable(h := signal.getsignal(n))}
    arrived: dict[int, FrameType | None] = {}
    is_open = False

    def record(number: int, frame: FrameType | None) -> None:
        if is_open:
            arrived[number] = frame
        else:  # while the handlers change places, or if one of them cut that short
            handlers[number](number, frame)

    with ExitStack() as stack:
        try:
            for number, handler in handlers.items():
                stack.callback(_install, number, handler)
                _install(number, record)
            is_open = True
            yield
        finally:
            is_open = False
            with ExitStack() as deliveries:  # each runs, whatever the others raise
                for number, frame in reversed(arrived.items()):
                    deliveries.callback(handlers[number], number, frame)
                stack.close()


def _install(number: int, handler: Handler) -> None:
    """Change Python's handler alone. A C library may have put its own in front, or set flags."""
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(SIGACTION_BYTES)
    sigaction(number, None, action)
    signal.signal(number, handler)
    sigaction(number, action, None)


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)
