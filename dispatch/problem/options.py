"""What the user can choose about planning: per thread with `options`, or by environment."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import (
    enclosing_functions,
    is_forward_mode_enabled,
    running_node,
    running_pass,
    share_with_autograd,
    shared_with_autograd,
)
from ..stats import BACKENDS
from .arch import arch_named

SPLIT_K_MODES = ("serial", "parallel")
COMPILE_MODES = ("auto", "wait", "background")


class Options(NamedTuple):
    """None leaves the choice to the planner."""

    backend: str | None = None
    arch: str | None = None
    split_k: int | None = None
    split_k_mode: str | None = None
    batch_invariant: bool = False
    sm_count: int | None = None
    compile: str = "auto"
    autotune: bool = False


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
    "compile": _one_of(*COMPILE_MODES),
    "autotune": _flag,
}
_FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@functools.cache
def process_defaults() -> Options:
    """The `HYBRID_<OPTION>` variables, read on first use."""
    return options_of_environment()


def options_of_environment() -> Options:
    values = {}
    for name, check in _CHECKS.items():
        variable = f"HYBRID_{name.upper()}"
        if text := os.environ.get(variable, "").strip().lower():
            values[name] = check(
                variable, int(text) if text.isdecimal() else _FLAG_WORDS.get(text, text)
            )
    return Options(**values)


# The options while torch makes a call that was left to it. Whatever GEMMs that call consists of
# are its own, and are not counted again.
FALLBACK_GUARD = Options(backend="none")

_KEY = "hybrid.options"  # in an autograd node's metadata, and in torch's thread-local state
_scoped: ContextVar[Options | None] = ContextVar(_KEY, default=None)
_opened_in_pass: ContextVar[int] = ContextVar("hybrid.backward_pass", default=-1)


def current_options() -> Options:
    return scoped_options() or process_defaults()


def scoped_options() -> Options | None:
    """The options of the block that the running code belongs to, if it belongs to one."""
    options = _scoped.get()
    if running_node() is not None and options is not FALLBACK_GUARD:
        options = _in_backward(options)
    # Forward-mode differentiation is off inside the `forward` of an autograd.Function.
    if options is not None and not is_forward_mode_enabled():
        _pin_to_enclosing_functions(options)
    return options


def changed(**changes: Any) -> Options:
    """The current options with checked changes. A change to None is no change."""
    checked = {name: _CHECKS[name](name, v) for name, v in changes.items() if v is not None}
    return current_options()._replace(**checked) if checked else current_options()


@contextmanager
def using(options: Options) -> Iterator[None]:
    scope = _scoped.set(options)
    backward_pass = _opened_in_pass.set(running_pass())
    outer = shared_with_autograd(_KEY)
    share_with_autograd(_KEY, options)
    try:
        yield
    finally:
        share_with_autograd(_KEY, outer)
        _opened_in_pass.reset(backward_pass)
        _scoped.reset(scope)


def with_fallback_guard(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Make a call that `gemm` has left to torch."""
    scope = _scoped.set(FALLBACK_GUARD)
    try:
        return function(*args, **kwargs)
    finally:
        _scoped.reset(scope)


def pin_options(*results: Tensor) -> None:
    """Make the results' autograd node keep the current options, whenever and wherever it runs."""
    options = scoped_options()
    if options is not None and options is not FALLBACK_GUARD:
        node: Any = next(filter(None, (result.grad_fn for result in results)), None)
        if node is not None:
            node.metadata[_KEY] = options


def _in_backward(threads: Options | None) -> Options | None:
    """A block opened in this pass comes first, then the forward call's, then `backward()`'s."""
    if _opened_in_pass.get() == running_pass():
        return threads
    pinned: Options | None = running_node().metadata.get(_KEY)
    return pinned or threads or shared_with_autograd(_KEY)


def _pin_to_enclosing_functions(options: Options) -> None:
    """Compiled graphs and checkpoints are such functions."""
    if options is FALLBACK_GUARD or torch.is_inference_mode_enabled():
        return
    for node in enclosing_functions():
        if _KEY in node.metadata:  # an earlier GEMM has pinned it, and those around it
            return
        node.metadata[_KEY] = options
