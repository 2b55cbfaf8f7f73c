"""Judging a call's results against float64, by the accuracy contract."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.problem import SCALE_BLOCK, Fusion
from ..dispatch.samples import Arguments, dequantised
from ..dispatch.shape import Operands, Shape
from ..dispatch.validation import FP8_DTYPES
from . import unfused
from .equivalents import by_groups
from .timing import Result

ALLOWED_OVER_TORCH = 1.25
TF32_ERROR = 3e-4  # of rounding normal inputs to TF32, which torch skips on a CPU and for vectors
FP8_ERROR = 2**-12  # FP8 tensor cores keep 14 bits of a sum, for 128 of K between promotions
OUTLIER = 16  # times the allowed root-mean-square error: far beyond what rounding produces
RELU_MARGIN = 0.01  # its slope jumps at 0, and rounding may put a product this close on either side


class Verdict(NamedTuple):
    error: float  # relative, in the Frobenius norm
    fault: str | None


def tensors_in(result: Result) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else result


class Reference:
    """The float64 results for random normal operands, and how far from them a call's may be."""

    def __init__(self, shape: Shape, operands: Operands, torchs: Result | None) -> None:
        """Where torch has no such call, the exact result rounded once stands in for its result."""
        given, fusion = Arguments(*operands), shape.work.fusion
        a, product = given.a, _product(shape, given)
        exact = unfused.activate(fusion, product)
        if given.residual is not None:
            exact = exact + given.residual
        out, *extra = tensors_in(exact.to(shape.result_type) if torchs is None else torchs)
        # A gated result has the errors of two products, and each is scaled by the other product.
        factors = 1 + fusion.gated
        least = _least_error(shape, torchs is not None and a.is_cuda) * math.sqrt(factors)
        leeway = _Leeway(shape.k, least, OUTLIER * factors)
        self._standards = {"result": _Standard(exact, out, leeway)}
        if fusion.saves_slopes:
            slopes = _slopes(fusion, product), _slopes(fusion, extra[0])
            unsure = _near_a_jump(fusion, product)
            self._standards["slopes"] = _Standard(*slopes, leeway, unsure)
        elif fusion.reduction:
            exact = unfused.row_sums(fusion, a, torch.float64)
            self._standards["row sums"] = _Standard(exact, extra[0], _Leeway(shape.k))
        self.torchs_error = self._standards["result"].torchs_error

    def judge(self, result: Result, roundings: int = 1) -> Verdict:
        """The first fault, or else the error of the main result."""
        tensors = tensors_in(result)
        if len(tensors) != len(self._standards):
            return Verdict(math.inf, f"it must return the {' and the '.join(self._standards)}")
        errors: list[float] = []
        for (name, standard), tensor in zip(self._standards.items(), tensors, strict=True):
            error, fault = standard.judge(tensor, roundings)
            if fault:
                return Verdict(error, f"in the {name}, {fault}" if errors else fault)
            errors.append(error)
        return Verdict(errors[0], None)


class _Leeway(NamedTuple):
    k: int
    least_error: float = 0  # that torch is taken to have
    outlier: float = OUTLIER

    def limit(self, torchs_error: float) -> float:
        baseline = max(torchs_error, self.least_error)
        return max(ALLOWED_OVER_TORCH * baseline, 2**-24 * math.sqrt(self.k))


class _Standard:
    """What one tensor must meet. Its `unsure` elements are not judged."""

    def __init__(
        self, exact: Tensor, torchs: Tensor, leeway: _Leeway, unsure: Tensor | None = None
    ) -> None:
        self._exact, self._dtype, self._unsure = exact, torchs.dtype, unsure
        self._norm = float(exact.norm()) or 1.0  # ReLU may leave a tiny result all zero
        self.torchs_error = float(self._difference(torchs).norm()) / self._norm
        self._limit, self._outlier = leeway.limit(self.torchs_error), leeway.outlier

    def judge(self, result: Tensor, roundings: int) -> Verdict:
        if (result.shape, result.dtype) != (self._exact.shape, self._dtype):
            return Verdict(math.inf, f"the result is {tuple(result.shape)} {result.dtype}")
        difference, limit = self._difference(result), self._limit * math.sqrt(roundings)
        error = float(difference.norm()) / self._norm
        if not self._dtype.is_floating_point:
            wrong = int(difference.count_nonzero())
            return Verdict(error, f"{wrong} of its elements are wrong" if wrong else None)
        if not error <= limit:  # true of NaN too
            return Verdict(error, f"its error is {error:.1e}, and {limit:.1e} is allowed")
        # A few wrong elements hardly move the norm of a large matrix.
        beyond_rounding = difference.sub_(result.abs(), alpha=torch.finfo(self._dtype).eps)
        allowed = self._outlier * limit * self._norm / math.sqrt(result.numel())
        if wrong := int((beyond_rounding > allowed).sum()):
            return Verdict(error, f"{wrong} of its elements are wrong")
        return Verdict(error, None)

    def _difference(self, result: Tensor) -> Tensor:
        difference = (self._exact - result).abs_()
        return difference if self._unsure is None else difference.masked_fill_(self._unsure, 0)


def _product(shape: Shape, given: Arguments) -> Tensor:
    a, b = dequantised(shape, given)
    if shape.work.ragged:
        return by_groups(shape, a, b, a.new_empty(shape.result_size))
    return a @ b if given.bias is None else (a @ b).add_(given.bias)


def _least_error(shape: Shape, torch_used_a_gpu: bool) -> float:
    if shape.dtype == "tf32":
        return TF32_ERROR
    if shape.fast_accum:  # the truncations then add up, over as much of K as one CTA takes
        return FP8_ERROR * math.ceil(shape.k / SCALE_BLOCK)
    return FP8_ERROR if shape.dtype in FP8_DTYPES and not torch_used_a_gpu else 0


def _slopes(fusion: Fusion, product: Tensor) -> Tensor:
    product = product.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(unfused.activate(fusion, product).sum(), product)[0]


def _near_a_jump(fusion: Fusion, product: Tensor) -> Tensor | None:
    return product.abs() < RELU_MARGIN if fusion.activation == "relu" else None
