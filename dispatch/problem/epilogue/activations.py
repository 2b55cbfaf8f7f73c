"""The activations that `linear` and `gated_linear` take by name. A new one is a row of this table.

Each gives its value and its derivative together, since the two share most of their arithmetic.
"""

import functools
import math
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from .functions import FUNCTIONS, LOG2_E, Function, erfc_factors, fma, where
from .graph import Expr, Value


def _gelu(x: Expr) -> tuple[Expr, Expr]:
    series, bell = erfc_factors(x, math.sqrt(0.5), 0.5)
    cdf = where(x < 0, series * bell, fma(-series, bell, 1))
    return x * cdf, fma(x * bell, (2 * math.pi) ** -0.5, cdf)


def _gelu_tanh(x: Expr) -> tuple[Expr, Expr]:
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel in the negative tail.
    linear = math.sqrt(8 / math.pi)
    cubic, square = 0.044715 * linear, x * x
    exponent = x * fma(square, -LOG2_E * cubic, -LOG2_E * linear)
    return _times_sigmoid(x, exponent, fma(square, 3 * cubic, linear))


def _silu(x: Expr) -> tuple[Expr, Expr]:
    return _times_sigmoid(x, x * -LOG2_E, 1.0)


def _times_sigmoid(x: Expr, exponent: Expr, u_derivative: Value) -> tuple[Expr, Expr]:
    """x * sigmoid(u), where exp(-u) is 2^exponent."""
    sigmoid = Expr("rcp", 1 + Expr("exp2", exponent))
    value = x * sigmoid
    return value, fma(value, (1 - sigmoid) * u_derivative, sigmoid)


def _smooth(by_torch: Callable[..., Tensor], both: Callable[[Expr], tuple[Expr, Expr]]) -> Function:
    return Function(by_torch, lambda g, y, x: (g * both(x)[1],), lambda x: both(x)[0], is_tame=True)


ACTIVATIONS = {
    "relu": Function(
        functional.relu,
        lambda g, y, x: (where(x <= 0, 0, g),),
        lambda x: where(x < 0, 0, x),  # NaN stays NaN
    ),
    "gelu": _smooth(functional.gelu, _gelu),
    "gelu_tanh": _smooth(functools.partial(functional.gelu, approximate="tanh"), _gelu_tanh),
    "silu": _smooth(functional.silu, _silu),
}
EVERY_FUNCTION = FUNCTIONS | ACTIVATIONS
