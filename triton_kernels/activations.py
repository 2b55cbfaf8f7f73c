"""The activations. Each gives its value and its slope; the compiler drops an unused slope."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)  # NaN stays NaN
    elif ACTIVATION == "gelu":
        cdf = tl.fma(tl.erf(0.7071067811865476 * x), 0.5, 0.5)
        value, slope = x * cdf, tl.fma(x * 0.3989422804014327, tl.exp(-0.5 * x * x), cdf)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel in the negative tail.
        linear, cubic, square = 1.5957691216057308, 0.07135481627260025, x * x
        u, u_slope = x * tl.fma(square, cubic, linear), tl.fma(square, 3 * cubic, linear)
        value, slope = _times_sigmoid(x, u, u_slope)
    else:
        tl.static_assert(ACTIVATION == "silu")
        value, slope = _times_sigmoid(x, x, 1.0)
    return value, slope


@triton.jit
def _times_sigmoid(x: tl.tensor, u: tl.tensor, u_slope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    sigmoid = 1 / (1 + tl.exp(-u))
    return x * sigmoid, tl.fma(x * sigmoid * (1 - sigmoid), u_slope, sigmoid)
