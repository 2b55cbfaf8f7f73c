"""Compiled kernels, from the public functions through Triton's own launcher into the emulator.

The interpreter skips all that lies between a plan and `cuLaunchKernelEx`. Here an argument in the
wrong place gives a wrong result, since the sizes and strides of a case differ.

    python -m tests.triton_kernels.test_launch [CASE ...]
"""

import math
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from hybrid.dispatch.compiler import pool
from hybrid.dispatch.problem.plan import Choice
from hybrid.layers.routing import route, sum_rows
from hybrid.layers.softmax import Loss, cross_entropy_, rescale_
from hybrid.quant.layouts import quantize_both
from hybrid.quant.quantization import by_torch
from hybrid.triton_kernels.config import Tiling
from tests.epilogues import by_blocks
from tests.support import HAS_GPU, grouped_request, output_of, plan_of, plan_with, run_plan

SM_COUNT = 1  # so that small products get the plans of large ones
THREADS = 3  # two wait for a compiler while one emulates
CASES = {}


def launches(*kernels):
    """Registers a case, which returns pairs of a result and its exact value."""

    def register(case):
        CASES[case.__name__] = case, set(kernels)
        return case

    return register


def integers(*shape, dtype=torch.float16, padding=0):
    generator = torch.Generator().manual_seed(math.prod(shape))
    whole = torch.randint(-2, 3, (*shape[:-1], shape[-1] + padding), generator=generator)
    return whole.to(dtype)[..., : shape[-1]]


def product(a, b):
    return a.double() @ b.double()


@launches("portable_gemm")
def batched():
    a, b = integers(2, 3, 56, 72, padding=8), integers(3, 72, 40, padding=16)
    return [(hybrid.matmul(a, b), product(a, b))]


@launches("repack", "portable_gemm")
def padded_with_an_addend():
    a, b, c = integers(72, 251), integers(3, 251).T, integers(72, 3, padding=2)
    return [(hybrid.addmm(c, a, b, alpha=0.5, beta=-3), 0.5 * product(a, b) - 3 * c)]


@launches("portable_gemm", "reduce_slices")
def fused_and_split():
    x, weight, bias = integers(24, 392), integers(40, 392, padding=8), integers(40)
    residual = integers(24, 40, padding=16)
    with hybrid.options(split_k=3, split_k_mode="parallel"):
        out = hybrid.linear(x, weight, bias.requires_grad_(), activation="relu", residual=residual)
    sums = product(x, weight.T) + bias
    (gradient,) = torch.autograd.grad(out.sum(), bias)  # from the slopes that the kernel saved
    return [(out, sums.relu() + residual), (gradient, (sums > 0).sum(0))]


@launches("portable_gemm")
def row_sums_of_a_serial_split():
    a, b = integers(24, 392), integers(392, 40)
    with hybrid.options(split_k=3, split_k_mode="serial"):
        out, sums = hybrid.matmul_reduce(a, b, "sumsq")
    return [(out, product(a, b)), (sums, a.double().square().sum(1))]


@launches("portable_gemm", "pointwise", "reduce_lines")
def a_users_epilogue_and_its_gradients():
    def fn(acc, bias, mask, factor):
        y = torch.where(mask, (acc + bias).abs() * factor, acc.bfloat16())
        return y.float(), y > 0, y.sum(-1)

    a, b, mask = integers(40, 8), integers(8, 48), integers(40, 48) > 0
    bias, wide = (integers(48, dtype=x).requires_grad_() for x in (torch.float32, torch.float64))
    ours, exact = hybrid.fused_matmul(a, b, fn, bias, mask, 3), fn(product(a, b), wide, mask, 3)
    gradients = (torch.autograd.grad(y[2].sum(), x)[0] for y, x in ((ours, bias), (exact, wide)))
    return [*zip(ours, exact, strict=True), tuple(gradients)]


@launches("portable_gemm", "pointwise")
def fp8_results_of_a_second_kernel():
    a, b = integers(8, 72), integers(72, 40)
    values, scale = hybrid.fused_matmul(a, b, lambda acc: hybrid.quantize(acc, "1x128"))
    codes, scales = by_blocks(product(a, b))
    return [(values.view(torch.uint8), codes.view(torch.uint8)), (scale, scales)]


@launches("repack_bytes", "portable_gemm")
def scaled():
    a, b = (integers(*shape, dtype=torch.float8_e4m3fn) for shape in ((24, 96), (96, 48)))
    of_a, of_b = integers(24, 1, dtype=torch.float32), integers(1, 48, dtype=torch.float32)
    with hybrid.options(batch_invariant=True):  # which transposes b
        out = hybrid.scaled_mm(a, b, of_a, of_b, out_dtype=torch.float32)
    return [(out, product(a, b) * of_a * of_b)]


@launches("grouped_gemm")
def grouped():
    a, b = integers(56, 72), integers(3, 72, 40)
    expected = torch.cat([product(a[:19], b[0]), product(a[19:], b[2])])
    return [(hybrid.grouped_mm(a, b, torch.tensor([19, 19, 56], dtype=torch.int32)), expected)]


@launches("persistent_gemm")
def persistent():
    a, b, out = integers(2, 72, 136), integers(40, 136, padding=8).T, integers(2, 72, 40)
    choice = Choice(Tiling(64, 64, 64, 4, 3, tma=True, persistent=True))
    run_plan(plan_with(REGISTRY["triton"], choice, a, b, out, sm_count=3), a, b, out)
    return [(out, product(a, b))]


@launches("portable_gemm", "grouped_gemm")
def through_tensor_descriptors():
    a, b = integers(2, 1, 56, 72, padding=8), integers(3, 72, 40, padding=16)
    choice, out = Choice(Tiling(64, 64, 64, 4, 2, tma=True)), integers(2, 3, 56, 40)
    run_plan(plan_with(REGISTRY["triton"], choice, a, b, out), a, b, out)
    rows, stack, offs = a[0, 0], integers(2, 40, 72).mT, torch.tensor([19, 56], dtype=torch.int32)
    plan = plan_of(grouped_request(rows, stack, offs), REGISTRY["triton"], choice)
    expected = torch.cat([product(rows[:19], stack[0]), product(rows[19:], stack[1])])
    return [
        (out, product(a, b)),
        (run_plan(plan, rows, stack, integers(56, 40), offs=offs), expected),
    ]


@launches("thin_fma", "sum_slices")
def thin_and_split():
    a, b, c = (integers(*shape, dtype=torch.float32) for shape in ((7, 251), (8, 251), (7, 8)))
    return [(hybrid.addmm(c, a, b.T, alpha=0.5, beta=-3), 0.5 * product(a, b.T) - 3 * c)]


@launches("thin_mma")
def small_batches():
    a, b, c = integers(256, 16, 32), integers(256, 32, 24), integers(256, 16, 24)
    return [(hybrid.baddbmm(c, a, b, alpha=0.5, beta=-3), 0.5 * product(a, b) - 3 * c)]


@launches("split", "portable_gemm", "fallback_gemm")
def float32_in_parts():
    a, b = integers(72, 251, dtype=torch.float32), integers(104, 251, dtype=torch.float32).T
    a *= 2**9 + 1  # which takes two parts
    large = a * 2.0**60  # which leaves the tile to the fallback
    return [(hybrid.matmul(x, b), product(x, b)) for x in (a, large)]


@launches("portable_gemm", "mirror")
def symmetric():
    x = integers(264, 24)
    return [(hybrid.matmul(x, x.T), product(x, x.T))]


def with_torchs_bits(quantized, x, scaling, dtype=torch.float8_e4m3fn):
    values, scale = by_torch(x, scaling, dtype)
    return [(quantized[0].view(torch.uint8), values.view(torch.uint8)), (quantized[1], scale)]


@launches("find_peaks", "quantize_tiles")
def quantized_by_columns():
    x = torch.randn(136, 48, generator=torch.Generator().manual_seed(0))[:, :32]
    dtype = torch.float8_e5m2
    return with_torchs_bits(hybrid.quantize(x, "column", dtype), x, "column", dtype)


@launches("quantize_lines")
def quantized_in_both_layouts():
    x = torch.randn(24, 160, generator=torch.Generator().manual_seed(0)).bfloat16()[:, :144]
    plain, transposed = quantize_both(x, square=False)
    return with_torchs_bits(plain, x, "1x128") + with_torchs_bits(transposed, x.T, "1x128")


@launches("cross_entropy", "rescale")
def cross_entropy_of_equal_logits():
    """Four classes share each row's probability, and a fifth has none."""
    logits = torch.tensor([[3.0] * 4 + [-torch.inf] + [torch.nan] * 11] * 3).half()[:, :5]
    target, losses = torch.tensor([2, 7, 1]), torch.empty(3)
    weight, factors = torch.arange(5.0), torch.tensor([1.0, 2.0, 8.0])
    cross_entropy_(logits, target, weight, factors, losses, Loss(7, 0.0, None, 0.5, 0.0))
    grad = rescale_(logits.contiguous(), torch.tensor(3.0))
    expected = torch.tensor([[3, 3, -9, 3, 0], [0] * 5, [12, -36, 12, 12, 0]])
    in_log_4 = (losses / math.log(4)).round(decimals=5)
    return [(grad, expected), (in_log_4, torch.tensor([2, 0, 1]))]


@launches("sort_choices", "sum_rows")
def rows_of_tokens():
    rows, routing = integers(6, 1040), route(torch.tensor([[2, 0], [1, 2], [0, 1]]), 3)
    return [(sum_rows(rows, routing), rows[routing.places].sum(1))]


def passes(name, driver):
    (case, kernels), launched = CASES[name], driver.record()
    try:
        with hybrid.options(backend="triton", compile="wait"):
            for result, exact in case():
                torch.testing.assert_close(result.double(), exact.double(), rtol=0, atol=0)
        assert set(launched) == kernels, f"it launched {launched}"
    except Exception:
        print(f"{name} failed\n{traceback.format_exc()}", file=sys.stderr)
        return False
    return True


def main(names):
    """Side by side, as most of the time goes on compiling."""
    from tests.emulator.driver import EmulatedDriver
    from tests.emulator.instructions import quantizing  # noqa: F401

    with tempfile.TemporaryDirectory() as folder, pool.using_all_cores():
        driver = EmulatedDriver(Path(folder), SM_COUNT)
        with ThreadPoolExecutor(THREADS) as threads:
            verdicts = list(threads.map(lambda name: passes(name, driver), names))
    print(f"{sum(verdicts)} of {len(names)} passed")
    return 0 if all(verdicts) else 1


@pytest.mark.skipif(HAS_GPU, reason="the other tests launch on the real driver")
def test_each_kernel_gets_its_arguments():
    assert output_of(["-m", "tests.triton_kernels.test_launch"]).startswith(f"{len(CASES)} of")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or CASES))
