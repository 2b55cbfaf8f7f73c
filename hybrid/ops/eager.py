"""When a call may skip torch's dispatcher."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from ..dispatch.internals import (
    count_dispatch_modes,
    has_names,
    in_dual_level,
    is_functorch_active,
    is_jit_tracing,
)

PLAIN = frozenset({Tensor, Parameter})


def is_eager(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the tensors hold their own values, and no tracer, mode or transform is watching."""
    if is_dynamo_compiling():
        return False
    for x in first, *others:  # `is_plain`, spelled out to save host time
        if x is not None and (type(x) not in PLAIN or x.is_neg() or has_names(x)):
            return False
    return not (
        has_torch_function_unary(first)  # of a plain tensor, this asks whether a mode is on
        or count_dispatch_modes()
        or is_functorch_active()
        or in_dual_level()
        or is_jit_tracing()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is no more than its memory and its layout."""
    return type(tensor) in PLAIN and not (tensor.is_neg() or has_names(tensor))


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return is_functorch_active() or in_dual_level()
