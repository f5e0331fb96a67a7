"""Files without a header, as `np.memmap` and `ndarray.tofile` write them."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from keras_bigdata.formats.strided import Stored
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import File


def entry(
    file: File,
    dtype: DTypeLike | None,
    shape: int | Sequence[int] | None,
    offset: int = 0,
    sample_axis: int = 0,
) -> Stored:
    """The array that fills `file` from `offset` on. One axis of `shape` may be -1; no shape means 1-D."""
    if dtype is None:
        raise DataError(
            f"{file.path} has no header that says what it holds. If it is a raw array, give its dtype and "
            "shape, as in open_array(path, dtype='float32', shape=(-1, 28, 28))."
        )
    element = np.dtype(dtype)
    if element.hasobject or not element.itemsize:
        raise DataError(
            f"{file.path} cannot be read as dtype={element}, which has no fixed size. "
            "Give the type that it was written with, such as 'float32' or 'S10'."
        )
    sizes = [*_sizes(shape, file.path), *element.shape]
    element = element.base
    offset = operator.index(offset)
    if not 0 <= offset <= file.size:
        raise DataError(f"{file.path} holds {file.size:,} bytes, so offset={offset} is outside it. Check it.")

    held = file.size - offset
    counted = sizes.index(-1) if -1 in sizes else sample_axis % max(len(sizes), 1)
    sample = tuple(sizes[:counted] + sizes[counted + 1 :])
    sample_bytes = math.prod(sample) * element.itemsize
    count, over = divmod(held, sample_bytes) if sample_bytes else (0, held)
    if -1 in sizes:
        sizes[counted] = count
    needed = math.prod(sizes) * element.itemsize
    if needed == held:
        return Stored(file, "", sizes, element, offset)

    found = f"{file.path} holds {held:,} bytes{f' after offset={offset}' if offset else ''}: "
    found += f"{count:,} samples of {sample} {element}" if sample else f"{count:,} values of {element}"
    found += f" and {over:,} bytes over" if over else ""
    if sizes and sizes[counted] != count:
        found += f", but shape={tuple(sizes)} needs {needed:,} bytes"
    if needed > held:
        raise DataError(f"{found}. Check dtype and shape; if they are right, the file is truncated.")
    if not over:
        raise DataError(f"{found}. Check dtype and shape, or put -1 for the number of samples.")
    header = offset + held - needed
    raise DataError(f"{found}. Check dtype and shape, or pass offset={header} if it starts with a header.")


def _sizes(shape: int | Sequence[int] | None, path: str) -> list[int]:
    if shape is None:
        return [-1]
    try:
        given = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
        sizes = [-1 if size is None else operator.index(size) for size in given]
    except TypeError:
        sizes = [-2]
    if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
        raise DataError(
            f"shape={shape!r} cannot describe {path}. Give whole numbers, with -1 for the number of "
            "samples, as in (-1, 28, 28)."
        )
    return sizes
