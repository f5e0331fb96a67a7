"""What every container says about its arrays without reading them, and how a key picks one."""

from collections.abc import Mapping, Sequence

import numpy as np

from keras_bigdata.formats.shard import Piece
from keras_bigdata.base.errors import DataError

_KEYS_SHOWN = 20


class Entry:
    """One array of a file, as stored. A format subclasses this and gives `_piece`.

    A container lists them as a mapping from key to entry. A file that is one bare array has the key "".
    """

    chunks: tuple[int, ...] | None = None
    compression: str | None = None
    #: Why this entry cannot be read, as a whole message. It is listed all the same.
    problem: str | None = None

    def __init__(self, path: str, key: str, shape: Sequence[int], dtype: np.dtype) -> None:
        self.path = path
        self.key = key
        self.shape = tuple(int(size) for size in shape)
        self.dtype = np.dtype(dtype)

    @property
    def label(self) -> str:
        """The array's name in a message."""
        return f"{self.key!r} in {self.path}" if self.key else self.path

    def piece(self, sample_axis: int | None = 0, field: Sequence[str] = ()) -> Piece:
        """The rows along `sample_axis`, as `np.moveaxis(array[field], sample_axis, 0)` has them.

        With None, the whole array is one row. `field` is a path of names into compound rows.
        """
        if self.problem:
            raise DataError(self.problem)
        self.field_dtype(field)
        if sample_axis is not None:
            if not self.shape:
                raise DataError(
                    f"{self.label} is a single value, not rows. Pick another key, or pass stack=True if "
                    "each file is one sample."
                )
            if not -len(self.shape) <= sample_axis < len(self.shape):
                raise DataError(
                    f"{self.label} has shape {self.shape}, so it has no sample_axis={sample_axis}. "
                    "Give the axis that counts the samples."
                )
            sample_axis %= len(self.shape)
        return self._piece(sample_axis, tuple(field))

    def _piece(self, axis: int | None, field: tuple[str, ...]) -> Piece:
        """As `piece`, with a checked field and an axis that is None or within 0 .. ndim - 1."""
        raise NotImplementedError

    def field_dtype(self, field: Sequence[str]) -> np.dtype:
        """The type of one element's `field`; its `.shape` is what the field adds to a sample's shape."""
        dtype = self.dtype
        for name in field:
            if name not in (dtype.base.names or ()):
                known = f"Its fields are {listed(dtype.base.names)}." if dtype.base.names else "It has none."
                raise DataError(f"{self.label} has no field {name!r}. {known}")
            inner = dtype.base[name]
            dtype = np.dtype((inner.base, dtype.shape + inner.shape))
        return dtype


class Refused(Entry):
    """A key that holds something we will not read."""

    def __init__(
        self, path: str, key: str, problem: str, shape: Sequence[int] = (), dtype: np.dtype | None = None
    ) -> None:
        super().__init__(path, key, shape, np.dtype(object) if dtype is None else dtype)
        self.problem = problem


def listed(keys: Sequence[str]) -> str:
    """Keys for a message, cut short where there are many."""
    more = f" and {len(keys) - _KEYS_SHOWN:,} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(map(repr, keys[:_KEYS_SHOWN])) + more


def pick(entries: Mapping[str, Entry], key: str | None, path: str) -> tuple[Entry, tuple[str, ...]]:
    """The entry that `key` names, and the field names that follow it ("table/field")."""
    if key is None:
        keys = list(entries)
        if len(keys) > 1:
            keys = [name for name in keys if entries[name].shape or entries[name].problem] or keys
        if len(keys) == 1:
            return entries[keys[0]], ()
        if not keys:
            raise DataError(f"{path} holds no array. Check that it is the right file.")
        raise DataError(f"{path} holds several arrays. Give a key: {listed(keys)}.")
    if key in entries:
        return entries[key], ()
    parts = key.strip("/").split("/")
    for cut in range(len(parts), -1, -1):
        name = "/".join(parts[:cut])
        if name in entries and (cut == len(parts) or entries[name].dtype.names or entries[name].problem):
            return entries[name], tuple(parts[cut:])
    if list(entries) == [""]:
        raise DataError(f"{path} has no key {key!r}: it is one array without a name. Leave the key out.")
    known = f"Its keys are {listed(list(entries))}." if entries else "It holds no array."
    raise DataError(f"{path} has no key {key!r}. {known}")
