"""Quantising a model's weights, one at a time."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..ops import checks
from ..quant.weights.packing import Unpacked, pack
from ..quant.weights.tensor import FORMATS, QuantizedWeight, quantize_weight

Quantizer = Callable[[Tensor], Tensor]  # from an (N, K) weight or a stack of them to its stand-in
INT4_GROUP = 128  # the other formats have groups of their own, or need none


class Shrinker:
    """It holds no parameter, so each old weight is freed as soon as it is replaced."""

    def __init__(self, model: Module, weights: str | Quantizer) -> None:
        if isinstance(weights, str) or not callable(weights):
            checks.check_name("weights", weights, FORMATS)
            size = INT4_GROUP if weights == "int4" else None
            weights = functools.partial(quantize_weight, format=weights, group_size=size)
        self._quantize: Quantizer = weights
        owned = (id(x) for module in model.modules() for x in module.parameters(recurse=False))
        self._shared = {address for address, count in Counter(owned).items() if count > 1}

    def shrink(self, module: Any, name: str, is_transposed: bool) -> str:
        """Replace a parameter, and say what became of it."""
        weight = getattr(module, name)
        if not isinstance(weight, QuantizedWeight):
            if id(weight) in self._shared:
                return "unquantised as it is tied"
            made = self._quantize(weight.detach().mT if is_transposed else weight.detach())
            if not isinstance(made, QuantizedWeight):
                raise TypeError(f"weights must return a QuantizedWeight, not {type(made).__name__}")
            weight = hold(module, name, made, is_transposed)
        return f"in {weight.format}"


def hold(module: Module, name: str, weight: Tensor, is_transposed: bool) -> Any:
    """Make it the module's frozen parameter, in the shape that the old one had."""
    held, shape = weight.mT if is_transposed else weight, tuple(getattr(module, name).shape)
    if tuple(held.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(held.shape)}")
    setattr(module, name, Parameter(held, requires_grad=False))
    return getattr(module, name)


def stacked(parts: Sequence[Unpacked], count: int) -> QuantizedWeight:
    """The rows of all the parts, in order, as `count` matrices. No value changes."""
    first = next((part for part in parts if part.zeros is not None), parts[0])
    shapes = {(x.scheme.format.bits, x.codes.shape, x.scales.shape) for x in parts}
    if len(shapes) > 1:
        raise ValueError("its experts differ in their shapes or their groups")
    if first.zeros is not None:  # a reader drops zero points that are all the middle code
        middle = torch.full_like(first.zeros, 2 ** (first.scheme.format.bits - 1))
        parts = [x._replace(zeros=middle) if x.zeros is None else x for x in parts]
    fields: Any = zip(*(part[2:] for part in parts), strict=True)
    joined: Any = (
        None if xs[0] is None else torch.unflatten(torch.cat(xs), 0, (count, -1)) for xs in fields
    )
    return QuantizedWeight(pack(Unpacked(first.scheme, first.dtype, *joined)))
