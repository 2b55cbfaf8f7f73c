"""What the user can choose about planning: per thread with `options`, or by environment."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .arch import arch_named

BACKENDS = ("cute", "triton", "torch")
SPLIT_K_MODES = ("serial", "parallel")


class Options(NamedTuple):
    """None leaves the choice to the planner."""

    backend: str | None = None
    arch: str | None = None
    split_k: int | None = None
    split_k_mode: str | None = None
    batch_invariant: bool = False
    sm_count: int | None = None


def _one_of(*allowed: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if value not in allowed:
            raise ValueError(
                f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}"
            )
        return str(value)

    return check


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def _arch(name: str, value: Any) -> str:
    try:
        return arch_named(value).name
    except ValueError as error:
        raise ValueError(str(error).replace("arch", name, 1)) from None


check_backend = _one_of(*BACKENDS)

_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "backend": check_backend,
    "arch": _arch,
    "split_k": _positive,
    "split_k_mode": _one_of(*SPLIT_K_MODES),
    "batch_invariant": _flag,
    "sm_count": _positive,
}
_FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@functools.cache
def process_defaults() -> Options:
    """The `HYBRID_<OPTION>` variables, read on first use."""
    values = {}
    for name, check in _CHECKS.items():
        variable = f"HYBRID_{name.upper()}"
        if text := os.environ.get(variable, "").strip().lower():
            values[name] = check(
                variable, int(text) if text.isdecimal() else _FLAG_WORDS.get(text, text)
            )
    return Options(**values)


_scoped: ContextVar[Options | None] = ContextVar("hybrid_options", default=None)


def current_options() -> Options:
    return _scoped.get() or process_defaults()


def changed(**changes: Any) -> Options:
    """The current options with checked changes. A change to None is no change."""
    checked = {name: _CHECKS[name](name, v) for name, v in changes.items() if v is not None}
    return current_options()._replace(**checked)


@contextmanager
def using(options: Options) -> Iterator[None]:
    token = _scoped.set(options)
    try:
        yield
    finally:
        _scoped.reset(token)
