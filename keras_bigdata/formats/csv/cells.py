"""The cells of a CSV or TSV file: its text, separator and header, and numbers as spreadsheets write them."""

import csv
import io
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from keras_bigdata.base.errors import DataError

#: The header must be among this many rows that are not blank.
HEADER_ROWS = 30
FILE_COLUMNS = ("file", "filename", "file_name", "filepath", "file_path", "path")
USUAL_NAMES = (*FILE_COLUMNS, "split", "class", "label", "labels", "target")

Row = tuple[int, list[str]]

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
# A number or a file name with its suffix is a value, never a column's name.
_VALUE = re.compile(rf"{_NUMBER.pattern}|.+\.(np[yz]|h5|hdf5?|png|jpe?g|wav|dat|bin|pkl|mat)", re.IGNORECASE)
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x19]")
_OTHER_FILES = (
    ((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"), "a spreadsheet workbook or a zip file. Export the sheet as CSV"),
    ((b"\x1f\x8b",), "compressed with gzip. Unpack it"),
    ((b"version https://git-lfs",), "a Git LFS pointer, not the table. Fetch it with `git lfs pull`"),
    ((b"<!doctype", b"<!DOCTYPE", b"<html", b"<HTML", b"<?xml"), "a web page. Download the table itself"),
)


def fold(name: str) -> str:
    """A column's name without what people vary: letter case, and spaces against underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold().strip().lstrip("# "))


def decode_text(data: bytes, path: str) -> str:
    from charset_normalizer import from_bytes

    for starts, what in _OTHER_FILES:
        if data[:200].lstrip().startswith(starts):
            raise DataError(f"{path} is {what}.")
    # What decodes is taken, Unicode first. Judged by their looks, short tables often pass for another encoding.
    unicode = json.detect_encoding(data)
    encodings = ["utf_8", "cp1252"] if unicode == "utf-8" else [unicode.removesuffix("-sig")]
    decoded = from_bytes(
        data, cp_isolation=encodings, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if decoded is None:
        raise DataError(
            f"{path} holds binary data, or text in another encoding than UTF-8, UTF-16, UTF-32 or "
            "Windows-1252. Save it as CSV in UTF-8."
        )
    return plain_text(str(decoded), path)


def plain_text(text: str, path: str) -> str:
    """`text` without the marks that nobody sees."""
    text = text.rstrip("\0\x1a")
    if _NOT_TEXT.search(text):
        raise DataError(f"{path} is not a table: it holds binary data. Save it as CSV, or rename it.")
    # macOS writes an accent as a character of its own, which would make one class look like two.
    return unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "")


def split_cells(text: str, path: str) -> tuple[str, list[Row]]:
    """The separator, and the line number and cells of each row that is not blank."""
    if stated := re.match(r'"?sep=(.)"?[^\w\r\n]*(?=[\r\n])', text, re.IGNORECASE):
        separator, text = stated[1], text[stated.end() :]
    else:
        # Commas come last since they also occur in numbers; a single column has no separator.
        separator = max("\t;,|\0", key=lambda candidate: _fit(text[: 1 << 16], candidate))
    return separator, split_rows(text, separator, path)


def split_rows(text: str, separator: str, path: str) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(_rows(text, separator, strict=True))
    except csv.Error as error:
        if not rows and _is_all_data(first := text.partition("\n")[0]):
            raise _no_header(path, 1, first) from error
        line = rows[-1][0] if rows else 0
        raise DataError(
            f"{path} cannot be split into cells after line {line}: {error}. Look there for a quote that is "
            "not closed. A quote inside a cell is written twice."
        ) from error
    return rows


def _rows(text: str, separator: str, strict: bool) -> Iterator[Row]:
    if strict:
        # People leave spaces after a closing quote, which a strict reader would refuse.
        text = re.sub(rf'(?<=[^"{re.escape(separator)}\s])" +(?={re.escape(separator)}|[\r\n]|$)', '"', text)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield line, cells
        line = reader.line_num + 1


def _fit(text: str, separator: str) -> float:
    """How well a separator explains the text: the share of rows with the usual number of cells."""
    if separator == "\0":
        return 0.01
    try:
        rows = [cells for _, cells in islice(_rows(text, separator, strict=False), 200)]
    except csv.Error:
        return 0
    wide = [cells for cells in rows if len(cells) > 1]
    # The header has the separator too, which tells it from a decimal comma or a mark inside names.
    # pandas heads an index and unnamed columns with ",0,1".
    if not wide or (all(_NUMBER.fullmatch(cell) for cell in wide[0] if cell) and rows[0][:2] != ["", "0"]):
        return 0
    body = rows[rows.index(wide[0]) :]
    usual = Counter(map(len, wide)).most_common(1)[0][1]
    return usual / len(rows) if len(wide) * 2 >= len(body) else 0


def find_header(rows: list[Row], expected: Collection[str], path: str) -> int:
    """Which row names the columns. `expected` are folded names that a header is likely to have."""
    if not rows:
        raise DataError(f"{path} is empty. A table needs a row of column names, then a row for each sample.")
    sample = [cells for _, cells in rows[: 10 * HEADER_ROWS]]
    widths = Counter(_width(cells) for cells in sample)
    usual = max(widths, key=lambda width: (widths[width], width))

    def is_value(number: int) -> bool:
        """A word that comes back further down its column is a label, though it reads like a name."""
        cells = sample[number]
        place = next(at for at, cell in enumerate(cells) if fold(cell) in expected)
        return any(other[place : place + 1] == [cells[place]] and other != cells for other in sample)

    def may_follow_title(number: int) -> bool:
        full = sum(_width(cells) >= usual for cells in sample[:number])
        if full and rows[number][0] == rows[number - 1][0] + 1:
            # Right below a full row, this could as well be the first sample.
            alone = sum(fold(cell) in (*expected, *USUAL_NAMES) for cell in sample[number]) == 1
            return full == 1 and not (alone and any(map(_VALUE.fullmatch, sample[number])))
        return True

    # A title is narrower than the table, or lacks the names that a row below it has.
    named = {
        number: (_width(cells) >= usual, count)
        for number, cells in enumerate(sample[:HEADER_ROWS])
        if (count := sum(fold(cell) in expected for cell in cells))
        and (_width(cells) > 1 or usual == 1)
        and not is_value(number)
        and may_follow_title(number)
    }
    if named:
        return max(named, key=named.__getitem__)
    for number, cells in enumerate(sample[:HEADER_ROWS]):
        if _width(cells) < usual or (usual == 1 and cells[0].startswith("#") and len(rows) > 1):
            continue
        values = [_VALUE.fullmatch(cell) for cell in cells if cell]
        if any(values) and number and _width(sample[number - 1]) > 1:
            return number - 1
        if (all(values) and cells[0]) or _is_sample(cells, sample[number + 1 :]):
            break
        return number
    raise _no_header(path, rows[number][0], cells[0])


def _no_header(path: str, line: int, start: str) -> DataError:
    return DataError(
        f"{path} has no row of column names: line {line} starts with {start[:40]!r}. Add a first line that "
        "names the columns, such as file,class, and put commas between the cells. If each row is the numbers "
        "of one sample, read the file with np.loadtxt and save it with np.save."
    )


def _is_all_data(text: str) -> bool:
    """Whether a line is all numbers, whatever parts them. No separator is found in a table that starts so."""
    parts = re.findall(r'[^\s,;|"]+', text)
    return bool(parts) and all(_is_datum(part) or is_missing(part) for part in parts)


def _is_sample(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row that stands where the header should is like the rows below it, and so one of them."""
    if not cells[0]:
        return False
    if (all_data := _is_all_data(" ".join(cells))) or _width(cells) == 1:
        return all_data
    columns = [
        [row[place] for row in below if place < len(row) and row != cells] for place in range(len(cells))
    ]
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell]
    if any(_is_file_name(cell) and column and all(map(_is_file_name, column)) for cell, column in pairs):
        return True
    serial = [cell for cell, column in pairs if _is_serial(cell, column)]
    # Years or wavelengths can name columns, but then some other name is a word that its column never holds.
    repeated = all(
        _is_datum(cell) or is_missing(cell) or cell in (*column, *serial) for cell, column in pairs
    )
    return repeated and (bool(serial) or any(map(_is_datum, cells)))


def _is_serial(cell: str, column: list[str]) -> bool:
    """Whether the column's cells differ from this one only in their digits, as ids and dates do, or their stem."""
    forms = {re.sub(r".+(?=\.[a-z]\w{1,3}$)|\d+", "0", each) for each in (cell, *column)}
    return bool(column) and len(forms) == 1 and "0" in forms.pop()


def _is_datum(cell: str) -> bool:
    return bool(marks_of(cell)) or cell.lower() in ("true", "false")


def _is_file_name(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell)) and not _NUMBER.fullmatch(cell)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end that spreadsheets pad with."""
    return max(at for at, cell in enumerate(cells) if cell) + 1


#: What people and programs write for a value that they lack.
MISSING = frozenset({"na", "n/a", "n.a.", "null", "none", "-", "--", "?", ".", "<na>", "\u2013", "\u2014"})

_SPACES = " '\u2019\u00a0\u202f\u2009"


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{2,3}})*[{group}{_SPACES}]\d{{3}}"
    digits = rf"(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(
        rf"[-+\u2212]?(?:(?:{digits})(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII
    )


# (1,2) is more likely a pair, and (1) a name.
_IN_BRACKETS = re.compile(r"\([\d., ]*\d[.,]\d\d+\)|\([\d,]+\.\d\)")
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    ".": str.maketrans("\u2212", "-", "," + _SPACES),
    ",": str.maketrans("\u2212,", "-.", "." + _SPACES),
}


def marks_of(cell: str) -> str:
    """The decimal marks under which `cell` is a number: "", ".", "," or both."""
    cell = _usual(cell)
    return "".join(mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell))


def plain_number(cell: str, mark: str) -> str:
    """`cell` as Python writes a number."""
    return _usual(cell).translate(_PLAIN[mark])


def _usual(cell: str) -> str:
    """Without full-width digits, and with the (2.5) or 2.5- of accounts as -2.5."""
    if not cell.isascii() and not any(unicodedata.category(sign) == "No" for sign in cell):
        cell = unicodedata.normalize("NFKC", cell)
    if _IN_BRACKETS.fullmatch(cell):
        return f"-{cell[1:-1]}"
    # 2- is more likely a grade.
    return f"-{cell[:-1]}" if cell.endswith("-") and not cell[:-1].isdigit() else cell


def is_missing(cell: str) -> bool:
    # Spreadsheets write their errors as #N/A, #DIV/0! and the like.
    return cell.lower() in MISSING or (cell.startswith("#") and cell.endswith(("!", "?", "/A")))
