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
#: This many cells show whether a column is about the files at all.
PROBES = 100


class Frame:
    """The columns and index levels of `source` that could be names, with the methods of a `Table` that a join needs."""

    def __init__(self, source: Any, key: str | None) -> None:
        self.path = f"the {type(source).__name__}"
        self._length = len(source)
        #: Those of `names` that belong to the index.
        self.index_names: list[str] = []
        self._columns: dict[str, Any] = {}
        for name, level in _levels(source):
            if any(map(_is_name, _probes(level))):
                self._columns[name] = level
                self.index_names.append(name)
        # Without a key, every column is part of the label.
        for name in [] if key is None else source.columns:
            column = source[name]
            if name != key and len(column.shape) == 1:
                cells = getattr(column, "array", column)
                if _could_be_names(str(name), cells):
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
        return any(map(_is_text, _probes(self._columns[name])))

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
    # A range from 0 with no name only counts the rows.
    counts = type(index).__name__ == "RangeIndex" and (index.name, index.start, index.step) == (None, 0, 1)
    if hasattr(index, "nlevels") and not counts:
        for level, name in enumerate(index.names):
            unnamed = f"level {level} of {_INDEX}" if level else _INDEX
            yield unnamed if name is None else str(name), index.get_level_values(level)


def _probes(cells: Any) -> Any:
    return cells[:: max(len(cells) // PROBES, 1)]


def _could_be_names(name: str, cells: Any) -> bool:
    """Numbers under any heading can, if they are too large to be row numbers or ranks."""
    if fold(name) in (*FILE_COLUMNS, "row") or fold(name).endswith("id"):
        return any(map(_is_name, _probes(cells)))
    return any(_is_text(cell) or (_is_name(cell) and cell > len(cells)) for cell in _probes(cells))


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str | bytes | os.PathLike)


def _is_name(cell: Any) -> bool:
    # pandas makes floats of whole numbers where one is missing.
    if isinstance(cell, float):
        return cell.is_integer()
    return _is_text(cell) or (isinstance(cell, numbers.Integral) and not isinstance(cell, bool))


def _spelt(cell: Any) -> str:
    return os.fsdecode(cell).strip() if _is_text(cell) else str(int(cell)) if _is_name(cell) else ""


class _FrameArray(MemoryArray):
    def __init__(self, values: np.ndarray, frame: Frame) -> None:
        super().__init__("", "", values)
        self.frame = frame

    def _shard(self, axis: int | None, field: tuple[str, ...]) -> Shard:
        if axis != 0 or field:
            return super()._shard(axis, field)
        return ColumnShard(self.values, self.frame, self.path)


def is_frame(source: Any) -> bool:
    """Whether `source` is of pandas or polars, or of a subclass such as a GeoDataFrame."""
    return any(kind.__module__.partition(".")[0] in ("pandas", "polars") for kind in type(source).__mro__)


def with_frame(stored_array: StoredArray, source: Any, key: str | None) -> StoredArray:
    """`stored_array`, which came from `source` under `key`, with what that says of each row's file."""
    if not is_frame(source) or type(stored_array) is not MemoryArray or not len(source):
        return stored_array
    frame = Frame(source, key if hasattr(source, "columns") else None)
    return _FrameArray(stored_array.values, frame) if frame.names else stored_array
