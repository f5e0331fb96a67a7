"""One sample for each file or key. Nothing is opened until its sample is wanted."""

import copy
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from keras_bigdata.formats.shard import Extent, Piece
from keras_bigdata.formats.promotion import holds, native
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import File


class Stack(Piece):
    """The samples `names`: keys of `file`, or with no file, paths. `open_sample(name)` gives one as a row.

    The first sample, `model`, sets the shape and dtype that the others must have.
    """

    def __init__(
        self,
        names: Sequence[str],
        open_sample: Callable[[str], Piece],
        model: Piece,
        *,
        file: File | None = None,
        astype: np.dtype | None = None,
    ) -> None:
        self.sample_shape = model.shape[1:]
        self.sample_dtype = native(model.dtype) if astype is None else astype
        super().__init__(file.path if file else None, (len(names), *self.sample_shape), self.sample_dtype)
        self.names = names
        self.file = file
        self._open_sample = open_sample
        self._casts = astype is not None
        self._sample_bytes = super().row_bytes
        self._is_uneven = False
        self._remedy = 'For samples of uneven length, give the loader pad_to="longest", or a number.'
        self._stored = model.dtype
        #: Once a sample has been read, a file's stamp or a key's offset; otherwise 0.
        self._notes = np.zeros(len(names), np.int64)

    @property
    def paths(self) -> Sequence[str]:
        return self.names if self.file is None else (self.file.path,)

    @property
    def row_bytes(self) -> int:
        return self._sample_bytes + 100 * self._is_uneven

    def label(self, row: int) -> str:
        return self.names[row] if self.file is None else f"{self.names[row]!r} in {self.path}"

    def reordered(self, rows: list[int]) -> "Stack":
        other = copy.copy(self)
        other.names = [self.names[row] for row in rows]
        other._notes = self._notes[rows]
        return other

    def uneven(self, dtype: np.dtype | None = None) -> Piece:
        if self._is_uneven or not self.sample_shape:
            return self
        other = copy.copy(self)
        other.sample_dtype = self.sample_dtype if dtype is None else dtype
        other.shape, other.dtype, other._is_uneven = (len(self),), np.dtype(object), True
        return other

    def steady(self) -> "Stack":
        """These samples in a loader that has `pad_to`, but does not pad them."""
        other = copy.copy(self)
        other._remedy = (
            "pad_to leaves these samples alone, since all that it looked at had one length. Check this one; "
            "if it is right, list it first, or save it at the others' length."
        )
        return other

    def shape_of(self, row: int) -> tuple[int, ...]:
        return self._open_sample(self.names[row]).shape[1:]

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        self._read(range(start, stop), out, range(stop - start))

    def take_into(self, rows: np.ndarray, out: np.ndarray, slots: np.ndarray) -> None:
        self._read(rows.tolist(), out, slots.tolist())

    def _read(self, rows: Iterable[int], out: np.ndarray, slots: Iterable[int]) -> None:
        for row, slot in zip(rows, slots, strict=True):
            sample = self._of_file(row) if self.file is None else self._of_key(self.file, row)
            self._check(sample, row)
            if self._is_uneven:
                values = np.empty(sample.shape, self.sample_dtype)
                sample.read_into(0, 1, values)
                out[slot] = values[0]
            else:
                sample.read_into(0, 1, out[slot : slot + 1])

    def _of_file(self, row: int) -> Piece:
        """Each read opens the file anew, so its size and time are remembered from the first."""
        sample = self._open_sample(self.names[row])
        if sample.file is not None and sample.file.watch:
            stamp = hash(sample.file.stamp()) or 1
            if self._notes[row] not in (0, stamp):
                raise DataError(
                    f"{self.label(row)} changed after it was first read. Leave data files alone while they "
                    "are in use, and open the data again to read the new contents."
                )
            self._notes[row] = stamp
        return sample

    def _of_key(self, file: File, row: int) -> Piece:
        """Finding a key costs many times what reading it does, so plain bytes are found only once."""
        shape = (1, *self.sample_shape)
        if offset := int(self._notes[row]):
            return Extent(file, shape, self._stored, offset)
        sample = self._open_sample(self.names[row])
        if type(sample) is Extent and (sample.file, sample.shape, sample.dtype) == (
            file,
            shape,
            self._stored,
        ):
            self._notes[row] = sample.offset
        return sample

    def _check(self, sample: Piece, row: int) -> None:
        shape, expected = sample.shape[1:], self.sample_shape
        longer_or_shorter = len(shape) == len(expected) and shape[1:] == expected[1:]
        if shape != expected and not (self._is_uneven and longer_or_shorter):
            remedy = (
                self._remedy
                if longer_or_shorter
                else "Samples must have the same shape; pad_to evens out only their first axis."
            )
            raise DataError(
                f"{self.label(row)} has shape {shape}, but the first sample has {expected}. {remedy}"
            )
        if (
            not self._casts
            and sample.dtype != self.sample_dtype
            and not holds(self.sample_dtype, sample.dtype)
        ):
            raise DataError(
                f"{self.label(row)} holds {sample.dtype}, which does not fit the first sample's "
                f"{self.sample_dtype}. Pass astype= to choose one dtype for all."
            )
