"""The benchmark's cases."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hybrid.dispatch.shape import DTYPES, Shape
from hybrid.shapes import REQUIRED, shape_in
from hybrid.spreadsheet import Sheet

CASES_FILE = Path(__file__).with_name("cases.csv")


class Case(NamedTuple):
    group: str
    shape: Shape
    note: str


SUSTAINED = Case("sustained", Shape(8192, 8192, 8192), "seconds of continuous load")


def load(path: Path = CASES_FILE, groups: Sequence[str] = ()) -> tuple[list[Case], list[str]]:
    """The cases of some groups, or of all, and the groups that hybrid has no operation for."""
    sheet = Sheet.read(path, ("group", "op", "dtype", *REQUIRED))
    cases, left_out = [], []
    for row in sheet.records():
        group = sheet.get(row, "group")
        if sheet.get(row, "op") == "matmul" and sheet.get(row, "dtype") in DTYPES:
            cases.append(Case(group, shape_in(sheet, row), sheet.get(row, "note")))
        elif group not in left_out:
            left_out.append(group)
    known = list(dict.fromkeys(case.group for case in cases))
    for group in groups:
        if group not in (*known, SUSTAINED.group):
            raise ValueError(f"--group must be one of {', '.join(known)}, not {group!r}")
    return [case for case in cases if not groups or case.group in groups], left_out
