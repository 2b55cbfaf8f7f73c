"""What the tests of the layers share."""

import torch

from tests.support import DEVICE, HAS_GPU

COMPILER = "inductor" if HAS_GPU else "aot_eager"


def leaf(*shape, dtype=torch.bfloat16, std=1.0):
    return (std * torch.randn(shape, device=DEVICE)).to(dtype).requires_grad_()


def error(result, exact):
    return float((result.detach().double() - exact.detach()).norm() / exact.detach().norm())


def assert_all_near(results, references, tolerance):
    """In the Frobenius norm. The tolerance may be a dtype, and is then two of its roundings."""
    bound = (
        max(torch.finfo(tolerance).eps, 2e-6) if isinstance(tolerance, torch.dtype) else tolerance
    )
    errors = [error(*pair) for pair in zip(results, references, strict=True)]
    assert all(x <= bound for x in errors), errors
