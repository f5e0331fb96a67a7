"""One sample in each file, or under each key of a file. Only the first is looked at before it is needed."""

import copy
from collections.abc import Callable, Sequence

import numpy as np

from keras_bigdata.formats.piece import Piece
from keras_bigdata.storage.errors import DataError

_OBJECT_BYTES = 128


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether every value of `narrow` is the same value in `wide`. numpy calls int64 to float64 safe."""
    if narrow.kind in "iu" and wide.kind in "fc":
        return np.finfo(wide).nmant >= 8 * narrow.itemsize
    alike = narrow.kind == wide.kind or {narrow.kind, wide.kind} <= set("biufc")
    return alike and narrow.names == wide.names and bool(np.can_cast(narrow, wide))


class Stack(Piece):
    """Row i is the one row of `open_sample(names[i])`. The names are paths, or keys of the file `path`.

    With `cast`, the user has chosen the dtype, so the samples' own may differ freely.
    """

    def __init__(
        self, names: Sequence[str], open_sample: Callable[[str], Piece], path: str | None, *, cast: bool
    ) -> None:
        first = open_sample(names[0])
        first.close()
        super().__init__(path or names[0], (len(names), *first.shape[1:]), first.dtype)
        self.names, self.keyed = list(names), path is not None
        self.file = first.file if self.keyed else None
        self._open, self._cast, self._ragged = open_sample, cast, False
        self._first, self._row_bytes = names[0], first.row_bytes
        self._sample_shape, self._stored = self.shape[1:], first.dtype
        self._seen = np.zeros(len(names), np.int64)

    @property
    def row_bytes(self) -> int:
        return self._row_bytes + _OBJECT_BYTES * self._ragged

    @property
    def paths(self) -> Sequence[str]:
        return super().paths if self.keyed else self.names

    def reordered(self, order: Sequence[int]) -> "Stack":
        other = copy.copy(self)
        other.names, other._seen = [self.names[place] for place in order], self._seen[order]
        return other

    def uneven(self, dtype: np.dtype | None = None) -> Piece:
        if not self._sample_shape or self._ragged:
            return self
        other = copy.copy(self)
        other._stored = self._stored if dtype is None else dtype
        other.shape, other.dtype, other._ragged = self.shape[:1], np.dtype(object), True
        return other

    def _label(self, name: str) -> str:
        return f"{name!r} in {self.path}" if self.keyed else name

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        for row in range(start, stop):
            sample = self._open(self.names[row])
            dtype = self._stored.newbyteorder("=") if self._ragged else out.dtype
            self._check(row, sample, dtype, out.shape[1:])
            if self._ragged:
                values = np.empty(sample.shape, dtype)
                sample.read_into(0, 1, values)
                out[row - start] = values[0, ...]
            else:
                sample.read_into(0, 1, out[row - start : row - start + 1])
            if not self.keyed:
                sample.close()

    def _check(self, row: int, sample: Piece, dtype: np.dtype, due: tuple[int, ...]) -> None:
        label, first, shape = self._label(self.names[row]), self._label(self._first), sample.shape[1:]
        if not self._ragged and shape != due:
            lengths = len(shape) == len(due) and shape[1:] == due[1:]
            first = first if due == self._sample_shape else "the first sample"
            raise DataError(
                f"{label} has shape {shape}, but {first} has {due}. "
                + (
                    'Give the loader pad_to="longest", or a number, to batch samples of uneven length.'
                    if lengths
                    else "All samples must have one shape, apart from a first axis that pad_to can even out."
                )
            )
        if not self._cast and sample.dtype != dtype and not holds(dtype, sample.dtype):
            raise DataError(
                f"{label} has dtype {sample.dtype}, which does not fit the {dtype} of {first}. "
                "Pass astype= to choose one for all."
            )
        if sample.file is not None:
            stamp = hash(sample.file.stamp()) or 1
            if self._seen[row] not in (0, stamp):
                raise DataError(
                    f"{label} changed after it was first read. Leave data files alone while they are in "
                    "use, and open the data again to read the new contents."
                )
            self._seen[row] = stamp
