"""Which arrays `pad_to` is meant for."""

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.objects import ragged_rows
from keras_bigdata.arrays.opening import as_array
from keras_bigdata.formats.stack import Stack
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.retries import ReadFault

#: Samples looked at in each array, spread evenly. Only their headers are read.
PROBES = 256


def for_padding(arrays: dict[str, DiskArray]) -> dict[str, DiskArray]:
    """The arrays, with each sample an object of its own length in those that are to be padded.

    Those are the ones whose lengths vary, so a label vector of a fixed size stays as it is. If none varies,
    they are the first that could, and all of the same length.
    """
    arrays = {name: _lists_as_arrays(array) for name, array in arrays.items()}
    uneven = {name: array._uneven() for name, array in arrays.items()}
    stacks = [name for name, array in arrays.items() if uneven[name] is not array]
    ragged = any(array.dtype == object and _holds_arrays(array) for array in arrays.values())
    if len(stacks) + ragged < 2:
        return uneven
    chosen = [name for name in stacks if _varies(arrays[name])]
    if not chosen and not ragged:
        chosen = [name for name in stacks if arrays[name].shape[1] == arrays[stacks[0]].shape[1]]
    return {name: uneven[name] if name in chosen else _steady(array) for name, array in arrays.items()}


def _lists_as_arrays(array: DiskArray) -> DiskArray:
    """A column of lists in memory, such as a table's tokens, as samples that can be padded."""
    if array.dtype != object or array.ndim != 1 or array.files or not len(array):
        return array
    return as_array(ragged_rows(array[:])) if isinstance(array[0], list | tuple) else array


def _holds_arrays(array: DiskArray) -> bool:
    return array.ndim == 1 and len(array) > 0 and isinstance(array[0], np.ndarray)


def _varies(array: DiskArray) -> bool:
    rows = np.linspace(0, len(array) - 1, min(len(array), PROBES)).astype(np.int64)
    for row, number in zip(rows, np.searchsorted(array._starts, rows, "right") - 1, strict=True):
        stack = array._pieces[number]
        if isinstance(stack, Stack) and _shape(stack, row - array._starts[number]) != stack.sample_shape:
            return True
    return False


def _shape(stack: Stack, row: int) -> tuple[int, ...]:
    """A bad sample has no say here: it is named when it is reached."""
    try:
        return stack.shape_of(row)
    except ReadFault:
        raise
    except DataError:
        return stack.sample_shape


def _steady(array: DiskArray) -> DiskArray:
    stacks = [piece.steady() for piece in array._pieces if isinstance(piece, Stack)]
    return DiskArray(stacks, dtype=array.dtype) if len(stacks) == len(array._pieces) else array
