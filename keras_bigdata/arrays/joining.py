"""Matching the lines of a table to files, by name."""

import os
import posixpath
import unicodedata
from collections.abc import Sequence

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.formats.piece import Piece, Values
from keras_bigdata.formats.stack import Stack
from keras_bigdata.formats.table import Column
from keras_bigdata.storage.errors import DataError


def _parts(name: str) -> list[str]:
    # macOS stores an accent apart from its letter, and Windows writes backslashes.
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/")).split("/")


class Finder:
    """Finds a path by as much of its end as a table gives: with or without folders and suffix, in any case."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._parts = [_parts(path) for path in paths]
        self._by_name: dict[str, list[int]] = {}
        for place, parts in enumerate(self._parts):
            for name in {parts[-1].casefold(), posixpath.splitext(parts[-1])[0].casefold()}:
                self._by_name.setdefault(name, []).append(place)
        self._by_folder: dict[str, dict[str, list[int]]] = {}

    def find(self, name: str) -> list[int]:
        """The places of the paths that fit `name` best."""
        wanted = _parts(name)
        last = wanted[-1].casefold()
        found = self._by_name.get(last, [])
        if len(found) > 1 and len(wanted) > 1:
            if last not in self._by_folder:
                folders = self._by_folder[last] = {}
                for place in found:
                    folders.setdefault("".join(self._parts[place][-2:-1]).casefold(), []).append(place)
            found = self._by_folder[last].get(wanted[-2].casefold(), found)
        if len(found) <= 1:
            return found
        fits = [self._fit(wanted, self._parts[place]) for place in found]
        best = max(fits)
        return [place for place, fit in zip(found, fits, strict=True) if fit == best]

    def fit(self, name: str, place: int) -> tuple[int, bool]:
        return self._fit(_parts(name), self._parts[place])

    @staticmethod
    def _fit(wanted: list[str], parts: list[str]) -> tuple[int, bool]:
        """How many folders agree, counted from the file, and whether the name's letters do exactly."""
        folders = os.path.commonprefix([wanted[-2::-1], parts[-2::-1]])
        return len(folders), parts[-1].startswith(wanted[-1])


def joined(column: Column, lead: DiskArray) -> Piece:
    """The column's values in the order of `lead`'s rows. A table that names their files is never trusted to be in it."""
    table, stacks = column.table, [piece for piece in lead._pieces if isinstance(piece, Stack)]
    heading = table.file_column()
    if heading is None:
        if stacks:
            raise DataError(
                f"{table.path} has no column named file, so its lines cannot be matched to the samples, one "
                f"in each of {lead._where()}. Add that column."
            )
        return column
    if lead.files == [table.path] or not lead.files:
        return column
    names = [f"{s.path}/{name}" if s.keyed else name for s in stacks for name in s.names] or lead.files
    finder, cells = Finder(names), table.text(heading)
    owners: dict[int, list[int]] = {}
    known = {cell: finder.find(cell) for cell in dict.fromkeys(cells) if cell}
    for line, cell in enumerate(cells):
        found = known.get(cell, [])
        if len(found) > 1:
            raise DataError(
                f"{table.where(line)}: {cell!r} could be {names[found[0]]} or {names[found[1]]}. Write more of its path."
            )
        if found:
            owners.setdefault(found[0], []).append(line)
    if not owners and not stacks:
        # The column names where the rows once came from, not the files that now hold them.
        return column
    sizes = [1] * len(names) if stacks else np.diff(lead._file_starts).tolist()
    rows = table.integers("row") if "row" in table and not stacks else None
    order = []
    for place, (name, size) in enumerate(zip(names, sizes, strict=True)):
        lines = owners.get(place, [])
        if len(lines) > size:
            # A table may cover other folders too, whose files have the same names.
            fits = [finder.fit(cells[line], place) for line in lines]
            best = max(fits)
            lines = [line for line, fit in zip(lines, fits, strict=True) if fit == best]
        if rows is not None:
            lines.sort(key=rows.__getitem__)
        if len(lines) != size:
            raise DataError(_miscounted(column, name, lines, size))
        order += lines
    return Values(column.values[order], table.path)


def _miscounted(column: Column, name: str, lines: list[int], size: int) -> str:
    table = column.table
    if not lines:
        return f"{table.path} has no line for {name}. Add its {column.name!r}, or leave the file out."
    numbers = ", ".join(str(table.lines[line]) for line in lines[:5]) + (", ..." if len(lines) > 5 else "")
    return (
        f"{table.path} has {len(lines):,} lines for {name} (lines {numbers}), which holds {size:,} "
        f"sample{'s' * (size != 1)}. Give each sample one line."
    )
