"""The mainloop that decodes in registers: compiled for each GPU, and launched into the emulator.

python -m tests.triton_kernels.test_decoded [CASE ...]
"""

import functools
import json
import re
import sys

import pytest
import torch

import hybrid
from hybrid.dispatch.backends.registry import REGISTRY
from tests import microscaled, weights
from tests.cute_kernels.binaries import local_memory_bytes, loops_of
from tests.support import HAS_GPU, on_gpu_but, output_of
from tests.triton_kernels import test_quantize_microscaled


def microscaled_plan(name, m, arch, n=4096, k=4096):
    dtype, scale_dtype, block = microscaled.FORMATS[name]
    stored = k // (1 + (dtype == microscaled.FP4))
    a, b = (torch.empty(lines, stored, dtype=dtype, device="meta") for lines in (m, n))
    of_a, of_b = (torch.empty(x, k // block, dtype=scale_dtype, device="meta") for x in (m, n))
    return hybrid.explain(a, b.T, scale_a=of_a, scale_b=of_b.T, arch=arch, backend="triton")


PLANS = {
    "int4 on sm_80": lambda: weights.plan("int4_g128", 1, "sm_80", backend="triton"),
    "int4 on sm_86, for many tokens": lambda: weights.plan("uint4_g32", 4096, "sm_86"),
    "mxfp4 weights on sm_90": lambda: weights.plan("mxfp4", 64, "sm_90", backend="triton"),
    "int8 on sm_100": lambda: weights.plan("int8", 300, "sm_100"),
    "mxfp8 on sm_80": lambda: microscaled_plan("mxfp8", 4096, "sm_80"),
    "nvfp4 on sm_90": lambda: microscaled_plan("nvfp4", 4096, "sm_90"),
    "mxfp4 on sm_120": lambda: microscaled_plan("mxfp4", 16, "sm_120"),
}


def main_kernel(plan):
    """Its files, by their suffixes."""
    files = REGISTRY["triton"].compile(plan.config, plan.arch).items()
    return {name.rpartition(".")[2]: data for name, data in files if "gemm" in name}


@pytest.mark.parametrize("name", on_gpu_but(list(PLANS), 0, 5))
def test_plans_use_the_tensor_cores_and_fit_an_sm(name):
    plan = PLANS[name]()
    files = main_kernel(plan)
    assert re.search(r"mma\.sync|wgmma|tcgen05\.mma", files["ptx"].decode())
    assert json.loads(files["json"])["shared"] <= plan.arch.smem_bytes
    assert local_memory_bytes(files["cubin"]) == 0


@pytest.mark.parametrize("name", on_gpu_but(list(PLANS)[:3], 0))
def test_a_decoded_weight_stays_in_registers_and_no_load_waits(name):
    loop = min((x for x in loops_of(main_kernel(PLANS[name]())["cubin"]) if "MMA" in x), key=len)
    assert not re.search(r"\b(STS|STSM|LDG)\b", loop)


def weight_case(case, arch=None):
    call, expected = weights.call_of(case, "cpu")
    with hybrid.options(arch=arch):
        return [(call(), expected.to(case.dtype))]


def every_code(name, dtype):
    weight, wide = weights.every_code(name, dtype)
    return [(weight.dequantize(), wide)]


def quantized(name):
    x = test_quantize_microscaled.hard_values(torch.bfloat16, "cpu", (2, 8, 80))
    return [(a.nan_to_num(), b.nan_to_num()) for a, b in test_quantize_microscaled.pairs(x, name)]


def microscaled_case(case):
    given, expected = microscaled.arguments(case, "cpu")
    return [(hybrid.scaled_mm(*given, out_dtype=torch.float32), expected)]


Micro, Weight = microscaled.Case, weights.Case
LAUNCHES = {
    "nvfp4": ("portable_gemm", microscaled_case, Micro("nvfp4", (20, 24, 160), True, True)),
    "mxfp8": ("portable_gemm", microscaled_case, Micro("mxfp8", (9, 24, 80), other="mxfp8_e5m2")),
    "mxfp4": ("portable_gemm", microscaled_case, Micro("mxfp4", (64, 24, 384))),
    "int4": ("portable_gemm", weight_case, Weight("int4_g128", (5, 72, 328), op="bias")),
    "sm_80": ("portable_gemm", weight_case, Weight("uint4_g32", (5, 80, 328), op="gated"), "sm_80"),
    "experts": ("grouped_gemm", weight_case, Weight("nvfp4", (9, 24, 80), op="grouped_gated")),
    "quantize_mxfp8": ("quantize_blocks", quantized, "mxfp8"),
    "quantize_nvfp4": ("quantize_blocks", quantized, "nvfp4"),
    "dequantize": ("dequantize_weight", every_code, "uint8_g64", torch.bfloat16),
    "dequantize_float16": ("dequantize_weight", every_code, "fp8", torch.float16),
}


@pytest.mark.skipif(HAS_GPU, reason="the other tests launch on the real driver")
def test_compiled_kernels_give_exact_results():
    names = "nvfp4", "int4", "dequantize", "quantize_nvfp4"  # running the module takes them all
    printed = output_of(["-m", "tests.triton_kernels.test_decoded"], *names)
    assert printed.startswith(f"{len(names)} of")


if __name__ == "__main__":
    from tests.triton_kernels import test_launch

    for name, (kernel, *call) in LAUNCHES.items():
        test_launch.CASES[name] = functools.partial(*call), {kernel}
    sys.exit(test_launch.main(sys.argv[1:] or LAUNCHES))
