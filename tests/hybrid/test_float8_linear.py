"""`hybrid.nn.Float8Linear`."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid.dispatch.problem.arch import ARCHS
from hybrid.layers.float8 import break_even
from hybrid.nn import Float8Linear
from tests.hybrid.eight_bit import lossless, made_by, restored
from tests.hybrid.layers import COMPILER, assert_all_near, leaf
from tests.hybrid.pytorch import (
    assert_all_exact,
    doubled,
    expect_ours,
    fresh_compiler,  # noqa: F401
    small,
    with_gradients,
)
from tests.support import DEVICE, runs_triton
from tests.triton_kernels.steps import launched, names_of

pytestmark = runs_triton
BF16 = torch.bfloat16


def layer_of(inputs=24, outputs=16, dtype=BF16, min_tokens=0):
    return Float8Linear(inputs, outputs, device=DEVICE, dtype=dtype, min_tokens=min_tokens)


def gradients(layer, x, call=None):
    call = layer if call is None else call
    return with_gradients(lambda x, *_: call(x), x, *layer.parameters())


def test_the_three_products_are_those_of_the_quantised_tensors():
    layer, x, grad = layer_of(141, 29), leaf(2, 69, 141), leaf(2, 69, 29).detach()
    with launched() as steps, expect_ours(3):
        y = layer(x)
        results = y, *torch.autograd.grad(y, (x, *layer.parameters()), grad)
    assert len(steps) == 4

    def rounded(tensor, scaling):
        return restored(*hybrid.quantize(tensor.detach().flatten(0, -2), scaling))

    weight = rounded(layer.weight, "128x128")
    expected = (
        (rounded(x, "1x128") @ weight.T + layer.bias).view(y.shape),
        (rounded(grad, "1x128") @ weight).view(x.shape),
        rounded(grad, "128x1").T @ rounded(x, "128x1"),
        grad.double().sum((0, 1)),
    )
    assert_all_near(results, expected, 2**-8)


def test_it_has_the_state_dict_of_torchs_layer_and_survives_a_copy():
    layer, x = layer_of().requires_grad_(False), leaf(5, 24)
    with made_by("torch", 2):
        assert torch.equal(layer(x), copy.deepcopy(layer)(x))
    torch.nn.Linear(24, 16).load_state_dict(layer.state_dict())


def test_x_is_saved_in_8_bits_and_only_for_a_weight_that_trains():
    def saved_bytes(layer):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x), lambda x: x):
            layer(leaf(128, 256))
        return sum(x.nbytes for x in saved if x is not layer.weight)

    assert 128 * 256 < saved_bytes(layer_of(256)) < 1.05 * 128 * 256
    assert saved_bytes(layer_of(256).requires_grad_(False)) == 0


def merged(layer):
    """As peft merges an adapter and unloads it."""
    layer.weight.data += 1
    layer.weight = layer.weight


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "loaded": lambda layer: layer.load_state_dict(layer_of().state_dict()),
    "new data": lambda layer: setattr(layer.weight, "data", 2 * layer.weight),
    "through data, then eval": lambda layer: (layer.weight.data.mul_(2), layer.eval()),
    "merged": merged,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weight_is_quantised_again_after_a_change(change):
    layer, x = layer_of().requires_grad_(False), leaf(5, 24)
    gradients(layer, x)
    CHANGES[change](layer)
    assert_all_exact(gradients(layer, x), gradients(copy.deepcopy(layer), x))


def test_a_frozen_weight_is_quantised_once():
    layer, x = layer_of().requires_grad_(False), leaf(5, 24)
    for expected in 2, 0:
        with launched() as steps:
            gradients(layer.train(), x)
        assert names_of(steps).count("quantize_squares") == expected


def test_small_calls_stay_in_16_bits():
    layer = layer_of(min_tokens=6)
    for tokens, expected in (5, 0), (6, 2):
        with launched() as steps, expect_ours(1):
            layer(leaf(tokens, 24))
        assert len(steps) == expected


def test_fp8_starts_later_for_smaller_layers_and_never_without_its_tensor_cores():
    hopper = ARCHS["sm_90"]
    assert 256 < break_even(4096, 14336, hopper) < break_even(2048, 2048, hopper) < 16384
    assert break_even(4096, 16, hopper) is None
    assert break_even(4096, 14336, replace(hopper, capability=80)) is None


def test_autocast_gives_16_bits_and_gradients_of_the_parameters_dtype():
    layer, x = layer_of(dtype=torch.float32), leaf(5, 24, dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        results = gradients(layer, x)
    assert [x.dtype for x in results] == [BF16, *[torch.float32] * 3]
    assert_all_near(results, gradients(layer, x), BF16)


def test_checkpointing_changes_no_bit():
    layer, x = layer_of(), leaf(5, 24)
    results = gradients(layer, x, lambda x: checkpoint(layer, x, use_reentrant=False))
    assert_all_exact(results, gradients(layer, x))


@pytest.mark.parametrize("min_tokens", [0, None])
def test_one_graph_trains_at_every_size(min_tokens):
    layer = layer_of(min_tokens=min_tokens)
    layer.weight.data, layer.bias.data = lossless(16, 24).detach(), small(16)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=COMPILER)
    for tokens in 19, 37:
        x = lossless(tokens, 24)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = gradients(layer, x, compiled)
        exact = with_gradients(torch.nn.functional.linear, *doubled([x, *layer.parameters()]))
        assert_all_near(results, exact, 2**-8)


def test_no_tokens():
    y, *grads = gradients(layer_of(), leaf(0, 24))
    assert y.shape == (0, 16)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layer_of(min_tokens=-1), "min_tokens must be"),
        (lambda: layer_of()(leaf(5, 25)), "must end in 24"),
        (lambda: layer_of()(leaf(5, 24, dtype=torch.float16)), "x must have the weight's dtype"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()
