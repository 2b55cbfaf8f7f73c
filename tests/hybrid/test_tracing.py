"""What a function for `fused_matmul` may contain, and when it is traced again."""

import functools
import math

import pytest
import torch
from torch.nn import functional

import hybrid
from hybrid.ops.tracing.pointwise import NUMBERS, TRUTHS
from tests.epilogues import normal, operands
from tests.support import BACKENDS, DEVICE, runs_triton

pytestmark = runs_triton

ROUND = [0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 6.0, 1e-30, 1e-6, 1e-3, 30.0, 80.0]
FINITE = torch.cat([torch.linspace(-12, 12, 997), torch.tensor(ROUND), -torch.tensor(ROUND)])
SPECIAL = torch.tensor([math.inf, -math.inf, math.nan])
OTHERS = torch.tensor([-2.0, 0.0, 0.7, 1.0, 3.0])

# How to call those that do not simply take one value, or two.
CALLS = {
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "addcdiv": lambda x, y: torch.addcdiv(y, x, y + 4, value=2),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25),
    # No value lies on these bounds, where torch's releases differ about the gradient.
    "clamp": lambda x, y: x.clamp(y - 1.25, y + 1.25) + x.clamp(max=3.25),
    "clamp_min": lambda x, y: x.clamp_min(y + 0.125),
    "clamp_max": lambda x, y: x.clamp_max(y + 0.125),
    "where": lambda x, y: torch.where(x > y, x, y * 2) + x.where(y > 0, 1.0),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2),
    "full_like": lambda x, y: torch.full_like(x, 3) * y,
    "contiguous": lambda x, y: x.contiguous(),
    "gelu_tanh": lambda x, y: functional.gelu(x, approximate="tanh"),
    "log_sigmoid": lambda x, y: functional.logsigmoid(x),
    "pow": lambda x, y: x**y + x**3 + x**-2,
}
OF_TWO = "add", "sub", "rsub", "mul", "div", "maximum", "minimum"
OF_TWO += "lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_xor"
# At -Inf torch's own result differs between its devices.
TAILED = "gelu", "gelu_tanh", "silu", "mish", "hardswish"


def function_named(name):
    if name in CALLS:
        return CALLS[name]
    function = getattr(torch, name, None) or getattr(functional, name)
    return function if name in OF_TWO else lambda x, y: function(x)


def on_a_grid(function, values, backend):
    """The function's value and two gradients, for each pair from `values` and `OTHERS`."""
    grid = torch.broadcast_tensors(values.to(DEVICE), OTHERS.to(DEVICE)[:, None])
    dtype = torch.float32 if backend else torch.float64
    x, y = (each.to(dtype).contiguous().requires_grad_() for each in grid)
    if backend:
        a, b = (torch.zeros(shape, device=DEVICE).half() for shape in ((len(x), 8), (8, len(x.T))))
        fn = lambda acc, x, y: function(x - acc, y).float()  # noqa: E731
        result = hybrid.fused_matmul(a, b, fn, x, y, backend=backend)
    else:
        result = function(x, y).to(dtype)
    gradients = None, None
    if result.requires_grad:
        gradients = torch.autograd.grad(result.sum(), (x, y), allow_unused=True)
    return [result.detach(), *(torch.zeros_like(x) if g is None else g for g in gradients)]


@pytest.mark.parametrize("name", [*NUMBERS, *TRUTHS])
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_function_and_its_gradient(backend, name):
    """To 18 bits. What cancels in torch's float32 too is held to the size of its argument."""
    function = function_named(name)
    values = torch.cat([FINITE, SPECIAL[::2] if name in TAILED else SPECIAL])
    found, expected = (on_a_grid(function, values, each) for each in (backend, None))
    if name in ("gelu", "gelu_tanh"):
        expected[0][:, -2] = math.inf  # torch's CPU kernel may give NaN
    x = values.to(DEVICE)
    floors = 2**-21 * x.abs().clamp(max=12).nan_to_num(), 2**-18, 2**-18
    is_regular = x.isfinite() & expected[0].float().isfinite()  # elsewhere, gradients are arbitrary
    for index, (ours, torchs, floor) in enumerate(zip(found, expected, floors, strict=True)):
        ours, torchs = ours.double(), torchs.float().double()
        agrees = (ours - torchs).abs() <= 2**-18 * torchs.abs().nan_to_num(posinf=0) + floor
        agrees |= (ours == torchs) | (ours.isnan() & torchs.isnan())
        if index:
            agrees |= ~(is_regular & torchs.isfinite())
        assert agrees.all(), (x[~agrees.all(0)], ours[~agrees], torchs[~agrees])


def fuse(fn, *args, m=8):
    return hybrid.fused_matmul(*operands(m, 16, 8), fn, *args, backend="torch")


def test_methods_operators_and_steps_in_place():
    def fn(acc, bias):
        x = acc.clone()
        x += bias
        x.mul_(2).clamp_(min=-1)
        return (functional.relu(-x, inplace=True) + (~(x > 0) & (bias < 0)) + 2**x - abs(x)).float()

    a, b, bias = *operands(8, 16, 8), normal(16)
    torch.testing.assert_close(hybrid.fused_matmul(a, b, fn, bias), fn(a.float() @ b.float(), bias))


CAPTURED = normal(16)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda acc: acc.softmax(-1), "softmax"),
        (lambda acc: torch.cumsum(acc, 0), "cumsum"),
        (lambda acc: acc / acc.sum(-1, keepdim=True), "div after a reduction"),
        (lambda acc: acc + CAPTURED, "add of a tensor that is no argument"),
        (lambda acc: acc[:, :8], "indexing"),
        (lambda acc: acc if acc > 0 else -acc, "a branch on a value"),
        (lambda acc: acc * acc.shape[0], "shape"),
        (lambda acc: math.exp(acc), "a conversion to a Python number"),
        (lambda acc: acc.chunk(2, 0)[0], "chunk, other than"),
        (lambda acc: acc.chunk(2, -1)[0] * acc, "mul of the whole product and a half"),
        (lambda acc: acc.to(torch.int32), "a cast to torch.int32"),
        (lambda acc: acc.max(-1), "max along a dimension"),
        (lambda acc: acc.round(decimals=1), "round with these arguments"),
        (lambda acc: acc @ acc, "matmul"),
    ],
)
def test_what_cannot_be_fused_is_named_with_its_line(fn, cause):
    with pytest.raises(NotImplementedError, match=f"fused_matmul cannot fuse {cause}") as raised:
        fuse(fn)
    assert f'File "{__file__}", line {fn.__code__.co_firstlineno}\n' in str(raised.value)


@pytest.mark.parametrize("fn", [lambda acc, x: x, lambda acc, x: (), lambda acc, x: (acc, 1)])
def test_every_result_must_come_from_the_product(fn):
    with pytest.raises(NotImplementedError, match="each computed from the product"):
        fuse(fn, normal(16))


def test_no_new_size_or_number_traces_again():
    traces = []

    def fn(acc, factor):
        traces.append(1)
        return acc * factor

    for m, factor in (8, 1), (8, 2.5), (24, 0):
        fuse(fn, factor, m=m)
    assert len(traces) == 1


FACTOR = 1.0


class Scale(torch.nn.Module):
    factor = 1.0

    def forward(self, acc):
        return acc * self.factor


def test_a_value_that_the_function_reads_from_outside_is_never_stale(monkeypatch):
    def times(acc, factor):
        return acc * factor

    (a, b), module, listed, named = operands(8, 16, 8), Scale(), [1.0], {"factor": 1.0}
    for factor in 1.0, 2.0, -4.0:
        monkeypatch.setitem(globals(), "FACTOR", factor)
        module.factor = listed[0] = named["factor"] = factor
        for fn in (
            lambda acc: acc * factor,  # noqa: B023
            lambda acc, factor=factor: acc * factor,
            lambda acc: acc * FACTOR,
            lambda acc: acc * module.factor,
            lambda acc: acc * listed[0],
            lambda acc: acc * named["factor"],
            lambda acc: acc * named.get("factor"),
            lambda acc: module(acc),
            functools.partial(times, factor=factor),
            module,
        ):
            assert torch.equal(hybrid.fused_matmul(a, b, fn), a @ b * factor)


def test_torchs_own_modules_keep_their_settings():
    a, b = operands(8, 16, 8)
    for slope in 0.5, 0.25:
        activation = torch.nn.LeakyReLU(slope)
        assert torch.equal(hybrid.fused_matmul(a, b, activation), activation(a @ b))
