"""The fused functions as a table of cases, each with its reference, and their one checker."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.nn import functional

import hybrid
from hybrid.dispatch.problem.epilogue.presets import words_for
from hybrid.dispatch.runtime import gemm
from tests.fusions import ACTIVATIONS, BF16
from tests.hybrid.pytorch import doubled, expect_ours, small, through
from tests.support import DEVICE

F32 = torch.float32


class Case(NamedTuple):
    """Both functions return a tuple."""

    ours: Callable
    reference: Callable
    shapes: tuple

    def inputs(self, dtype, grad=True):
        """Their products are exact, and lie where the activations bend."""
        return [(small(*shape, dtype=dtype) / 2).requires_grad_(grad) for shape in self.shapes]

    def __str__(self):
        return str(self.shapes)


def linear(activation, *shapes):
    def ours(x, weight, bias=None, residual=None):
        return (hybrid.linear(x, weight, bias, activation=activation, residual=residual),)

    def reference(x, weight, bias=None, residual=0):
        return (ACTIVATIONS[activation](functional.linear(x, weight, bias)) + residual,)

    return Case(ours, reference, shapes)


def gated(activation, *shapes):
    def reference(*inputs):
        gate, up = functional.linear(*inputs).chunk(2, -1)
        return (ACTIVATIONS[activation](gate) * up,)

    return Case(lambda *x: (hybrid.gated_linear(*x, activation=activation),), reference, shapes)


def reduction(op, *shapes):
    def reference(a, b):
        return a @ b, (a * a if op == "sumsq" else a).sum(-1)

    return Case(lambda a, b: hybrid.matmul_reduce(a, b, op), reference, shapes)


CASES = {
    "relu": linear("relu", (8, 16), (24, 16), (24,)),
    "relu and residual": linear("relu", (8, 16), (24, 16), (8, 1), (24,)),
    "gelu and residual": linear("gelu", (2, 8, 16), (24, 16), (24,), (2, 8, 24)),
    "gelu_tanh of a vector": linear("gelu_tanh", (16,), (24, 16), (24,)),
    "silu": linear("silu", (8, 16), (24, 16)),
    "a bias with rows": linear("relu", (2, 8, 16), (24, 16), (8, 24)),
    "residual": linear(None, (2, 8, 16), (24, 16), (24,), (8, 24)),
    "swiglu": gated("silu", (2, 8, 16), (48, 16), (48,)),
    "reglu": gated("relu", (8, 16), (10, 16)),
    "sum": reduction("sum", (8, 16), (16, 24)),
    "sumsq": reduction("sumsq", (2, 8, 16), (16, 24)),
}


def trained(function, *inputs):
    """The results, and then the gradients for cotangents that depend only on their shapes."""
    results = function(*inputs)
    cotangents = [(torch.arange(x.numel(), device=DEVICE) % 3 - 1).view(x.shape) for x in results]
    cotangents = [cotangent.to(x.dtype) for cotangent, x in zip(cotangents, results, strict=True)]
    wanted = [x for x in inputs if x.requires_grad]
    return *results, *torch.autograd.grad(results, wanted, cotangents)


def assert_all_close(results, references, dtype):
    """Within four roundings of the largest element, or float32's error in a chain of products."""
    share = 2 * torch.finfo(BF16).eps if dtype == BF16 else 2**-18
    for result, reference in zip(results, references, strict=True):
        largest = reference.abs().max().item() if reference.numel() else 0
        torch.testing.assert_close(result.double(), reference, rtol=0, atol=share * largest)


def check(procedure, case, dtype, count=None, grad=True):
    """`procedure(function, *inputs)` gives the same on our kernels as in float64."""
    inputs = case.inputs(dtype, grad)
    with through("direct"), expect_ours(count):
        results = procedure(case.ours, *inputs)
    assert_all_close(results, procedure(case.reference, *doubled(inputs)), dtype)


def words_of(problem):
    return problem.row_sums or words_for(problem.graph)


@contextmanager
def kernels():
    """The fusion of each plan that runs inside, in words."""
    fusions = []
    gemm.observe(lambda request, _plan: lambda: fusions.append(words_of(request.problem)))
    try:
        yield fusions
    finally:
        gemm.OBSERVERS.pop()
        gemm.forget_plans()


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(*inputs)
    return saved
