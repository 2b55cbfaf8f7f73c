"""The shapes file: what `tune`, `bench` and `precompile` read, and `run --record` writes."""

import functools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from ..dispatch.files import locked, require_replaceable, write_atomically
from ..dispatch.planning.op_names import (
    MICRO,
    NARROW_TYPES,
    ROW,
    SQUARE,
    STRIP,
    SWIZZLED,
    SYMMETRIC_LAYOUTS,
    TENSOR,
    Op,
    Scaling,
)
from ..dispatch.planning.shape import DTYPES, LAYOUTS, Shape
from ..dispatch.problem import VECTOR_BYTES
from ..dispatch.problem.validation import FP8_DTYPES, MICROSCALED_DTYPES
from .spreadsheet import Row, Sheet, SheetError, whole_number

__all__ = ["Shape", "SheetError", "read", "record"]

REQUIRED = ("m", "n", "k")
COLUMNS = (*REQUIRED, "batch", "dtype", "layout", "bias", "out_dtype", "align_a", "align_b", "op")
MAX_SIZE = 2**31 - 1
MAX_BYTES = 2**48
# torch multiplies these, and our kernels do not.
TORCHS_DTYPES = (
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "int16",
    "int32",
    "int64",
    "uint8",
)
SPELLINGS = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **{"chalf": "complex32", "cfloat": "complex64", "cdouble": "complex128"},
    **{"short": "int16", "int": "int32", "long": "int64", "i64": "int64", "u8": "uint8"},
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("tfloat32", "tensorfloat32"), "tf32"),
    **dict.fromkeys(("i8", "s8"), "int8"),
    **dict.fromkeys(("i32", "s32"), "int32"),
    **dict.fromkeys(("true", "y", "1", "1.0"), "yes"),
    **dict.fromkeys(("false", "n", "0", "0.0", "none"), "no"),
}
E4M3 = re.compile(r"(fp8|f8|float8)|((fp8|f8|float8)[-_ ]?)?e4m3(_?fn)?")
E5M2 = re.compile(r"((fp8|f8|float8)[-_ ]?)?e5m2")
BETWEEN_DTYPES = re.compile(r"[ _]by[ _]|(?<!comple)(?<!\bm)x|[\N{MULTIPLICATION SIGN}*@/]")
SCALED_OUT_DTYPES = "bfloat16", "float16", "float32"
BLOCK_SCALINGS = (STRIP, SQUARE), (STRIP, STRIP)


def read(path: str | os.PathLike[str]) -> list[Shape]:
    """A file's distinct shapes, in order. Raises `SheetError` with the line and the cause.

    Those of a dtype that only torch multiplies are left out, with a warning.
    """
    sheet = Sheet.read(Path(path), REQUIRED)
    listed = dict.fromkeys(shape_in(sheet, row) for row in sheet.records())
    if torchs := sorted({shape.dtype for shape in listed}.intersection(TORCHS_DTYPES)):
        message = f"{path}: its {' and '.join(torchs)} shapes are left out, as they go to torch"
        warnings.warn(message, stacklevel=2)
    if not (shapes := [shape for shape in listed if shape.dtype not in TORCHS_DTYPES]):
        raise sheet.error(sheet.header, f"no {'other ' if torchs else ''}shapes follow the header")
    return shapes


def record(path: str | os.PathLike[str], counts: Mapping[Shape, int]) -> None:
    """Add call counts to a file, which several processes may do at once.

    Its other bytes stay. Shapes that our kernels cannot run are left out. A file that
    cannot be read raises `SheetError` and is left as it is.
    """
    path = Path(path).resolve()
    require_replaceable(path)
    with locked(path):
        is_new = not path.exists() or path.stat().st_size == 0
        sheet = Sheet.blank(path, COLUMNS[:6]) if is_new else Sheet.read(path, REQUIRED)
        sheet.require_editable()
        rows = {shape_in(sheet, row): row for row in sheet.records()}
        for shape, count in counts.items():
            if shape.has_kernel:
                row = rows.get(shape) or _append(sheet, shape)
                sheet.set(row, "calls", str(_calls_in(sheet, row) + count))
        write_atomically(path, sheet.to_bytes())


def shape_in(sheet: Sheet, row: Row) -> Shape:
    cells = {column: sheet.get(row, column) for column in COLUMNS if column in sheet.columns}
    try:
        return parse(**cells)
    except ValueError as error:
        raise sheet.error(row, error) from None


def parse(m: str, n: str, k: str, **optional: str) -> Shape:
    """A shape from the text of its columns. An empty one takes its default."""
    sizes = _size("m", m), _size("n", n), _size("k", k)
    shape = Shape(*sizes, *_kind(**optional))
    if fault := _size_fault(shape):
        raise ValueError(fault)
    return shape


@functools.lru_cache(maxsize=4096)  # a long file has few kinds of call, in many sizes
def _kind(**cells: str) -> tuple[Any, ...]:
    """The fields of a shape that follow its sizes."""
    dtype, work = _dtype(cells.get("dtype") or Shape.dtype), Op.parse(cells.get("op", ""))
    if dtype in FP8_DTYPES | MICROSCALED_DTYPES and not work.scaling:  # these always have scales
        if work.symmetric:
            raise ValueError(f"a symmetric product takes no scales, which {dtype} needs")
        usual = TENSOR if dtype in FP8_DTYPES else MICRO
        work = work._replace(scaling=Scaling(usual, usual))
    layouts = SYMMETRIC_LAYOUTS if work.symmetric else ("nt",) if work.weight else LAYOUTS
    bare = Shape(
        *(0, 0, 0),
        _size("batch", cells.get("batch") or "1"),
        dtype,
        _word("layout", cells.get("layout") or layouts[0], layouts),
        _word("bias", cells.get("bias") or "no", ("yes", "no")) == "yes",
        op=str(work),
    )
    if fault := _kind_fault(bare):
        raise ValueError(fault)
    whole = replace(
        bare,
        out_dtype=_word(
            "out_dtype", cells.get("out_dtype") or bare.usual_out_dtype, _out_dtypes(bare)
        ),
        align_a=_alignment("align_a", cells.get("align_a"), bare.a_type.itemsize),
        align_b=_alignment("align_b", cells.get("align_b"), bare.operand_type.itemsize),
    )
    return astuple(whole)[len(REQUIRED) :]


def _size_fault(shape: Shape) -> str | None:
    work = shape.work
    if work.gated and shape.n % 2:
        return f"n counts gate and up together, so for {work} it must be even, not {shape.n}"
    if shape.microscaled and shape.k % shape.microscaled.packing:
        return f"{shape.dtype} holds two values in a byte, so k must be even, not {shape.k}"
    if work.symmetric and shape.m != shape.n:
        return f"a symmetric product is square, and m is {shape.m} while n is {shape.n}"
    if shape.input_bytes + shape.result_bytes > MAX_BYTES:
        return f"{shape} is too large for any GPU's memory"
    return None


def _kind_fault(shape: Shape) -> str | None:
    """Why no call has this op with this dtype, if none has."""
    work, dtype, has_8_bits = shape.work, shape.dtype, shape.operand_type.itemsize == 1
    if dtype in TORCHS_DTYPES and (work.scaling or work.ragged):
        return f"{dtype} takes no scales or groups, and op is {work}"
    if work.weight and (dtype not in NARROW_TYPES or work.row_sums or work.ragged in ("n", "k")):
        return f"a weight needs bfloat16 or float16, no reduction and no groups but of m: {work}"
    if work.scaling and work.scaling.is_micro != (dtype in MICROSCALED_DTYPES):
        return f"scaled_{MICRO} and scaled_{SWIZZLED} are for mxfp8, mxfp4 and nvfp4: {work}"
    is_swizzled = work.scaling and work.scaling.a == SWIZZLED
    if shape.microscaled and shape.is_grouped and (is_swizzled or work.ragged == "k"):
        return f"groups of {dtype} take plain scales and cannot cut k, and op is {work}"
    if work.symmetric and work.bias:
        return "a symmetric product takes no bias"
    if work.a_dtype and dtype not in ("float32", "tf32"):
        return f"dtype is b's, so for {work} it must be float32 or tf32, not {dtype}"
    if work.is_fused and (has_8_bits or shape.is_grouped):
        return f"op {work} is fused, so it cannot have groups or 8 bits, and dtype is {dtype}"
    if shape.is_grouped and (work.bias or work.accumulate):
        return f"groups and scaled batches take no bias and cannot accumulate, and op is {work}"
    if work.accumulate and not work.scaling:
        return f"only a scaled op can accumulate, not {work}"
    if dtype == "int8" and not work.scaling and (work.bias or work.ragged):
        return f"int8 needs a scaling, such as scaled_row, for {work}"
    if work.scaling and not has_8_bits:
        return f"dtype must be FP8 or int8 for {work}, not {dtype}"
    if dtype == "int8" and shape.fast_accum:
        return f"int8's sums are exact, so it has no {work}"
    if work.scaling and work.scaling.blocked:
        if work.scaling[:2] not in BLOCK_SCALINGS:
            return f"block scales must be scaled_block or scaled_1x128, not {work.scaling}"
        if dtype == "int8" or work.ragged == "k":
            return f"int8 and grouped_k take {TENSOR} or {ROW} scales, not {work.scaling}"
    return None


def _out_dtypes(shape: Shape) -> Sequence[str]:
    if shape.work.scaling and not shape.work.accumulate:
        return SCALED_OUT_DTYPES
    widens = shape.dtype in NARROW_TYPES
    return (shape.usual_out_dtype, "float32") if widens else (shape.usual_out_dtype,)


def _dtype(text: str) -> str:
    """One dtype, or `a`'s and then `b`'s."""
    names = [_spelled(name.strip()) for name in BETWEEN_DTYPES.split(text.lower(), maxsplit=1)]
    dtype = " by ".join(dict.fromkeys(names))
    known = *DTYPES, *sorted(MICROSCALED_DTYPES)
    return dtype if dtype in (*known, *TORCHS_DTYPES) else _word("dtype", text, known)


def _size(name: str, text: str) -> int:
    size = whole_number(name, text)
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"{name} must be from 1 to {MAX_SIZE}, not {text}")
    return size


def _word(name: str, text: str, allowed: Sequence[str]) -> str:
    if (word := _spelled(text)) not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(dict.fromkeys(allowed))}, not {text!r}")
    return word


def _spelled(text: str) -> str:
    word = text.lower().removeprefix("torch.")
    if E4M3.fullmatch(word):
        return "float8_e4m3fn"
    return "float8_e5m2" if E5M2.fullmatch(word) else SPELLINGS.get(word, word)


def _alignment(name: str, text: str | None, itemsize: int) -> int | None:
    if not text:
        return None
    allowed = [size for size in (1, 2, 4, 8, VECTOR_BYTES) if size >= itemsize]
    if (alignment := whole_number(name, text)) not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(str, allowed))}, not {text!r}")
    return alignment


def _append(sheet: Sheet, shape: Shape) -> Row:
    row = sheet.append()
    for column, value in asdict(shape).items():
        if value:
            sheet.set(row, column, "yes" if value is True else str(value))
    return row


def _calls_in(sheet: Sheet, row: Row) -> int:
    text = sheet.get(row, "calls")
    try:
        return whole_number("calls", text or "0")
    except ValueError as error:
        raise sheet.error(row, error) from None
