"""A long table whose lines repeat but for a counter, read in a few bytes a line."""

import codecs
import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from typing import NamedTuple

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.base.rows import at, slices, smallest_type
from keras_bigdata.formats.csv import MAX_TABLE_BYTES, Table, read_table
from keras_bigdata.formats.csv.cells import Row, decode_text, plain_text, split_cells, split_rows
from keras_bigdata.storage.locations import open_source
from keras_bigdata.storage.source import ByteSource

#: The text that is split at a time. The separator and the header are found in the first of these.
BLOCK_BYTES = 1 << 18
#: In place of a counter's value: the line's cell is the one that its row of the table has.
AS_IN_TABLE = -1


class Lines(NamedTuple):
    """Some lines of the file: for each its number, the row of the table that it is like, and its counter."""

    numbers: range | np.ndarray
    rows: np.ndarray
    counters: np.ndarray


def read_coded(
    path: str | os.PathLike[str], columns: Callable[[Table], Sequence[str]], counter: str, expected: int
) -> tuple[Table, Iterator[Lines]]:
    """A table with one row for all lines that agree in `columns`, and every line in the order of the file.

    All that `Table` knows of comments, titles and numbers holds, since it gets the first line of each kind.
    It may pass its usual limit while it has no more than `expected` rows.
    """
    # What cannot be read in blocks is left to the reader of whole files, which names the cause.
    with closing(open_source(path)) as file, suppress(UnicodeError, _NotInBlocks):
        if file.size > BLOCK_BYTES:
            return _Coder(file.path, _blocks(file), columns, counter).read(expected)
    table = read_table(path)
    return table, iter([_as_they_are(table)])


def _as_they_are(table: Table) -> Lines:
    return Lines(np.array(table.lines, np.int64), np.arange(len(table)), np.full(len(table), AS_IN_TABLE))


class _NotInBlocks(Exception):
    """The text cannot be split into cells a block at a time."""


def _blocks(file: ByteSource) -> Iterator[str]:
    """The text, cut at line ends."""
    decoder, rest = codecs.getincrementaldecoder(json.detect_encoding(bytes(file.read(0, 4))))(), ""
    for run in slices(file.size, BLOCK_BYTES):
        last = run.stop == file.size
        text = rest + decoder.decode(bytes(file.read(run.start, run.stop - run.start)), last)
        end = len(text) if last else text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1
        if not end:
            raise _NotInBlocks
        if not last and '"' in text and text.count('"', 0, end) % 2:
            end = text.rfind("\n", 0, text.rfind('"', 0, end)) + 1 or end
        yield text[:end]
        rest = text[end:]


class _Coder:
    """Gives each kind of line a code, which is its place in `_kinds`."""

    def __init__(
        self, path: str, blocks: Iterator[str], columns: Callable[[Table], Sequence[str]], counter: str
    ) -> None:
        self._path, self._blocks = path, blocks
        head = next(blocks)
        try:
            self._separator, self._head = split_cells(decode_text(head.encode(), path), path)
            table = Table(path, self._separator, self._head)
            self._places = [table.place(name) for name in columns(table)]
            self._counter = table.place(counter) if counter in table else None
        except DataError:
            raise _NotInBlocks from None
        self._width = table.width
        self._next_line = 1 + _line_ends(head)
        self._codes: defaultdict[object, int] = defaultdict(count().__next__)
        self._kinds: list[Row] = []

    def read(self, expected: int) -> tuple[Table, Iterator[Lines]]:
        coded, held = [], 0
        for text in self._blocks:
            known, ends = len(self._kinds), _line_ends(text)
            coded.append(self._of_regular(text, ends) or self._of_any(text))
            self._next_line += ends
            held += sum(len(cell) + 1 for _, cells in self._kinds[known:] for cell in cells)
            if held > MAX_TABLE_BYTES and len(self._kinds) > expected:
                raise _NotInBlocks
        table = Table(self._path, self._separator, self._head + self._kinds)
        return table, self._lines(table, coded)

    def _lines(self, table: Table, coded: list[Lines]) -> Iterator[Lines]:
        whole = _as_they_are(table)
        head = slice(np.searchsorted(whole.numbers, self._head[-1][0], "right"))
        yield Lines(whole.numbers[head], whole.rows[head], whole.counters[head])
        # The table has dropped the kinds that are comments or repeats of the header.
        firsts = np.array([line for line, _ in self._kinds], np.int64)
        rows, kept = np.searchsorted(whole.numbers, firsts), np.isin(firsts, whole.numbers)
        for numbers, codes, counters in coded:
            chosen = kept[codes]
            yield Lines(at(numbers, slice(None))[chosen], rows[codes[chosen]], counters[chosen])

    def _of_regular(self, text: str, lines: int) -> Lines | None:
        """A column at a time, if every line has the header's cells and a counter in plain digits."""
        columns = _columns(text, self._separator, self._width, lines)
        if columns is None or self._counter is None or (counters := _digits(columns[self._counter])) is None:
            return None
        keys = zip(*(columns[place] for place in self._places), strict=True)
        codes = np.fromiter(map(self._codes.__getitem__, keys), np.int64, lines)
        new = np.flatnonzero(codes >= len(self._kinds))
        for line in new[np.unique(codes[new], return_index=True)[1]].tolist():
            cells = [self._plain(column[line]).strip() for column in columns]
            self._kinds.append((self._next_line + line, cells))
        return Lines(range(self._next_line, self._next_line + lines), _narrow(codes), _narrow(counters))

    def _of_any(self, text: str) -> Lines:
        found = []
        for line, cells in self._split(self._plain(text)):
            cell = cells[self._counter] if self._counter is not None and len(cells) == self._width else ""
            counted = cell.isascii() and cell.isdigit() and len(cell) < 19
            key = tuple(cells[place] for place in self._places) if counted else (None, *cells)
            number, code = self._next_line + line - 1, self._codes[key]
            if code == len(self._kinds):
                self._kinds.append((number, cells))
            found.append((number, code, int(cell) if counted else AS_IN_TABLE))
        return Lines(*map(_narrow, np.array(found, np.int64).reshape(-1, 3).T))

    def _plain(self, text: str) -> str:
        try:
            return plain_text(text, self._path)
        except DataError:
            raise _NotInBlocks from None

    def _split(self, text: str) -> list[Row]:
        try:
            return split_rows(text, self._separator, self._path)
        except DataError:
            raise _NotInBlocks from None


def _line_ends(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _columns(text: str, separator: str, width: int, lines: int) -> Sequence[Sequence[str]] | None:
    """The cells of `text` by column, if each of its `lines` is whole and has `width` of them."""
    if not text.endswith(("\n", "\r")):
        return None
    if '"' in text:
        stream = io.StringIO(text, newline="")
        with suppress(csv.Error, ValueError):
            rows = list(csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True))
            if len(rows) == lines and len(rows[0]) == width:
                return list(zip(*rows, strict=True))
        return None
    # Each line end becomes a cell, which shows whether the lines are of one width.
    end = "\r\n" if text.endswith("\r\n") else text[-1]
    cells = text.replace(end, f"{separator}\n{separator}").split(separator)
    if len(cells) != lines * (width + 1) + 1 or cells[width :: width + 1].count("\n") != lines:
        return None
    return [cells[place : -1 : width + 1] for place in range(width)]


def _digits(cells: Sequence[str]) -> np.ndarray | None:
    digits = "".join(cells).replace(" ", "")
    with suppress(OverflowError, ValueError):
        if digits.isascii() and digits.isdigit():
            return np.fromiter(map(int, cells), np.int64, len(cells))
    return None


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(smallest_type(int(values.max(initial=0))))
