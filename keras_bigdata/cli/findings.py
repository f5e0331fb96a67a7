"""What `check` looks for in the values: NaN, infinity and classes."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

ROWS_LISTED = 100
_MOST_CLASSES = 50_000

Locate = Callable[[int], tuple[str | None, int]]


class NonFinite:
    """Counts the values for which `test` holds, and keeps the first rows that have one."""

    def __init__(self, test: Callable[[np.ndarray], np.ndarray]) -> None:
        self._test = test
        self.report: dict[str, Any] = {"values": 0, "rows": 0, "first_rows": []}

    def add(self, rows: np.ndarray, locate: Locate) -> None:
        counts = np.zeros(len(rows), np.int64)
        for where, values in _floats(rows):
            if (found := self._test(values)).any():
                counts[where] += found.reshape(len(values), -1).sum(axis=1)
        bad, listed = np.flatnonzero(counts), self.report["first_rows"]
        self.report["values"] += int(counts.sum())
        self.report["rows"] += len(bad)
        for row in bad[: ROWS_LISTED - len(listed)].tolist():
            listed.append(dict(zip(("file", "row"), locate(row), strict=True)))


def _floats(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The floating-point parts of some rows, with the rows that each part belongs to."""
    if rows.dtype.names:
        for name in rows.dtype.names:
            yield from _floats(rows[name])
    elif rows.dtype.kind in "fc":
        yield slice(None), rows
    elif rows.dtype.hasobject:
        for at, item in enumerate(rows.reshape(-1)):
            if isinstance(item, np.ndarray):
                row = at * len(rows) // rows.size
                yield from ((slice(row, row + 1), values) for _, values in _floats(item[None]))


class Classes:
    """Counts labels, for as long as the rows look like labels: names, whole numbers or one-hot rows."""

    def __init__(self) -> None:
        self._counts: Counter[Any] | None = Counter()

    def add(self, rows: np.ndarray) -> None:
        if self._counts is None:
            return
        labels = _labels(rows)
        if labels is not None:
            values, counts = np.unique(labels, return_counts=True)
            self._counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        if labels is None or len(self._counts) > _MOST_CLASSES:
            self._counts = None

    @property
    def report(self) -> dict[str, int] | None:
        # Many values that never repeat are identifiers.
        if not self._counts or len(self._counts) == self._counts.total() > 20:
            return None
        return {_name(label): count for label, count in sorted(self._counts.items())}


def _labels(rows: np.ndarray) -> np.ndarray | None:
    kind = rows.dtype.kind
    if rows.size == len(rows):
        labels = rows.reshape(-1)
        if kind == "f":
            labels = labels[np.isfinite(labels)]
            return labels if (labels == np.floor(labels)).all() else None
        texts = kind == "O" and set(map(type, labels)) in ({str}, {bytes})
        return labels if texts or kind in "biuSU" else None
    if rows.ndim == 2 and kind in "biuf":
        ones = rows == 1
        if (ones.sum(axis=1) == 1).all() and np.count_nonzero(rows) == len(rows):
            return ones.argmax(axis=1)
    return None


def _name(label: Any) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(int(label) if isinstance(label, float) else label)
