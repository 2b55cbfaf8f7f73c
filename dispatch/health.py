"""Which back ends work in this process. One that fails is dropped, with one warning."""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

_failures: dict[str, str] = {}
_warned: set[Hashable] = set()
_lock = threading.Lock()
_CULPRIT = "hybrid_backend"


class BackendWarning(UserWarning):
    """A back end cannot be used here, and the next one has taken over."""


def failure(backend: str) -> str | None:
    """Why a back end was dropped, if it was."""
    return _failures.get(backend)


@contextmanager
def blaming(backend: str) -> Iterator[None]:
    """Around one back end's share in another's plan, so that `drop` finds the one at fault."""
    try:
        yield
    except Exception as error:
        vars(error)[_CULPRIT] = backend
        raise


def drop(backend: str, error: Exception) -> None:
    backend = vars(error).get(_CULPRIT, backend)
    reason = f"it failed to build a kernel ({summary(error)})"
    _failures.setdefault(backend, reason)
    warn_once(
        backend, f"hybrid cannot use its {backend} back end, as {reason}. The next one takes over."
    )


def warn_once(subject: Hashable, message: str) -> None:
    """Give a `BackendWarning`, unless this process has had one about `subject`."""
    with _lock:
        is_first = subject not in _warned
        _warned.add(subject)
    if is_first:
        warnings.warn(message, BackendWarning, stacklevel=2)


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}"
