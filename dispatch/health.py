"""Which back ends work in this process. One that fails is dropped, with one warning."""

import threading
import warnings

_failures: dict[str, str] = {}
_lock = threading.Lock()


class BackendWarning(UserWarning):
    """A back end cannot be used here, and the next one has taken over."""


def failure(backend: str) -> str | None:
    """Why a back end was dropped, if it was."""
    return _failures.get(backend)


def drop(backend: str, error: Exception) -> None:
    summary = next(iter(str(error).strip().splitlines()), "")
    reason = f"it failed to build a kernel ({type(error).__name__}: {summary})"
    with _lock:
        is_first = backend not in _failures
        _failures.setdefault(backend, reason)
    if is_first:
        message = f"hybrid cannot use its {backend} back end, as {reason}. The next one takes over."
        warnings.warn(message, BackendWarning, stacklevel=2)
