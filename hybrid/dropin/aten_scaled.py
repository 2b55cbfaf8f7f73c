"""Torch's 8-bit and grouped operators, put in the dispatcher's terms.

Each function takes `only_faster` and then its operator's arguments. It returns None, having counted
the call, for what stays with torch: other formats, and arguments that torch has an error for.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from ..dispatch.planning.request import Request
from ..dispatch.problem import VECTOR_BYTES, round_up
from ..dispatch.problem.call import Call
from ..dispatch.problem.formats import FLOAT_TYPES, FP8_TYPES, MICROSCALED, SCALE_BLOCK
from ..dispatch.problem.lowering import contiguous_strides
from ..dispatch.problem.microscaling import are_microscales
from ..dispatch.problem.options import FALLBACK_GUARD, scoped_options
from ..dispatch.runtime.gemm import gemm, run
from ..dispatch.stats import CALLS
from ..ops import calls
from ..ops.plain.forms import matrices, store
from ..ops.scales import Scale

Translation = Callable[..., Tensor | None]

_RECIPES = {recipe.value: name for name, recipe in ScalingType.__members__.items()}


def _int_mm(only_faster: bool, a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor | None:
    return gemm(a, b, None, 1.0, 1.0, out, torch.int32, None, only_faster, _int8_matrices)


def _scaled_mm(
    only_faster: bool,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    _scale_result: Tensor | None = None,  # only an FP8 result is scaled by it
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    if a.ndim != 2 or b.ndim != 2:
        return _leave()
    if _are_fp8(a, b, scale_a, scale_b):
        scales = _with_a_factor_for_each_row(scale_a, scale_b, a, b), scale_b
    elif are_microscales((scale_a, scale_b)) and _may_be_swizzled(scale_a, scale_b):
        scales = scale_a.view(-1), scale_b.view(-1)
    else:
        return _leave()
    return _scaled(only_faster, a, b, *scales, bias, out_dtype, fast_accum, out)


def _scaled(
    only_faster: bool,
    a: Tensor,
    b: Tensor,
    scale_a: Scale,
    scale_b: Scale,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
    out: Tensor | None,
) -> Tensor | None:
    """With the scales as `scaled_mm` takes them."""
    dtype = out.dtype if out is not None and out_dtype is None else out_dtype
    if dtype not in FLOAT_TYPES or (bias is not None and bias.numel() != b.shape[1]):
        return _leave()
    if out is not None and (out.shape, out.dtype) != ((a.shape[0], b.shape[1]), dtype):
        arguments = a, b, scale_a, scale_b, bias, dtype, fast_accum, None
        return _stored(out, a, dtype, lambda: _scaled(only_faster, *arguments))
    row = bias if bias is None or bias.ndim == 1 else bias.reshape(-1)
    call = a, b, scale_a, scale_b, row, dtype, out, False, fast_accum, None, only_faster
    return _attempt(calls.scaled(*call), out)


def _scaled_mm_v2(
    only_faster: bool,
    a: Tensor,
    b: Tensor,
    scales_a: Sequence[Tensor],
    recipes_a: Sequence[int],
    swizzles_a: Sequence[int],
    scales_b: Sequence[Tensor],
    recipes_b: Sequence[int],
    swizzles_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction: Sequence[int] = (),
    fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    if a.ndim != 2 or b.ndim != 2 or tuple(contraction) not in ((), (1, 0), (-1, -2)):
        return _leave()
    if are_microscales(scales_a):
        of_a = _microscales(a, scales_a, recipes_a, swizzles_a)
        of_b = _microscales(b, scales_b, recipes_b, swizzles_b)
        if of_a is None or of_b is None or len(scales_a) != len(scales_b):
            return _leave()
        return _scaled(only_faster, a, b, of_a, of_b, bias, out_dtype, fast_accum, out)
    scale_a = _by_rows(scales_a, _recipe(scales_a, recipes_a, swizzles_a), *a.shape)
    scale_b = _by_rows(scales_b, _recipe(scales_b, recipes_b, swizzles_b), *b.shape[::-1])
    if scale_a is None or scale_b is None:
        return _leave()
    scales = scale_a, scale_b.t()
    return _scaled_mm(only_faster, a, b, *scales, bias, None, out_dtype, fast_accum, out=out)


def _grouped_mm(
    only_faster: bool,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    if bias is not None or a.dtype not in FLOAT_TYPES or out_dtype not in (None, a.dtype):
        return _leave()
    return _grouped((a, b, offs, None, None, None, False, None, only_faster), a.dtype, out)


def _scaled_grouped_mm(
    only_faster: bool,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    is_plain = bias is None and scale_result is None and out_dtype in (None, torch.bfloat16)
    is_by_rows = scale_a.ndim == a.ndim - 1 and scale_b.ndim == b.ndim - 1
    if not (is_plain and is_by_rows and _are_fp8(a, b, scale_a, scale_b)):
        return _leave()
    call = a, b, offs, scale_a, scale_b, None, fast_accum, None, only_faster
    return _grouped(call, torch.bfloat16, out)


def _scaled_grouped_mm_v2(
    only_faster: bool,
    a: Tensor,
    b: Tensor,
    scales_a: Sequence[Tensor],
    recipes_a: Sequence[int],
    swizzles_a: Sequence[int],
    scales_b: Sequence[Tensor],
    recipes_b: Sequence[int],
    swizzles_b: Sequence[int],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction: Sequence[int] = (),
    fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    recipes = _recipe(scales_a, recipes_a, swizzles_a), _recipe(scales_b, recipes_b, swizzles_b)
    if recipes != ("RowWise", "RowWise") or tuple(contraction) not in ((), (-1, -2)):
        return _leave()
    arguments = a, b, scales_a[0], scales_b[0], offs, bias, None, out_dtype, fast_accum
    return _scaled_grouped_mm(only_faster, *arguments, out=out)


TRANSLATIONS: dict[str, Translation] = {
    "_int_mm": _int_mm,
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_grouped_mm": _grouped_mm,
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "_scaled_grouped_mm_v2": _scaled_grouped_mm_v2,
}


def _leave() -> Tensor | None:
    if scoped_options() is not FALLBACK_GUARD:
        CALLS["torch"].add()
    return None


def _int8_matrices(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor | None:
    return matrices(a, b, addend) if a.dtype == torch.int8 else None


def _are_fp8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> bool:
    """MXFP8's scales have 8 bits too."""
    are_floats = scale_a.dtype == scale_b.dtype == torch.float32
    return are_floats and a.dtype in FP8_TYPES and b.dtype in FP8_TYPES


def _may_be_swizzled(*scales: Tensor) -> bool:
    """On NVIDIA's GPUs, torch reads 8-bit scales of any shape so. On AMD's it does not."""
    return not torch.version.hip and all(scale.is_contiguous() for scale in scales)


def _microscales(
    values: Tensor, scales: Sequence[Tensor], recipes: Sequence[int], swizzles: Sequence[int]
) -> Scale | None:
    """Swizzled scales of blocks, and for NVFP4 perhaps the tensor's, if the recipes say that."""
    own = MICROSCALED.get((values.dtype, scales[0].dtype)) if scales else None
    if own is None or len(scales) != len(recipes) or not _may_be_swizzled(scales[0]):
        return None
    if list(swizzles[:1]) != [SwizzleType.SWIZZLE_32_4_4.value]:
        return None
    names, blocks = [_RECIPES.get(x) for x in recipes], f"BlockWise1x{own.scale_block}"
    if own.name == "nvfp4" and names == [blocks, "TensorWise"]:
        return scales[0].view(-1), scales[1]
    return scales[0].view(-1) if names == [blocks] else None


def _recipe(scales: Sequence[Tensor], recipes: Sequence[int], swizzles: Sequence[int]) -> str:
    """The name of an operand's recipe, if it has one level of scales and they lie unswizzled."""
    is_simple = len(scales) == len(recipes) == 1 and not any(swizzles)
    return _RECIPES.get(recipes[0], "") if is_simple else ""


def _by_rows(scales: Sequence[Tensor], recipe: str, rows: int, k: int) -> Tensor | None:
    """A recipe's scale as (rows or their blocks, blocks of K), where b's rows are its columns."""
    if not recipe:
        return None
    scale, blocks = scales[0], -(-k // SCALE_BLOCK)
    if recipe == "TensorWise" and scale.numel() == 1:
        return scale if scale.ndim <= 2 else scale.view(())
    if recipe == "RowWise" and scale.shape in ((rows, 1), (1, rows)):
        return scale.view(rows, 1)
    if recipe == "BlockWise1x128" and scale.shape == (rows, blocks):
        return scale
    # cuBLAS wants these with K first, and padded to 16 bytes.
    padded = round_up(blocks, VECTOR_BYTES // 4), -(-rows // SCALE_BLOCK)
    return scale[:blocks].t() if recipe == "BlockWise128x128" and scale.shape == padded else None


def _with_a_factor_for_each_row(scale_a: Tensor, scale_b: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """128x128 by 1x128 blocks, which only torch has, as 1x128 on both sides."""
    m, n, blocks = a.shape[0], b.shape[1], -(-a.shape[1] // SCALE_BLOCK)
    if scale_b.shape != (blocks, n) or scale_a.shape != (-(-m // SCALE_BLOCK), blocks):
        return scale_a
    return scale_a if scale_a.numel() == 1 else scale_a.repeat_interleave(SCALE_BLOCK, 0)[:m]


def _request_of(*tensors: Tensor, call: Call, out: Tensor | None) -> Request:
    return replace(calls.checked_request(*tensors, call=call, out=out), is_torchs=True)


def _attempt(prepared: calls.Prepared, out: Tensor | None = None) -> Tensor | None:
    call, tensors = prepared
    try:
        results = run(call, tensors, (), out, _request_of)
        return None if results is None else results[0]
    except (RuntimeError, ValueError):
        try:
            calls.checked_request(*tensors, call=call, out=out)
        except (RuntimeError, ValueError):  # it was the arguments, so torch has its own message
            return _leave()
        raise


def _grouped(call: tuple[Any, ...], dtype: torch.dtype, out: Tensor | None) -> Tensor | None:
    def compute() -> Tensor | None:
        result = _attempt(calls.grouped(*call))
        return None if result is None else with_padded_rows(result)

    return compute() if out is None else _stored(out, call[0], dtype, compute)


def with_padded_rows(result: Tensor) -> Tensor:
    """Torch starts each row of a grouped result on 16 bytes, and compiled code counts on it."""
    *outer, width = result.shape
    pitch = round_up(width, VECTOR_BYTES // result.itemsize)
    if pitch == width or torch.version.hip:
        return result
    return result.new_empty_strided(result.shape, contiguous_strides((*outer, pitch))).copy_(result)


def _stored(
    out: Tensor, a: Tensor, dtype: torch.dtype | None, compute: Callable[[], Tensor | None]
) -> Tensor | None:
    """A new result, copied to an `out` of any shape."""
    if out.dtype != dtype or out.device != a.device:
        return _leave()
    result = compute()
    return None if result is None else store(result, out)
