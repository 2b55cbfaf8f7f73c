"""The operators that multiply, each put as a `Call` whose `b` may be a quantised weight."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.internals import aten_operator
from ...dispatch.problem.call import Call
from ...dispatch.runtime.executor import Scalars, Tensors
from ...dropin.aten_scaled import with_padded_rows
from ...ops import calls, operators
from ...ops.plain.operator import gemm_op

aten = torch.ops.aten


class Product(NamedTuple):
    call: Call
    tensors: Tensors
    scalars: Scalars = ()
    shaped: Callable[[Sequence[Tensor]], Any] = lambda results: results[0]


def product_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Product | None:
    """None for any other operator, and for a form of one that no kernel takes a weight in."""
    if op in operators.FORMS:
        prepare, shaped = operators.FORMS[op]
        call, tensors, *rest = prepare(*args)
        return suited(Product(call, tensors, rest[0] if rest else (), shaped))
    found = _TRANSLATIONS[op](*args, **kwargs) if op in _TRANSLATIONS else None
    return found and suited(found)


def suited(found: Product) -> Product | None:
    """The same as a kernel would take it, if `b` were the transpose of a quantised weight."""
    if found.call.scaled or found.call.row_sums:
        return None
    a, b = found.tensors[:2]
    if a.dtype != b.dtype or a.ndim == 0 or a.shape[-1] != b.shape[-2]:
        return None  # the dense product has the error
    if b.ndim == a.ndim == 3 and len(a) == len(b):
        return found._replace(call=found.call._replace(grouped=True))
    is_by_rows = (a.ndim, b.ndim) == (2, 3) if found.call.grouped else b.ndim == 2
    return found if is_by_rows else None


def _gemm(a: Tensor, b: Tensor, addend: Tensor | None, *settings: Any) -> Product | None:
    alpha, beta, out_dtype, backend = settings
    if alpha != 1 or beta != 1:
        return None
    return Product(*calls.layer(a, b, addend, None, None, False, backend, out_dtype))


def _mm(a: Tensor, b: Tensor) -> Product | None:
    return _gemm(a, b, None, 1, 1, None, None) if a.ndim == b.ndim else None


def _addmm(addend: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Product | None:
    return _gemm(a, b, addend, alpha, beta, None, None) if a.ndim == b.ndim else None


def _matmul(a: Tensor, b: Tensor) -> Product | None:
    return _gemm(a, b, None, 1, 1, None, None)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Product | None:
    if bias is not None or out_dtype not in (None, a.dtype):
        return None
    return Product(*calls.grouped(a, b, offs), (), lambda results: with_padded_rows(results[0]))


_TRANSLATIONS: dict[Any, Callable[..., Product | None]] = {
    gemm_op: _gemm,
    aten.mm.default: _mm,
    aten.bmm.default: _mm,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten.matmul.default: _matmul,  # it comes whole in inference mode
    aten_operator("_grouped_mm"): _grouped_mm,
}
