"""Which way a call of a public function goes: to a plan, through our operator, or to torch."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _has_torch_function_variadic,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from . import autocast, derivatives
from .dispatch.gemm import gemm
from .dispatch.lowering import result_shape
from .dispatch.options import check_backend, in_torchs_turn
from .dispatch.request import HALF_TYPES
from .forms import GENERAL, Form
from .ops import gemm_op
from .scope import options
from .subclasses import takes_our_operators
from .internals import is_jit_tracing, never_compiled

_PLAIN = frozenset({Tensor, Parameter})
_DTYPES = *HALF_TYPES, torch.float32
_DEVICE_TYPES = "cuda", "cpu", "meta"

never_compiled(gemm)


def route(
    form: Form,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: Any,
    beta: Any,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    backend: str | None,
) -> Tensor:
    """Skip torch's dispatcher, which costs as much as all the rest, unless it has work to do."""
    if (
        is_dynamo_compiling()
        or type(a) not in _PLAIN
        or type(b) not in _PLAIN
        or _has_torch_function_variadic(a)  # of a plain tensor, this asks whether a mode is on
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_jit_tracing()
        or a.is_neg()
        or b.is_neg()
        or (addend is not None and (type(addend) not in _PLAIN or addend.is_neg()))
        or (out is not None and not _can_write(out))
    ):
        return _through_operator(form, a, b, addend, alpha, beta, out, out_dtype, backend)
    if _is_any_autocast_enabled() and out is None and out_dtype is None:
        a, b, addend = autocast.cast(a, b, addend)
    records = (
        a.requires_grad or b.requires_grad or (addend is not None and addend.requires_grad)
    ) and is_grad_enabled()
    # Torch's own backward pass would not know of `backend`, and `enable` would take it over.
    if records and (out is not None or backend == "torch"):
        return _through_operator(form, a, b, addend, alpha, beta, out, out_dtype, backend)

    result = gemm(a, b, addend, alpha, beta, out, out_dtype, backend, False, form.admit)
    if result is None:
        return in_torchs_turn(form.by_torch, a, b, addend, alpha, beta, out, out_dtype)
    if records:
        settings = derivatives.Settings(_multiply, float(alpha), float(beta), out_dtype, backend)
        right = form.admit(a, b, addend)
        assert right is not None
        return derivatives.record(a, right, addend, lambda: result, settings)
    if out is not None:
        torch._C._increment_version((out,))
    return result


def _multiply(
    a: Tensor, b: Tensor, alpha: float, out_dtype: torch.dtype | None, backend: str | None
) -> Tensor:
    return route(GENERAL, a, b, None, alpha, 1.0, None, out_dtype, backend)


def _can_write(out: Tensor) -> bool:
    return type(out) in _PLAIN and not out.is_neg() and not _is_protected(out)


def _is_protected(out: Tensor) -> bool:
    """Whether torch refuses the tensor as an `out`."""
    if out.requires_grad and is_grad_enabled():
        return True
    return (
        not is_dynamo_compiling() and out.is_inference() and not torch.is_inference_mode_enabled()
    )


def _through_operator(
    form: Form,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: Any,
    beta: Any,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    backend: str | None,
) -> Tensor:
    if backend is not None:
        check_backend("backend", backend)
    inputs = [a, b] if addend is None else [a, b, addend]
    if all(_is_dense(x) for x in (inputs if out is None else [*inputs, out])):
        if out is None and out_dtype is None:
            a, b, addend = autocast.cast(a, b, addend)
        right = form.admit(a, b, addend)
        if (
            right is not None
            and _has_product(a, right, addend, out, out_dtype)
            and isinstance(alpha, int | float)
            and isinstance(beta, int | float)
            and not (out is not None and _refuses_out(out, inputs))
        ):
            result: Tensor = gemm_op(a, right, addend, alpha, beta, out_dtype, backend)
            return result if out is None else _store(result, out)
    if backend is None or is_dynamo_compiling():
        return form.by_torch(a, b, addend, alpha, beta, out, out_dtype)
    # Under `enable`, the GEMMs that a subclass makes of this call come back to us.
    with options(backend=backend):
        return form.by_torch(a, b, addend, alpha, beta, out, out_dtype)


def _is_dense(tensor: Tensor) -> bool:
    return (
        takes_our_operators(type(tensor))
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.device.type in _DEVICE_TYPES
    )


def _has_product(
    a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None
) -> bool:
    """Whether the arguments are right, and of a dtype that our kernels multiply."""
    dtype = a.dtype if out_dtype is None else out_dtype
    if a.dtype not in _DTYPES or b.dtype != a.dtype or dtype not in (a.dtype, torch.float32):
        return False
    if any(x is not None and x.device != a.device for x in (b, addend, out)):
        return False
    if out is not None and out.dtype != dtype:
        return False
    try:
        shape = result_shape(a.shape, b.shape)
    except RuntimeError:
        return False
    if addend is None:
        return True
    if addend.dtype not in (a.dtype, dtype) or addend.ndim > len(shape):
        return False
    sizes = zip(addend.shape, shape[len(shape) - addend.ndim :], strict=True)
    return all(size == full or size == 1 for size, full in sizes)


def _refuses_out(out: Tensor, inputs: list[Tensor]) -> bool:
    return _is_protected(out) or (is_grad_enabled() and any(x.requires_grad for x in inputs))


def _store(result: Tensor, out: Tensor) -> Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
