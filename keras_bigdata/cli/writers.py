"""The two layouts that `repack` writes, and how rows that come in any order reach them in bounded memory."""

import math
import tempfile
import zlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.npy import create_npy
from keras_bigdata.storage.source import bytes_of

SHARD_NAMES = "part_[0-9]*.npy"
# From this size a row is a chunk of its own, so that a full shuffle is cheap.
_LONE_ROW_BYTES = 4096
_CHUNK_BYTES = 1 << 18


class Writer(Protocol):
    def write(self, start: int, rows: np.ndarray) -> None: ...

    def close(self) -> None: ...


class Shards:
    """A folder of .npy files, each of `shard_rows` rows but the last."""

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: np.dtype, shard_rows: int) -> None:
        folder.mkdir()
        self._shard_rows = shard_rows
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._shards = []
        for number, first in enumerate(range(0, max(shape[0], 1), shard_rows)):
            path, rows = folder / f"part_{number:05d}.npy", min(shard_rows, shape[0] - first)
            try:
                self._shards.append((path, create_npy(path, (rows, *shape[1:]), dtype)))
            except ValueError as error:
                raise DataError(
                    f"The fields of {folder.name!r} do not fit a plain .npy header ({error}). Repack it to "
                    "HDF5, or pick fields with --key table/field."
                ) from error

    def write(self, start: int, rows: np.ndarray) -> None:
        while len(rows):
            number, row = divmod(start, self._shard_rows)
            path, offset = self._shards[number]
            part, rows = rows[: self._shard_rows - row], rows[self._shard_rows - row :]
            with open(path, "r+b") as file:
                file.seek(offset + row * self._row_bytes)
                file.write(bytes_of(part))
            start += len(part)

    def close(self) -> None:
        """Nothing stays open."""


class Hdf5Dataset:
    """A dataset whose chunks are whole rows; without compression, one with no chunks, which reads fastest."""

    def __init__(self, path: Path, key: str, shape: tuple[int, ...], dtype: np.dtype, compress: bool) -> None:
        import h5py

        row_bytes, layout = math.prod(shape[1:]) * dtype.itemsize, {}
        if compress and 0 not in shape and row_bytes < 1 << 31:
            rows = 1 if row_bytes >= _LONE_ROW_BYTES else min(_CHUNK_BYTES // row_bytes, shape[0])
            layout = {"chunks": (rows, *shape[1:]), "compression": "gzip", "shuffle": dtype.itemsize > 1}
        # The draft is ours alone, and the drive may have no locks.
        self._file = h5py.File(path, "a", locking=False)
        try:
            self._dataset = self._file.create_dataset(key, shape, dtype, **layout)
        except (TypeError, ValueError) as error:
            self._file.close()
            raise DataError(
                f"HDF5 cannot hold {key!r}, of {dtype} ({error}). Repack it to a folder."
            ) from error

    def write(self, start: int, rows: np.ndarray) -> None:
        self._dataset[start : start + len(rows)] = rows

    def close(self) -> None:
        self._file.close()


# A row this large is worth a write of its own.
_WIDE_ROW_BYTES = 1 << 16

#: Rows, with the position that each is to have.
Placed = Iterable[tuple[np.ndarray, np.ndarray]]


def checksum(places: np.ndarray, rows: np.ndarray) -> int:
    """A number that depends on each row and its place, and adds up over rows in any order, modulo 2**64."""
    if not rows.size:
        return 0
    lines: Any = rows.reshape(-1).view(np.uint8).reshape(len(rows), -1)
    mixed = np.fromiter(map(zlib.crc32, lines), np.uint64, len(rows))
    mixed ^= (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(factor)
    return int(mixed.sum())


def bucket_rows(row_bytes: int, memory: int) -> int:
    """The rows that are put in order at a time. They are held twice, beside the slab that is being read."""
    return max(memory // 3 // (row_bytes + 8), 1)


def scratch_bytes(count: int, row_bytes: int, memory: int) -> int:
    """The room on disk that `scatter` needs beside its output."""
    direct = row_bytes >= _WIDE_ROW_BYTES or count <= bucket_rows(row_bytes, memory)
    return 0 if direct else count * (row_bytes + 8)


def scatter(
    placed: Placed, writer: Writer, shape: tuple[int, ...], dtype: np.dtype, memory: int, folder: Path
) -> None:
    """Write rows that come in any order. A scratch file, if one is needed, goes in `folder`."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if scratch_bytes(shape[0], row_bytes, memory):
        record = np.dtype([("place", np.int64), ("row", dtype, shape[1:])])
        _through_buckets(placed, writer, record, shape[0], bucket_rows(row_bytes, memory), folder)
    elif row_bytes >= _WIDE_ROW_BYTES:
        for places, rows in placed:
            for at, place in enumerate(places.tolist()):
                writer.write(place, rows[at : at + 1])
    else:
        whole = np.empty(shape, dtype)
        for places, rows in placed:
            whole[places] = rows
        writer.write(0, whole)


def _through_buckets(
    placed: Placed, writer: Writer, record: np.dtype, count: int, size: int, folder: Path
) -> None:
    """First add each row to the stretch of a scratch file that its place falls in, then sort each stretch."""
    ends = list(range(0, count, size))
    with tempfile.TemporaryFile(dir=folder) as scratch:
        for places, rows in placed:
            order = np.argsort(places)
            records = np.empty(len(rows), record)
            records["place"], records["row"] = places[order], rows[order]
            buckets = records["place"] // size
            for first, end in pairwise([0, *(np.flatnonzero(np.diff(buckets)) + 1).tolist(), len(rows)]):
                scratch.seek(ends[buckets[first]] * record.itemsize)
                scratch.write(bytes_of(records[first:end]))
                ends[buckets[first]] += end - first
        scratch.seek(0)
        for start in range(0, count, size):
            writer.write(start, _in_order(scratch, record, start, min(size, count - start)))


def _in_order(scratch: Any, record: np.dtype, start: int, count: int) -> np.ndarray:
    records = np.empty(count, record)
    scratch.readinto(bytes_of(records))
    rows = np.empty(records["row"].shape, records["row"].dtype)
    rows[records["place"] - start] = records["row"]
    return rows
