"""`fused_matmul` with `quantize` as its function's last step."""

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.problem.plan import Choice
from hybrid.triton_kernels.config import Tiling
from tests.dispatch.problems import meta
from tests.epilogues import assert_quantized, check_quantized, operands, swiglu
from tests.hybrid.layers import COMPILER
from tests.hybrid.pytorch import (
    assert_all_exact,
    expect_ours,
    fresh_compiler,  # noqa: F401
    through,
    with_gradients,
)
from tests.quantised import BF16, E4M3, E5M2
from tests.support import BACKENDS, DEVICE, integers, runs_triton
from tests.triton_kernels.tensor_cores import rounding_fma_once

pytestmark = runs_triton


@pytest.fixture(autouse=True)
def our_kernels():
    with through("direct"), rounding_fma_once():
        yield


def quantized(acc, dtype=E4M3):
    return hybrid.quantize(acc + 0.5, "1x128", dtype)


@pytest.mark.parametrize(
    ("choice", "keywords"),
    [
        (Choice(Tiling(32, 256, 32, 4, 2)), {}),
        (Choice(Tiling(32, 128, 32, 4, 2), False, "serial", 2), {}),
        (Choice(Tiling(32, 256, 32, 4, 2)), {"gated": True, "offsets": (7, 33)}),
    ],
    ids=str,
)
def test_one_triton_kernel(choice, keywords):
    check_quantized(REGISTRY["triton"], choice, (40, 300, 72), **keywords)


@pytest.mark.parametrize("backend", [*BACKENDS, "torch"])
@pytest.mark.parametrize(
    ("m", "n", "dtype"), [(1, 256, E4M3), (37, 40, E5M2), (130, 640, E4M3)], ids=str
)
def test_any_size_on_any_backend(backend, m, n, dtype):
    a, b = operands(m, n, 72)
    results = hybrid.fused_matmul(a, b, lambda acc: quantized(acc, dtype), backend=backend)
    assert_quantized(results, a.double() @ b.double() + 0.5, dtype)


@pytest.mark.parametrize(("m", "n"), [(0, 200), (3, 0)])
def test_no_results(m, n):
    values, scale = hybrid.fused_matmul(*operands(m, n, 8), quantized)
    assert (values.shape, scale.shape) == ((m, n), (m, -(-n // 128)))


def test_a_quantised_weight():
    a, weight = integers((9, 64), BF16), hybrid.quantize_weight(integers((136, 64), BF16), "mxfp4")
    with expect_ours(1):
        results = hybrid.fused_matmul(a, weight.T, quantized)
    assert_quantized(results, a.double() @ weight.dequantize().double().T + 0.5)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_pass_straight_through(is_compiled):
    def layers(first, x, up):
        values, scale = first(x, up)
        return hybrid.scaled_mm(values, down, scale, down_scale)

    def fused(x, up):
        return hybrid.fused_matmul(x, up, quantized)

    def apart(x, up):
        return quantized(hybrid.fused_matmul(x, up, lambda acc: acc.float()))

    # Every row's peak is 448, so that each device divides it exactly.
    x, up = integers((5, 16), BF16), integers((16, 128), BF16)
    x[:, :2], up[:2], up[:, 0] = 1, 0, 0
    up[0, 0], up[1, 0] = 448, -0.5
    x, up = (t.detach().requires_grad_() for t in (x, up))
    down, down_scale = integers((128, 32), E4M3, "t"), torch.ones(1, 1, device=DEVICE)
    run = torch.compile(layers, fullgraph=True, backend=COMPILER) if is_compiled else layers
    results = with_gradients(lambda *leaves: run(fused, *leaves), x, up)
    assert_all_exact(results, with_gradients(lambda *leaves: layers(apart, *leaves), x, up))
    assert all(x.any() for x in results)


def test_one_compiled_graph_serves_every_size():
    def layer(a, b):
        return hybrid.fused_matmul(a, b, quantized)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=COMPILER)
    for m in 5, 9:
        a, b = operands(m, 264, 24)
        with torch._dynamo.config.patch(error_on_recompile=m > 5):
            assert_quantized(compiled(a.clone(), b.clone()), a.double() @ b.double() + 0.5)


def gated(acc):
    return hybrid.quantize(swiglu(acc), "1x128")


@pytest.mark.parametrize(
    ("arch", "m", "n", "fn", "kernel", "is_one_kernel"),
    [
        ("sm_90", 4096, 14336, quantized, "sm90", True),
        ("sm_90", 4096, 28672, gated, "sm90", True),
        ("sm_89", 4096, 14336, quantized, "triton", True),
        ("sm_90", 8, 1024, quantized, "sm90", False),  # whole blocks would leave most SMs idle
        ("sm_90", 4096, 14400, quantized, "sm90", False),
        ("sm_100", 4096, 14336, quantized, "sm100", False),
    ],
)
@pytest.mark.parametrize("our_kernels", [None], ids=["unforced"])
def test_a_second_kernel_quantises_where_the_first_cannot_or_would_be_slower(
    arch, m, n, fn, kernel, is_one_kernel
):
    a, b = meta(m, 4096, dtype=BF16), meta(4096, n, dtype=BF16, layout="t")
    with hybrid.options(arch=arch):
        plan = hybrid.explain(a, b, fn=fn)
    assert (plan.kernel, "second kernel" not in str(plan)) == (kernel, is_one_kernel)


@pytest.mark.parametrize(
    ("fn", "batch", "message"),
    [
        (lambda acc: hybrid.quantize(acc, "row"), (), r'FP8 by "1x128"\n.*test_fused_quantize'),
        (lambda acc: hybrid.quantize(acc, "1x128", torch.int8), (), "to FP8"),
        (lambda acc: hybrid.quantize(acc.sum(-1), "1x128"), (), "of a matrix"),
        (lambda acc: quantized(acc)[0], (), "just the values and their scale"),
        (lambda acc: quantized(acc)[::-1], (), "just the values and their scale"),
        (lambda acc: (acc, *quantized(acc)), (), "just the values and their scale"),
        (lambda acc: quantized(acc)[1] * 2, (), "mul after a reduction or quantize"),
        (quantized, (2,), "2 dimensions, not of 3"),
    ],
)
def test_a_mistake_is_named(fn, batch, message):
    with pytest.raises(NotImplementedError, match=message):
        hybrid.fused_matmul(*operands(4, 8, 8, batch=batch), fn)
