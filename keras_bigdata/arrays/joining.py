"""Labels from a table, joined to samples on the table's `file` column."""

import os
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.formats.entry import listed
from keras_bigdata.formats.piece import Values
from keras_bigdata.formats.stack import Stack
from keras_bigdata.storage.errors import DataError


def joined_on_file(lead: DiskArray, labels: DiskArray) -> DiskArray | None:
    """The table columns `labels` in the order of `lead`; None where the tables' own order is all there is."""
    columns: list[Any] = labels._pieces
    stacks = [piece for piece in lead._pieces if isinstance(piece, Stack)]
    unnamed = [column.table for column in columns if column.table.file_column() is None]
    if stacks and unnamed:
        raise DataError(
            f"{unnamed[0].path} has no column 'file', so nothing says which sample a line belongs to. Name "
            f"the column of file names 'file'; the columns are {listed(unnamed[0].names)}."
        )
    if unnamed or not lead.files or lead.files == labels.files:
        return None
    lines = _Lines(columns)
    values = labels[:]
    rows = _of_samples(stacks, lines, values) if stacks else _of_shards(lead, lines)
    return None if rows is None else DiskArray([Values(values[rows], columns[0].path)], dtype=labels.dtype)


class _Lines:
    """The lines of the tables, found by the file that they name."""

    def __init__(self, columns: list[Any]) -> None:
        self.tables = [column.table for column in columns]
        self.path = self.tables[0].path
        self.cells = [cell for table in self.tables for cell in table.text(table.file_column())]
        self._places = [(table, row) for table in self.tables for row in range(len(table))]
        self._indexes: dict[int, tuple[dict[str, list[int]], list[int]]] = {}

    def where(self, line: int) -> str:
        table, row = self._places[line]
        return str(table.where(row))

    def about(self, path: str) -> list[int]:
        """The lines whose cell is the longest tail of `path`; failing that, suffix and case are ignored."""
        name = _plain(path)
        for number, (of_cell, of_path) in enumerate(_SPELLINGS):
            if number not in self._indexes:
                index: dict[str, list[int]] = {}
                for line, cell in enumerate(self.cells):
                    index.setdefault(of_cell(_plain(cell)), []).append(line)
                self._indexes[number] = index, sorted({cell.count("/") + 1 for cell in index}, reverse=True)
            index, depths = self._indexes[number]
            parts = of_path(name).split("/")
            for depth in depths:
                if lines := index.get("/".join(parts[-depth:])):
                    return lines
        return []


def _plain(path: str) -> str:
    name = unicodedata.normalize("NFC", path).replace("\\", "/")
    while name.startswith(("./", "../", "/")):
        name = name.partition("/")[2]
    return name


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return name if suffix[1:].isdigit() else stem


_SPELLINGS: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
    (str, str),
    (str, _stem),
    (_stem, _stem),
    (lambda name: _stem(name).casefold(), lambda name: _stem(name).casefold()),
]


def _of_samples(stacks: list[Stack], lines: _Lines, values: np.ndarray) -> list[int]:
    rows = []
    owners: dict[int, tuple[str, Stack, int]] = {}
    folder = os.getcwd()
    for stack in stacks:
        for row, name in enumerate(stack.names):
            path = os.path.join(folder, stack.path or "", name)
            found = lines.about(path)
            if not found:
                example = f" (it has names such as {lines.cells[0]!r})" if lines.cells else ""
                raise DataError(
                    f"{stack.label(row)} has no line in {lines.path}{example}. Add its label there, or leave "
                    "that sample out."
                )
            first = found[0]
            for line in found[1:]:
                if values[line] != values[first]:
                    raise DataError(
                        f"{lines.where(line)} gives {lines.cells[line]} the label {values[line]}, but "
                        f"{lines.where(first)} gives it {values[first]}. Keep one line for each sample."
                    )
            owner, other, other_row = owners.setdefault(first, (path, stack, row))
            if owner != path:
                raise DataError(
                    f"{lines.where(first)} names {lines.cells[first]}, which could be "
                    f"{other.label(other_row)} or {stack.label(row)}. Write enough of the path to tell "
                    "them apart."
                )
            rows.append(first)
    return rows


def _of_shards(lead: DiskArray, lines: _Lines) -> list[int] | None:
    """Each file's lines: by their `row` column if there is one, else as they come."""
    found = [lines.about(os.path.abspath(path)) for path in lead.files]
    # The column may name other things, such as the images that the rows were made from.
    if not any(found):
        return None
    numbers = None
    if all("row" in table for table in lines.tables):
        numbers = np.concatenate([table.integers("row") for table in lines.tables])
    rows: list[int] = []
    for path, count, own in zip(lead.files, np.diff(lead._file_starts).tolist(), found, strict=True):
        if len(own) != count:
            raise DataError(
                f"{lines.path} has {len(own):,} lines for {path}, which has {count:,} rows. Give each row a "
                "line, or if each file is one sample, open them with stack=True."
            )
        if numbers is not None:
            own = sorted(own, key=numbers.__getitem__)
            if (wrong := np.flatnonzero(numbers[own] != np.arange(count))).size:
                raise DataError(
                    f"{lines.where(own[wrong[0]])} has row {numbers[own[wrong[0]]]:,} of {path}, where row "
                    f"{wrong[0]:,} is due. Number each file's rows from 0, once each."
                )
        rows += own
    return rows
