"""Samples of uneven length: which arrays `pad_to` is meant for, and how they become one batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.objects import ragged_rows
from keras_bigdata.arrays.opening import as_array
from keras_bigdata.arrays.scan import first_row, scan
from keras_bigdata.base.arguments import is_whole
from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.stack import StackShard
from keras_bigdata.storage.retries import ReadFault

#: Samples looked at in each array, spread evenly. Only their headers are read.
PROBES = 256


def for_padding(arrays: dict[str, DiskArray]) -> dict[str, DiskArray]:
    """The arrays, with each sample an object of its own length in those that are to be padded.

    Those are the ones whose lengths vary, so a label vector of a fixed size stays as it is. If none varies,
    they are the first that could, and all of the same length.
    """
    arrays = {name: _lists_as_arrays(array) for name, array in arrays.items()}
    uneven = {name: as_uneven(array) for name, array in arrays.items()}
    stacks = [name for name, array in arrays.items() if uneven[name] is not array]
    ragged = any(array.dtype == object and _holds_arrays(array) for array in arrays.values())
    if len(stacks) + ragged < 2:
        return uneven
    chosen = [name for name in stacks if _varies(arrays[name])]
    if not chosen and not ragged:
        chosen = [name for name in stacks if arrays[name].shape[1] == arrays[stacks[0]].shape[1]]
    return {name: uneven[name] if name in chosen else _steady(array) for name, array in arrays.items()}


def as_uneven(array: DiskArray) -> DiskArray:
    """The array with each sample as an object of its own length, if its files allow that."""
    shards = [shard.uneven(array.dtype) for shard in array.layout.shards]
    same = all(new is old for new, old in zip(shards, array.layout.shards, strict=True))
    return array if same else DiskArray(shards, dtype=object)


def _lists_as_arrays(array: DiskArray) -> DiskArray:
    """A column of lists in memory, such as a table's tokens, as samples that can be padded."""
    if array.dtype != object or array.ndim != 1 or array.files or not len(array):
        return array
    if not isinstance(first_row(array.layout)[0], list | tuple):
        return array
    return as_array(ragged_rows([row for _, rows in scan(array.layout) for row in rows]))


def _holds_arrays(array: DiskArray) -> bool:
    return array.ndim == 1 and len(array) > 0 and isinstance(first_row(array.layout)[0], np.ndarray)


def _varies(array: DiskArray) -> bool:
    rows = np.linspace(0, len(array) - 1, min(len(array), PROBES)).astype(np.int64)
    for stack, row in map(array.layout.shard_at, rows):
        if isinstance(stack, StackShard) and _shape(stack, row) != stack.sample_shape:
            return True
    return False


def _shape(stack: StackShard, row: int) -> tuple[int, ...]:
    """A bad sample has no say here: it is named when it is reached."""
    try:
        return stack.shape_of(row)
    except ReadFault:
        raise
    except DataError:
        return stack.sample_shape


def _steady(array: DiskArray) -> DiskArray:
    stacks = [shard.steady() for shard in array.layout.shards if isinstance(shard, StackShard)]
    return DiskArray(stacks, dtype=array.dtype) if len(stacks) == len(array.layout.shards) else array


def check_pad_to(pad_to: object) -> None:
    """Refuse anything but None, "longest" and a positive whole number."""
    if not (pad_to is None or is_whole(pad_to, 1) or (isinstance(pad_to, str) and pad_to == "longest")):
        raise ValueError(f'pad_to={pad_to!r} is not a length. Give a positive whole number, or "longest".')


def pad(
    rows: np.ndarray, pad_to: int | str | None, pad_value: Any, where: Callable[[int], str]
) -> np.ndarray:
    """Stack arrays that differ along their first axis, filling each one's end with `pad_value`.

    `where(i)` names the file and row of sample i.
    """
    samples = [np.asarray(row) for row in rows]
    first = samples[0]
    for index, sample in enumerate(samples):
        if sample.ndim != first.ndim or sample.shape[1:] != first.shape[1:]:
            raise DataError(
                f"{where(index)} has shape {sample.shape}, but {where(0)} has {first.shape}. Only the first "
                "axis of a sample can be padded: store the axis that varies first."
            )
    dtype = np.result_type(*{sample.dtype for sample in samples}).newbyteorder("=")
    if first.ndim == 0:
        return np.array(samples, dtype)
    lengths = [len(sample) for sample in samples]
    longest, shortest = int(np.argmax(lengths)), int(np.argmin(lengths))
    if pad_to is None and lengths[longest] != lengths[shortest]:
        raise DataError(
            f"{where(longest)} has length {lengths[longest]:,}, but {where(shortest)} has "
            f'{lengths[shortest]:,}. Pass pad_to="longest", or a number, to batch samples of uneven length.'
        )
    width = lengths[longest] if pad_to is None or isinstance(pad_to, str) else int(pad_to)
    if lengths[longest] > width:
        raise DataError(
            f"{where(longest)} has length {lengths[longest]:,}, more than pad_to={width}. Raise pad_to, or "
            'pass pad_to="longest" and cut the batch in a transform.'
        )
    filler = None if pad_to is None else _filler(pad_value, dtype)
    batch = np.empty((len(samples), width, *first.shape[1:]), dtype)
    for slot, sample in zip(batch, samples, strict=True):
        slot[: len(sample)] = sample
        if len(sample) < width:
            slot[len(sample) :] = filler
    return batch


def _filler(value: Any, dtype: np.dtype) -> np.ndarray:
    """`value` in the batch's dtype. numpy would turn -1 into 255 and NaN into any integer."""
    if dtype.kind in "SUV" and value == 0:
        return np.zeros((), dtype)
    try:
        with np.errstate(all="raise", under="ignore"):
            filler = np.asarray(value).astype(dtype)
        if value is not None and (dtype.kind not in "biu" or np.all(filler == value)):
            return filler
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise ValueError(
        f"pad_value={value!r} does not fit samples of dtype {dtype}. Choose another value, or open the "
        "data with a wider astype=."
    )
