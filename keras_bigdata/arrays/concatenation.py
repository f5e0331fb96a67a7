"""Making the pieces of many files agree on one sample shape and one dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.formats.shard import Extent, Piece, Values
from keras_bigdata.formats.promotion import native, promoted
from keras_bigdata.formats.csv import Column
from keras_bigdata.base.errors import DataError


def joined(pieces: Sequence[Piece], astype: Any = None) -> DiskArray:
    """The pieces as one array. Empty ones have no say: `np.array([])` is float64, whatever it stands for."""
    filled = [piece for piece in pieces if len(piece)] or list(pieces[:1])
    if all(map(is_one_row, filled)) and len({piece.shape for piece in filled}) > 1:
        # Rows of different widths are no array, so these can only be labels as MATLAB saves them.
        return joined([turned(piece) if len(piece) else piece for piece in pieces], astype)
    first = filled[0]
    for piece in filled:
        if piece.shape[1:] != first.shape[1:]:
            raise DataError(
                f"{piece.path} has samples of shape {piece.shape[1:]}, but {first.path} has "
                f"{first.shape[1:]}. All files must hold samples of one shape. {_shape_hint(piece, first)}"
            )
    if astype is None:
        dtype = _common_dtype(filled)
    elif all(map(_is_ragged, filled)) and np.dtype(astype) != object:
        pieces = [_CastRows(piece, np.dtype(astype)) for piece in pieces]
        dtype = np.dtype(object)
    else:
        dtype = cast_dtype(filled, astype)
        pieces = [_parsed(piece, dtype) for piece in pieces]
    empty = np.empty((0, *first.shape[1:]), dtype)
    return DiskArray([piece if len(piece) else Values(empty, piece.path) for piece in pieces], dtype=dtype)


def _shape_hint(piece: Piece, first: Piece) -> str:
    if piece.shape[:-1] == first.shape[:-1]:
        return "Check that file; if the last axis counts the samples, pass sample_axis=-1."
    return "Check that file, or leave it out."


def _common_dtype(pieces: Sequence[Piece]) -> np.dtype:
    examples = {piece.dtype: piece for piece in reversed(pieces)}
    dtype, widest = native(pieces[0].dtype), pieces[0]
    for piece in examples.values():
        wide = promoted(dtype, piece.dtype)
        if wide is None:
            raise DataError(
                f"{piece.path} holds {piece.dtype}, but {widest.path} holds {widest.dtype}, and no dtype "
                "holds both exactly. Pass astype= to choose one, such as astype='float32'."
            )
        dtype, widest = wide, widest if wide == dtype else piece
    return dtype


def cast_dtype(pieces: Sequence[Piece], astype: Any) -> np.dtype:
    """`astype` as a dtype that the pieces can be cast to. Plain `str` is made wide enough for any value."""
    dtype = np.dtype(astype)
    for stored, piece in {piece.dtype: piece for piece in pieces}.items():
        where = piece.path or "The array"
        if not np.can_cast(stored, astype, "unsafe") or (stored.kind == "c" and dtype.kind in "iuf"):
            raise DataError(
                f"{where} holds {stored}, which cannot become astype={dtype}. Pick a field with "
                "key='table/field', or convert the batches in a transform."
            )
        if not np.dtype(astype).itemsize:
            if stored.hasobject:
                raise DataError(f"{where} holds strings of any length. Give astype a width, such as 'U32'.")
            dtype = np.promote_types(dtype, np.empty(0, stored).astype(astype).dtype)
    return native(dtype)


def _is_ragged(piece: Piece) -> bool:
    if piece.dtype != object or not len(piece) or 0 in piece.shape:
        return False
    row = np.empty((1, *piece.shape[1:]), object)
    piece.read_into(0, 1, row)
    return isinstance(row.flat[0], np.ndarray)


class _Cast(Piece):
    """The rows of another piece, on their way to `astype`."""

    def __init__(self, rows: Piece) -> None:
        super().__init__(rows.path, rows.shape, rows.dtype)
        self.rows = rows
        self.file, self.block_rows, self.cacheable = rows.file, rows.block_rows, rows.cacheable

    @property
    def row_bytes(self) -> int:
        return self.rows.row_bytes


class _CastRows(_Cast):
    """Rows of uneven length, each cast to `element`."""

    def __init__(self, rows: Piece, element: np.dtype) -> None:
        super().__init__(rows)
        self.element = element

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        self.rows.read_into(start, stop, out)
        flat = out.reshape(-1)
        for place, value in enumerate(flat):
            flat[place] = np.asarray(value, self.element)


class _Parsed(_Cast):
    """Text, any word of which may fail to be a number."""

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        words = np.empty(out.shape, self.dtype)
        self.rows.read_into(start, stop, words)
        _parse(words, out, self.path)


def _parsed(piece: Piece, dtype: np.dtype) -> Piece:
    if piece.dtype.kind not in "OSU" or dtype.kind == "O":
        return piece
    if isinstance(piece, Column):
        # It must stay a column, to be joined on its table's file names.
        _parse(piece.values, np.empty(piece.shape, dtype), piece.path)
        return piece
    return _Parsed(piece)


def _parse(words: np.ndarray, out: np.ndarray, path: str | None) -> None:
    try:
        out[...] = words
    except (OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"{path or 'The array'} holds a value that cannot become astype={out.dtype}: {error}. To number "
            'the names of classes, leave astype out and give the loader class_names="infer".'
        ) from None


def is_one_row(piece: Piece) -> bool:
    return len(piece.shape) == 2 and len(piece) == 1


def turned(piece: Piece) -> Piece:
    """A piece of shape (1, n) as n rows."""
    if type(piece) is Extent:
        rows: Piece = TurnedExtent(piece.file, piece.shape[1:], piece.dtype, piece.offset)
        rows.path, rows.cacheable = piece.path, piece.cacheable
        return rows
    values = np.empty(piece.shape, piece.dtype)
    piece.read_into(0, 1, values)
    return TurnedValues(values[0], piece.path)


class TurnedExtent(Extent):
    """Stored as (1, n)."""


class TurnedValues(Values):
    """Stored as (1, n)."""
