"""Finding the array that `open_array`'s arguments mean, in one file or in one object."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from keras_bigdata.arrays.paths import natural
from keras_bigdata.formats import hdf5, hdf5_live, raw
from keras_bigdata.formats.detect import identify, refuse_impostor
from keras_bigdata.formats.entry import Entry, listed, pick
from keras_bigdata.formats.indexable import Foreign
from keras_bigdata.formats.memmap import Resident
from keras_bigdata.formats.piece import Piece
from keras_bigdata.formats.stack import Stack
from keras_bigdata.formats.strided import Stored
from keras_bigdata.storage.errors import DataError
from keras_bigdata.storage.files import File


@dataclass(frozen=True)
class Wanted:
    """The arguments of `open_array` that apply to each file."""

    key: str | None
    dtype: Any
    shape: Any
    offset: int
    sample_axis: int
    cast: bool

    def entries(self, path: str) -> Mapping[str, Entry]:
        if "h5py" in sys.modules and (owner := hdf5_live.writer(path)) is not None:
            # This process is still writing the file, and the disk may lag behind it.
            owner.flush()
        file = File(path)
        kind, entries = identify(file, raw=self.dtype is not None)
        if kind != "raw":
            return entries
        refuse_impostor(file, web_page_only=True)
        return {"": raw.entry(file, self.dtype, self.shape, self.offset, self.sample_axis)}

    def rows(self, path: str) -> Piece:
        return self.piece(*pick(self.entries(path), self.key, path), self.sample_axis)

    def sample(self, folder: str, path: str) -> Piece:
        """A whole file as one row. `folder` is where relative paths started when the array was opened."""
        path = path if os.path.isabs(path) or folder == os.getcwd() else os.path.join(folder, path)
        return self.piece(*pick(self.entries(path), self.key, path), None)

    def stacks(self, paths: list[str]) -> list[Piece]:
        key = self.key
        if key is None or not any(sign in key for sign in "*?[") or key in self.entries(paths[0]):
            return [Stack(paths, partial(self.sample, os.getcwd()), None, cast=self.cast)]
        return [self._stack_of_keys(path, key) for path in paths]

    def _stack_of_keys(self, path: str, pattern: str) -> Piece:
        entries = self.entries(path)
        if isinstance(entries, hdf5.Listing):
            keys = entries.matching(pattern)
        else:
            keys = [key for key in entries if fnmatchcase(key, pattern)]
        if not keys:
            raise DataError(f"No key of {path} matches {pattern!r}. Its keys are {listed(list(entries))}.")
        return Stack(sorted(keys, key=natural), _Keys(self, path, entries), path, cast=self.cast)

    def piece(self, entry: Entry, field: tuple[str, ...], axis: int | None) -> Piece:
        piece = entry.piece(axis, field)
        if self.dtype is not None or self.shape is not None or self.offset:
            self._compare(entry, piece)
        return piece

    def _compare(self, entry: Entry, piece: Piece) -> None:
        """Against a header, dtype, shape and offset are only checked."""
        given = np.dtype(piece.dtype if self.dtype is None else self.dtype)
        if given.base.newbyteorder("=") != piece.dtype.newbyteorder("="):
            raise DataError(
                f"{entry.label} holds {piece.dtype}, not dtype={given}. Leave dtype out, or cast with astype=."
            )
        if self.shape is not None:
            wanted = [*(self.shape if np.iterable(self.shape) else [self.shape]), *given.shape]
            if not any(_fits(wanted, shape) for shape in (entry.shape, piece.shape)):
                raise DataError(
                    f"{entry.label} has shape {entry.shape}, not shape={self.shape}. Leave shape out, or "
                    "put -1 for the number of samples."
                )
        if self.offset and not (isinstance(entry, Stored) and entry.offset == self.offset):
            raise DataError(
                f"{entry.label} says where its data starts, and not at {self.offset}. Leave offset out."
            )


def _fits(wanted: list[Any], shape: tuple[int, ...]) -> bool:
    return len(wanted) == len(shape) and all(a in (-1, None, b) for a, b in zip(wanted, shape, strict=True))


class _Keys:
    """Opens the samples under the keys of one file. A pickled copy lists the file again."""

    def __init__(self, wanted: Wanted, path: str, entries: Mapping[str, Entry] | None = None) -> None:
        self._wanted, self._path, self._entries = wanted, os.path.abspath(path), entries

    def __reduce__(self) -> tuple[Any, ...]:
        return _Keys, (self._wanted, self._path)

    def __call__(self, key: str) -> Piece:
        if self._entries is None:
            self._entries = self._wanted.entries(self._path)
        return self._wanted.piece(*pick(self._entries, key, self._path), None)


def entry_of(source: Any, key: str | None) -> tuple[Entry, tuple[str, ...]]:
    """An entry for an object that is not a path, and the fields that `key` picks from its rows."""
    h5py = sys.modules.get("h5py")
    if h5py is not None and isinstance(source, h5py.Group):
        if not source:
            raise DataError("The h5py file is closed. Pass it while it is open, or pass its path.")
        if not isinstance(source.get(key or "."), h5py.Dataset):
            raise DataError(
                f"{source.file.filename} has no dataset {key!r}. Give a key: {listed(list(source))}."
            )
        source, key = source[key], None
    field = tuple(key.split("/")) if key else ()
    if h5py is not None and isinstance(source, h5py.Dataset):
        return hdf5_live.entry(source), field
    if hasattr(source, "detach"):
        source = source.detach().cpu().numpy()
    elif hasattr(source, "to_numpy") and hasattr(source, "iloc"):
        source = source.to_numpy()
    elif isinstance(source, range) or (hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray)):
        source = np.asarray(source)
    if isinstance(source, np.ma.MaskedArray) and np.ma.is_masked(source):
        raise DataError("A masked array would lose its mask in a batch. Pass array.filled(value).")
    if isinstance(source, np.ndarray):
        return Resident(source), field
    sized = hasattr(source, "shape") or hasattr(source, "__len__")
    if isinstance(source, Mapping) or not (sized and hasattr(source, "__getitem__")):
        raise TypeError(
            f"A {type(source).__name__} cannot be read as one array. Give a path, a glob, a folder, a list "
            "of paths, or an array with a length that can be sliced."
        )
    return Foreign(source), field
