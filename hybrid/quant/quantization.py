"""`quantize`: from a wide tensor to the narrow values and the scale that `scaled_mm` takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dispatch.problem.formats import FLOAT_TYPES, SCALE_BLOCK
from ..dispatch.problem.symbolic import surely
from ..ops.checks import check_name, check_tensors
from ..ops.eager import is_eager, is_transforming
from ..ops.scales import spread
from ..ops.straight_through import link_scale_op
from ..ops.tracing import values as traced
from . import kernels
from .kernels import LARGEST, Block
from .microscaled import MICROSCALINGS, quantize_microscaled

SCALINGS: dict[str, Block] = {
    "tensor": (None, None),
    "row": (1, None),
    "column": (None, 1),
    "1x128": (1, SCALE_BLOCK),
    "128x1": (SCALE_BLOCK, 1),
    "128x128": (SCALE_BLOCK, SCALE_BLOCK),
}


def quantize(
    x: Tensor, scaling: str = "tensor", dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Any]:
    """Values of `dtype` in x's shape and layout, and the float32 scale that restores them.

    `scaling` says what shares a factor: the "tensor", a "row", a "column", or a block of "1x128",
    "128x1" or "128x128". Each one's largest magnitude becomes the largest value of `dtype`.

    "mxfp8", "mxfp4" and "nvfp4" have blocks along the last dimension, and 8-bit scales. NVFP4's
    comes in a pair with the tensor's scale.

    As the last step of `fused_matmul`'s function, "1x128" runs in that kernel.
    """
    if isinstance(x, traced.Traced):
        return traced.quantize(x, scaling, dtype)  # type: ignore[return-value]
    _check(x, scaling, dtype)
    if scaling in MICROSCALINGS:
        return quantize_microscaled(x, scaling, dtype)
    # A tracer sees torch's operators, which Inductor fuses with whatever made `x`.
    found = kernels.quantize(x.detach(), SCALINGS[scaling], dtype) if is_eager(x) else None
    values, scale = found or by_torch(x.detach(), scaling, dtype)
    if (x.requires_grad and torch.is_grad_enabled()) or is_transforming():
        scale = link_scale_op(x, values, scale)
    return values, scale


def by_torch(x: Tensor, scaling: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same bits as the kernels give, in several passes."""
    peaks, largest = _peaks(x.abs(), scaling).float(), LARGEST[dtype]
    # A NaN or an infinity stays in the scale, and so shows in a product even of integers.
    scale = (peaks / largest).clamp(min=torch.finfo(torch.float32).tiny).masked_fill(peaks == 0, 1)
    if scaling in ("1x128", "128x1"):  # a block of K's scales then lie together, and load faster
        scale = scale.mT.contiguous().mT if scaling == "1x128" else scale.contiguous()
    ratios = (x.float() / spread(scale, x)).clamp(-largest, largest)
    return (ratios.round() if dtype == torch.int8 else ratios).to(dtype), scale


def _check(x: Tensor, scaling: str, dtype: torch.dtype) -> None:
    check_tensors({"x": x}, {})
    check_name("scaling", scaling, (*SCALINGS, *MICROSCALINGS))
    if dtype not in LARGEST and scaling not in MICROSCALINGS:
        raise ValueError(f"dtype must be torch.float8_e4m3fn, float8_e5m2 or int8, not {dtype!r}")
    if x.dtype not in FLOAT_TYPES:
        raise RuntimeError(f"x must be bfloat16, float16 or float32, not {x.dtype}")
    if x.ndim < 2:
        raise RuntimeError(f"x must have at least 2 dimensions, not {x.ndim}")


def _peaks(magnitudes: Tensor, scaling: str) -> Tensor:
    if scaling == "tensor":
        for dim in range(magnitudes.ndim):
            magnitudes = _never_empty(magnitudes, dim)
        return magnitudes.amax()
    rows, columns = SCALINGS[scaling]
    return _peaks_of_runs(_peaks_of_runs(magnitudes, columns).mT, rows).mT


def _peaks_of_runs(magnitudes: Tensor, run: int | None) -> Tensor:
    """Along the last dimension. The last run may be short."""
    size = magnitudes.shape[-1]
    if run == 1:
        return magnitudes
    if run is None:
        return _never_empty(magnitudes, magnitudes.ndim - 1).amax(-1, keepdim=True)
    runs = (size + run - 1) // run
    return torch.unflatten(pad(magnitudes, (0, runs * run - size)), -1, (runs, run)).amax(-1)


def _never_empty(magnitudes: Tensor, dim: int) -> Tensor:
    """Nothing has no maximum, and a further zero changes no other."""
    if surely(magnitudes.shape[dim] > 0):
        return magnitudes
    return pad(magnitudes, (0, 0) * (magnitudes.ndim - 1 - dim) + (0, 1))
