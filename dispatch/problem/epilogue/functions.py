"""The functions that a node can be: each one's meaning, its derivative, and how a kernel gets it.

A primitive is an instruction that every back end has. Any other function has a formula in terms of
these. The formulas rest on `exp2`, `log2` and `rcp`, which are good to 22 bits, and never on
`tanh.approx`, which is good to 11.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import SCALE_BLOCK
from .graph import Expr, Value, lift

LOG2_E = math.log2(math.e)
# erfc(z) = (c1 t + ... + c5 t^5) exp(-z^2), with t = 1 / (1 + p z), to within 1.5e-7 for z >= 0.
# Abramowitz and Stegun, formula 7.1.26.
ERFC_P = 0.3275911
ERFC_COEFFICIENTS = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
WHOLE = 2.0**23  # no float32 from here on has a fraction


class Function(NamedTuple):
    by_torch: Callable[..., Tensor]
    # From the result's gradient, the result and the arguments to each argument's gradient.
    pull_back: Callable[..., Sequence[Expr | None]] | None  # None: the function is flat
    formula: Callable[..., Expr] | None = None  # None: it is a primitive
    # Its derivative has no jump, pole or steep growth, so arguments in bfloat16 will do for that.
    is_tame: bool = False


def fma(x: Value, y: Value, z: Value) -> Expr:
    """x * y + z, rounded once."""
    return Expr("fma", x, y, z)


def where(condition: Value, x: Value, y: Value) -> Expr:
    return Expr("where", condition, x, y)


def equal(x: Value, y: Value) -> Expr:
    return Expr("eq", x, y)


def exp(x: Expr) -> Expr:
    return Expr("exp", x)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule. The constant term comes first."""
    total = lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def erfc_factors(x: Expr, scale: float, weight: float) -> tuple[Expr, Expr]:
    """Two values whose product is weight * erfc(z), for z = scale * |x|. The last is exp(-z^2)."""
    t = Expr("rcp", fma(abs(x), ERFC_P * scale, 1.0))
    series = polynomial(t, [weight * coefficient for coefficient in ERFC_COEFFICIENTS])
    return series * t, Expr("exp2", x * x * (-LOG2_E * scale**2))


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return where(x < 0, -magnitude, magnitude)


# Near the zero of each of these, the usual expression would cancel, so a series takes its place.


def _log_of(x: Expr, less_one: Expr) -> Expr:
    s = less_one / (less_one + 2)  # log(x) is 2 * atanh(s)
    series = s * polynomial(s * s, [2 / n for n in range(1, 11, 2)])
    return where(abs(less_one) < 0.3, series, Expr("log2", x) * math.log(2))


def _expm1(x: Expr) -> Expr:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return where(abs(x) < 0.5, series, exp(x) - 1)


def _tanh(x: Expr) -> Expr:
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    far = fma(Expr("rcp", 1 + Expr("exp2", x * (2 * LOG2_E))), -2, 1)
    return where(abs(x) < 0.4, series, far)


def _erf(x: Expr) -> Expr:
    terms = [(-1) ** n / math.factorial(n) / (2 * n + 1) * 2 / math.sqrt(math.pi) for n in range(7)]
    series, bell = erfc_factors(x, 1.0, 1.0)
    far = _with_sign_of(x, fma(-series, bell, 1))
    return where(abs(x) < 0.6, x * polynomial(x * x, terms), far)


def _round(x: Expr) -> Expr:
    return where(abs(x) < WHOLE, _with_sign_of(x, abs(x) + WHOLE - WHOLE), x)


def _pow(x: Expr, y: Expr) -> Expr:
    """As in C, a negative base needs a whole exponent, whose parity gives the sign."""
    magnitude = where(equal(abs(x), 1), 1, Expr("exp2", y * Expr("log", abs(x)) * LOG2_E))
    is_whole, is_even = (equal(Expr("round", z), z) for z in (y, y * 0.5))
    signed = where(is_even, magnitude, where(is_whole, -magnitude, math.nan))
    return where(equal(y, 0), 1, where(x < 0, signed, magnitude))


def _div_by_scale(x: Expr, scale: Expr) -> Expr:
    """Rounded as a division is, unless `x` is near underflow, in three steps for each value.

    A product with the correctly rounded reciprocal needs one correction by its remainder. The signs
    are placed so that a zero keeps its own.
    """
    rough, is_infinite = Expr("rcp", scale), equal(scale, math.inf)
    reciprocal = where(is_infinite, 0, fma(rough, fma(-scale, rough, 1), rough))
    estimate = x * reciprocal
    return fma(fma(estimate, where(is_infinite, 0, scale), -x), -reciprocal, estimate)


def _block_peak(x: Tensor) -> Tensor:
    """The largest magnitude in each value's block of columns."""
    blocks = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % SCALE_BLOCK))
    peaks = torch.unflatten(blocks, -1, (blocks.shape[-1] // SCALE_BLOCK, SCALE_BLOCK)).amax(-1)
    return peaks.repeat_interleave(SCALE_BLOCK, -1)[..., : x.shape[-1]]


def _pull_back_pow(grad: Expr, power: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    by_base = where(equal(y, 0), 0, grad * y * Expr("pow", x, y - 1))
    return by_base, where(equal(x, 0) * (y >= 0), 0, grad * power * Expr("log", x))


def _pull_back_maximum(grad: Expr, _result: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    shared = where(equal(x, y), grad * 0.5, grad)
    return where(x < y, 0, shared), where(y < x, 0, shared)


def _comparison(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return Function(lambda x, y: function(x, y).to(x.dtype), None)


def _cast(dtype: torch.dtype) -> Function:
    return Function(lambda x: x.to(dtype).to(x.dtype), lambda g, y, x: (g,), is_tame=True)


FUNCTIONS = {
    "add": Function(torch.add, lambda g, y, a, b: (g, g), is_tame=True),
    "mul": Function(torch.mul, lambda g, y, a, b: (g * b, g * a), is_tame=True),
    "fma": Function(
        lambda a, b, c: torch.addcmul(c, a, b), lambda g, y, a, b, c: (g * b, g * a, g), None, True
    ),
    "neg": Function(torch.neg, lambda g, y, x: (-g,), is_tame=True),
    "abs": Function(torch.abs, lambda g, y, x: (g * ((x > 0) - (x < 0)),)),
    "div": Function(torch.div, lambda g, y, a, b: (g / b, -g * (y / b))),
    "rcp": Function(torch.reciprocal, lambda g, y, x: (-g * (y * y),)),  # flushes subnormals
    "exp2": Function(torch.exp2, lambda g, y, x: (g * y * math.log(2),)),  # likewise
    "log2": Function(torch.log2, lambda g, y, x: (g / x * LOG2_E,)),
    "sqrt": Function(torch.sqrt, lambda g, y, x: (g * 0.5 / y,)),
    "maximum": Function(torch.maximum, _pull_back_maximum),
    "lt": _comparison(torch.lt),
    "le": _comparison(torch.le),
    "eq": _comparison(torch.eq),
    "where": Function(
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    ),
    "to_bfloat16": _cast(torch.bfloat16),
    "to_float16": _cast(torch.float16),
    "block_peak": Function(_block_peak, None),  # the one primitive that reads its neighbours
    "div_by_scale": Function(torch.div, None, _div_by_scale),
    "exp": Function(torch.exp, lambda g, y, x: (g * y,), lambda x: Expr("exp2", x * LOG2_E)),
    "expm1": Function(torch.expm1, lambda g, y, x: (g * exp(x),), _expm1),
    "log": Function(torch.log, lambda g, y, x: (g / x,), lambda x: _log_of(x, x - 1)),
    "log1p": Function(torch.log1p, lambda g, y, x: (g / (x + 1),), lambda x: _log_of(x + 1, x)),
    "pow": Function(torch.pow, _pull_back_pow, _pow),
    "round": Function(torch.round, None, _round),
    "detach": Function(torch.detach, None, lambda x: x, is_tame=True),
    "tanh": Function(torch.tanh, lambda g, y, x: (g * fma(-y, y, 1),), _tanh, is_tame=True),
    "erf": Function(
        torch.erf, lambda g, y, x: (g * exp(-(x * x)) * (2 / math.sqrt(math.pi)),), _erf, True
    ),
    "sigmoid": Function(
        torch.sigmoid,
        lambda g, y, x: (g * y * (1 - y),),
        lambda x: Expr("rcp", 1 + Expr("exp2", x * -LOG2_E)),
        is_tame=True,
    ),
}
