"""Registering operators in the `hybrid` namespace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKeySet

from ..dispatch.internals import (
    Library,
    allow_single_level_functions,
    any_requires_grad,
    below_autograd,
    in_dual_level,
    is_forward_mode_enabled,
    keys_below_autograd,
    never_compiled,
    set_forward_mode,
)

LIBRARY = Library("hybrid", "DEF")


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
        def redispatch() -> Any:
            with below_autograd():
                return op.redispatch(keys_below_autograd(keys), *arguments)

        reverse, forward = torch.is_grad_enabled(), is_forward_mode_enabled()
        if not (reverse and any_requires_grad(*arguments)) and not in_dual_level():
            return redispatch()

        def compute() -> Any:
            # A Function turns both modes off, which would hide the call from an outer transform.
            with torch.set_grad_enabled(reverse), set_forward_mode(forward):
                return redispatch()

        with allow_single_level_functions():
            return record(compute, *arguments)

    LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


def register_autocast(op: Any, kernel: Callable[..., Any]) -> None:
    """`kernel` casts the arguments, and calls the operator again without autocast."""
    LIBRARY.impl(op, kernel, "AutocastCUDA")
    LIBRARY.impl(op, kernel, "AutocastCPU")
