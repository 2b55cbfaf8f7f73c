"""Torch's pointwise functions, by name, in terms of a graph's. Their derivatives follow from that.

Parameters have torch's names and defaults, so that keywords work and others are refused.
"""

import functools
import math
from collections.abc import Callable

from ...dispatch.problem.epilogue.activations import ACTIVATIONS
from ...dispatch.problem.epilogue.functions import equal, exp, where
from ...dispatch.problem.epilogue.graph import Expr, Value, lift

LARGEST_PRODUCT = 8  # a higher power goes by way of its logarithm
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _clamp(input: Expr, min: Value | None = None, max: Value | None = None) -> Expr:
    """NaN stays NaN, and at a bound the gradient reaches the input, as in torch 2.11."""
    if min is None and max is None:
        raise TypeError("min or max must be given")
    for bound, is_lower in (min, True), (max, False):
        if bound is not None:
            limit = lift(bound)
            input = where(input < limit if is_lower else input > limit, limit, input)
            input = (
                input if limit.constant is not None else where(equal(limit, limit), input, limit)
            )
    return input


def _hardtanh(input: Expr, min_val: Value = -1.0, max_val: Value = 1.0) -> Expr:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _pow(input: Expr, exponent: Expr) -> Expr:
    power = exponent.constant
    if power in (0.5, -0.5):
        return Expr("sqrt", input) if power > 0 else 1 / Expr("sqrt", input)
    if power is None or not 0 < abs(power) <= LARGEST_PRODUCT or not power.is_integer():
        return Expr("pow", input, exponent)
    product = functools.reduce(Expr.__mul__, [input] * int(abs(power)))
    return product if power > 0 else 1 / product


def _gelu(input: Expr, approximate: str = "none") -> Expr:
    if approximate not in ("none", "tanh"):
        raise TypeError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return Expr("gelu" if approximate == "none" else "gelu_tanh", input)


def _elu(input: Expr, alpha: Value = 1.0) -> Expr:
    # The unused branch must stay finite, or its zero gradient would become NaN.
    return where(input > 0, input, Expr("expm1", where(input > 0, 0, input)) * alpha)


def _softplus(input: Expr, beta: Value = 1.0, threshold: Value = 20.0) -> Expr:
    is_linear = input * beta > threshold
    return where(is_linear, input, Expr("log1p", exp(where(is_linear, 0, input * beta))) / beta)


def _floor(input: Expr) -> Expr:
    nearest = Expr("round", input)
    return nearest - (nearest > input)


def _div(input: Expr, other: Expr, rounding_mode: None = None) -> Expr:
    if rounding_mode is not None:
        raise TypeError("rounding_mode must be None")
    return input / other


def _not(input: Expr) -> Expr:
    return equal(input, 0)


def _unary(name: str) -> Callable[[Expr], Expr]:
    return lambda input: Expr(name, input)


_AS_THEY_ARE = "neg abs sqrt exp expm1 log log1p round tanh erf sigmoid detach"
NUMBERS: dict[str, Callable[..., Expr]] = {
    **{name: _unary(name) for name in (*_AS_THEY_ARE.split(), *ACTIVATIONS)},
    "add": lambda input, other, alpha=1: input + other * alpha,
    "sub": lambda input, other, alpha=1: input - other * alpha,
    "rsub": lambda input, other, alpha=1: other - input * alpha,
    "mul": lambda input, other: input * other,
    "div": _div,
    "pow": _pow,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / Expr("sqrt", input),
    "exp2": _unary("exp2"),
    "log2": lambda input: Expr("log", input) * math.log2(math.e),
    "log10": lambda input: Expr("log", input) * math.log10(math.e),
    "addcmul": lambda input, tensor1, tensor2, value=1: input + tensor1 * tensor2 * value,
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + tensor1 / tensor2 * value,
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "sign": lambda input: (input > 0) - (input < 0),
    "floor": _floor,
    "ceil": lambda input: -_floor(-input),
    "trunc": lambda input: where(input < 0, -_floor(-input), _floor(input)),
    "maximum": lambda input, other: Expr("maximum", input, other),
    "minimum": lambda input, other: -Expr("maximum", -input, -other),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "zeros_like": lambda input: lift(0),
    "ones_like": lambda input: lift(1),
    "full_like": lambda input, fill_value: fill_value,
    "clone": lambda input: input,
    "contiguous": lambda input: input,
    "gelu": _gelu,
    "leaky_relu": lambda input, negative_slope=0.01: where(
        input > 0, input, input * negative_slope
    ),
    "hardtanh": _hardtanh,
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "hardsigmoid": lambda input: _hardtanh(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _hardtanh(input + 3, 0, 6) / 6,
    "elu": _elu,
    "celu": lambda input, alpha=1.0: _elu(input / alpha) * alpha,
    "selu": lambda input: _elu(input, SELU_ALPHA) * SELU_SCALE,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-input),
    "mish": lambda input: input * Expr("tanh", _softplus(input)),
    "softsign": lambda input: input / (abs(input) + 1),
    "tanhshrink": lambda input: input - Expr("tanh", input),
}
TRUTHS: dict[str, Callable[..., Expr]] = {
    "lt": lambda input, other: input < other,
    "le": lambda input, other: input <= other,
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "eq": lambda input, other: equal(input, other),
    "ne": lambda input, other: _not(equal(input, other)),
    "isnan": lambda input: _not(equal(input, input)),
    "isinf": lambda input: equal(abs(input), math.inf),
    "isfinite": lambda input: abs(input) < math.inf,
    "logical_not": _not,
    "logical_and": lambda input, other: where(input, _not(_not(other)), 0),
    "logical_or": lambda input, other: where(input, 1, _not(_not(other))),
    "logical_xor": lambda input, other: _not(equal(_not(input), _not(other))),
}
ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "special_expit": "sigmoid",
    "special_erf": "erf",
}
