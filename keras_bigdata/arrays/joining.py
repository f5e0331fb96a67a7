"""Labels joined to their samples on the names of files in a table or a DataFrame."""

import os
import warnings
from typing import Any

import numpy as np

from keras_bigdata.arrays.concatenation import before_cast, before_recast
from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.file_names import Finder
from keras_bigdata.base.errors import DataError, listed
from keras_bigdata.base.rows import Rows, at
from keras_bigdata.formats.csv import ColumnShard
from keras_bigdata.formats.frames import PROBES, Frame
from keras_bigdata.formats.registry import data_suffixes
from keras_bigdata.formats.shard import MemoryShard
from keras_bigdata.formats.stack import StackShard


def joined_on_file(primary: DiskArray, labels: DiskArray, rows: Rows | None = None) -> DiskArray | None:
    """Table columns in the order of `primary`, or of some `rows` of it. None where their own order is all there is."""
    primary = before_recast(primary)[0]
    shards = list(map(before_cast, before_recast(labels)[0].layout.shards))
    tables = [shard.table for shard in shards if isinstance(shard, ColumnShard)]
    if len(tables) < len(shards):
        return None
    stacks = [shard for shard in primary.layout.shards if isinstance(shard, StackShard)]
    samples = [(stack, row) for stack in stacks for row in range(len(stack))]
    if rows is not None:
        if not stacks:
            return None
        samples = [samples[row] for row in at(rows, slice(None)).tolist()]
    if isinstance(tables[0], Frame):
        lines = _lines_of_frame(tables[0], primary, samples)
    else:
        lines = _lines_of_tables(tables, primary, labels, bool(stacks))
    if lines is None:
        return None
    values = labels[:]
    order = _of_samples(samples, lines, values) if stacks else _of_shards(primary, lines)
    return (
        None if order is None else DiskArray([MemoryShard(values[order], shards[0].path)], dtype=labels.dtype)
    )


#: Samples that have a file or a key of their own, each as a stack and a row in it.
_Samples = list[tuple[StackShard, int]]


def _paths(samples: _Samples) -> list[str]:
    return [os.path.join(stack.path or "", stack.names[row]) for stack, row in samples]


def _lines_of_tables(
    tables: list[Any], primary: DiskArray, labels: DiskArray, stacked: bool
) -> "_Lines | None":
    unnamed = [table for table in tables if table.file_column() is None]
    if stacked and unnamed:
        raise DataError(
            f"{unnamed[0].path} has no column 'file', so nothing says which sample a line belongs to. Name "
            f"the column of file names 'file'; the columns are {listed(unnamed[0].names)}."
        )
    if unnamed or not primary.files or primary.files == labels.files:
        return None
    return _Lines(tables, [cell for table in tables for cell in table.text(table.file_column())])


def _lines_of_frame(frame: Frame, primary: DiskArray, samples: _Samples) -> "_Lines | None":
    """The names to join a DataFrame on. Unlike a table, it need have none: then it is taken as an array is."""
    paths = _paths(samples) or primary.files
    if not paths:
        return None
    finder, stated = Finder(list(dict.fromkeys(paths))), frame.file_column()
    fits = len(frame) == (len(samples) or len(primary))
    step = max(len(frame) // PROBES, 1) if fits else 1
    columns = {
        name: _Lines([frame], frame.text(name))
        for name in frame.names
        if (name == stated or samples or _may_name_shards(frame, name))
        and any(finder.find(cell, frame.path).numbers for cell in frame.text(name, step))
    }
    # In step already, a file may come twice with two labels, as in a list of pairs.
    deciding = [name for name in columns if name == stated or frame.holds_text(name)] or columns
    if fits and samples and any(columns[name].are_in_step(paths) for name in deciding):
        return None
    if stated in columns:
        return columns[stated]
    for name, lines in columns.items():
        if frame.holds_text(name):
            if (samples and name in frame.index_names) or lines.cover(paths):
                return lines
        elif name in deciding and lines.cover(paths):
            if max(map(int, filter(None, lines.cells))) > len(frame):
                return lines
            warnings.warn(
                f"The numbers in {name!r} of {frame.path} could be its old row numbers, or the names of the files "
                f"({primary.layout.where()}) in another order. The rows are taken as they stand. To join on those "
                "numbers, name the column or index 'file'; to keep the order, pass .to_numpy().",
                stacklevel=2,
            )
            return None
    # One misspelt name must not leave every other label beside the wrong sample.
    for name, lines in columns.items():
        if samples and frame.holds_text(name) and lines.mostly_reorder(paths):
            return lines
    if stated and samples and fits:
        warnings.warn(
            f"{stated!r} of {frame.path} has names such as {frame.text(stated)[0]!r}, and the samples have names "
            f"such as {paths[0]!r}, so the rows are taken as they stand. If their order is right, pass .to_numpy().",
            stacklevel=2,
        )
    return None


def _may_name_shards(frame: Frame, name: str) -> bool:
    """Whether a column that is not called `file` is worth a look."""
    # A few shards, such as 0.npy and 1.npy, could share their stems with any column of categories.
    first = frame.text(name, len(frame))[0]
    return frame.holds_text(name) and (name in frame.index_names or first.lower().endswith(data_suffixes()))


class _Lines:
    """The lines of the tables, found by the file that their `cells` name."""

    def __init__(self, tables: list[Any], cells: list[str]) -> None:
        self.tables, self.cells, self.path = tables, cells, tables[0].path

    def _named(self, paths: list[str]) -> tuple[list[int], list[list[int]]]:
        """A number for each path, and the numbers that each cell could mean."""
        distinct = {path: number for number, path in enumerate(dict.fromkeys(paths))}
        finder = Finder(list(distinct))
        named = [finder.find(cell, self.path).numbers for cell in self.cells]
        return [distinct[path] for path in paths], named

    def are_in_step(self, paths: list[str]) -> bool:
        """Whether each line names the path in its own place."""
        return all(own in found for own, found in zip(*self._named(paths), strict=True))

    def cover(self, paths: list[str]) -> bool:
        """Whether each of `paths` has a line that names it alone."""
        numbers, named = self._named(paths)
        return {found[0] for found in named if len(found) == 1} == set(numbers)

    def mostly_reorder(self, paths: list[str]) -> bool:
        """Whether most of `paths` have a line, and some line names another path than the one in its place."""
        numbers, named = self._named(paths)
        most = 2 * len({found[0] for found in named if len(found) == 1}) > len(set(numbers))
        return most and any(found and own not in found for own, found in zip(numbers, named, strict=False))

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


def _of_samples(samples: _Samples, lines: _Lines, values: np.ndarray) -> list[int]:
    found = lines.about(_paths(samples))
    for (stack, row), own in zip(samples, found, strict=True):
        if not own:
            example = f" (it has names such as {lines.cells[0]!r})" if lines.cells else ""
            raise DataError(
                f"{stack.label(row)} has no line in {lines.path}{example}. Add its label there, or leave "
                "that sample out."
            )
        for line in own[1:]:
            if not np.array_equal(values[line], values[own[0]], equal_nan=values.dtype.kind in "fc"):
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
