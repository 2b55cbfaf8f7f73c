"""Registering operators in the `hybrid` namespace."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from .internals import Library, never_compiled

LIBRARY = Library("hybrid", "DEF")

_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCUDA) | DispatchKeySet(DispatchKey.AutocastCPU)


def define(schema: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """A new operator, with its kernel for every device and the one that gives only shapes."""
    # Any strides will do, so Inductor need not copy an operand to restore eager's.
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    op = getattr(torch.ops.hybrid, name).default
    LIBRARY.impl(op, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def register_autocast(op: Any, cast: Callable[..., tuple[Any, ...]]) -> None:
    """Under autocast, the operator's arguments go through `cast`."""

    @never_compiled
    def kernel(*arguments: Any) -> Any:
        arguments = cast(*arguments)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return op(*arguments)

    LIBRARY.impl(op, kernel, "AutocastCUDA")
    LIBRARY.impl(op, kernel, "AutocastCPU")
