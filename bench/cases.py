"""The benchmark's cases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hybrid.dispatch.op import Op
from hybrid.dispatch.shape import DTYPES, Shape
from hybrid.shapes import REQUIRED, shape_in
from hybrid.spreadsheet import Sheet

CASES_FILE = Path(__file__).with_name("cases.csv")


class Case(NamedTuple):
    group: str
    shape: Shape
    note: str


SUSTAINED = Case("sustained", Shape(8192, 8192, 8192), "seconds of continuous load")
PRENORM = [
    Case("prenorm", Shape(8192, 24, 28672, dtype=dtype, op="reduce_sumsq_of_bfloat16"), note)
    for dtype, note in [("tf32", "HC-prenorm, TF32 allowed"), ("float32", "HC-prenorm")]
]


def load(path: Path = CASES_FILE, groups: Sequence[str] = ()) -> tuple[list[Case], list[str]]:
    """The cases of some groups, or of all, and the groups that hybrid has no operation for."""
    sheet = Sheet.read(path, ("group", "op", "dtype", *REQUIRED))
    cases, left_out = [], []
    for row in sheet.records():
        group = sheet.get(row, "group")
        if _is_op(sheet.get(row, "op")) and sheet.get(row, "dtype") in DTYPES:
            cases.append(Case(group, _as_torchs(shape_in(sheet, row)), sheet.get(row, "note")))
        elif group not in left_out:
            left_out.append(group)
    known = list(dict.fromkeys(case.group for case in (*cases, *PRENORM, SUSTAINED)))
    for group in groups:
        if group not in known:
            raise ValueError(f"--group must be one of {', '.join(known)}, not {group!r}")
    if groups or path == CASES_FILE:
        cases += PRENORM
    return [case for case in cases if not groups or case.group in groups], left_out


def _is_op(text: str) -> bool:
    try:
        Op.parse(text)
    except ValueError:
        return False
    return True


def _as_torchs(shape: Shape) -> Shape:
    """torch fuses only the tanh form of GELU with a bias, so every contender computes that."""
    return replace(shape, op="gelu_tanh") if shape.bias and shape.op == "gelu" else shape
