"""`QuantizedWeight`: packed codes that torch takes for the matrix that they stand for.

Autograd and autocast see an ordinary tensor. Below them, a product that has the weight's transpose
as its `b` goes to a kernel. Any other operator that only reads, a backward product among them, gets
a dequantised copy, which lives no longer than its result needs it.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from ...dispatch.internals import (
    any_requires_grad,
    aten_operator,
    is_any_autocast_enabled,
    is_profiling,
    make_wrapper_subclass,
    map_only,
    with_aliasing_of,
    without_subclass_functions,
    written_arguments,
)
from ...dispatch.problem.call import Call
from ...dispatch.problem.formats import FLOAT_TYPES, dtype_name
from ...dispatch.problem.lowering import contiguous_strides
from ...dispatch.problem.weights import Scheme
from ...dispatch.runtime.executor import Tensors
from ...ops import calls, checks, routing
from ...ops.eager import is_eager
from ...ops.fused_matmul import call_of, prepare
from ...ops.plain.forms import LINEAR
from ...ops.plain.routing import route
from . import checkpoints, operators, saving
from .packing import Packed, dtypes_of, empty, pack, unpack
from .products import Product, product_of, suited
from .rounding import round_to_nearest

aten = torch.ops.aten
FORMATS = "int4", "int8", "fp8", "mxfp4", "nvfp4"
INNER = "codes", "scales", "row_scales"


class QuantizedWeight(Tensor):
    """A layer's (N, K) weight, or an (E, N, K) stack of them, in 4 or 8 bits.

    `quantize_weight` and `from_checkpoint` make one. Its dtype is that of the activations.
    """

    takes_hybrid_operators = True

    codes: Tensor
    scales: Tensor
    row_scales: Tensor  # only NVFP4 has them

    def __new__(cls, packed: Packed, transposed: bool = False) -> "QuantizedWeight":
        shape = list(packed.shape)
        strides = list(contiguous_strides(shape))
        if transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        device = packed.tensors[0].device
        return make_wrapper_subclass(cls, shape, strides, dtype=packed.dtype, device=device)  # type: ignore[no-any-return]

    def __init__(self, packed: Packed, transposed: bool = False) -> None:
        self.scheme, self.value_dtype, self.k, tensors = packed
        self.transposed = transposed
        for name, tensor in zip(INNER, tensors, strict=False):
            setattr(self, name, tensor)

    @staticmethod
    def from_checkpoint(
        tensors: Mapping[str, Tensor],
        quantization_config: Any,
        *,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedWeight":
        """From one layer's tensors, by their last names, and the model's `quantization_config`.

        It reads GPTQ, AWQ, compressed-tensors, gpt-oss's MXFP4 and ModelOpt's NVFP4. `dtype` is by
        default that of the checkpoint's scales, or bfloat16 where those have 8 bits.
        """
        return QuantizedWeight(pack(checkpoints.read(tensors, quantization_config, dtype)))

    @staticmethod
    def from_state_dict(tensors: Mapping[str, Tensor]) -> "QuantizedWeight":
        weight, transposed = saving.from_tensors(tensors)
        return QuantizedWeight(pack(weight), transposed)

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors, in a layout that no GPU or kernel has a say in."""
        return saving.to_tensors(unpack(self.packed), self.transposed)

    def dequantize(self) -> Tensor:
        """The plain tensor that it stands for."""
        dense: Tensor = aten.dequantize.self(self.detach())
        return dense

    @property
    def format(self) -> str:
        return self.scheme.word.removeprefix("u")

    @property
    def group_size(self) -> int | None:
        return self.scheme.group_size

    @property
    def symmetric(self) -> bool:
        return not self.scheme.has_zeros

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of its codes and scales."""
        return sum(x.nbytes for x in self.packed.tensors)

    @property
    def packed(self) -> Packed:
        tensors: tuple[Tensor, ...] = self.codes, self.scales
        if self.scheme.has_row_scales:
            tensors += (self.row_scales,)
        return Packed(self.scheme, self.value_dtype, self.k, tensors)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Torch's own setter would keep the old codes."""
        if not isinstance(other, QuantizedWeight):
            raise RuntimeError("a QuantizedWeight's data must be another. Replace the parameter")
        with without_subclass_functions():
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        QuantizedWeight.__init__(self, other.packed, other.transposed)

    def _stable_hash_for_caching(self) -> str:
        """For the cache of `torch.compile`."""
        layouts = [(x.shape, x.stride(), x.device) for x in self.packed.tensors]
        described = self.__tensor_flatten__(), self.shape, self.requires_grad, layouts
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def __setitem__(self, index: Any, value: Any) -> None:
        """Torch's own would write to a dequantised copy of the part, and lose the change."""
        part = self[index]
        if not isinstance(part, QuantizedWeight):
            raise _unchangeable("an assignment to a part")
        part.copy_(torch.as_tensor(value))

    def __repr__(self) -> str:  # type: ignore[override]
        words = tuple(self.shape), self.scheme, dtype_name(self.dtype), self.device
        return f"QuantizedWeight({', '.join(map(str, words))})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        tensors = self.state_dict()
        header = tensors.pop(saving.HEADER).tolist()  # so that it survives any `map_location`
        return restore_weight, (header, tensors, isinstance(self, Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = list(INNER[: 2 + self.scheme.has_row_scales])
        return names, (str(self.scheme), self.value_dtype, self.k, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], *_outer_layout: Any
    ) -> "QuantizedWeight":
        scheme, dtype, k, transposed = context
        tensors = tuple(inner[name] for name in INNER if name in inner)
        return QuantizedWeight(Packed(Scheme.parse(scheme), dtype, k, tensors), transposed)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with without_subclass_functions():
            return (_linear if func is functional.linear else func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _KEEP_CODES and isinstance(args[0], QuantizedWeight):
            if (result := _KEEP_CODES[func](*args, **kwargs)) is not None:
                return with_aliasing_of(func, args, kwargs, result)
        elif (product := product_of(func, args, kwargs)) is not None:
            call, (a, b, *rest), scalars, shaped = product
            if isinstance(b, QuantizedWeight) and b.transposed:
                tensors = map_only(QuantizedWeight, _dense, (a, None, *rest))
                return shaped(operators.multiply(call, tensors, scalars, b.packed))
        if func is aten.dequantize.self:
            return _dense(args[0])
        if any(isinstance(x, QuantizedWeight) for x in _written(func, args, kwargs)):
            raise _unchangeable(func)
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed  # inference mode leaves composite operators whole
        args, kwargs = map_only(QuantizedWeight, _dense, (args, kwargs))
        return func(*args, **kwargs)


def quantize_weight(
    weight: Tensor, format: str, *, group_size: int | None = None, symmetric: bool = True
) -> QuantizedWeight:
    """A layer's weight, or a stack of them, as "int4", "int8", "fp8", "mxfp4" or "nvfp4".

    `group_size` values along a row share a scale: 32, 64, 128, or with None the whole row. The two
    kinds of FP4 have their own. Unless `symmetric`, each group of integers also has a zero point.
    """
    checks.check_tensors({"weight": weight}, {})
    checks.check_name("format", format, FORMATS)
    if not (symmetric or format.startswith("int")):
        raise ValueError(f"only int4 and int8 can have zero points, and format is {format!r}")
    Scheme.of(format, group_size)  # whose error has the caller's word
    if weight.dtype not in FLOAT_TYPES:
        raise RuntimeError(f"weight must be bfloat16, float16 or float32, not {weight.dtype}")
    if weight.ndim not in (2, 3) or not weight.numel():
        raise RuntimeError(
            f"weight must have 2 or 3 dimensions and some elements, not shape {tuple(weight.shape)}"
        )
    scheme = Scheme.of(format if symmetric else f"u{format}", group_size)
    if weight.is_meta:
        return QuantizedWeight(empty(scheme, weight.dtype, weight.shape, weight.device))
    dense = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    return QuantizedWeight(pack(round_to_nearest(dense, scheme)))


def layer(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    gated: bool,
    backend: str | None,
) -> Tensor:
    """`linear` or `gated_linear`. Inference skips torch's dispatcher, as with any weight."""
    if _is_direct(x, weight, bias, residual):
        packed = weight.packed
        call, (_, _, *rest) = calls.layer(x, x, bias, residual, activation, gated, backend)
        call = call._replace(weight=packed.scheme)
        return operators.compute(call, (x, *packed.tensors, *rest))[0]
    with without_subclass_functions():
        if activation is None and residual is None and not gated:
            return route(LINEAR, x, weight, bias, 1.0, 1.0, None, None, backend)
        return routing.linear(x, weight, bias, residual, activation, gated, backend)


def is_inference(x: Tensor, weight: QuantizedWeight, *others: Tensor | None) -> bool:
    """Whether nothing is watching or recording `x @ weight.mT`, and its operands suit a kernel."""
    if not is_eager(x, weight.codes, *others) or is_any_autocast_enabled() or is_profiling():
        return False
    if torch.is_grad_enabled() and any_requires_grad(x, weight, *others):
        return False
    return not weight.transposed and x.dtype == weight.value_dtype and x.shape[-1:] == (weight.k,)


def by_groups(
    x: Tensor, weight: QuantizedWeight, offs: Tensor, fn: Callable[..., Tensor], *args: Any
) -> Tensor:
    """`fused_matmul` of `x` and `weight.mT` without torch's dispatcher, where `is_inference`."""
    packed = weight.packed
    trace, (_, _, *rest), scalars, settings = prepare(x, weight.codes, fn, args, None, None, offs)
    call = call_of(trace[0], settings)._replace(weight=packed.scheme)
    return operators.compute(call, (x, *packed.tensors, *rest), scalars)[0]


def with_codes(call: Call, tensors: Tensors) -> tuple[Call, Tensors]:
    """A call as the dispatcher gets it, if its `b` is a quantised weight."""
    a, b, *rest = tensors
    if not isinstance(b, QuantizedWeight):
        return call, tensors
    found = suited(Product(call, tensors)) if b.transposed else None
    if found is None:
        call.product_shape(a, b, call.unpack(tensors).offs)  # wrong shapes and dtypes raise
        call.dtype(a, b)
        raise RuntimeError(
            f"no kernel takes {b} in this call, which multiplies a dequantised copy. "
            "The kernels take a weight's transpose, without scales or row sums"
        )
    return found.call._replace(weight=b.scheme), (a, *b.packed.tensors, *rest)


def restore_weight(header: list[int], tensors: dict[str, Tensor], is_parameter: bool) -> Tensor:
    """Pickles hold this function's name."""
    text = torch.tensor(header, dtype=torch.uint8, device="cpu")
    weight = QuantizedWeight.from_state_dict({**tensors, saving.HEADER: text})
    return Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([restore_weight])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return layer(input, weight, bias, None, None, False, None)
    return functional.linear(input, weight, bias)


def _is_direct(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, residual: Tensor | None
) -> bool:
    """Whether no check of the long way could object either."""
    dtype = weight.value_dtype
    return (
        x is not None
        and is_inference(x, weight, bias, residual)
        and weight.codes.ndim == 2
        and (bias is None or (bias.dtype == dtype and bias.shape == weight.codes.shape[:1]))
        and (residual is None or residual.dtype == dtype)
    )


def _unchangeable(culprit: Any) -> RuntimeError:
    return RuntimeError(
        f"{culprit} would change a QuantizedWeight in place. Only copy_ from another of the same "
        "shape and format can. Change its dequantize(), and quantise that again"
    )


def _dense(weight: QuantizedWeight) -> Tensor:
    dense = operators.dequantize(weight.packed)
    return dense.mT if weight.transposed else dense


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    written = written_arguments(func, args, kwargs)
    return [x for one in written for x in (one if isinstance(one, list | tuple) else [one])]


# The operators whose result is a quantised weight too. Each returns None where it cannot be.


def _view(
    weight: QuantizedWeight, change: Callable[[Tensor], Tensor] = aten.alias, flips: bool = False
) -> QuantizedWeight:
    packed = weight.packed
    tensors = tuple(map(change, packed.tensors))
    with torch.inference_mode(weight.is_inference()):  # a view is of its base's kind
        return QuantizedWeight(packed._replace(tensors=tensors), weight.transposed != flips)


def _transpose(weight: QuantizedWeight, first: int = 0, second: int = 1) -> Tensor | None:
    dims = {first % weight.ndim - weight.ndim, second % weight.ndim - weight.ndim}
    return _view(weight, flips=len(dims) == 2) if dims <= {-2, -1} else None


def _permute(weight: QuantizedWeight, dims: Sequence[int]) -> Tensor | None:
    *stack, first, second = (dim % weight.ndim for dim in dims)
    return _view(weight, flips=first > second) if stack in ([], [0]) else None


def _reshape(weight: QuantizedWeight, shape: Sequence[int], **_how: Any) -> Tensor | None:
    return _view(weight) if tuple(shape) == weight.shape else None


def _select(weight: QuantizedWeight, dim: int, index: int) -> Tensor | None:
    is_of_experts = weight.ndim == 3 and dim % 3 == 0
    return _view(weight, lambda x: x.select(0, index)) if is_of_experts else None


def _slice(weight: QuantizedWeight, dim: int = 0, *bounds: Any) -> Tensor | None:
    is_of_experts = weight.ndim == 3 and dim % 3 == 0
    return _view(weight, lambda x: aten.slice(x, 0, *bounds)) if is_of_experts else None


def _to_copy(
    weight: QuantizedWeight, dtype: Any = None, device: Any = None, **how: Any
) -> Tensor | None:
    """Another float dtype rounds the scales that have the weight's own."""
    scheme, own, k, tensors = weight.packed
    if not _keeps_codes(weight, dtype, how):
        return None
    dtype, is_async = dtype or own, how.get("non_blocking", False)
    copies = (
        x.to(device or x.device, kind, is_async, copy=True)
        for x, kind in zip(tensors, dtypes_of(scheme, dtype), strict=False)
    )
    return QuantizedWeight(Packed(scheme, dtype, k, tuple(copies)), weight.transposed)


def _empty_like(
    weight: QuantizedWeight, dtype: Any = None, device: Any = None, **how: Any
) -> Tensor | None:
    if not _keeps_codes(weight, dtype, how):
        return None
    packed = empty(
        weight.scheme, dtype or weight.dtype, weight.packed.shape, device or weight.device
    )
    return QuantizedWeight(packed, weight.transposed)


def _keeps_codes(weight: QuantizedWeight, dtype: Any, how: dict[str, Any]) -> bool:
    reorders = weight.transposed and how.get("memory_format") == torch.contiguous_format
    return dtype in (None, *FLOAT_TYPES) and not reorders


def _copy(weight: QuantizedWeight, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not isinstance(source, QuantizedWeight):
        return None
    if any(getattr(weight, x) != getattr(source, x) for x in ("scheme", "shape", "transposed")):
        raise RuntimeError(f"{source} cannot be copied into {weight}")
    for own, other in zip(weight.packed.tensors, source.packed.tensors, strict=True):
        own.copy_(other, non_blocking)
    return weight


_KEEP_CODES: dict[Any, Callable[..., Tensor | None]] = {
    aten.detach.default: _view,
    aten.alias.default: _view,
    aten.clone.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.view.default: _reshape,
    aten.expand.default: _reshape,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten_operator("_to_copy"): _to_copy,
    aten.copy_.default: _copy,
}
