"""Giving a module a new `forward` by changing its class.

The module keeps its parameters, hooks and names. A `forward` on the instance would instead be
shared with its replicas under `DataParallel`, and would keep the module alive in a cycle.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

# Takes the module, its own class's `forward`, the settings, and then the call's arguments.
Forward = Callable[..., Any]


def replace_forward(module: Module, forward: Forward, *settings: Any) -> None:
    """`forward` and the settings must be hashable, and must pickle."""
    module.__class__ = _subclass(original_class(module), forward, settings)


def original_class(module: Module) -> type:
    kind = type(module)
    return kind.__bases__[0] if replacement_of(kind) else kind


def replacement_of(kind: Any) -> Forward | None:
    """None for a class that was not made here, such as FSDP's subclass of one that was."""
    made = getattr(kind, "hybrid_forward", None)
    return made[1] if made is not None and made[0] is kind else None


@functools.cache
def _subclass(base: Any, replacement: Forward, settings: tuple[Any, ...]) -> type:
    """It has its base's name and signature, which checkpoints and trainers read."""
    original = base.forward

    @functools.wraps(original)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, original, *settings, *args, **kwargs)

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _blank, (base, replacement, settings), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    kind: Any = type(base.__name__, (base,), {"forward": forward, "__reduce_ex__": reduce, **names})
    kind.hybrid_forward = kind, replacement
    return kind  # type: ignore[no-any-return]


def _blank(base: type, replacement: Forward, settings: tuple[Any, ...]) -> object:
    return object.__new__(_subclass(base, replacement, settings))
