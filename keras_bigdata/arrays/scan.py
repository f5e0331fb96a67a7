"""Reading chosen rows of an array from front to back, in flat memory."""

from collections.abc import Iterator

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.base.rows import SLAB, Rows, at

_SLAB_BYTES = 4 << 20
#: The size of an object row is not known before it is read.
_OBJECT_ROWS = 256
#: Below this many bytes for each wanted row, reading the rows between them beats a call for each.
_WORTH_SKIPPING = 4096


def slabs(array: DiskArray, rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield row numbers and their values for the ascending `rows`, a few megabytes at a time."""
    size = min(
        max(_SLAB_BYTES // max(array._row_bytes, 1), 1), _OBJECT_ROWS if array.dtype == object else SLAB
    )
    done = 0
    while done < len(rows):
        numbers = at(rows, slice(done, done + size))
        numbers = numbers[: np.searchsorted(numbers, numbers[0] + size)]
        first, span = int(numbers[0]), int(numbers[-1] - numbers[0]) + 1
        if np.all(np.diff(numbers) == 1):
            yield numbers, array[first : first + span]
        elif array.dtype != object and span * array._row_bytes < len(numbers) * _WORTH_SKIPPING:
            yield numbers, array[first : first + span][numbers - first]
        else:
            yield numbers, array[numbers]
        done += len(numbers)


def where(array: DiskArray, row: int) -> str:
    """A row as a message names it."""
    path, local = array.locate(int(row)) if array.files else (None, row)
    return f"row {row}" if path is None else f"{path}, row {local}"
