"""A DataFrame or a Series as a table of labels, whose columns or index may name the samples' files."""

import numbers
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.container import MemoryArray, StoredArray
from keras_bigdata.formats.csv import ColumnShard
from keras_bigdata.formats.csv.cells import FILE_COLUMNS, fold
from keras_bigdata.formats.shard import Shard

_INDEX = "the index"


class Frame:
    """The columns and index levels of `source` that could be names, with the methods of a `Table` that a join needs."""

    def __init__(self, source: Any, key: str | None) -> None:
        self.path = f"the {type(source).__name__}"
        self._length = len(source)
        #: Those of `names` that belong to the index.
        self.index_names: list[str] = []
        self._columns: dict[str, Any] = {}
        for name, level in _levels(source):
            if _is_name(level[0]):
                self._columns[name] = level
                self.index_names.append(name)
        # Without a key, every column is part of the label.
        for name in [] if key is None else source.columns:
            column = source[name]
            if name != key and len(column.shape) == 1:
                cells = getattr(column, "array", column)
                if _is_text(cells[0]) or (_is_name(cells[0]) and _suggests_ids(str(name))):
                    self._columns[str(name)] = cells
        self.names = list(self._columns)

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: str) -> bool:
        return any(fold(known) == name for known in self.names)

    def where(self, row: int) -> str:
        return f"{self.path}, row {row}"

    def file_column(self) -> str | None:
        return next((known for name in FILE_COLUMNS for known in self.names if fold(known) == name), None)

    def holds_text(self, name: str) -> bool:
        return _is_text(self._columns[name][0])

    def text(self, name: str, step: int = 1) -> list[str]:
        """Every `step`th cell of a column, with "" where one is missing."""
        return list(map(_spelt, self._columns[name][::step]))

    def integers(self, name: str) -> np.ndarray:
        cells = self.text(next(known for known in self.names if fold(known) == name))
        for row, cell in enumerate(cells):
            if not cell.isdecimal():
                raise DataError(f"{self.where(row)}: {name} is {cell!r}. It must be a whole number.")
        return np.array(cells).astype(np.int64)


def _levels(source: Any) -> Iterator[tuple[str, Any]]:
    index: Any = getattr(source, "index", None)
    # A range with no name only counts the rows.
    if hasattr(index, "nlevels") and (type(index).__name__ != "RangeIndex" or index.name is not None):
        for level, name in enumerate(index.names):
            unnamed = f"level {level} of {_INDEX}" if level else _INDEX
            yield unnamed if name is None else str(name), index.get_level_values(level)


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str | bytes | os.PathLike)


def _is_name(cell: Any) -> bool:
    return _is_text(cell) or (isinstance(cell, numbers.Integral) and not isinstance(cell, bool))


def _suggests_ids(name: str) -> bool:
    return fold(name) in (*FILE_COLUMNS, "row") or fold(name).endswith("id")


def _spelt(cell: Any) -> str:
    return os.fsdecode(cell).strip() if _is_text(cell) else str(cell) if _is_name(cell) else ""


class _FrameArray(MemoryArray):
    def __init__(self, values: np.ndarray, frame: Frame) -> None:
        super().__init__("", "", values)
        self.frame = frame

    def _shard(self, axis: int | None, field: tuple[str, ...]) -> Shard:
        if axis != 0 or field:
            return super()._shard(axis, field)
        return ColumnShard(self.values, self.frame, self.path)


def with_frame(stored_array: StoredArray, source: Any, key: str | None) -> StoredArray:
    """`stored_array`, which came from `source` under `key`, with what that says of each row's file."""
    library = type(source).__module__.partition(".")[0]
    if library not in ("pandas", "polars") or type(stored_array) is not MemoryArray or not len(source):
        return stored_array
    frame = Frame(source, key if hasattr(source, "columns") else None)
    return _FrameArray(stored_array.values, frame) if frame.names else stored_array
