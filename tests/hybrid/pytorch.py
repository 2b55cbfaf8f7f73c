"""What the tests of torch's behaviour share: two ways to our kernels, and proof that they ran."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import hybrid
from hybrid.dispatch.runtime import gemm
from tests.support import DEVICE, HAS_GPU, assert_exact

# On a GPU the planner chooses. Without one, our kernels run only when asked for by name.
OUR_BACKEND = None if HAS_GPU else "triton"
WAYS = ["direct", "enabled"]
TORCH = SimpleNamespace(
    matmul=torch.matmul,
    mm=torch.mm,
    bmm=torch.bmm,
    addmm=torch.addmm,
    baddbmm=torch.baddbmm,
    linear=torch.nn.functional.linear,
)

both_ways = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """For each test of a module that imports it."""
    torch._dynamo.reset()
    # A cached graph would outlive a change to our derivatives.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@contextmanager
def through(way, backend=OUR_BACKEND):
    """The functions to call: ours, or torch's with the drop-in on."""
    switch = hybrid.override() if way == "enabled" else nullcontext()
    with switch, hybrid.options(backend=backend) if backend else nullcontext():
        yield TORCH if way == "enabled" else hybrid


@contextmanager
def expect_ours(count=None):
    """Our kernels run `count` GEMMs inside, or at least one, and torch is handed none."""
    before = hybrid.stats().calls
    yield
    made = {name: n - before[name] for name, n in hybrid.stats().calls.items()}
    ours = made["cute"] + made["triton"]
    assert ours > 0 if count is None else ours == count, made
    assert made["torch"] == 0, made


@contextmanager
def planned():
    """The list of the requests that are planned inside, where no plan is known beforehand."""
    requests, prepare = [], gemm.prepare

    def recording(request, *plan):
        requests.append(request)
        return prepare(request, *plan)

    gemm.forget_plans()
    try:
        with mock.patch.object(gemm, "prepare", recording):
            yield requests
    finally:
        gemm.forget_plans()


def small(*shape, dtype=torch.bfloat16, grad=False):
    """-1, 0 and 1, so that even chains of 16-bit products stay exact."""
    return torch.randint(-1, 2, shape, device=DEVICE).to(dtype).requires_grad_(grad)


def doubled(tensors):
    return [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]


def assert_all_exact(results, references):
    for result, reference in zip(results, references, strict=True):
        assert_exact(result, reference)


def with_gradients(function, *inputs):
    """The result, and then the gradients for a cotangent that depends only on its shape."""
    result = function(*inputs)
    cotangent = (torch.arange(result.numel(), device=DEVICE) % 3 - 1).view(result.shape)
    wanted = [x for x in inputs if x.requires_grad]
    return result, *torch.autograd.grad(result, wanted, cotangent.to(result.dtype))
