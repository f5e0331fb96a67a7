"""Putting rows in a new order on disk, in bounded memory, while the source is read once and in order."""

import math
import tempfile
import zlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from keras_bigdata.cli.writers import Writer
from keras_bigdata.storage.local import bytes_of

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
