"""Cutting an array into stretches that are read whole and in order."""

from collections.abc import Iterator

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.formats.shard import Piece


def stretches(piece: Piece, size: int) -> Iterator[tuple[int, int]]:
    """The (start, stop) of runs of whole blocks, each about `size` bytes or one block."""
    step = max(size // max(piece.row_bytes, 8) // piece.block_rows, 1) * piece.block_rows
    if len(piece.paths) > 1:
        step = min(step, 256)
    for start in range(0, len(piece), step):
        yield start, min(start + step, len(piece))


def read(piece: Piece, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
    rows = np.zeros((stop - start, *piece.shape[1:]), dtype)
    piece.read_into(start, stop, rows)
    return rows


def slabs(array: DiskArray, size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Every row of `array` in order, as (first row, rows)."""
    for piece, first in zip(array._pieces, array._starts.tolist(), strict=False):
        for start, stop in stretches(piece, size):
            yield first + start, read(piece, start, stop, array.dtype)
        piece.close()
