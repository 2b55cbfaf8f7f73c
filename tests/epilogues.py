"""The checker of `fused_matmul`, and functions for it: some by name, and any number at random."""

import random

import torch
from torch.nn import functional

import hybrid
from hybrid.dispatch.planning.planner import stand_in
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem.call import Call
from hybrid.dispatch.problem.epilogue.graph import Graph
from hybrid.dispatch.runtime import executor
from hybrid.ops.fused_matmul import call_of, prepare
from tests.groups import expected
from tests.hybrid.fused import trained
from tests.quantised import E4M3, SCALINGS, factors_for
from tests.support import DEVICE, assert_exact, assert_guards_intact, embedded, integers, plan_of

FP16, FP32 = torch.float16, torch.float32


def block(acc, bias, gate, residual):
    y = functional.gelu(acc + bias) * gate + residual
    return y, y.square().sum(-1)


def swiglu(acc):
    gate, up = acc.chunk(2, -1)
    return functional.silu(gate) * up


def operands(m, n, k, dtype=FP16, batch=()):
    """Their product is exact, and lies where the activations bend. `b` is a transposed weight."""
    a, b = integers((*batch, m, k), dtype), integers((k, n), dtype, "t")
    return a.mul_(2.0 ** -(k.bit_length() // 2 + 1)).detach(), b.detach()


def normal(*shape, dtype=FP32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_close(results, references, coarsest=FP32):
    """Within four roundings of the largest element, and float32's error in a chain of functions."""
    for result, reference in zip(results, references, strict=True):
        if result.dtype == torch.bool:
            assert torch.equal(result, reference)
            continue
        eps = max(torch.finfo(dtype).eps for dtype in (result.dtype, coarsest))
        largest = reference.abs().max().item() if reference.numel() else 0
        allowed = (2 * eps + 2**-17) * largest
        torch.testing.assert_close(result.double(), reference.double(), rtol=0, atol=allowed)


def check(fn, a, b, *args, grad=True, fused_matmul=hybrid.fused_matmul, times=torch.matmul):
    """The results and gradients are those of `fn` in float64. Returns the results."""

    def leaves(wide):
        for x in a, b, *args:
            is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
            yield (x.double() if wide else x).detach().requires_grad_(grad) if is_float else x

    def run(function, inputs):
        results = as_tuple(function(*inputs))
        wanted = [x for x in inputs if isinstance(x, torch.Tensor)]
        differentiable = [x for x in results if x.requires_grad]
        gradients = trained(lambda *_: differentiable, *wanted) if grad else ()
        return results, gradients[len(differentiable) :]

    ours = run(lambda a, b, *args: fused_matmul(a, b, fn, *args), list(leaves(False)))
    torchs = run(lambda a, b, *args: fn(times(a, b), *args), list(leaves(True)))
    assert_close(ours[0], torchs[0])
    assert_close(ours[1], torchs[1], coarsest=a.dtype)
    return ours[0]


def check_scaled_gate(m, scaling):
    """The up half starts within a block of scales."""
    a, b, bias = integers((m, 272), E4M3), integers((272, 336), E4M3, "t"), normal(336)
    (scale_a, x), (scale_b, y) = map(factors_for, (a, b), SCALINGS[scaling])
    scales = {"scale_a": scale_a / 64, "scale_b": scale_b}
    result = hybrid.fused_matmul(a, b, lambda acc, bias: swiglu(acc + bias), bias, **scales)
    assert result.dtype == torch.bfloat16
    assert_close([result], [swiglu(x / 64 @ y + bias)])


def every_store(acc, column):
    x = acc + column
    return x, x.float(), x > 0, x.sum(-1), x.sum(-2), x.amax(-1), (-x).amax(-2)


def check_stores(backend, choice, sizes, gated=False, **options):
    """Each kind of output from one given kernel. Its stand-in adds in the same order."""
    (m, n, k), column = sizes, normal(sizes[0], 1)
    a, b = operands(m, n * (1 + gated), k, batch=(2,))
    fn = (lambda acc, column: every_store(swiglu(acc), column)) if gated else every_store
    (text, *_), tensors, *_ = prepare(a, b, fn, [column], None, None, None)
    with hybrid.options(backend=backend.language, **options):
        request = Request.of(*tensors, call=Call(Graph.parse(text)))
    plan = plan_of(request, backend, choice)
    results, *others = (
        executor.bind(each, request.outputs, a.device)(tensors, (), None)
        for each in (plan, stand_in(plan))
        if each is not None
    )
    assert_close(results, fn(a.double() @ b.double(), column.double()))
    assert all(all(map(torch.equal, results, other)) for other in others)
    return plan


def by_blocks(y, dtype=E4M3):
    """What `quantize` gives on a GPU, where a division by a number is a multiplication."""
    y = y.float()
    peaks = torch.stack([block.abs().amax(1) for block in y.split(128, 1)], 1)
    scale = (peaks * (1 / torch.finfo(dtype).max)).masked_fill(peaks == 0, 1)
    return (y / scale.repeat_interleave(128, 1)[:, : y.shape[1]]).to(dtype), scale


def assert_quantized(results, y, dtype=E4M3):
    """Every bit, but for which NaN a NaN is."""
    (values, scale), (codes, scales) = results, by_blocks(y, dtype)
    assert (values.dtype, scale.stride(0)) == (dtype, 1)
    assert_exact(scale, scales)
    assert_exact(values.float(), codes.float())
    assert torch.equal(*(x.float().nan_to_num(0).signbit() for x in (values, codes)))


def check_quantized(backend, choice, sizes, gated=False, offsets=None, **options):
    """From one given kernel and its stand-in. Some blocks are zeros, huge, infinite or NaN."""
    (m, n, k), groups = sizes, [len(offsets)] if offsets else []
    a, b = integers((m, k), FP16), integers((*groups, k, n * (1 + gated)), FP16, "t")
    rows, bias = normal(m, 1), integers((n,), FP32)
    rows[:5, 0], bias[-1] = torch.tensor([0, 1e30, 1e-20, torch.inf, torch.nan]), 200

    def unquantized(acc, rows, bias):
        return ((torch.mul(*acc.chunk(2, -1)) if gated else acc) + bias) * rows

    def fn(*arguments):
        return hybrid.quantize(unquantized(*arguments), "1x128")

    offs = offsets and torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    (text, *_), tensors, _, settings = prepare(a, b, fn, [rows, bias], None, None, offs)
    with hybrid.options(backend=backend.language, **options):
        request = Request.of(*tensors, call=call_of(text, settings))
    plan = plan_of(request, backend, choice)
    product = expected("m" if offsets else None, a.double(), b.double(), offsets).float()
    for each in plan, stand_in(plan):
        outputs = tuple(embedded(x.shape, x.dtype) for x in request.outputs)
        executor.bind(each, request.outputs, a.device)(tensors, (), outputs)
        assert_quantized((outputs[0], outputs[1].T), unquantized(product, rows, bias))
        assert_guards_intact(outputs[1])
    return plan


UNARY = (
    torch.tanh,
    torch.sigmoid,
    torch.erf,
    torch.neg,
    torch.abs,
    functional.gelu,
    functional.silu,
    functional.relu,
    functional.softplus,
    functional.elu,
    functional.hardswish,
    lambda x: x.clamp(-1.3, 1.7),
    lambda x: (x.square() + 1).rsqrt(),
    lambda x: (x.abs() + 1).log(),
    lambda x: (-x.square()).exp(),
    lambda x: 2 - x / 3,
)
BINARY = (
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    lambda x, y: x / (y.square() + 1),
    lambda x, y: torch.where(x > y, x * 0.5, y + x),
)
ENDINGS = (
    lambda x: x.float(),
    lambda x: x.bfloat16(),
    lambda x: x.sum(-1),
    lambda x: x.sum(-2),
    lambda x: x.amax(-1),
    lambda x: x.amax(-2),
)


def random_epilogue(seed, m, n):
    """A function of an (m, n) product, and its arguments. Every one of them is used."""
    rng = random.Random(seed)
    is_gated = rng.random() < 0.3
    kinds = [rng.choice(["number", "one", "row", "column", "matrix"]) for _ in range(3)]
    steps = [(rng.choice(UNARY), rng.choice(BINARY), rng.randrange(4)) for _ in kinds]
    endings = rng.sample(ENDINGS, rng.randrange(3))
    widths = n, *[n // (1 + is_gated)] * 2
    args = [_argument(rng, kind, m, width) for kind, width in zip(kinds, widths, strict=True)]

    def fn(acc, *args):
        x = acc + args[0]
        values = list(x.chunk(2, -1)) if is_gated else [x, acc]
        for (unary, binary, other), arg in zip(steps, (1.5, *args[1:]), strict=True):
            values.append(binary(unary(values[-1]) * arg, values[other % (len(values) - 1)]))
        x = values[-1] + values[0]
        return x, *(ending(x) for ending in endings)

    return fn, args


def near_ties(fn, a, b, *args):
    """How many values float32 cannot tell from a maximum, whose gradient may then go to either."""
    x, *endings = fn(a.double() @ b.double(), *args)
    dims = [dim for dim in (-1, -2) if any(torch.equal(y, x.amax(dim)) for y in endings)]
    gaps = [(1 - x / x.amax(dim, keepdim=True)).abs() for dim in dims]
    return sum(int(((gap > 0) & (gap < 2**-22)).sum()) for gap in gaps)


def _argument(rng, kind, m, n):
    shapes = {"one": (), "row": (n,), "column": (m, 1), "matrix": (m, n)}
    return rng.uniform(-2, 2) if kind == "number" else normal(*shapes[kind])
