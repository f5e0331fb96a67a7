"""The two layouts that `repack` writes. Both take rows at any position."""

import io
import math
from pathlib import Path
from typing import Protocol

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import bytes_of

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
            path, header = folder / f"part_{number:05d}.npy", io.BytesIO()
            rows = min(shard_rows, shape[0] - first)
            fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False}
            try:
                np.lib.format.write_array_header_1_0(header, {**fields, "shape": (rows, *shape[1:])})
            except ValueError as error:
                raise DataError(
                    f"The fields of {folder.name!r} do not fit a plain .npy header ({error}). Repack it to "
                    "HDF5, or pick fields with --key table/field."
                ) from error
            path.write_bytes(header.getvalue())
            self._shards.append((path, header.tell()))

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
