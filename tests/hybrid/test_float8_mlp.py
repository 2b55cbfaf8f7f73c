"""The gated MLP whose products are all FP8, and when a converted model takes it."""

import pytest
import torch
from torch.nn import functional

import hybrid
from hybrid.layers.float8_mlp import float8_mlp
from tests.hybrid.eight_bit import restored
from tests.hybrid.layers import COMPILER, assert_all_near, leaf
from tests.hybrid.pytorch import assert_all_exact, expect_ours, fresh_compiler, with_gradients  # noqa: F401
from tests.hybrid.tiny_models import always_fp8, tiny
from tests.support import DEVICE, HAS_GPU, on_gpu_but, runs_triton
from tests.triton_kernels.steps import launched

pytestmark = runs_triton
BF16 = torch.bfloat16


def leaves_of(tokens=5, width=24, inner=128, dtype=BF16):
    shapes = (inner, width), (inner, width), (width, inner)
    return [leaf(tokens, width, dtype=dtype), *(leaf(*x, dtype=dtype, std=0.2) for x in shapes)]


def swiglu(*leaves):
    return float8_mlp(*leaves, "silu")


def rounded(tensor, scaling):
    return restored(*hybrid.quantize(tensor.detach().float(), scaling))


@pytest.mark.parametrize("keeps_weights", on_gpu_but([False, True], 1))
def test_six_products_are_those_of_the_quantised_tensors(keeps_weights):
    width, inner = (200, 384) if HAS_GPU else (8, 128)
    x, gate, up, down = leaves = leaves_of(2 * width - 1 + keeps_weights, width, inner)
    grad = torch.randn_like(x)
    with launched() as steps, expect_ours(6):
        y = swiglu(*leaves)
        results = y, *torch.autograd.grad(y, leaves, grad)
    assert len(steps) == (6 if keeps_weights else 8)

    first, second = rounded(torch.cat([gate, up]), "128x128"), rounded(down, "128x128")
    product = (rounded(x, "1x128") @ first.T).to(BF16).double().requires_grad_()
    hidden = functional.silu(product[:, : len(gate)]) * product[:, len(gate) :]
    of_hidden = (rounded(grad, "1x128") @ second).to(BF16).double()
    (of_product,) = torch.autograd.grad(hidden, product, of_hidden)
    expected = (
        rounded(hidden, "1x128") @ second.T,
        rounded(of_product, "1x128") @ first,
        *(rounded(of_product, "128x1").T @ rounded(x, "128x1")).chunk(2),
        rounded(grad, "128x1").T @ rounded(hidden, "128x1"),
    )
    # FP8's own error is 6%. Here, only a value near a tie may round the other way.
    assert_all_near(results, expected, 0.015)


def test_one_graph_trains_at_every_size_with_the_bits_of_eager_code():
    compiled = torch.compile(swiglu, fullgraph=True, dynamic=True, backend=COMPILER)
    for tokens in 19, 37:
        leaves = leaves_of(tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = with_gradients(compiled, *leaves)
        assert_all_exact(results, with_gradients(swiglu, *leaves))


def test_autocast_gives_16_bits_and_gradients_of_the_parameters_dtype():
    with torch.autocast(DEVICE, BF16):
        results = with_gradients(swiglu, *leaves_of(dtype=torch.float32))
    assert [x.dtype for x in results] == [BF16, *[torch.float32] * 4]


CHANGES = {
    "none": lambda mlp: None,
    "hook": lambda mlp: mlp.down_proj.register_forward_hook(lambda *_: None),
    "frozen": lambda mlp: mlp.up_proj.requires_grad_(False),
    "bias": lambda mlp: setattr(mlp.gate_proj, "bias", torch.nn.Parameter(leaf(128, std=0))),
    "few tokens": lambda mlp: setattr(mlp.down_proj, "min_tokens", 11),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_converted_mlp_takes_it_unless_a_layer_has_more_to_do(change):
    model, x = tiny("qwen3", BF16, intermediate_size=128), leaf(2, 5, 16)
    mlp = model.model.layers[0].mlp
    expected = mlp(x)
    hybrid.convert(model, fp8=True)
    CHANGES[change](always_fp8(mlp))
    y = mlp(x)
    assert ("Float8Mlp" in str(y.grad_fn.next_functions)) == (change == "none")
    assert_all_near([y], [expected], 0.1)
