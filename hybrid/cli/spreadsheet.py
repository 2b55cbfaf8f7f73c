"""CSV files as people and spreadsheets save them: any common encoding, separator and preamble."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit

MAX_LINES, MAX_MIB = 500_000, 64
# For a file with no byte order mark. Only notes hold letters beyond ASCII, so one code page will do
# for all, and Latin-1 takes any byte. A guess from statistics misreads short files.
ENCODINGS = "utf-8", "cp1252", "latin-1"
SEPARATORS = ",;\t|"
LINE_ENDS = "\r\n"
LINE = re.compile(r"[^\r\n]*(?:\r\0*\n|[\r\n])|[^\r\n]+")
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,. '_])\d{3}(\1\d{3})*")
PLAIN_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d{1,2})?")
STARTS_A_NUMBER = re.compile(r"\s*\d")
# A spreadsheet's error values, such as #N/A and #REF!, are bad rows and not comments.
COMMENT = re.compile(r"```|#(?!N/A$|[A-Z/0]+[!?]$)")
UNCLOSED = 'a quote (") is not closed'


class SheetError(ValueError):
    """A file that cannot be read. The message names the file, the line and the cause."""


@dataclass(eq=False, slots=True)
class Row:
    line: int
    cells: list[str]
    text: str  # as the file has it, with its line end

    @property
    def lines(self) -> list[str]:
        return re.findall(r"[^\r\n]+", self.text)

    @property
    def line_end(self) -> str:
        return self.text[len(self.text.rstrip(LINE_ENDS)) :]

    def is_open(self, separator: str) -> bool:
        """Whether it ends inside quotes, and so would take in the next line."""
        return '"' in self.text and len(list(_reader([*self.lines, "next"], separator))) == 1


class Encoding(NamedTuple):
    name: str = "utf-8"
    byte_order_mark: bytes = b""


@dataclass
class Sheet:
    """Every row of a file, titles and notes included. What is not set goes back byte for byte."""

    path: Path
    separator: str
    rows: list[Row]
    header: Row
    encoding: Encoding
    columns: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.columns = [_name(cell) for cell in self.header.cells]

    @staticmethod
    def read(path: Path, required: Sequence[str]) -> "Sheet":
        """The header is the first row that, under some separator, names the required columns.

        Those hold numbers.
        """
        text, encoding = _decode(_bytes_of(path))
        lines = LINE.findall(text)
        if len(lines) > MAX_LINES:
            raise SheetError(f"{path}: it has {len(lines):,} lines, and the limit is {MAX_LINES:,}")
        hint = ""
        for separator in (x for x in SEPARATORS if x in text):
            rows = list(_rows(path, lines, separator))
            for row in (row for row in rows if len(row.cells) >= len(required)):
                if set(required) <= set(map(_name, row.cells)):
                    sheet = Sheet(path, separator, rows, row, encoding)
                    sheet._require_no_lost_rows(required)
                    return sheet
            if rows[-1].is_open(separator):
                hint = f"; see line {rows[-1].line}: {UNCLOSED}"
        raise SheetError(f"{path}: no line names the columns {', '.join(required)}{hint}")

    @staticmethod
    def blank(path: Path, columns: Sequence[str]) -> "Sheet":
        header = Row(1, list(columns), ",".join(columns) + "\n")
        return Sheet(path, ",", [header], header, Encoding())

    def records(self) -> Iterator[Row]:
        """The rows under the header, without blank ones, comments and repeats of the header."""
        for row in self.rows[self.rows.index(self.header) + 1 :]:
            cells = [_clean(cell) for cell in row.cells]
            if not any(cell.strip("-: ") for cell in cells) or COMMENT.match(cells[0]):
                continue
            if any(cells[len(self.columns) :]):
                counts = f"{len(cells)} values, and the header has {len(self.columns)}"
                raise self.error(row, f"it has {counts}")
            if any(_name(cell) != name for cell, name in zip(cells, self.columns, strict=False)):
                yield row

    def get(self, row: Row, column: str) -> str:
        """A cell without its padding. Empty if the row or the file lacks it."""
        if (count := self.columns.count(column)) > 1:
            raise self.error(self.header, f"the column {column} appears more than once")
        place = self.columns.index(column) if count else len(row.cells)
        return _clean(row.cells[place]) if place < len(row.cells) else ""

    def set(self, row: Row, column: str, text: str) -> None:
        """`text` must need no quotes."""
        if column not in self.columns:
            self.columns.append(column)
            self.set(self.header, column, column)
        place, pieces = self.columns.index(column), row.text.rstrip(LINE_ENDS).split(self.separator)
        missing = [""] * (len(self.columns) - len(row.cells))
        row.cells += missing
        pieces += missing
        # A quoted cell is cut into several pieces by the separators that it holds.
        *before, width = (1 + cell.count(self.separator) for cell in row.cells[: place + 1])
        pieces[sum(before) : sum(before) + width] = [text]
        row.cells[place], row.text = text, self.separator.join(pieces) + row.line_end

    def append(self) -> Row:
        last, line_end = self.rows[-1], self.header.line_end or "\n"
        if not last.line_end:
            last.text += line_end
        self.rows.append(Row(last.line + 1, [""], line_end))
        return self.rows[-1]

    def error(self, row: Row, cause: object) -> SheetError:
        return SheetError(f"{self.path}, line {row.line}: {cause}")

    def require_editable(self) -> None:
        """These two faults do no harm until something is added."""
        if self.rows[-1].is_open(self.separator):
            raise self.error(self.rows[-1], UNCLOSED)
        if "\0" in self.header.text:
            cause = "its header holds NULs, as in UTF-16 with no byte order mark; save it as UTF-8"
            raise SheetError(f"{self.path}: {cause}")

    def to_bytes(self) -> bytes:
        """Raises `SheetError` rather than make a file that could not be read again."""
        text = "".join(row.text for row in self.rows)
        data = self.encoding.byte_order_mark + text.encode(self.encoding.name)
        if self.rows[-1].line > MAX_LINES or len(data) > MAX_MIB << 20:
            raise SheetError(f"{self.path}: it would pass {MAX_LINES:,} lines or {MAX_MIB} MiB")
        return data

    def _require_no_lost_rows(self, numeric: Sequence[str]) -> None:
        """A stray quote makes one cell of all that follows, up to the next quote or the end."""
        places = [self.columns.index(column) for column in numeric]

        def has_numbers(cells: list[str]) -> bool:
            return all(i < len(cells) and STARTS_A_NUMBER.match(cells[i]) for i in places)

        for row in self.rows[self.rows.index(self.header) :]:
            if '"' in row.text and len(lines := row.lines) > 1:
                listed = sum(has_numbers(next(_reader([line], self.separator))) for line in lines)
                if listed > has_numbers(row.cells) or row.is_open(self.separator):
                    raise self.error(row, f"{UNCLOSED}, so the rows after it would be lost")


def whole_number(name: str, text: str) -> int:
    """Reads 4096, "4,096", "4 096", 4096.0 and 4.096e3."""
    if text.isdecimal() and len(text) < 20:
        return int(text)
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


def _bytes_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read((MAX_MIB << 20) + 1)
    except OSError as error:
        raise SheetError(f"{path}: {error.strerror}") from None
    if not data:
        raise SheetError(f"{path}: it is empty")
    if data.startswith(b"PK\x03\x04"):
        raise SheetError(f"{path}: it is a workbook or an archive; save the sheet as CSV")
    if len(data) > MAX_MIB << 20:
        raise SheetError(f"{path}: it is larger than the limit of {MAX_MIB} MiB")
    return data


def _decode(data: bytes) -> tuple[str, Encoding]:
    decoded = UnicodeDammit(data, user_encodings=list(ENCODINGS))
    encoding = Encoding(str(decoded.original_encoding), data.removesuffix(decoded.markup))
    return str(decoded.unicode_markup), encoding


def _reader(lines: Iterable[str], separator: str) -> Any:
    without_nuls = (line.replace("\0", "") for line in lines)
    return csv.reader(without_nuls, delimiter=separator, skipinitialspace=True)


def _rows(path: Path, lines: Sequence[str], separator: str) -> Iterator[Row]:
    reader, start = _reader(lines, separator), 0
    try:
        for cells in reader:
            yield Row(start + 1, cells, "".join(lines[start : reader.line_num]))
            start = reader.line_num
    except csv.Error as error:  # a cell is too long
        cause = UNCLOSED if reader.line_num > start + 1 else error
        raise SheetError(f"{path}, line {start + 1}: {cause}") from None


def _clean(cell: str) -> str:
    """Full-width digits and non-breaking spaces become plain, and invisible marks go."""
    if cell.isascii():
        return cell.strip()
    plain = unicodedata.normalize("NFKC", cell)
    return "".join(c for c in plain if unicodedata.category(c) != "Cf").strip()


def _name(cell: str) -> str:
    """A heading as an identifier: "Out dtype" is out_dtype, and "M (tokens)" is m."""
    words = re.sub(r"[(\[].*", "", _clean(cell).lower())
    return re.sub(r"\W+", "_", words).strip("_")
