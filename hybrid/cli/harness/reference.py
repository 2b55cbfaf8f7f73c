"""Judging a call's results against float64, by the accuracy contract."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch.planning.op_names import Op
from ...dispatch.planning.shape import Shape
from ...dispatch.problem.formats import SCALE_BLOCK
from ...dispatch.problem.validation import FP8_DTYPES
from . import unfused
from .equivalents import by_groups
from .samples import Arguments, Operands, dequantised
from .timing import Result

ALLOWED_OVER_TORCH = 1.25
TF32_ERROR = 3e-4  # of rounding normal inputs to TF32, which torch skips on a CPU and for vectors
FP8_ERROR = 2**-12  # FP8 tensor cores keep 14 bits of a sum, for 128 of K between promotions
OUTLIER = 16  # times the allowed root-mean-square error: far beyond what rounding produces
SHORT_K = 16  # up to here, too few terms are summed for the results to be alike in size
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
        given, work = Arguments(*operands), shape.work
        a, product = given.a, _product(shape, given)
        exact = _finished(work, product, given)
        out, *extra = tensors_in(exact.to(shape.result_type) if torchs is None else torchs)
        # A gated result has the errors of two products, and each is scaled by the other product.
        factors = 1 + work.gated
        least = _least_error(shape, torchs is not None and a.is_cuda) * math.sqrt(factors)
        if shape.dtype == "tf32" and shape.k <= SHORT_K:  # so few roundings may not average out
            rounded = given._replace(a=_in_tf32(a), b=_in_tf32(given.b))
            difference = _finished(work, _product(shape, rounded), given) - exact
            least = max(least, float(difference.norm()) / (float(exact.norm()) or 1.0))
        leeway = _Leeway(shape.k, least, OUTLIER * factors)
        self._standards = {"result": _Standard(exact, out, leeway)}
        if work.saves_derivative:
            slopes = _slopes(work, product), _slopes(work, extra[0])
            unsure = _near_a_jump(work, product)
            self._standards["slopes"] = _Standard(*slopes, leeway, unsure)
        elif work.row_sums:
            exact = unfused.row_sums(work, a, torch.float64)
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
        self._is_uneven = leeway.k <= SHORT_K and exact.dim() > 1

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
        if self._is_uneven:
            beyond_rounding /= self._prominence(-1)
            beyond_rounding /= self._prominence(-2)
        if wrong := int((beyond_rounding > allowed).sum()):
            return Verdict(error, f"{wrong} of its elements are wrong")
        return Verdict(error, None)

    def _prominence(self, dim: int) -> Tensor:
        """How far each row or column outweighs the average one, as its rounding errors then do."""
        lines = self._exact.numel() // self._exact.shape[dim]
        norms: Tensor = torch.linalg.vector_norm(self._exact, dim=dim, keepdim=True)
        return (norms * math.sqrt(lines) / self._norm).clamp_(min=1)

    def _difference(self, result: Tensor) -> Tensor:
        difference = (self._exact - result).abs_()
        return difference if self._unsure is None else difference.masked_fill_(self._unsure, 0)


def _product(shape: Shape, given: Arguments) -> Tensor:
    a, b = dequantised(shape, given)
    if shape.work.ragged:
        return by_groups(shape, a, b, a.new_empty(shape.result_size))
    return a @ b if given.bias is None else (a @ b).add_(given.bias)


def _finished(work: Op, product: Tensor, given: Arguments) -> Tensor:
    activated = unfused.activate(work, product)
    return activated if given.residual is None else activated + given.residual


def _in_tf32(x: Tensor) -> Tensor:
    """Rounded to nearest, which drops 13 bits."""
    return ((x.float().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _least_error(shape: Shape, torch_used_a_gpu: bool) -> float:
    if shape.dtype == "tf32":
        return TF32_ERROR
    if shape.fast_accum:  # the truncations then add up, over as much of K as one CTA takes
        return FP8_ERROR * math.ceil(shape.k / SCALE_BLOCK)
    return FP8_ERROR if shape.dtype in FP8_DTYPES and not torch_used_a_gpu else 0


def _slopes(work: Op, product: Tensor) -> Tensor:
    product = product.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(unfused.activate(work, product).sum(), product)[0]


def _near_a_jump(work: Op, product: Tensor) -> Tensor | None:
    return product.abs() < RELU_MARGIN if work.activation == "relu" else None
