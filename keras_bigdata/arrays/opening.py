"""`open_array`: one or many files as one array."""

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.paths import expand, is_path
from keras_bigdata.arrays.sources import Wanted, entry_of
from keras_bigdata.formats.piece import Piece
from keras_bigdata.formats.stack import Stack, holds
from keras_bigdata.storage.errors import DataError


def open_array(
    source: Any,
    key: str | None = None,
    *,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int = 0,
    astype: Any = None,
    sample_axis: int = 0,
    stack: bool = False,
) -> DiskArray:
    """Open one or many files as one lazy array. The format comes from their content.

    >>> video = kbd.open_array("video.dat", dtype="uint8", shape=(-1, 60, 224, 224, 3))
    >>> features = kbd.open_array("part_*.h5", "features")

    Args:
        source: A path, a glob, a folder, a list of paths, an `np.memmap` or an `h5py.Dataset`.
        key: An HDF5 path, an .npz member, a dict key or a table's column; "table/field" picks a field
            of compound rows. It may be left out where there is just one array.
        dtype, shape, offset: Describe a raw file, with -1 for the number of samples. Against a header
            they are only checked.
        astype: The dtype to cast rows to.
        sample_axis: The axis that counts the samples; -1 for MATLAB.
        stack: Each file, or each key that the pattern `key` matches, is one sample.
    """
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key={key!r} must be one name. Call open_array once for each array.")
    if stack and sample_axis:
        raise ValueError(
            "With stack=True the files count the samples, so sample_axis has no meaning. Drop one."
        )
    wanted = Wanted(
        key, dtype, shape, operator.index(offset), operator.index(sample_axis), astype is not None
    )
    if isinstance(source, np.lib.npyio.NpzFile) and is_path(name := getattr(source.fid, "name", None)):
        source = name
    if isinstance(source, list | tuple) and not _are_paths(source):
        source = _values(source)
    if is_path(source) or isinstance(source, list | tuple):
        paths = expand(source)
        pieces = wanted.stacks(paths) if stack else [wanted.rows(path) for path in paths]
    elif stack:
        raise ValueError(f"stack=True needs files, not a {type(source).__name__}. Give a glob or a folder.")
    elif isinstance(source, DiskArray) and astype is None and wanted == Wanted(None, None, None, 0, 0, False):
        return source
    elif type(source) is DiskArray and wanted == Wanted(None, None, None, 0, 0, True):
        pieces = source._pieces
    else:
        pieces = [wanted.piece(*entry_of(source, key), sample_axis)]
    return _joined(pieces, astype)


def as_array(source: Any) -> DiskArray:
    """What a Loader makes of x or y: as `open_array`, but a list of words that are no files is labels."""
    if isinstance(source, list) and source and all(isinstance(item, str) for item in source):
        distinct = set(source)
        if not any(_names_file(item, repeats=len(distinct) < len(source)) for item in distinct):
            source = np.array(source)
    return open_array(source)


def _names_file(text: str, *, repeats: bool) -> bool:
    """Labels repeat, and a class may well share its name with a folder."""
    if os.path.splitext(text)[1].lower() in (
        ".npy",
        ".npz",
        ".h5",
        ".hdf5",
        ".pkl",
        ".dat",
        ".csv",
        ".mat",
        ".nc",
    ):
        return True
    return not repeats and os.path.isfile(os.path.expanduser(text))


def _are_paths(items: Sequence[Any]) -> bool:
    return all(map(is_path, items))


def _values(items: Sequence[Any]) -> np.ndarray:
    if any(getattr(item, "ndim", 0) or is_path(item) for item in items):
        raise TypeError(
            "A list of arrays is ambiguous. For several inputs or outputs, use a tuple or a dict; for one "
            "array in many files, a list of their paths."
        )
    try:
        return np.array(items)
    except ValueError as error:
        raise DataError(f"The rows of this list differ in length ({error}). Pad them to one.") from error


def _joined(pieces: list[Piece], astype: Any) -> DiskArray:
    """Empty shards have no say in the shape or the dtype: `np.array([])` is float64 whatever was meant."""
    first, *others = filled = [piece for piece in pieces if len(piece)] or pieces[:1]
    for piece in others:
        if piece.shape[1:] != first.shape[1:] and not isinstance(piece, Stack):
            turned = piece.shape[:-1] == first.shape[:-1]
            raise DataError(
                f"{piece.path} holds samples of shape {piece.shape[1:]}, but {first.path} holds "
                f"{first.shape[1:]}. All files must agree"
                + ("; if their last axis counts the samples, pass sample_axis=-1." if turned else ".")
                + " If each file is one sample, pass stack=True."
            )
    dtype = _common_dtype(filled) if astype is None else np.dtype(astype)
    if dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"astype={astype!r} has no fixed size. Give one such as 'float32' or 'U20'.")
    return DiskArray(pieces, dtype=dtype)


def _common_dtype(pieces: list[Piece]) -> np.dtype:
    found = {piece.dtype.newbyteorder("="): piece.path for piece in reversed(pieces)}
    if len(found) == 1:
        return next(iter(found))
    try:
        common = functools.reduce(np.promote_types, found)
        if all(holds(common, dtype) for dtype in found):
            return common
    except TypeError:
        pass
    examples = ", ".join(f"{path} holds {dtype}" for dtype, path in reversed(found.items()))
    raise DataError(
        f"The files differ in dtype, and none holds all their values: {examples}. Choose one with astype=."
    )
