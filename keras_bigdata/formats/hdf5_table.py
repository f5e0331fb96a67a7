"""Where the chunks of an HDF5 dataset lie in the file."""

import array
import math
from typing import Any

import numpy as np

from keras_bigdata.formats.hdf5.handles import opened
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import File


def chunk_grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """How many chunks lie along each axis."""
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))


def can_list_chunks(dataset: Any) -> bool:
    """Whether HDF5 can be trusted to say which chunk is which."""
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    # In the index that new files use for one unlimited axis, HDF5 reports positions as if it were the first.
    return hasattr(dataset.id, "chunk_iter") and (len(unlimited) != 1 or unlimited == [0])


class ChunkTable:
    """Offset, size and skipped filters by a chunk's number, counted in C order: 13 bytes a chunk."""

    def __init__(self, file: File, name: str, label: str) -> None:
        found = array.array("Q")

        def note(chunk: Any) -> None:
            found.extend(chunk[0] + chunk[1:])

        with opened(file, label) as handle:
            dataset = handle.dataset(name)
            shape, chunks = dataset.shape, dataset.chunks
            dataset.id.chunk_iter(note)
            columns = np.frombuffer(found, np.int64).reshape(-1, len(shape) + 3)
            corners = columns[:, :-3]
            inside = ((corners >= 0) & (corners < shape)).all(axis=1)
            columns = columns if inside.all() else columns[inside]
            base = _base(file, dataset, columns, handle.root.userblock_size)
        grid = chunk_grid(shape, chunks)
        numbers = np.ravel_multi_index(tuple((columns[:, :-3] // chunks).T), grid)
        order = np.argsort(numbers, kind="stable")
        skipped, offsets, sizes = (columns[order, column] for column in (-3, -2, -1))
        offsets += base
        if ((offsets < 0) | (sizes <= 0) | (sizes > file.size - offsets)).any():
            raise DataError(
                f"{label} has chunks beyond the end of the file, which is damaged or truncated. Download or "
                "copy it again."
            )
        numbers = numbers[order]
        if (numbers[1:] == numbers[:-1]).any():
            raise DataError(f"{label} lists a chunk twice: the file is damaged. Copy or write it again.")
        self._numbers = None if len(numbers) == math.prod(grid) else numbers
        # One more place, of size 0, stands for every chunk that was never written.
        self.offsets = np.append(offsets, 0)
        self.sizes = np.append(sizes, 0).astype(np.uint32 if sizes.max(initial=0) < 2**32 else np.int64)
        self.skipped = np.append(skipped, 0).astype(np.uint8)

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Where these chunks stand in `offsets`, `sizes` and `skipped`."""
        if self._numbers is None:
            return numbers
        places = np.searchsorted(self._numbers, numbers)
        written = places < len(self._numbers)
        written[written] = self._numbers[places[written]] == numbers[written]
        return np.where(written, places, len(self._numbers))


def _base(file: File, dataset: Any, columns: np.ndarray, user_block: int) -> int:
    """What to add to a chunk's address: only some versions of HDF5 count the user block in it."""
    if not user_block or not len(columns):
        return 0
    *corner, _, offset, size = columns[columns[:, -2].argmin()].tolist()
    stored = dataset.id.read_direct_chunk(tuple(corner))[1]
    return 0 if file.read(offset, size) == stored else user_block
