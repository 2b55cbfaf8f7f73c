"""`QuantizedWeight`: its products, its gradients, and its life as a tensor."""

import copy
import io
import math

import pytest
import safetensors.torch
import torch
from torch.nn import Parameter, functional

import hybrid
from hybrid import QuantizedWeight, quantize_weight
from tests import weights
from tests.quantised import name_of
from tests.support import (
    DEVICE,
    assert_accurate,
    assert_exact,
    expect_calls,
    integers,
    normal,
    on_gpu_but,
    runs_triton,
)
from tests.weights import BF16, CASES, FP16, SCHEMES, Case, exact_weight

pytestmark = runs_triton
FORMATS = [
    ("int4", {"group_size": 32}, 0.10),
    ("int4", {"group_size": 128, "symmetric": False}, 0.11),
    ("int8", {}, 0.01),
    ("int8", {"group_size": 64, "symmetric": False}, 0.007),
    ("fp8", {}, 0.03),
    ("mxfp4", {}, 0.125),
    ("nvfp4", {}, 0.10),
]


@pytest.fixture
def ours():
    """Without a GPU, only this makes a call the interpreted kernel's."""
    with hybrid.options(backend="triton"):
        yield


def layer_of(name="int4_g32", n=24, k=96):
    weight, wide = exact_weight(name, n, k)
    layer = torch.nn.Linear(k, n, dtype=BF16, device=DEVICE)
    layer.weight = Parameter(weight, requires_grad=False)
    layer.bias.data = integers((n,), BF16)
    return layer, wide


@pytest.mark.parametrize("case", on_gpu_but(CASES, 1, 3, 5, 8, 10, 12), ids=name_of)
def test_products_are_exact(case):
    weights.check(case, "triton")


@pytest.mark.parametrize("op", ["bias", "grouped"])
def test_without_a_kernel_a_copy_is_multiplied(op):
    weights.check(Case("nvfp4", (9, 24, 40), op=op), "torch")


@pytest.mark.parametrize("mode", on_gpu_but(["serial", "parallel"], 1))
def test_a_split_starts_at_its_own_scales(mode):
    weights.check(
        Case("uint4_g128", (3, 24, 648), op="bias"), "triton", split_k=3, split_k_mode=mode
    )


@pytest.mark.parametrize("dtype", on_gpu_but([BF16, FP16], 0))
@pytest.mark.parametrize("name", SCHEMES)
def test_every_code_is_decoded_exactly(name, dtype):
    weights.check_every_code(name, dtype, "triton")
    weight, wide = weights.every_code(name, dtype)
    for backend in "triton", "torch":
        with hybrid.options(backend=backend):
            assert_exact(weight.to(DEVICE).dequantize().cpu(), wide)


def test_a_stack_is_dequantised_and_multiplied_by_expert(ours):
    weight, wide = exact_weight("nvfp4", 3, 37, 150)
    x = integers((3, 4, 150), BF16)
    assert_exact(weight.dequantize(), wide)
    with expect_calls("triton", 3):
        assert_exact(torch.bmm(x, weight.mT), x.double() @ wide.mT)
        assert_exact(torch.bmm(x[1:], weight[1:].mT), x[1:].double() @ wide[1:].mT)
        assert_exact(
            functional.linear(x.transpose(0, 1), weight[2]), x.transpose(0, 1).double() @ wide[2].T
        )


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32])
@pytest.mark.parametrize(("name", "how", "error"), FORMATS)
def test_rounding_errs_as_the_format_must(name, how, error, dtype):
    dense = normal((2, 40, 200), dtype) * 0.02
    weight = quantize_weight(dense, name, **how)
    assert (weight.shape, weight.dtype, weight.format) == (dense.shape, dtype, name)
    assert (weight.dequantize().float() - dense).norm() < error * dense.float().norm()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("name", "how"), [row[:2] for row in FORMATS])
def test_zeros_stay_and_what_is_not_finite_stays_in_its_row(name, how, dtype):
    dense = torch.zeros(3, 64, dtype=dtype, device=DEVICE)
    dense[1, 5], dense[2, 9] = math.inf, math.nan
    restored = quantize_weight(dense, name, **how).dequantize()
    assert not restored[0].any()
    assert not restored[[1, 2], [5, 9]].isfinite().any()


@pytest.mark.parametrize("name", on_gpu_but(["int4", "nvfp4"], 1))
def test_the_product_is_as_accurate_as_the_dense_one(name, ours):
    x, dense = normal((8, 512), BF16), normal((48, 512), BF16)
    weight = quantize_weight(dense, name)
    # NVFP4's row scales meet the sums, so its values are those of a float32 weight.
    values = (weight.float() if name == "nvfp4" else weight).dequantize()
    assert_accurate(functional.linear(x, weight), x, values.T, x @ weight.dequantize().T)


def test_int4_takes_a_quarter_of_the_memory():
    dense = torch.empty(4096, 4096, dtype=BF16, device="meta")
    assert quantize_weight(dense, "int4", group_size=128).nbytes == dense.nbytes * 4.125 / 16


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_need_no_saved_copy(compiled, ours):
    (layer, wide), x = layer_of(), integers((2, 5, 96), BF16).requires_grad_()

    def model(x):
        return layer(x) + hybrid.linear(x, layer.weight, layer.bias, activation="relu")

    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, expect_calls("triton", 2):
        out = run(x)
    assert not [t for t in saved if type(t) is torch.Tensor and t.numel() >= wide.numel()]
    leaves = [t.detach().double().requires_grad_() for t in (x, layer.bias)]
    exact = functional.linear(leaves[0], wide, leaves[1])
    grad = integers(out.shape, BF16)
    expected = torch.autograd.grad(exact + exact.relu(), leaves, grad.double())
    found = torch.autograd.grad(out, (x, layer.bias), grad)
    torch.testing.assert_close(found, [t.to(BF16) for t in expected], rtol=2**-6, atol=2**-4)


def test_experts_have_a_gradient(ours):
    (weight, wide), x = exact_weight("mxfp4", 2, 16, 64), integers((9, 64), BF16).requires_grad_()
    offs, grad = torch.tensor([4, 9], dtype=torch.int32, device=DEVICE), integers((9, 16), BF16)
    hybrid.grouped_mm(x, weight.mT, offs).backward(grad)
    assert_exact(x.grad, torch.cat([grad[:4].double() @ wide[0], grad[4:].double() @ wide[1]]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_graph_multiplies_the_codes(backend, ours):
    (layer, wide), (experts, of_experts) = layer_of("nvfp4"), exact_weight("uint4_g32", 2, 16, 96)
    offs = torch.tensor([2, 6], dtype=torch.int32, device=DEVICE)

    def model(x):
        return layer(x), hybrid.fused_matmul(x, experts.mT, weights.gate, offs=offs)

    run = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    x = integers((6, 96), BF16)
    with torch.no_grad(), torch.profiler.profile() as profile:
        first, second = run(x)
    names = [event.name for event in profile.events()]
    assert "hybrid::weight_matmul" in names
    assert "hybrid::decode_weight" not in names
    assert_exact(first, x.double() @ wide.T + layer.bias)
    products = [x[:2].double() @ of_experts[0].T, x[2:].double() @ of_experts[1].T]
    assert_exact(second, weights.gate(torch.cat(products)))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 300])
def test_a_first_call_can_be_captured(m):
    (layer, wide), x = layer_of("uint4_g64", 264, 1088), integers((m, 1088), BF16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        out = layer(x)
    x.neg_()
    graph.replay()
    assert_exact(out, x.double() @ wide.T + layer.bias)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_own_products_reach_the_kernel(mode, ours):
    (layer, wide), x = layer_of(), integers((5, 96), BF16)
    exact = x.double() @ wide.T
    with mode(), expect_calls("triton", 4):
        assert_exact(x @ layer.weight.T, exact)
        assert_exact(torch.addmm(layer.bias, x, layer.weight.t()), exact + layer.bias)
        assert_exact(layer(x), exact + layer.bias)
        with torch.autocast(DEVICE, FP16):
            assert_exact(layer(x.float()), exact + layer.bias)


def test_other_operators_read_its_values_and_none_changes_them():
    weight, wide = exact_weight("int8", 8, 32)
    assert_exact(weight + 1, wide + 1)
    assert_exact(weight[2:5, 3], wide[2:5, 3])
    assert_exact(functional.embedding(torch.tensor([3], device=DEVICE), weight), wide[3:4])
    for change in weight.zero_, lambda: weight.copy_(wide), lambda: weight.mul_(2):
        with pytest.raises(RuntimeError, match="in place"):
            change()


@pytest.mark.parametrize("index", [0, slice(2, 4), (slice(None), 3), [1, 2], ...], ids=str)
def test_an_assignment_is_never_lost(index):
    weight, _ = exact_weight("int8", 8, 32)
    with pytest.raises(RuntimeError, match="in place"):
        weight[index] = 0


def test_an_expert_can_be_assigned():
    stack = hybrid.quantize_weight(torch.randn(2, 8, 32, device=DEVICE).to(BF16), "int8")
    expected = stack.dequantize()[[1, 1]]
    stack[0] = stack[1]
    assert torch.equal(stack.dequantize(), expected)


def test_a_module_moves_and_converts_it():
    layer, wide = layer_of("uint4_g32")
    clone = copy.deepcopy(layer).to("cpu", FP16)
    assert isinstance(clone.weight, QuantizedWeight)
    assert (clone.weight.dtype, layer.weight.dtype) == (FP16, BF16)
    assert_exact(clone.weight.dequantize(), wide.cpu())
    assert clone.to("meta").weight.codes.is_meta
    clone.to_empty(device=DEVICE).load_state_dict(layer.state_dict())
    assert_exact(clone.weight.dequantize(), wide)
    assert_exact(layer.weight.T.contiguous().view(-1), wide.T.flatten())


def test_assigning_its_data_replaces_the_codes():
    (layer, _), (other, wide) = layer_of(), exact_weight("nvfp4", 8, 32)
    layer.weight.data = other
    assert_exact(layer.weight.dequantize(), wide)
    with pytest.raises(RuntimeError, match="must be another"):
        layer.weight.data = wide


def test_a_transpose_is_saved_as_one():
    weight, wide = exact_weight("int4_g32", 2, 8, 40)
    restored = hybrid.unflatten_weights(hybrid.flatten_weights({"w": weight.mT}))["w"]
    assert restored.transposed
    assert_exact(restored.dequantize(), wide.mT)


@pytest.mark.parametrize("name", ["uint4_g32", "fp8", "nvfp4"])
def test_both_ways_of_saving_restore_it(name):
    (layer, wide), file = layer_of(name, 10, 77), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    flat = safetensors.torch.save(hybrid.flatten_weights(layer.state_dict()))
    states = (
        torch.load(file, weights_only=True),
        hybrid.unflatten_weights(safetensors.torch.load(flat)),
    )
    for state, assigns in zip(states, (False, True), strict=True):
        other = layer_of(name, 10, 77)[0]
        other.load_state_dict(state, assign=assigns)
        assert isinstance(other.weight, QuantizedWeight)
        assert_exact(other.weight.dequantize().to(DEVICE), wide)


def header(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization": header('{"version": 2}')}, "version 2"),
        ({"quantization": header("[")}, "not the header"),
        ({"zeros": None}, "zeros is missing"),
        ({"zeros": torch.full((8, 2), 16, dtype=torch.uint8)}, "codes of 4 bits"),
        ({"codes": torch.zeros(8, 64, dtype=torch.uint8)}, r"codes must have shape \(8, 32\)"),
        ({"scales": torch.zeros(8, 2)}, "scales must be bfloat16"),
    ],
)
def test_a_damaged_file_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        QuantizedWeight.from_state_dict(exact_weight("uint4_g32", 8, 64)[0].state_dict() | change)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quantize_weight(x, "int3"), ValueError, "format must be one of"),
        (lambda x: quantize_weight(x, "int4", group_size=48), ValueError, "group_size for int4"),
        (lambda x: quantize_weight(x, "nvfp4", group_size=32), ValueError, "None, 16"),
        (lambda x: quantize_weight(x, "fp8", symmetric=False), ValueError, "zero points"),
        (lambda x: quantize_weight(x[0], "int4"), RuntimeError, "2 or 3 dimensions"),
        (lambda x: quantize_weight(x.double(), "int4"), RuntimeError, "must be bfloat16"),
        (lambda x: hybrid.linear(x[:, 1:], quantize_weight(x, "int4")), RuntimeError, "63"),
        (lambda x: hybrid.linear(x.half(), quantize_weight(x, "int4")), RuntimeError, "type"),
        (lambda x: hybrid.gated_linear(x, quantize_weight(x, "int4")), RuntimeError, "even"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(normal((3, 64), BF16))
