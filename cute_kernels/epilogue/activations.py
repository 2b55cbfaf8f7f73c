"""The activations. Each gives its value and its slope; the compiler drops an unused slope.

`tanh.approx` is good to only 11 bits, so they are built on `ex2` and `rcp`, which are good to 22.
"""

import math
from collections.abc import Callable

from cutlass import cute
from cutlass.cute import TensorSSA, full_like, where

from .rounding import elementwise, fma

LOG2_E = math.log2(math.e)
# erfc(z) = (c1 t + ... + c5 t^5) exp(-z^2), with t = 1 / (1 + p z), to within 1.5e-7 for z >= 0.
# Abramowitz and Stegun, formula 7.1.26.
ERFC_P = 0.3275911
ERFC_COEFFICIENTS = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429


def relu(x: TensorSSA) -> tuple[TensorSSA, TensorSSA]:
    zero, one = full_like(x, 0.0), full_like(x, 1.0)
    return where(x < 0.0, zero, x), where(x <= 0.0, zero, one)  # NaN stays NaN


def gelu(x: TensorSSA) -> tuple[TensorSSA, TensorSSA]:
    t = reciprocal(fma(cute.math.abs(x), ERFC_P / math.sqrt(2), 1.0))
    bell = exp2(x * x * (-LOG2_E / 2))
    series = full_like(x, ERFC_COEFFICIENTS[-1] / 2)
    for coefficient in reversed(ERFC_COEFFICIENTS[:-1]):
        series = fma(series, t, coefficient / 2)
    series *= t
    cdf = where(x < 0.0, series * bell, fma(-series, bell, 1.0))
    return x * cdf, fma(x * bell, (2 * math.pi) ** -0.5, cdf)


def gelu_tanh(x: TensorSSA) -> tuple[TensorSSA, TensorSSA]:
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel in the negative tail.
    linear = math.sqrt(8 / math.pi)
    cubic, square = 0.044715 * linear, x * x
    exponent = x * fma(square, -LOG2_E * cubic, -LOG2_E * linear)
    return _times_sigmoid(x, exponent, fma(square, 3 * cubic, linear))


def silu(x: TensorSSA) -> tuple[TensorSSA, TensorSSA]:
    return _times_sigmoid(x, x * -LOG2_E)


ACTIVATIONS: dict[str, Callable[[TensorSSA], tuple[TensorSSA, TensorSSA]]] = {
    function.__name__: function for function in (relu, gelu, gelu_tanh, silu)
}


def _times_sigmoid(
    x: TensorSSA, exponent: TensorSSA, u_slope: TensorSSA | None = None
) -> tuple[TensorSSA, TensorSSA]:
    """x * sigmoid(u), where exp(-u) is 2^exponent."""
    sigmoid = reciprocal(1.0 + exp2(exponent))
    value, rest = x * sigmoid, 1.0 - sigmoid
    return value, fma(value, rest if u_slope is None else rest * u_slope, sigmoid)


def exp2(x: TensorSSA) -> TensorSSA:
    return elementwise(cute.math.exp2, x, approx=True, ftz=True)


def reciprocal(x: TensorSSA) -> TensorSSA:
    return elementwise(cute.math.rcp, x, approx=True, ftz=True)
