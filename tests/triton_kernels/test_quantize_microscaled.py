"""The kernel that makes MXFP8, MXFP4 and NVFP4 gives the bits of the torch code."""

import pytest
import torch

import hybrid
from hybrid.dispatch.problem.formats import FORMATS
from hybrid.quant.microscaled import by_torch
from tests import microscaled
from tests.cute_kernels.binaries import local_memory_bytes
from tests.support import DEVICE, embedded, runs_triton
from tests.triton_kernels.steps import assert_same_bits, compiled, launched, names_of

pytestmark = runs_triton


def hard_values(dtype, device=DEVICE, shape=(3, 18, 278)):
    """Rows of many sizes, ties, zeros, and in the last matrix values that are not finite."""
    x = embedded(shape, dtype, pad=3, device=device)
    x.copy_(torch.randn(shape) * (3 * torch.randn(*shape[:-1], 1)).exp().clamp(max=1e3))
    x[0, 0], x[0, 1, :25] = 0, torch.arange(25) / -4
    x[0, 1, 25:32], x[0, 2] = 0, x[0, 2] * torch.finfo(dtype).tiny
    x[-1, 3, 5], x[-1, 4, 40] = torch.inf, torch.nan
    return x


def pairs(x, name):
    """Each of the kernel's results, beside torch's."""
    values, scale = hybrid.quantize(x, name[:5], FORMATS[name].dtype)
    ours = values, *(scale if name == "nvfp4" else [scale])
    theirs = (x for x in by_torch(x, FORMATS[name]) if x is not None)
    widen = [microscaled.decoded, torch.Tensor.float, torch.Tensor.float]
    return [(f(mine), f(other)) for f, mine, other in zip(widen, ours, theirs, strict=False)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mxfp8", torch.bfloat16),
        ("mxfp8_e5m2", torch.float32),
        ("mxfp4", torch.float16),
        ("nvfp4", torch.bfloat16),
        ("nvfp4", torch.float32),
    ],
    ids=str,
)
def test_the_kernel_gives_torchs_bits(name, dtype):
    with launched() as configs:
        found = pairs(hard_values(dtype), name)
    assert names_of(configs) == ["quantize_blocks"]
    for mine, other in found:
        assert_same_bits(mine, other)


@pytest.mark.parametrize(("name", "arch"), [("mxfp8", "sm_100"), ("nvfp4", "sm_80")])
def test_it_compiles_without_spills(name, arch):
    with launched() as configs:
        hybrid.quantize(torch.ones(16, 256, dtype=torch.bfloat16, device=DEVICE), name)
    assert local_memory_bytes(compiled(configs[0], arch)[1]) == 0
