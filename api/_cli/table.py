"""Reads a table of numbers from a `.npy` file, or from delimited text as people and spreadsheets save it.

Nothing is guessed where a wrong guess would change a number: such a file is refused, with the line and the value.
"""

from __future__ import annotations

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.protos.errors import InvalidArgumentError, NotFoundError

_DELIMITERS = "\t;|, "
_SAMPLE_LINES = 200
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKED_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_PLAIN_CHARACTERS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{NO-BREAK SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "\N{THIN SPACE}": " ",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{ZERO WIDTH NO-BREAK SPACE}": None,
        "\N{ZERO WIDTH SPACE}": None,
        "\N{SUBSTITUTE}": None,
    }
)


class Table(NamedTuple):
    """At least two rows and two columns of finite numbers, and a name for each column."""

    names: list[str]
    values: NDArray[np.float64]
    left_out: tuple[str, ...] = ()  # The file's columns of words.


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Notation:
    """A way to write numbers: one decimal mark, with the other, a space or an apostrophe between thousands."""

    def __init__(self, mark: str, group: str) -> None:
        whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)"
        self._pattern = re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d+|\.)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")
        self._to_python = str.maketrans({mark: ".", group: None, " ": None, "'": None})

    def read(self, cell: str) -> float | None:
        return float(cell.translate(self._to_python)) if self._pattern.fullmatch(cell) else None


NOTATIONS = {"point": _Notation(".", ","), "comma": _Notation(",", ".")}


def read_table(path: Path, *, decimal: str | None = None) -> Table:
    """Reads `path`. `decimal` is a key of `NOTATIONS`, for a file that does not show which it uses."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise NotFoundError(f"{path}: there is no such file") from None
    except OSError as error:
        raise InvalidArgumentError(f"{path}: {error.strerror}") from None
    try:
        table = _from_npy(content) if content.startswith(np.lib.format.MAGIC_PREFIX) else _from_text(content, decimal)
        rows, columns = table.values.shape
        if rows < 2 or columns < 2:
            raise ValueError(f"a table needs at least 2 rows and 2 columns, and this one is {rows} by {columns}")
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    return table


def _numbered_names(count: int) -> list[str]:
    return [f"column {number}" for number in range(1, count + 1)]


def _from_npy(content: bytes) -> Table:
    try:
        array = np.load(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise ValueError(f"this .npy file is damaged or holds Python objects ({error})") from None
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise ValueError(f"expected a 2-D array of real numbers, not shape {array.shape} and dtype {array.dtype}")
    values = array.astype(np.float64)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(f"element [{row}, {column}] is {values[row, column]}; fill it in or remove its row")
    return Table(_numbered_names(values.shape[1]), values)


def _from_text(content: bytes, decimal: str | None) -> Table:
    lines = io.StringIO(_decode(content).translate(_PLAIN_CHARACTERS), newline=None).readlines()
    delimiter = max(_DELIMITERS, key=lambda candidate: _fit(lines[:_SAMPLE_LINES], candidate))
    header, rows = _split_off_header(list(_rows(lines, delimiter)))
    columns = _used_columns(header, rows)
    numbered = _numbered_names(columns[-1] + 1)
    titles = {column: " ".join(_cell(header, column).split()) or numbered[column] for column in columns}
    words = [column for column in columns if header and _only_words(rows, column)]
    columns = [column for column in columns if column not in words]
    names = [titles[column] for column in columns]
    rows = [_Row(row.line, [_cell(row.cells, column) for column in columns]) for row in rows]
    decimal = decimal or _decimal_mark(rows, delimiter)
    values = [
        [_number(cell, decimal, line, name) for cell, name in zip(cells, names, strict=True)] for line, cells in rows
    ]
    return Table(names, np.array(values), tuple(titles[column] for column in words))


def _decode(content: bytes) -> str:
    encoding = next((name for marks, name in _MARKED_ENCODINGS.items() if content.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        # Legacy code pages all agree on digits, so the worst that a wrong one does is misspell a column's name.
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError("this is neither text nor a .npy file; save the table as CSV")
    return text


def _rows(lines: list[str], delimiter: str) -> Iterator[_Row]:
    """The rows that hold anything, less their empty cells on the right."""
    # "#N/A" is a spreadsheet's missing value, so only a "#" that stands alone starts a comment.
    uncommented = ("" if line.split(maxsplit=1)[:1] == ["#"] else line for line in lines)
    if delimiter == " ":
        uncommented = (line.replace("\t", " ") for line in uncommented)
    reader = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; look for a quote that is never closed") from None


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _numeric(cells: list[str]) -> list[bool]:
    """For each cell that is not empty, whether it is a number in either notation."""
    return [any(notation.read(cell) is not None for notation in NOTATIONS.values()) for cell in cells if cell]


def _fit(lines: list[str], delimiter: str) -> float:
    """How well `delimiter` cuts the lines into numbers."""
    try:
        rows = [_numeric(row.cells) for row in _rows(lines, delimiter)]
    except ValueError:
        return 0
    return sum(sum(row) / len(row) for row in rows if len(row) > 1)


def _split_off_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The columns' names, if there are any, and the rows of data. Titles above them are dropped."""
    header: list[str] = []
    start = 0
    for index, (line, cells) in enumerate(rows):
        numeric = _numeric(cells)
        if sum(numeric) > 1:
            if not header and _are_positions(cells) and not _whole_numbers(rows[index + 1 :]):
                raise ValueError(
                    f"line {line}: {', '.join(cells[:4])} could be column names or data; "
                    "put a line of names in its place or above it"
                )
            break
        # Words right under a header that is as wide as they are must be a bad row, such as one of missing values.
        follows_header = bool(header) and line == rows[start - 1].line + 1
        if not any(numeric) and len(numeric) >= max(2, sum(map(bool, header)) + follows_header):
            header, start = cells, index + 1
        elif not any(numeric) and len(numeric) == 1 and not header:
            start = index + 1
    if start == len(rows):
        raise ValueError("there are no rows of numbers in this file")
    return header, rows[start:]


def _are_positions(cells: list[str]) -> bool:
    """Whether the cells read 0, 1, 2..., which is how pandas writes columns that have no names."""
    filled = [cell for cell in cells if cell]
    return filled == [str(position) for position in range(len(filled))]


def _whole_numbers(rows: list[_Row]) -> bool:
    return all(cell.lstrip("+-").isdigit() for row in rows for cell in row.cells if cell)


def _used_columns(header: list[str], rows: list[_Row]) -> list[int]:
    """The positions of the table's columns, leaving out empty ones and a data frame's row labels."""
    width = len(header) or len(rows[0].cells)
    for line, cells in rows:
        if len(cells) > width:
            raise ValueError(f"line {line}: {_quoted(cells[-1])} is in column {len(cells)}, but the table has {width}")
    columns = [column for column in range(width) if _cell(header, column) or any(_cell(r.cells, column) for r in rows)]
    # pandas and R write row labels as a first column with no name.
    if header and not header[0] and _counts_rows([row.cells[0] for row in rows]):
        columns.remove(0)
    return columns


def _only_words(rows: list[_Row], column: int) -> bool:
    """Whether a column has text and no digit. One with digits was meant as numbers, so its faults are reported."""
    text = "".join(_cell(row.cells, column) for row in rows)
    return bool(text) and not any(map(str.isdigit, text))


def _counts_rows(cells: list[str]) -> bool:
    return all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)


def _decimal_mark(rows: list[_Row], delimiter: str) -> str:
    """The notation of the first number that only one of them can read."""
    doubtful: tuple[int, str] | None = None
    for line, cells in rows:
        for cell in cells:
            point, comma = NOTATIONS["point"].read(cell), NOTATIONS["comma"].read(cell)
            if (point is None) != (comma is None):
                return "comma" if point is None else "point"
            # 1.234 means what it means to a program, except among semicolons: those come with decimal commas.
            if point != comma and ("," in cell or delimiter == ";"):
                doubtful = doubtful or (line, cell)
    if doubtful:
        line, cell = doubtful
        raise ValueError(
            f"line {line}: {cell!r} could have decimals or thousands; pass --decimal point or --decimal comma"
        )
    return "point"


def _number(cell: str, decimal: str, line: int, name: str) -> float:
    value = NOTATIONS[decimal].read(cell)
    if value is not None and math.isfinite(value):
        return value
    if not cell:
        problem = "has no value; fill it in or remove the row"
    elif value is not None:
        problem = f"is {_quoted(cell)}, which is too large for a 64-bit float"
    elif any(_numeric([cell])):
        problem = f"is {_quoted(cell)}, but the file is being read with a decimal {decimal}"
    else:
        problem = f"is {_quoted(cell)}, which is not a plain number; correct it, or remove its row or column"
    raise ValueError(f"line {line}: {name} {problem}")


def _quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")
