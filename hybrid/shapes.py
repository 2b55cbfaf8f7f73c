"""The shapes file: what `tune`, `bench` and `precompile` read, and `run --record` writes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from .dispatch.compile_cache import locked, write_atomically
from .dispatch.op import Op
from .dispatch.problem import VECTOR_BYTES
from .dispatch.shape import DTYPES, LAYOUTS, Shape
from .spreadsheet import Row, Sheet, SheetError, whole_number

__all__ = ["Shape", "SheetError", "read", "record"]

REQUIRED = ("m", "n", "k")
COLUMNS = (*REQUIRED, "batch", "dtype", "layout", "bias", "out_dtype", "align_a", "align_b", "op")
MAX_SIZE = 2**31 - 1
MAX_BYTES = 2**48
SPELLINGS = {
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("tfloat32", "tensorfloat32"), "tf32"),
    **dict.fromkeys(("true", "y", "1", "1.0"), "yes"),
    **dict.fromkeys(("false", "n", "0", "0.0", "none"), "no"),
}


def read(path: str | os.PathLike[str]) -> list[Shape]:
    """A file's distinct shapes, in order. Raises `SheetError` with the line and the cause."""
    sheet = Sheet.read(Path(path), REQUIRED)
    shapes = list(dict.fromkeys(shape_in(sheet, row) for row in sheet.records()))
    if not shapes:
        raise sheet.error(sheet.header, "no shapes follow the header")
    return shapes


def record(path: str | os.PathLike[str], counts: Mapping[Shape, int]) -> None:
    """Add call counts to a file, which several processes may do at once.

    Its other rows and columns stay. Shapes that our kernels cannot run are left out. A file that
    cannot be read raises `SheetError` and is left as it is.
    """
    path = Path(path).resolve()
    if path.exists() and not path.is_file():
        raise SheetError(f"{path}: it is not a regular file")
    with locked(path):
        is_new = not path.exists() or path.stat().st_size == 0
        sheet = Sheet.blank(path, COLUMNS[:6]) if is_new else Sheet.read(path, REQUIRED)
        rows = {shape_in(sheet, row): row for row in sheet.records()}
        for shape, count in counts.items():
            if shape.has_kernel:
                row = rows.get(shape) or _append(sheet, shape)
                sheet.set(row, "calls", str(_calls_in(sheet, row) + count))
        write_atomically(path, sheet.to_bytes())


def shape_in(sheet: Sheet, row: Row) -> Shape:
    cells = {column: sheet.get(row, column) for column in COLUMNS}
    try:
        return parse(**cells)
    except ValueError as error:
        raise sheet.error(row, error) from None


def parse(m: str, n: str, k: str, **optional: str) -> Shape:
    """A shape from the text of its columns. An empty one takes its default."""
    dtype = _word("dtype", optional.get("dtype") or Shape.dtype, DTYPES)
    stored = "float32" if dtype == "tf32" else dtype
    out_dtype = _word("out_dtype", optional.get("out_dtype") or stored, (stored, "float32"))
    op = optional.get("op", "")
    work = Op.parse(op)
    shape = Shape(
        _size("m", m),
        _size("n", n),
        _size("k", k),
        _size("batch", optional.get("batch") or "1"),
        dtype,
        _word("layout", optional.get("layout") or Shape.layout, LAYOUTS),
        _word("bias", optional.get("bias") or "no", ("yes", "no")) == "yes",
        None if out_dtype == stored else out_dtype,
        _alignment("align_a", optional.get("align_a"), work.a_dtype or stored),
        _alignment("align_b", optional.get("align_b"), stored),
        op,
    )
    if work.fusion.gated and shape.n % 2:
        raise ValueError(f"n counts gate and up together, so for {op} it must be even, not {n}")
    if work.a_dtype and stored != "float32":
        raise ValueError(f"dtype is b's, so for {op} it must be float32 or tf32, not {dtype}")
    if shape.input_bytes + shape.result_bytes > MAX_BYTES:
        raise ValueError(f"{shape} is too large for any GPU's memory")
    return shape


def _size(name: str, text: str) -> int:
    size = whole_number(name, text)
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"{name} must be from 1 to {MAX_SIZE}, not {text}")
    return size


def _word(name: str, text: str, allowed: Sequence[str]) -> str:
    word = text.lower().removeprefix("torch.")
    word = SPELLINGS.get(word, word)
    if word not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(dict.fromkeys(allowed))}, not {text!r}")
    return word


def _alignment(name: str, text: str | None, dtype: str) -> int | None:
    if not text:
        return None
    allowed = (4, 8, VECTOR_BYTES) if dtype == "float32" else (2, 4, 8, VECTOR_BYTES)
    return int(_word(name, str(whole_number(name, text)), list(map(str, allowed))))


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
