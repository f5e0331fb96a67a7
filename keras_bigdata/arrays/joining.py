"""Which file a table's cell names, and labels joined to their samples on a table's `file` column."""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.base.errors import DataError, listed
from keras_bigdata.formats.shard import MemoryShard
from keras_bigdata.formats.stack import StackShard


def joined_on_file(primary: DiskArray, labels: DiskArray) -> DiskArray | None:
    """The table columns `labels` in the order of `primary`; None where the tables' own order is all there is."""
    columns: list[Any] = labels.layout.shards
    stacks = [shard for shard in primary.layout.shards if isinstance(shard, StackShard)]
    unnamed = [column.table for column in columns if column.table.file_column() is None]
    if stacks and unnamed:
        raise DataError(
            f"{unnamed[0].path} has no column 'file', so nothing says which sample a line belongs to. Name "
            f"the column of file names 'file'; the columns are {listed(unnamed[0].names)}."
        )
    if unnamed or not primary.files or primary.files == labels.files:
        return None
    lines = _Lines(columns)
    values = labels[:]
    rows = _of_samples(stacks, lines, values) if stacks else _of_shards(primary, lines)
    return (
        None if rows is None else DiskArray([MemoryShard(values[rows], columns[0].path)], dtype=labels.dtype)
    )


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


def _of_samples(stacks: list[StackShard], lines: _Lines, values: np.ndarray) -> list[int]:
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


def _of_shards(primary: DiskArray, lines: _Lines) -> list[int] | None:
    """Each file's lines: by their `row` column if there is one, else as they come."""
    found = lines.about(primary.files)
    # The column may name other things, such as the images that the rows were made from.
    if not any(found):
        return None
    numbers = None
    if all("row" in table for table in lines.tables):
        numbers = np.concatenate([table.integers("row") for table in lines.tables])
    rows: list[int] = []
    for path, count, own in zip(
        primary.files, np.diff(primary.layout.file_starts).tolist(), found, strict=True
    ):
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


class Match(NamedTuple):
    """The numbers of the paths that fit. Of two cells that fit one path, the greater `closeness` is meant."""

    numbers: list[int]
    closeness: tuple[int, int] = (0, 0)


class Finder:
    """Finds a path by its end. All the folders that a cell gives must agree: test/a is never train/a.

    Where no path is spelled as the cell is, the suffix, letter case and a number's leading zeros may differ.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._given = paths
        self._paths = list(map(_normal, _absolute(paths)))
        self._indexes: dict[tuple[int, int], dict[str, list[int]]] = {}
        self._known: dict[tuple[str, str], Match] = {}
        self._spellings = list(_SPELLINGS)
        if len({path.rpartition("/")[2] for path in self._paths}) == 1 < len(paths):
            # As in patient_7/scan.npy, where the folder names the sample.
            self._spellings.append((_loose, lambda path: _loose(posixpath.dirname(path))))

    @cached_property
    def names(self) -> list[str]:
        return short_names(self._given)

    def find(self, cell: str, table_path: str) -> Match:
        if (cell, table_path) not in self._known:
            self._known[cell, table_path] = self._find(_normal(cell), table_path) if cell else Match([])
        return self._known[cell, table_path]

    def _find(self, name: str, table_path: str) -> Match:
        end = name.lstrip("/")
        while end.startswith("../"):
            end = end[3:]
        depth = end.count("/") + 1
        for level, (of_cell, _) in enumerate(self._spellings):
            if numbers := self._index(level, depth).get(of_cell(end)):
                nearest = numbers if len(numbers) == 1 else self._nearest(name, table_path, level, numbers)
                return Match(nearest, (depth, -level))
        return Match([])

    def _index(self, level: int, depth: int) -> dict[str, list[int]]:
        """The paths by their last `depth` steps."""
        if (level, depth) not in self._indexes:
            index: dict[str, list[int]] = {}
            for number, path in enumerate(map(self._spellings[level][1], self._paths)):
                index.setdefault("/".join(path.rsplit("/", depth)[-depth:]), []).append(number)
            self._indexes[level, depth] = index
        return self._indexes[level, depth]

    def _nearest(self, name: str, table_path: str, level: int, numbers: list[int]) -> list[int]:
        """Of paths that end alike, the one that `name` leads to from the files' folder or the table's."""
        of_cell, of_path = self._spellings[level]
        for folder in (self._root, _normal(os.path.dirname(os.path.abspath(table_path)))):
            whole = of_cell(posixpath.normpath(posixpath.join(folder, name)))
            if found := [number for number in numbers if of_path(self._paths[number]) == whole]:
                return found
        return numbers

    @cached_property
    def _root(self) -> str:
        return self._paths[0].removesuffix(_normal(self.names[0]))


def short_names(paths: Sequence[str]) -> list[str]:
    """The paths from the folder that holds them all, which stay true when that folder moves."""
    whole = _absolute(paths)
    folder = os.path.join(os.path.commonpath(list(set(map(os.path.dirname, whole)))), "") if whole else ""
    return [path.removeprefix(folder).replace(os.sep, "/") for path in whole]


def _absolute(paths: Sequence[str]) -> list[str]:
    folder = os.getcwd()
    return [os.path.normpath(os.path.join(folder, path)) for path in paths]


def _normal(name: str) -> str:
    """One spelling for a path that was written on Windows, macOS or Linux."""
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _stem(name: str) -> str:
    stem, suffix = posixpath.splitext(name)
    return name if suffix[1:].isdigit() else stem


def _loose(name: str) -> str:
    """A spreadsheet turns the name 007 into the number 7."""
    folder, slash, last = name.casefold().replace("\xa0", " ").rpartition("/")
    return folder + slash + (last.lstrip("0") or "0" if last.isdigit() else last)


def _loose_stem(name: str) -> str:
    return _loose(_stem(name))


#: How to spell a cell and a path before comparing them, strictest first.
_SPELLINGS: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
    (str, str),
    (str, _stem),
    (_loose, _loose),
    (_loose, _loose_stem),
    (_stem, _stem),
    (_loose_stem, _loose_stem),
]
