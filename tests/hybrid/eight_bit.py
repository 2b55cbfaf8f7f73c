"""Operands, scales and float64 references for the tests of scaled and grouped calls."""

from contextlib import contextmanager

import pytest
import torch

from hybrid.dispatch.problem.call import RAGGED
from tests import groups
from tests.hybrid.pytorch import expect_ours, small, through
from tests.support import DEVICE, HAS_GPU, expect_calls

E4M3, E5M2, BF16, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float32
# Few sizes, so that a GPU has few kernels to compile. K and N end inside a block of 128.
M, K, N = (48, 272, 144) if HAS_GPU else (48, 144, 16)
K_BLOCKS, N_BLOCKS = -(-K // 128), -(-N // 128)
ENDS = [5, 5, 40]  # an empty group, and then rows that belong to none

ours_and_torchs = pytest.mark.parametrize("by", ["ours", "torch"])


@contextmanager
def made_by(by, count=1):
    """The `count` GEMMs inside go to our kernels, or to the fallback."""
    scope = through("direct") if by == "ours" else through("direct", "torch")
    with scope, expect_ours(count) if by == "ours" else expect_calls("torch", count):
        yield


def operands(a_shape=(M, K), b_shape=(K, N), dtype=E4M3, grad=False):
    """Both are K-major, as a layer's are."""
    b = small(*b_shape[:-2], b_shape[-1], b_shape[-2], dtype=dtype).mT
    return small(*a_shape, dtype=dtype, grad=grad), b.requires_grad_(grad)


def powers(*shape):
    """Scales that round nothing."""
    return ((1 << torch.randint(3, shape)) / 2).to(DEVICE)


def lossless(*shape):
    """A bfloat16 leaf whose FP8 scales are powers of two."""
    return (1.75 * small(*shape)).requires_grad_()


def offsets(ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def restored(values, scale):
    """In float64, for a scale with one element or as many dimensions as the values."""
    if scale.numel() > 1:
        for dim in -2, -1:
            if scale.shape[dim] not in (1, values.shape[dim]):
                scale = scale.repeat_interleave(128, dim).narrow(dim, 0, values.shape[dim])
    return values.double() * scale.double()


def grouped_reference(a, b, ends=ENDS):
    """Differentiable, and zero past the last end."""
    return groups.expected(RAGGED[a.ndim, b.ndim], a, b, ends)


def scaled_grouped_reference(a, b, scale_a, scale_b, ends=ENDS):
    """For the scales of `torch._scaled_grouped_mm`."""
    if a.ndim == b.ndim == 2:
        factors = scale_a.view(len(ends), -1, 1) * scale_b.view(len(ends), 1, -1)
        return grouped_reference(a.double(), b.double(), ends) * factors
    wide = restored(a, scale_a.unsqueeze(-1)), restored(b, scale_b.unsqueeze(-2))
    return grouped_reference(*wide, ends)


# The shapes of a and b, and of their scales for rows and columns.
GROUPED = {
    "ragged m": ((M, K), (3, K, N), (M,), (3, N)),
    "ragged n": ((3, N, K), (K, M), (3, N), (M,)),
    "ragged k": ((N, M), (M, K), (3 * N,), (3 * K,)),
    "batch": ((3, M, K), (3, K, N), (3, M), (3, N)),
}
