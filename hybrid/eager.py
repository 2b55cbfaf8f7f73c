"""When a call may skip torch's dispatcher."""

from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_torch_function_variadic,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .internals import is_jit_tracing

PLAIN = frozenset({Tensor, Parameter})


def is_eager(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the tensors hold their own values, and no tracer, mode or transform is watching."""
    if is_dynamo_compiling():
        return False
    for tensor in first, *others:
        if tensor is not None and (type(tensor) not in PLAIN or tensor.is_neg()):
            return False
    return not (
        _has_torch_function_variadic(first)  # of a plain tensor, this asks whether a mode is on
        or _len_torch_dispatch_stack()
        or is_transforming()
        or is_jit_tracing()
    )


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0
