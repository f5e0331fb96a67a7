"""Samples of uneven length as one batch."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError


def check_pad_to(pad_to: object) -> None:
    """Refuse anything but None, "longest" and a positive whole number."""
    if isinstance(pad_to, numbers.Integral) and not isinstance(pad_to, bool) and int(pad_to) > 0:
        return
    if pad_to is not None and not (isinstance(pad_to, str) and pad_to == "longest"):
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
