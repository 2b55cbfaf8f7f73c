"""Registering operators in the `hybrid` namespace."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from .internals import Library, any_requires_grad, never_compiled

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


def register_autograd(op: Any, record: Callable[..., Any]) -> None:
    """Where there is something to differentiate, the result is `record(compute, *arguments)`."""

    @never_compiled
    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        reverse, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        if not (reverse and any_requires_grad(*arguments)) and forward_ad._current_level < 0:
            return below_autograd()

        def compute() -> Any:
            # A Function turns both modes off, which would hide the call from an outer transform.
            with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
                return below_autograd()

        with enable_single_level_autograd_function():
            return record(compute, *arguments)

    LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


def register_autocast(op: Any, cast: Callable[..., tuple[Any, ...]]) -> None:
    """Under autocast, the operator's arguments go through `cast`."""

    @never_compiled
    def kernel(*arguments: Any) -> Any:
        arguments = cast(*arguments)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return op(*arguments)

    LIBRARY.impl(op, kernel, "AutocastCUDA")
    LIBRARY.impl(op, kernel, "AutocastCPU")
