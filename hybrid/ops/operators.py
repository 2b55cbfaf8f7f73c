"""The operators that tracers see. Their new results are contiguous.

`hybrid::fused_matmul` takes any call that gathers no rows. The others are names for particular
calls, and share all of its code. Only an autograd kernel turns to the form that saves something
for a backward pass, so one exported graph serves both training and inference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..dispatch.internals import any_requires_grad, below_autograd, disable_autocast, never_compiled
from ..dispatch.problem.call import Call
from ..dispatch.problem.epilogue.graph import Graph
from ..dispatch.problem.epilogue.presets import BARE, graph_of
from ..dispatch.runtime.executor import Scalars, Tensors
from ..dispatch.runtime.gemm import run
from . import autocast, autograd, backward, calls, quantizing, reference
from .eager import is_transforming
from .library import LIBRARY, define, register_autocast, register_autograd
from .plain.forms import without_kernels
from .plain.operator import compute_gemm, gemm_op, multiply

# From an operator's arguments to its call, its tensors, and then any scalars and `out`.
Prepare = Callable[..., tuple[Any, ...]]
# Each operator's, and what makes its return value of the call's results.
FORMS: dict[Any, tuple[Prepare, Callable[[Sequence[Tensor]], Any]]] = {}

never_compiled(run)


@never_compiled
def by_kernel(
    call: Call, tensors: Tensors, scalars: Scalars = (), out: Tensor | None = None
) -> Tensors | None:
    if call.gathered:  # only a gradient needs the index's inverse
        tensors = tensors[:-3] + tensors[-2:]
    results = run(call, tensors, scalars, out, calls.checked_request)
    if results is not None and call.row_sums and tensors[1].ndim > 2:
        return results[0], _without_repeats(results[1], tensors[0])
    if results is not None and out is not None:
        increment_version(out)
    return results


@never_compiled
def by_torch(
    call: Call, tensors: Tensors, scalars: Scalars = (), out: Tensor | None = None
) -> Tensors:
    """Outside autograd, for a call that `by_kernel` has declined."""
    if not call.is_composed:
        return (without_kernels(reference.scaled_or_grouped, call, tensors, out),)
    arguments = call, tensors, scalars, compute_gemm, compute
    if call.gathered:
        return tuple(reference.composed(*arguments))
    preset = call.graph.preset
    if preset and not (preset.is_fused or call.row_sums):  # it has been counted as torch's
        return (without_kernels(lambda: reference.composed(*arguments)[0]).contiguous(),)
    results = reference.composed(*arguments)
    # A graph may give one value twice, or the product as it is, and results must share no memory.
    return tuple(
        x.contiguous() if preset else x.clone(memory_format=torch.contiguous_format)
        for x in results
    )


@never_compiled
def compute(*prepared: Any) -> Tensors:
    return by_kernel(*prepared) or by_torch(*prepared)


def _without_repeats(sums: Tensor, a: Tensor) -> Tensor:
    """A kernel's row sums in the shape of `a`, where the batch of `b` has broadcast it."""
    if sums.ndim == a.ndim - 1 and sums.shape == a.shape[:-1]:
        return sums
    first = (0,) * (sums.ndim - a.ndim + 1) + tuple(map(slice, a.shape[:-1]))
    return sums[first].clone(memory_format=torch.contiguous_format)


def _fake(call: Call, tensors: Tensors, *_rest: Any) -> list[Tensor]:
    a, b, _, _, offs = call.unpack(tensors)
    a = a.new_empty(tensors[-2].shape[0], a.shape[1]) if call.gathered else a
    kinds = call.results(call.product_shape(a, b, offs), call.dtype(a, b))
    kinds += [(torch.float32, a.shape[:-1])] * bool(call.row_sums)
    return [a.new_empty(shape, dtype=dtype) for dtype, shape in kinds]


def _dispatch(call: Call, tensors: Tensors, scalars: Scalars = ()) -> Sequence[Tensor]:
    """A call, through the operator that has a name for it."""
    (a, b, scales, inputs, offs), preset = call.unpack(tensors), call.graph.preset
    if call.gathered:
        return gathered_matmul_op(tensors, scalars or None, call.graph.text, call.backend)  # type: ignore[no-any-return]
    if call.row_sums:
        return gemm_reduce_op(a, b, call.row_sums, call.out_dtype, call.backend)  # type: ignore[no-any-return]
    if preset and call.is_composed:
        terms = inputs[0] if preset.addend else None, inputs[-1] if preset.residual else None
        arguments = a, b, *terms, preset.activation, preset.gated, call.backend
        saves = preset.saves_derivative
        return fused_gemm_with_slopes_op(*arguments) if saves else [fused_gemm_op(*arguments)]
    if call.graph is BARE and not call.grouped and call.levels == 1:
        return [scaled_gemm_op(a, b, *scales, None, call.out_dtype, False, call.backend)]
    if call.graph is BARE and not scales:  # its operator has no `out_dtype`
        a, b = (x.to(call.out_dtype or x.dtype) for x in (a, b))
        return [grouped_gemm_op(a, b, offs, call.backend)]
    settings = call.graph.text, call.out_dtype, call.scale_levels, call.grouped, call.backend
    return fused_matmul_op(tensors, scalars or None, *settings)  # type: ignore[no-any-return]


def _differentiate(call: Call, tensors: Tensors, scalars: Scalars = ()) -> Sequence[Tensor]:
    if is_transforming() and call.graph.quantizes:
        raise NotImplementedError("an epilogue that quantises does not run under a transform")
    if is_transforming() and call.is_composed:
        return reference.composed(call, tensors, scalars, gemm_op, _dispatch)
    records = torch.is_grad_enabled() and any_requires_grad(*tensors)
    if records and call.graph.quantizes:
        return quantizing.differentiably(call, tensors, scalars, _dispatch)
    with below_autograd():
        results = _dispatch(backward.saving(call, tensors) if records else call, tensors, scalars)
    return (
        autograd.record(call, tensors, scalars, lambda: results, PRODUCTS) if records else results
    )


def _autocast(call: Call, tensors: Tensors, *scalars: Scalars) -> Sequence[Tensor]:
    call, tensors = autocast.cast_call(call, tensors)
    with disable_autocast():
        return _dispatch(call, tensors, *scalars)


def _define(schema: str, prepare: Prepare, autocasts: bool = True, composes: bool = True) -> Any:
    """With `composes`, `torch.func` meets only a plainer product and torch's own steps."""
    returns = schema.rpartition("-> ")[2]

    def shaped(results: Sequence[Tensor]) -> Any:
        if returns in ("Tensor", "()"):
            return results[0] if returns == "Tensor" else None
        return list(results) if returns == "Tensor[]" else tuple(results)

    def kernel(function: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        return never_compiled(lambda *arguments: shaped(function(*prepare(*arguments))))

    def record(redispatch: Callable[[], Tensor], *arguments: Any) -> Any:
        call, tensors = prepare(*arguments)
        return shaped(autograd.record(call, tensors, (), lambda: [redispatch()], PRODUCTS))

    op = define(schema, kernel(compute), kernel(_fake))
    FORMS[op] = prepare, shaped
    if composes:
        for key in "Autograd", "FuncTorchDynamicLayerFrontMode":
            LIBRARY.impl(op, kernel(_differentiate), key)
    elif returns == "Tensor":
        register_autograd(op, record)
    if autocasts:
        register_autocast(op, kernel(_autocast))
    return op


def _any_call(
    tensors: Sequence[Tensor], scalars: Sequence[float] | None, epilogue: str, *rest: Any
) -> Any:
    out_dtype, levels, grouped, backend = rest
    call = Call(Graph.parse(epilogue), out_dtype, backend, grouped=grouped).with_scales(levels)
    if call.unpack(tensors).offs is not None:
        tensors = *tensors[:-1], tensors[-1].contiguous()
    return call, tuple(tensors), tuple(scalars or ())


def _gathered(tensors: Sequence[Tensor], scalars: Sequence[float] | None, *rest: Any) -> Any:
    (*others, index, offs), (epilogue, backend) = tensors, rest
    call = Call(Graph.parse(epilogue), None, backend, grouped=True, gathered=True)
    return call, (*others, index.contiguous(), offs.contiguous()), tuple(scalars or ())


def _layer(a: Tensor, b: Tensor, addend: Tensor | None, residual: Tensor | None, *rest: Any) -> Any:
    """The result has the residual's dtype."""
    activation, gated, backend = rest
    dtype = None if residual is None else residual.dtype
    return calls.layer(a, b, addend, residual, activation, gated, backend, dtype)


def _layer_with_derivative(*arguments: Any) -> Any:
    call, tensors = _layer(*arguments)
    return call._replace(graph=graph_of(call.graph.preset._replace(saves_derivative=True))), tensors


def _scaled(*arguments: Any, out: Tensor | None = None, accumulate: bool = False) -> Any:
    a, b, scale_a, scale_b, bias, out_dtype, fast_accum, backend = arguments
    return calls.scaled(
        a, b, scale_a, scale_b, bias, out_dtype, out, accumulate, fast_accum, backend
    )


def _scaled_into(out: Tensor, accumulate: bool, *arguments: Any) -> Any:
    return *_scaled(*arguments, out=out, accumulate=accumulate), (), out


def _grouped(a: Tensor, b: Tensor, *rest: Any) -> Any:
    *scales, offs, backend = rest
    scale_a, scale_b = scales or (None, None)
    return calls.grouped(a, b, offs, scale_a, scale_b, backend=backend)


_LAYER = "Tensor a, Tensor b, Tensor? addend, Tensor? residual"
_OPERANDS = "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b"
_SCALED = f"{_OPERANDS}, Tensor? bias, ScalarType out_dtype, bool fast_accum, str? backend"
# `torch.export` cannot save an empty list of scalars, so None stands for that.
fused_matmul_op = _define(
    "fused_matmul(Tensor[] tensors, Scalar[]? scalars, str epilogue, ScalarType? out_dtype, "
    "int scale_levels, bool grouped, str? backend) -> Tensor[]",
    _any_call,
)
gathered_matmul_op = _define(
    "gathered_matmul(Tensor[] tensors, Scalar[]? scalars, str epilogue, str? backend) -> Tensor[]",
    _gathered,
)
fused_gemm_op = _define(
    f"fused_gemm({_LAYER}, str? activation, bool gated, str? backend) -> Tensor", _layer
)
fused_gemm_with_slopes_op = _define(
    f"fused_gemm_with_slopes({_LAYER}, str activation, bool gated, str? backend) "
    "-> (Tensor, Tensor)",
    _layer_with_derivative,
    autocasts=False,
    composes=False,
)
gemm_reduce_op = _define(
    "gemm_reduce(Tensor a, Tensor b, str op, ScalarType? out_dtype, str? backend) "
    "-> (Tensor, Tensor)",
    calls.with_row_sums,
)
scaled_gemm_op = _define(f"scaled_gemm({_SCALED}) -> Tensor", _scaled, False, False)
scaled_gemm_into_op = _define(
    f"scaled_gemm_into(Tensor(a!) out, bool accumulate, {_SCALED}) -> ()",
    _scaled_into,
    False,
    False,
)
grouped_gemm_op = _define(
    "grouped_gemm(Tensor a, Tensor b, Tensor? offs, str? backend) -> Tensor",
    _grouped,
    composes=False,
)
scaled_grouped_gemm_op = _define(
    f"scaled_grouped_gemm({_OPERANDS}, Tensor? offs, str? backend) -> Tensor",
    _grouped,
    False,
    False,
)
PRODUCTS = autograd.Products(multiply, grouped_gemm_op)
