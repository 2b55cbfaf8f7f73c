"""Which way a call of a public function goes: to a plan, through our operator, or to torch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from ...dispatch.internals import (
    count_dispatch_modes,
    has_names,
    in_dual_level,
    is_any_autocast_enabled,
    is_functorch_active,
    is_jit_tracing,
    is_profiling,
    never_compiled,
)
from ...dispatch.problem.formats import FLOAT_TYPES
from ...dispatch.problem.lowering import result_shape
from ...dispatch.problem.options import (
    changed,
    check_backend,
    scoped_options,
    using,
    with_fallback_guard,
)
from ...dispatch.runtime.gemm import gemm
from .. import autocast
from ..eager import PLAIN, is_plain
from ..profiling import profiled
from . import derivatives
from .forms import GENERAL, Form, broadcasts, store
from .operator import gemm_op
from .subclasses import takes_our_operators

_DEVICE_TYPES = "cuda", "cpu", "meta"

never_compiled(gemm)
_profiled_gemm = profiled("gemm", gemm)


class _Call(NamedTuple):
    """A call off the short path, which cannot afford to build one."""

    form: Form
    a: Tensor
    b: Tensor
    addend: Tensor | None
    alpha: Any
    beta: Any
    out: Tensor | None
    out_dtype: torch.dtype | None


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
    # This is `eager.is_eager`, spelled out because a call and a loop would show in host time.
    if (
        is_dynamo_compiling()
        or type(a) not in PLAIN
        or type(b) not in PLAIN
        or has_torch_function_unary(a)  # of a plain tensor, this asks whether a mode is on
        or count_dispatch_modes()
        or is_functorch_active()
        or in_dual_level()
        or is_jit_tracing()
        or a.is_neg()
        or b.is_neg()
        or has_names(a)
        or has_names(b)
        or (addend is not None and not is_plain(addend))
        or (out is not None and (not is_plain(out) or is_protected(out)))
    ):
        return _through_operator(_Call(form, a, b, addend, alpha, beta, out, out_dtype), backend)
    if is_any_autocast_enabled() and out is None and out_dtype is None:
        a, b, addend = autocast.cast(a, b, addend)
    records = (
        a.requires_grad or b.requires_grad or (addend is not None and addend.requires_grad)
    ) and is_grad_enabled()
    if records and out is not None:
        return form.by_torch(a, b, addend, alpha, beta, out, out_dtype)  # which refuses it

    run = _profiled_gemm if is_profiling() else gemm
    result = run(a, b, addend, alpha, beta, out, out_dtype, backend, False, form.admit)
    if result is None:
        arguments = a, b, addend, alpha, beta, out, out_dtype
        # Where torch was only the choice, the backward products have choices of their own.
        may_choose = records and (a.is_cuda or backend or scoped_options())
        if not (may_choose and _covered(_Call(form, *arguments))):
            return with_fallback_guard(form.by_torch, *arguments)
        with torch.no_grad():
            result = with_fallback_guard(form.by_torch, *arguments).detach()
    if records:
        settings = multiply, float(alpha), float(beta), out_dtype, backend
        right = form.admit(a, b, addend)
        assert right is not None
        return derivatives.record(a, right, addend, [result].pop, settings)
    if out is not None:
        increment_version(out)
    return result


def multiply(
    a: Tensor, b: Tensor, alpha: float, out_dtype: torch.dtype | None, backend: str | None
) -> Tensor:
    return route(GENERAL, a, b, None, alpha, 1.0, None, out_dtype, backend)


def is_protected(out: Tensor) -> bool:
    """Whether torch refuses the tensor as an `out`."""
    if out.requires_grad and is_grad_enabled():
        return True
    return (
        not is_dynamo_compiling() and out.is_inference() and not torch.is_inference_mode_enabled()
    )


def _through_operator(call: _Call, backend: str | None) -> Tensor:
    if backend is not None:
        check_backend("backend", backend)
    form, a, b, addend, alpha, beta, out, out_dtype = call
    if out is None and out_dtype is None and _are_dense(call):
        a, b, addend = autocast.cast(a, b, addend)
        call = _Call(form, a, b, addend, alpha, beta, out, out_dtype)
    if _covered(call):
        result: Tensor = gemm_op(
            a, form.admit(a, b, addend), addend, alpha, beta, out_dtype, backend
        )
        return result if out is None else store(result, out)
    if backend is None or is_dynamo_compiling():
        return form.by_torch(*call[1:])
    # Under `enable`, the GEMMs that a subclass makes of this call come back to us.
    with using(changed(backend=backend)):
        return form.by_torch(*call[1:])


def _covered(call: _Call) -> bool:
    """Whether the call is a case of our operator. Torch makes, or refuses, the others."""
    form, a, b, addend, alpha, beta, out, out_dtype = call
    if not (_are_dense(call) and isinstance(alpha, int | float) and isinstance(beta, int | float)):
        return False
    records = is_grad_enabled() and any(x is not None and x.requires_grad for x in (a, b, addend))
    if out is not None and (records or is_protected(out)):
        return False
    right = form.admit(a, b, addend)
    return right is not None and _has_product(a, right, addend, out, out_dtype)


def _are_dense(call: _Call) -> bool:
    optional = [x for x in (call.addend, call.out) if x is not None]
    return all(is_dense(x) for x in (call.a, call.b, *optional))


def is_dense(tensor: Tensor) -> bool:
    return (
        takes_our_operators(type(tensor))
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and (is_dynamo_compiling() or not has_names(tensor))
        and tensor.device.type in _DEVICE_TYPES
    )


def _has_product(
    a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor | None, out_dtype: torch.dtype | None
) -> bool:
    """Whether the arguments are right, and of a dtype that our kernels multiply."""
    dtype = a.dtype if out_dtype is None else out_dtype
    is_float = a.dtype in FLOAT_TYPES and dtype in (a.dtype, torch.float32)
    is_integer = (a.dtype, dtype) == (torch.int8, torch.int32) and addend is None
    if b.dtype != a.dtype or not (is_float or is_integer):
        return False
    if any(x is not None and x.device != a.device for x in (b, addend, out)):
        return False
    if out is not None and out.dtype != dtype:
        return False
    try:
        shape = result_shape(a.shape, b.shape)
    except RuntimeError:
        return False
    return addend is None or (addend.dtype in (a.dtype, dtype) and broadcasts(addend.shape, shape))
