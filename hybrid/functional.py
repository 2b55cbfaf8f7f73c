"""The functions that stand in for torch's."""

import torch
from torch import Tensor

from .dispatch.gemm import gemm
from .dispatch.lowering import result_shape


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.matmul`."""
    if out is not None and out.shape != (shape := result_shape(a.shape, b.shape)):
        out.resize_(shape)
    result = gemm(a, b, None, 1.0, 1.0, out, out_dtype, backend)
    if result is not None:
        return result
    if out_dtype is not None:
        a, b = a.to(out_dtype), b.to(out_dtype)
    return torch.matmul(a, b, out=out)


mm = bmm = matmul
