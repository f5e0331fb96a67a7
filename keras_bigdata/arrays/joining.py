"""Labels from a table, joined to samples on the table's `file` column."""

import os
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.finder import Finder
from keras_bigdata.formats.container import listed
from keras_bigdata.formats.shard import Values
from keras_bigdata.formats.stack import Stack
from keras_bigdata.base.errors import DataError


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

    def where(self, line: int) -> str:
        for table in self.tables:
            if line < len(table):
                break
            line -= len(table)
        return str(table.where(line))

    def about(self, paths: list[str]) -> list[list[int]]:
        """For each path, the lines that name it most closely. Lines about other files are passed over."""
        distinct = {path: number for number, path in enumerate(dict.fromkeys(paths))}
        finder = Finder(list(distinct))
        matches = list(
            map(finder.find, self.cells, (table.path for table in self.tables for _ in range(len(table))))
        )
        lines: list[list[int]] = [[] for _ in distinct]
        vague: dict[int, int] = {}
        for line, match in enumerate(matches):
            if len(match.numbers) > 1:
                vague.setdefault(id(match), line)
            elif match.numbers:
                own = lines[match.numbers[0]]
                if not own or match.closeness > matches[own[0]].closeness:
                    own[:] = [line]
                elif match.closeness == matches[own[0]].closeness:
                    own.append(line)
        for line in vague.values():
            if not all(lines[number] for number in matches[line].numbers):
                first, second = (finder.names[number] for number in matches[line].numbers[:2])
                raise DataError(
                    f"{self.where(line)} names {self.cells[line]}, which could be {first} or {second}. "
                    "Write enough of the path to tell them apart."
                )
        return [lines[distinct[path]] for path in paths]


def _of_samples(stacks: list[Stack], lines: _Lines, values: np.ndarray) -> list[int]:
    samples = [(stack, row) for stack in stacks for row in range(len(stack))]
    paths = [
        os.path.join(stack.path, name) if stack.path else name for stack in stacks for name in stack.names
    ]
    found = lines.about(paths)
    for (stack, row), own in zip(samples, found, strict=True):
        if not own:
            example = f" (it has names such as {lines.cells[0]!r})" if lines.cells else ""
            raise DataError(
                f"{stack.label(row)} has no line in {lines.path}{example}. Add its label there, or leave "
                "that sample out."
            )
        for line in own[1:]:
            if values[line] != values[own[0]]:
                raise DataError(
                    f"{lines.where(line)} gives {lines.cells[line]} the label {values[line]}, but "
                    f"{lines.where(own[0])} gives it {values[own[0]]}. Keep one line for each sample."
                )
    return [own[0] for own in found]


def _of_shards(lead: DiskArray, lines: _Lines) -> list[int] | None:
    """Each file's lines: by their `row` column if there is one, else as they come."""
    found = lines.about(lead.files)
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
