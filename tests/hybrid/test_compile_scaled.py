"""Scaled, int8 and grouped calls under opcheck, `torch.compile` and `torch.export`."""

import io

import pytest
import torch

import hybrid
from tests.hybrid.eight_bit import (
    BF16,
    F32,
    K,
    M,
    N,
    grouped_reference,
    lossless,
    made_by,
    offsets,
    operands,
    powers,
    restored,
)
from tests.hybrid.pytorch import (
    assert_all_exact,
    doubled,
    expect_ours,
    fresh_compiler,  # noqa: F401
    small,
    through,
    with_gradients,
)
from tests.support import HAS_GPU, assert_exact, runs_triton

pytestmark = runs_triton
ops = torch.ops.hybrid
# Element-wise kernels are slow for Inductor to build on a CPU.
COMPILER = "inductor" if HAS_GPU else "aot_eager"


def scaled_arguments(dtype, grad=False):
    scales = powers(8, 1).requires_grad_(grad), powers(1, 24)
    return *operands((8, 16), (16, 24), dtype), *scales, small(24, grad=grad), F32, False


def scaled_grouped_arguments(dtype):
    return *operands((48, 16), (3, 16, 8), dtype), powers(48), powers(3, 8), offsets()


OPERATORS = {
    "scaled_gemm": lambda dtype: scaled_arguments(dtype, grad=True),
    "scaled_gemm_into": lambda dtype: (small(8, 24, dtype=F32), True, *scaled_arguments(dtype)),
    "scaled_grouped_gemm": scaled_grouped_arguments,
    "grouped_gemm": lambda dtype: (*operands((8, 48), (48, 16), dtype, True), offsets()),
    "gemm": lambda dtype: (*operands((8, 16), (16, 24), dtype), None, 1.0, 1.0, torch.int32),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, BF16 if name == "grouped_gemm" else torch.int8) for name in OPERATORS],
    ids=str,
)
def test_opcheck(name, dtype):
    """With int8 for FP8, which opcheck's own test of the schema cannot compare."""
    results = torch.library.opcheck(getattr(ops, name).default, (*OPERATORS[name](dtype), "torch"))
    assert set(results.values()) == {"SUCCESS"}


def test_one_graph_of_experts_serves_every_size_and_every_offset():
    compiled = torch.compile(hybrid.grouped_mm, fullgraph=True, dynamic=True)
    for rows, ends in (M, [5, 5, 40]), (M + 8, [0, 50, 56]):
        inputs = *operands((rows, K), (3, K, N), BF16, grad=True), offsets(ends)
        with made_by("ours", 3), torch._dynamo.config.patch(error_on_recompile=True):
            results = with_gradients(compiled, *inputs)
        expected = with_gradients(
            lambda a, b, ends=ends: grouped_reference(a, b, ends), *doubled(inputs[:2])
        )
        assert_all_exact(results, expected)


def fp8_linear(x, weight):
    x8, x_scale = hybrid.quantize(x, "1x128")
    weight8, weight_scale = hybrid.quantize(weight, "128x128")
    return hybrid.scaled_mm(x8, weight8.T, x_scale, weight_scale.T)


def test_one_graph_quantises_and_trains_at_every_size():
    compiled = torch.compile(fp8_linear, fullgraph=True, dynamic=True, backend=COMPILER)
    for rows in M, M + 8:
        inputs = lossless(rows, K), lossless(N, K)
        with made_by("ours", 3), torch._dynamo.config.patch(error_on_recompile=True):
            results = with_gradients(compiled, *inputs)
        # A compiled division may miss the scale by a float32 place.
        for result, exact in zip(
            results, with_gradients(lambda x, w: x @ w.T, *doubled(inputs)), strict=True
        ):
            torch.testing.assert_close(result.double(), exact, rtol=2**-8, atol=1e-4)


def test_a_graph_break_after_quantize_fails_only_when_its_gradient_is_needed():
    x8, scale = torch.compile(hybrid.quantize, fullgraph=True, backend="aot_eager")(lossless(8, 16))
    result = hybrid.scaled_mm(x8, x8.T, scale, scale, backend="torch")
    with pytest.raises(RuntimeError, match="no graph break"):
        result.sum().backward()


def test_compiled_code_accumulates_in_place():
    def accumulate(a, b, scale_a, scale_b, out):
        return hybrid.scaled_mm(a, b, scale_a, scale_b, out=out, accumulate=True)

    (a, b), scale_a, scale_b, out = operands(), powers(M, 1), powers(1, N), small(M, N, dtype=F32)
    expected = restored(a, scale_a) @ restored(b, scale_b) + out
    with made_by("ours"):
        result = torch.compile(accumulate, fullgraph=True, dynamic=True)(
            a, b, scale_a, scale_b, out
        )
    assert result.data_ptr() == out.data_ptr()
    assert_exact(out, expected)


def test_int8_compiles_whole():
    a, b = operands(dtype=torch.int8)
    with made_by("ours"):
        result = torch.compile(hybrid.matmul, fullgraph=True)(a, b, out_dtype=torch.int32)
    assert result.dtype == torch.int32
    assert_exact(result, a.double() @ b.double())


def test_inductor_finds_the_strides_that_it_expects_of_torchs_grouped_product():
    (a, b), ends = operands((M, K), (3, K, 12), BF16), [16, 32, M]
    with through("enabled"), expect_ours(1):
        result = torch.compile(torch._grouped_mm, fullgraph=True)(a, b, offsets(ends))
    assert_exact(result, grouped_reference(a.double(), b.double(), ends))


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(lossless(3, N, K))

    def forward(self, x, offs):
        x8, x_scale = hybrid.quantize(x, "row")
        weights8, scales = hybrid.quantize(self.weights, "row")
        return hybrid.grouped_mm(x8, weights8.mT, offs, scale_a=x_scale, scale_b=scales.mT)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict):
    model, example, x = Experts(), lossless(40, K).detach(), lossless(M, K).detach()
    dynamic = [{0: torch.export.Dim("rows")}, None]
    program = torch.export.export(
        model, (example, offsets()), dynamic_shapes=dynamic, strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    with made_by("ours"):
        result = torch.export.load(io.BytesIO(file.getvalue())).module()(x, offsets())
    assert_exact(result, grouped_reference(x.double(), model.weights.double().mT))
