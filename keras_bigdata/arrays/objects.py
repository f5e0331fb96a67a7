"""Arrays that the user already holds: numpy, memmaps, h5py, pandas, tensors, lists, zarr and the like."""

import os
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from keras_bigdata.storage.locations import DATA_SUFFIXES
from keras_bigdata.formats import hdf5_live, mapped
from keras_bigdata.formats.container import Entry, listed
from keras_bigdata.formats.indexable import Foreign
from keras_bigdata.base.errors import DataError


def pick(source: Any, key: str | None) -> tuple[Entry, tuple[str, ...]]:
    """An entry for `source`, and the fields that `key` picks from its rows."""
    h5py = sys.modules.get("h5py")
    if h5py and isinstance(source, h5py.Group):
        source, key = hdf5_live.member(source, key), None
    elif key is not None and hasattr(source, "columns"):
        if key not in source.columns:
            raise DataError(
                f"The table has no column {key!r}. Its columns are {listed(list(source.columns))}."
            )
        source, key = source[key], None
    return _entry(source), tuple(filter(None, (key or "").split("/")))


def _entry(source: Any) -> Entry:
    library = type(source).__module__.partition(".")[0]
    h5py = sys.modules.get("h5py")
    if h5py and isinstance(source, h5py.Dataset):
        return hdf5_live.entry(source)
    if isinstance(source, list | tuple | range):
        source = _from_list(source)
    elif library in ("pandas", "polars"):
        source = source.to_numpy()
    elif hasattr(source, "detach") and hasattr(source, "cpu"):
        source = source.detach().cpu().numpy()
    elif library in ("jax", "jaxlib", "tensorflow") and hasattr(source, "__array__"):
        source = np.asarray(source)
    if isinstance(source, np.ma.MaskedArray) and np.ma.is_masked(source):
        raise DataError(
            "The masked array has masked values, which a batch cannot hold. Pass array.filled(value)."
        )
    if isinstance(source, np.ndarray) and source.ndim:
        return mapped.entry(source)
    sized = hasattr(source, "__len__") or hasattr(source, "shape")
    if (
        not sized
        or not hasattr(source, "__getitem__")
        or isinstance(source, Mapping | bytes | np.generic | np.ndarray)
    ):
        raise TypeError(
            f"A {type(source).__name__} is not an array of samples. Give a path, a glob, a list of paths, or "
            "anything with a length that can be sliced."
        )
    return Foreign(source)


def _from_list(values: Sequence[Any]) -> np.ndarray:
    if any(len(getattr(value, "shape", ())) for value in values):
        raise DataError(
            "A list of arrays could mean samples, shards or several inputs. For several inputs or outputs "
            "use a tuple or a dict; for shards give their paths; for samples in memory use np.stack."
        )
    if len({isinstance(value, str | os.PathLike) for value in values}) > 1:
        raise DataError("The list mixes text with other values. Give only paths, only names or only numbers.")
    try:
        return np.array(values)
    except ValueError:
        return ragged_rows(values)


def ragged_rows(values: Sequence[Any]) -> np.ndarray:
    """Lists of any lengths as an object array of arrays with one dtype."""
    rows = np.empty(len(values), object)
    for place, value in enumerate(values):
        rows[place] = np.array(value)
    # An empty list would be float64, and turn the whole of its batch to floats.
    dtype = np.result_type(*{row.dtype for row in rows if row.size} or {float})
    for place, row in enumerate(rows):
        rows[place] = row.astype(dtype)
    return rows


def are_labels(words: Sequence[Any]) -> bool:
    """Whether a list of strings is class names. A missing file must still be reported as one."""
    if not words or not all(isinstance(word, str) for word in words):
        return False
    distinct = dict.fromkeys(words)
    some = [os.path.expanduser(word) for word in islice(distinct, 100)]
    if any(word.lower().endswith(DATA_SUFFIXES) or os.path.isfile(word) for word in some):
        return False
    # Classes often have folders of the same names, but they repeat.
    return len(distinct) < len(words) or not all(os.path.isdir(word) or "*" in word for word in some)
