"""What `open_array` was asked for, applied to one file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import numpy as np

from keras_bigdata.storage.locations import is_pattern, natural_key
from keras_bigdata.formats import detect, hdf5, hdf5_live, raw
from keras_bigdata.formats.container import Entry, listed, pick
from keras_bigdata.formats.shard import Piece
from keras_bigdata.formats.promotion import native
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import File

# With more keys than this, nobody means "the only array", and looking at each would take long.
_MANY_KEYS = 100


@dataclass
class Request:
    key: str | None = None
    dtype: Any = None
    shape: tuple[int, ...] | None = None
    offset: int = 0
    sample_axis: int = 0
    #: Relative paths mean the same after a change of folder, and in another process.
    folder: str = field(default_factory=os.getcwd)

    def entries(self, file: File) -> Mapping[str, Entry]:
        kind, entries = detect.identify(file, raw=self.dtype is not None)
        if kind == "hdf5" and (owner := hdf5_live.writer(file.location)):
            return hdf5_live.Listing(file, owner)
        if kind != "raw":
            return entries
        try:
            found = raw.entry(file, self.dtype, self.shape, self.offset, self.sample_axis)
        except DataError:
            detect.refuse_impostor(file)
            raise
        # Bytes may well be text, but a page that happens to divide into wider numbers is not data.
        if found.dtype.itemsize > 1 or len(found.shape) > 1:
            detect.refuse_impostor(file, web_page_only=True)
        return {"": found}

    def pick(self, entries: Mapping[str, Entry], path: str) -> tuple[Entry, tuple[str, ...]]:
        try:
            if not self._leads_somewhere(entries) and len(_first_keys(entries)) > _MANY_KEYS:
                problem = (
                    "holds many arrays. Give a key, or if each is a sample, a pattern and stack=True"
                    if self.key is None
                    else f"has no key {self.key!r}"
                )
                raise DataError(f"{path} {problem}. Its keys are {known_keys(entries)}.")
            return pick(entries, self.key, path)
        except DataError as error:
            if self.matching_keys(entries):
                raise DataError(
                    f"{error} To take each key that it matches as a sample, pass stack=True."
                ) from None
            raise

    def _leads_somewhere(self, entries: Mapping[str, Entry]) -> bool:
        if self.key is None:
            return False
        parts = self.key.strip("/").split("/")
        starts = ("/".join(parts[:cut]) for cut in range(len(parts), 0, -1))
        return self.key in entries or any(start in entries for start in starts)

    def matching_keys(self, entries: Mapping[str, Entry]) -> list[str]:
        """The keys that `key` stands for, if it is a pattern or an HDF5 group."""
        if self.key is None or self.key in entries:
            return []
        if isinstance(entries, hdf5.Listing):
            if entries.is_group(self.key):
                return sorted(entries.matching(self.key, members=True), key=natural_key)
            keys = entries.matching(self.key) if is_pattern(self.key) else []
        else:
            keys = [key for key in entries if _matches(key, self.key)] if is_pattern(self.key) else []
        return sorted(keys, key=natural_key)

    def sample_of_file(self, path: str) -> Piece:
        file = File(path if self.folder == os.getcwd() else os.path.join(self.folder, path))
        entry, names = self.pick(self.entries(file), path)
        return self.sample(entry, names)

    def sample(self, entry: Entry, names: tuple[str, ...] = ()) -> Piece:
        piece = entry.piece(None, names)
        self.check(entry, names)
        return piece

    def check(self, entry: Entry, names: tuple[str, ...], total: int | None = None) -> None:
        """Compare dtype, shape and offset with a header. `total` is the count of samples in all the files."""
        element = entry.field_dtype(names)
        if self.dtype is not None:
            asked = np.dtype(self.dtype)
            unsized = not asked.itemsize and asked.kind == element.base.kind
            if native(asked.base) != native(element.base) and not unsized:
                raise DataError(
                    f"{entry.label} holds {element.base}, not dtype={asked}. Leave dtype out, since the file "
                    f"says what it holds; to convert the values, pass astype={str(asked)!r}."
                )
        if self.shape is not None:
            stored = entry.shape + element.shape
            wanted = self.shape + (() if self.dtype is None else np.dtype(self.dtype).shape)
            if len(wanted) != len(stored) or not all(
                size in (-1, None, found) or (size == total and axis == self.sample_axis % len(entry.shape))
                for axis, (size, found) in enumerate(zip(wanted, stored, strict=True))
            ):
                raise DataError(
                    f"{entry.label} has shape {stored}, not shape={self.shape}. Leave shape out, since the "
                    "file says what it holds."
                )
        if self.offset and self.offset != getattr(entry, "offset", None):
            raise DataError(
                f"{entry.label} has a header that says where its data starts, which is not "
                f"offset={self.offset}. Leave offset out."
            )


class Keys:
    """Opens the keys of one file as samples."""

    def __init__(self, request: Request, file: File, entries: Mapping[str, Entry]) -> None:
        self.request, self.file = request, file
        self.entries: Mapping[str, Entry] | None = entries

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "entries": None}

    def __call__(self, key: str) -> Piece:
        if self.entries is None:
            self.entries = self.request.entries(self.file)
        try:
            entry = self.entries[key]
        except KeyError:
            raise DataError(
                f"{key!r} in {self.file.path} is not an array. Give a pattern that matches only the samples."
            ) from None
        return self.request.sample(entry)


def _first_keys(entries: Mapping[str, Entry]) -> list[str]:
    return list(islice(entries.walk() if isinstance(entries, hdf5.Listing) else entries, _MANY_KEYS + 1))


def known_keys(entries: Mapping[str, Entry]) -> str:
    """Keys for a message, without looking at them all; "" if there are none."""
    keys = sorted(_first_keys(entries), key=natural_key)
    return listed(keys) if len(keys) <= _MANY_KEYS else f"{listed(keys[:10])} and many more"


def _matches(key: str, pattern: str) -> bool:
    parts, forms = key.split("/"), pattern.strip("/").split("/")
    return len(parts) == len(forms) and all(map(fnmatchcase, parts, forms))
