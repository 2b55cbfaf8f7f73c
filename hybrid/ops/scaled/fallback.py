"""Scaled products in torch's operators, for calls that no kernel takes."""

import torch
from torch import Tensor

from ...dispatch.internals import scaled_mm
from ...dispatch.problem import VECTOR_BYTES
from ..forms import suits_cublas
from ..grouped import fallback as grouped
from .factors import dequantize, factors


def product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    out: Tensor | None,
    accumulate: bool,
    fast_accum: bool,
) -> Tensor:
    out_dtype = out_dtype if out is None else out.dtype
    if not accumulate and _suits_torchs_kernel(a, b, scale_a, scale_b, bias, out_dtype):
        result = scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accum)
    else:
        result = torch.mm(*_dequantized(a, b, scale_a, scale_b, None))
        for term in bias, out if accumulate else None:
            result = result if term is None else result.add_(term)
    return result.to(out_dtype).contiguous() if out is None else out.copy_(result)


def grouped_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None
) -> Tensor:
    return grouped.product(*_dequantized(a, b, scale_a, scale_b, offs), offs).bfloat16()


def _dequantized(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor | None
) -> tuple[Tensor, Tensor]:
    of_a, of_b = factors(a, b, scale_a, scale_b, offs)
    return dequantize(a, of_a), dequantize(b, of_b)


def _suits_torchs_kernel(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> bool:
    """The calls that `torch._scaled_mm` takes on every GPU with FP8 units."""
    others = [x for x in (scale_a, scale_b, bias) if x is not None]
    if not suits_cublas(a, b):
        return False
    if not all(x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0 for x in others):
        return False
    (m, _), (_, n) = a.shape, b.shape
    by_rows = (scale_a.shape, scale_b.shape, out_dtype) == ((m, 1), (1, n), torch.bfloat16)
    by_tensor = scale_a.numel() == scale_b.numel() == 1 and max(scale_a.ndim, scale_b.ndim) <= 2
    return (
        torch.cuda.get_device_capability(a.device) >= (8, 9)
        and a.dtype == b.dtype == torch.float8_e4m3fn
        and (by_tensor or by_rows)
        and (bias is None or (bias.shape == (n,) and bias.dtype == out_dtype != torch.float32))
    )
