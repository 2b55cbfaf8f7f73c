"""CSV files as people and spreadsheets save them: any common encoding, separator and preamble."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

SEPARATORS = ",;\t|"
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,. '_])\d{3}(\1\d{3})*")
PLAIN_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d{1,2})?")
# A spreadsheet's error values, such as #N/A and #REF!, are bad rows and not comments.
COMMENT = re.compile(r"```|#(?!N/A$|[A-Z/0]+[!?]$)")


class SheetError(ValueError):
    """A file that cannot be read. The message names the file, the line and the cause."""


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass
class Sheet:
    """Every row of a file, titles and notes included, so that it can be written back whole."""

    path: Path
    separator: str
    rows: list[Row]
    header: Row

    @staticmethod
    def read(path: Path, required: Sequence[str]) -> "Sheet":
        """The header is the first row that, under some separator, names the required columns."""
        text = _decode(path)
        for separator in SEPARATORS:
            rows = list(_rows(path, text, separator))
            for row in rows:
                if set(required) <= set(map(_name, row.cells)):
                    return Sheet(path, separator, rows, row)
        raise SheetError(f"{path}: no line names the columns {', '.join(required)}")

    @staticmethod
    def blank(path: Path, columns: Sequence[str]) -> "Sheet":
        header = Row(1, list(columns))
        return Sheet(path, ",", [header], header)

    @property
    def columns(self) -> list[str]:
        return [_name(cell) for cell in self.header.cells]

    def records(self) -> Iterator[Row]:
        """The rows under the header, without blank ones, comments and repeats of the header."""
        for row in self.rows[self.rows.index(self.header) + 1 :]:
            cells = [_clean(cell) for cell in row.cells]
            if not any(cell.strip("-: ") for cell in cells) or COMMENT.match(cells[0]):
                continue
            if any(cells[len(self.header.cells) :]):
                counts = f"{len(cells)} values, and the header has {len(self.header.cells)}"
                raise self.error(row, f"it has {counts}")
            if list(map(_name, cells)) != self.columns[: len(cells)]:
                yield row

    def get(self, row: Row, column: str) -> str:
        """A cell without its padding. Empty if the row or the file lacks it."""
        if self.columns.count(column) > 1:
            raise self.error(self.header, f"the column {column} appears more than once")
        return _clean(dict(zip(self.columns, row.cells, strict=False)).get(column, ""))

    def set(self, row: Row, column: str, text: str) -> None:
        if column not in self.columns:
            self.header.cells.append(column)
        row.cells.extend([""] * (len(self.header.cells) - len(row.cells)))
        row.cells[self.columns.index(column)] = text

    def append(self) -> Row:
        self.rows.append(Row(self.rows[-1].line + 1, []))
        return self.rows[-1]

    def error(self, row: Row, cause: object) -> SheetError:
        return SheetError(f"{self.path}, line {row.line}: {cause}")

    def to_bytes(self) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.separator, lineterminator="\n")
        writer.writerows(row.cells for row in self.rows)
        return text.getvalue().encode()


def whole_number(name: str, text: str) -> int:
    """Reads 4096, "4,096", "4 096", 4096.0 and 4.096e3."""
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        both = text[:-4], text.replace(".", "")
        raise ValueError("{} is {!r}, which could be {} or {}: write one".format(name, text, *both))
    if GROUPED_DIGITS.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if PLAIN_NUMBER.fullmatch(text.lower()):
        value = Decimal(text.replace(",", "."))
        if value == int(value):
            return int(value)
    raise ValueError(f"{name} must be a whole number, not {text!r}")


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SheetError(f"{path}: {error.strerror}") from None
    if data.startswith(b"PK\x03\x04"):
        raise SheetError(f"{path}: it is a workbook or an archive; save the sheet as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:  # only notes can be other than ASCII, so any code page will do
        return data.decode("cp1252", errors="replace")


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    lines = io.StringIO(text.replace("\0", ""), newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise SheetError(f"{path}, line {line}: {error}") from None


def _clean(cell: str) -> str:
    """Full-width digits and non-breaking spaces become plain, and invisible marks go."""
    plain = unicodedata.normalize("NFKC", cell)
    return "".join(c for c in plain if unicodedata.category(c) != "Cf").strip()


def _name(cell: str) -> str:
    """A heading as an identifier: "Out dtype" is out_dtype, and "M (tokens)" is m."""
    words = re.sub(r"[(\[].*", "", _clean(cell).lower())
    return re.sub(r"\W+", "_", words).strip("_")
