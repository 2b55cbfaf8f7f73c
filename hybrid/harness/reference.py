"""Judging a result against float64, by the accuracy contract."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.shape import Operands, Shape

ALLOWED_OVER_TORCH = 1.25
TF32_ERROR = 3e-4  # of rounding normal inputs to TF32, which torch skips on a CPU and for vectors
OUTLIER = 16  # times the allowed root-mean-square error: far beyond what rounding produces


class Verdict(NamedTuple):
    error: float  # relative, in the Frobenius norm
    fault: str | None


class Reference:
    """The float64 result for random normal operands, and how far from it a result may be."""

    def __init__(self, shape: Shape, operands: Operands, torchs: Tensor) -> None:
        a, b, bias = operands
        self._exact = a.double() @ b.double()
        if bias is not None:
            self._exact += bias
        self._dtype, self._norm = shape.result_type, float(self._exact.norm())
        torchs_error = float((self._exact - torchs).norm()) / self._norm
        baseline = max(torchs_error, TF32_ERROR if shape.dtype == "tf32" else 0)
        self.limit = max(ALLOWED_OVER_TORCH * baseline, 2**-24 * math.sqrt(shape.k))

    def judge(self, result: Tensor) -> Verdict:
        if (result.shape, result.dtype) != (self._exact.shape, self._dtype):
            return Verdict(math.inf, f"the result is {tuple(result.shape)} {result.dtype}")
        difference = (self._exact - result).abs_()
        error = float(difference.norm()) / self._norm
        if not error <= self.limit:  # true of NaN too
            return Verdict(error, f"its error is {error:.1e}, and {self.limit:.1e} is allowed")
        # A few wrong elements hardly move the norm of a large matrix.
        beyond_rounding = difference.sub_(result.abs(), alpha=torch.finfo(self._dtype).eps)
        allowed = OUTLIER * self.limit * self._norm / math.sqrt(result.numel())
        if wrong := int((beyond_rounding > allowed).sum()):
            return Verdict(error, f"{wrong} of its elements are wrong")
        return Verdict(error, None)
