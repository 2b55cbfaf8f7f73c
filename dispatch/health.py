"""Which back ends work in this process. One that fails is dropped, with one warning."""

import warnings
from collections.abc import Hashable

_failures: dict[str, str] = {}
_mentioned: dict[Hashable, object] = {}


class BackendWarning(UserWarning):
    """A back end cannot be used here, and the next one has taken over."""


class BuildError(RuntimeError):
    """A kernel could not be compiled or loaded. The message's first line says why."""

    def __init__(self, backend: str, message: str) -> None:
        super().__init__(backend, message)
        self.backend, self.message = backend, message

    def __str__(self) -> str:
        return self.message


def failure(backend: str) -> str | None:
    """Why a back end was dropped, if it was."""
    return _failures.get(backend)


def drop(backend: str, error: Exception) -> None:
    reason = f"it failed to build a kernel ({summary(error)})"
    _failures.setdefault(backend, reason)
    warn_once(
        backend, f"hybrid cannot use its {backend} back end, as {reason}. The next one takes over."
    )


def warn_once(subject: Hashable, message: str) -> None:
    """Give a `BackendWarning`, unless this process has had one about `subject`."""
    if is_first_mention(subject):
        warnings.warn(message, BackendWarning, stacklevel=2)


def is_first_mention(subject: Hashable) -> bool:
    """True for one call in a process, whatever the threads."""
    token = object()
    return _mentioned.setdefault(subject, token) is token


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return first_line if isinstance(error, BuildError) else f"{type(error).__name__}: {first_line}"
