"""Tracing a function once, and again only if a value that it reads from outside has changed."""

import dis
import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .tracer import Trace, trace

CACHED_TRACES = 1024
DEPTH = 5  # to which the functions and containers that a function reads are followed
BY_VALUE = int, float, str, torch.dtype, types.NoneType, types.ModuleType

_traces: dict[Hashable, Trace] = {}
_fixed: set[Callable[..., Any]] = set()
_lock = threading.Lock()


def fixed(closure: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Mark a closure that is made once, so that no call looks for changes in what it reads."""
    _fixed.add(closure)
    return closure


def traced(fn: Callable[..., Any], rank: int, kinds: tuple[Any, ...]) -> Trace:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    if (found := _traces.get((_fingerprint(fn, DEPTH), rank, kinds))) is None:
        found = trace(fn, rank, kinds)
        key = _fingerprint(fn, DEPTH), rank, kinds  # what it has changed itself is no news
        with _lock:
            if len(_traces) >= CACHED_TRACES:
                del _traces[next(iter(_traces))]
            _traces[key] = found
    return found


def _fingerprint(value: Any, depth: int) -> Hashable:
    """Equal for two lambdas from one line that read the same values. It keeps no object alive."""
    if isinstance(value, BY_VALUE):
        return value
    if depth and isinstance(value, types.FunctionType):
        return value if _is_fixed(value) else _of_function(value, depth)
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__, value.__qualname__, _fingerprint(value.__self__, depth)
    if isinstance(value, tuple):
        return tuple([_fingerprint(x, depth) for x in value])
    if depth and isinstance(value, list | dict):
        return _fingerprint(tuple(value.items() if isinstance(value, dict) else value), depth - 1)
    if isinstance(value, functools.partial):
        return _fingerprint((value.func, value.args, tuple(value.keywords.items())), depth)
    if depth and isinstance(value, types.MethodType):
        return _of_function(value.__func__, depth, value.__self__)
    if depth and isinstance(value, torch.nn.Module):
        return _fingerprint(value.forward, depth)
    try:
        return id(value), weakref.ref(type(value) if type(value).__hash__ is None else value)
    except TypeError:  # it takes no weak reference
        return id(value)


def _is_fixed(function: Any) -> bool:
    """Torch's functions, and those of ours that are made once, read nothing that changes."""
    if function in _fixed:
        return True
    package = str(function.__module__).partition(".")[0]
    return package == "torch" or (package == "hybrid" and "<" not in function.__qualname__)


def _of_function(function: Any, depth: int, *bound: Any) -> Hashable:
    code = function.__code__
    local = dict(zip(code.co_varnames, bound, strict=False)) if bound else {}
    closure = function.__closure__
    cells = dict(zip(code.co_freevars, closure, strict=True)) if closure else {}
    read = [function.__defaults__, function.__kwdefaults__ and (*function.__kwdefaults__.items(),)]
    for name, attributes in _reads(code, bool(bound)):
        if name in cells:
            value = cells[name].cell_contents
        else:
            value = local[name] if name in local else function.__globals__.get(name)
        for attribute in attributes:
            value = getattr(value, attribute, None)
        read.append(value)
    return code, _fingerprint(tuple(read), depth - 1)


@functools.lru_cache(CACHED_TRACES)
def _reads(code: types.CodeType, is_method: bool) -> list[tuple[str, list[str]]]:
    """Each name that the code reads from outside and never assigns, and the attributes after it."""
    own = set(code.co_varnames + code.co_cellvars) - set(code.co_varnames[:is_method])
    paths: list[tuple[str, list[str]]] = []
    attributes: list[str] = []
    for instruction in dis.get_instructions(code):
        op, argument = instruction.opname, instruction.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(argument)
            continue
        attributes = []
        if op in ("STORE_GLOBAL", "STORE_DEREF"):
            own.add(argument)
        elif op in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in op:
            paths.append((argument if isinstance(argument, str) else argument[-1], attributes))
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        paths += _reads(inner, False)
    return [path for path in paths if path[0] not in own]
