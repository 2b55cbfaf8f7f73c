"""The two operators on a packed weight's plain tensors, which are all that tracers see of it.

Neither has a derivative. Autograd sees a `QuantizedWeight` as any other tensor, one level above.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.compiler.triton import target_of
from ...dispatch.internals import never_compiled
from ...dispatch.problem.call import Call
from ...dispatch.problem.epilogue.graph import Graph
from ...dispatch.problem.formats import HALF_TYPES, dtype_name
from ...dispatch.problem.options import current_options
from ...dispatch.problem.weights import Scheme, as_dense
from ...dispatch.runtime.executor import Scalars, Tensors
from ...dispatch.runtime.gemm import run
from ...dispatch.runtime.steps import arch_for, launch
from ...ops import operators
from ...ops.library import define
from ...triton_kernels.config import Weight
from .packing import Packed, decode, unpack

TILE_ROWS, TILE_COLS = 32, 128  # of one program that dequantises. They were not fitted on a GPU


def multiply(call: Call, tensors: Tensors, scalars: Scalars, weight: Packed) -> Sequence[Tensor]:
    """A call whose `b` is the transpose of a weight. Its place among the tensors is not read."""
    a, _, *rest = tensors
    settings = call.graph.text, call.out_dtype, str(weight.scheme), call.grouped, call.backend
    return weight_matmul_op([a, *weight.tensors, *rest], scalars or None, *settings)  # type: ignore[no-any-return]


def dequantize(weight: Packed) -> Tensor:
    scheme, dtype, k, tensors = weight
    return decode_weight_op(tensors, str(scheme), k, dtype)  # type: ignore[no-any-return]


@never_compiled
def compute(call: Call, tensors: Tensors, scalars: Scalars = ()) -> Tensors:
    """Where no kernel takes the call, it is that of a dequantised copy, which is not kept."""
    if (results := run(call, tensors, scalars)) is not None:
        return results
    a, codes, scales, *_ = call.unpack(tensors)
    dense = _decode([codes, *scales], str(call.weight), a.shape[-1], a.dtype)
    others = tensors[2 + len(scales) :]
    return operators.compute(call._replace(weight=None), (a, dense.mT, *others), scalars)


def _call_of(
    epilogue: str, out_dtype: torch.dtype | None, weight: str, grouped: bool, backend: str | None
) -> Call:
    scheme = Scheme.parse(weight)
    return Call(Graph.parse(epilogue), out_dtype, backend, grouped=grouped, weight=scheme)


@never_compiled
def _multiply(tensors: Sequence[Tensor], scalars: Scalars | None, *settings: Any) -> list[Tensor]:
    call = _call_of(*settings)
    if call.unpack(tensors).offs is not None:
        tensors = *tensors[:-1], tensors[-1].contiguous()
    a, codes, scales, *rest = tensors  # to which a compiler may give any strides
    tensors = a, codes.contiguous(), scales.contiguous(), *rest
    return list(compute(call, tensors, tuple(scalars or ())))


def _fake_product(tensors: Sequence[Tensor], _scalars: object, *settings: Any) -> list[Tensor]:
    call = _call_of(*settings)
    a, codes, _, _, offs = call.unpack(tensors)
    b = as_dense(a, codes)
    kinds = call.results(call.product_shape(a, b, offs), call.dtype(a, b))
    return [a.new_empty(shape, dtype=dtype) for dtype, shape in kinds]


@never_compiled
def _decode(tensors: Sequence[Tensor], weight: str, k: int, dtype: torch.dtype) -> Tensor:
    packed = Packed(Scheme.parse(weight), dtype, k, tuple(x.contiguous() for x in tensors))
    dense = _decode_by_kernel(packed) if dtype in HALF_TYPES else None
    return decode(unpack(packed)).contiguous() if dense is None else dense


def _decode_by_kernel(weight: Packed) -> Tensor | None:
    scheme, dtype, k, (codes, scales, *row_scales) = weight
    if (arch := arch_for(codes.device, current_options())) is None:
        return None
    (n, words), (groups, pitch, _) = codes.shape[-2:], scales.shape[-3:]
    scales = scales.view(torch.int32) if scheme.has_zeros else scales
    own, out = scheme.format, codes.new_empty(weight.shape, dtype=dtype)
    scale_dtype = dtype_name(own.microscale_dtype or scales.dtype)
    described = Weight(own.bits, own.mma, scale_dtype, scheme.group_size or 0)
    programs = math.prod(codes.shape[:-2]) * -(-n // TILE_ROWS) * -(-k // TILE_COLS)
    tensors = codes, scales, row_scales[0] if row_scales else None, out
    constants: dict[str, Any] = {
        "ROWS": TILE_ROWS,
        "COLS": TILE_COLS,
        "WEIGHT": described.constant(target_of(arch)),
    }
    arguments = programs, 4, tensors, (k, words, pitch), (n, groups)
    return out if launch("steps.weights:dequantize_weight", *arguments, **constants) else None


def _fake_weight(tensors: Sequence[Tensor], _weight: str, k: int, dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty((*tensors[0].shape[:-1], k), dtype=dtype)


weight_matmul_op = define(
    "weight_matmul(Tensor[] tensors, Scalar[]? scalars, str epilogue, ScalarType? out_dtype, "
    "str weight, bool grouped, str? backend) -> Tensor[]",
    _multiply,
    _fake_product,
)
decode_weight_op = define(
    "decode_weight(Tensor[] tensors, str weight, SymInt k, ScalarType dtype) -> Tensor",
    _decode,
    _fake_weight,
)
