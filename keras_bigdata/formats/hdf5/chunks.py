"""Chunked HDF5 datasets, read by position and inflated outside h5py's lock."""

import array
import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.container import StoredArray
from keras_bigdata.formats.hdf5 import filters
from keras_bigdata.formats.hdf5.handles import Dataset, opened, turn
from keras_bigdata.formats.shard import Box, Shard, as_slices
from keras_bigdata.formats.sliced import in_stored_order, row_layout
from keras_bigdata.formats.strided import c_strides, read_strided
from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.storage.native import inflate_chunks
from keras_bigdata.storage.source import ByteSource

# Chunks are decoded this many bytes at a time: few calls, yet still in the CPU's cache.
_STEP_BYTES = 1 << 20
# A row's share of an uncompressed chunk is worth a read of its own from this size.
_WORTH_A_READ = 2048
_SMALL_CHUNK_BYTES = 1 << 14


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

    def __init__(self, file: ByteSource, name: str, label: str) -> None:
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


def _base(file: ByteSource, dataset: Any, columns: np.ndarray, user_block: int) -> int:
    """What to add to a chunk's address: only some versions of HDF5 count the user block in it."""
    if not user_block or not len(columns):
        return 0
    *corner, _, offset, size = columns[columns[:, -2].argmin()].tolist()
    stored = dataset.id.read_direct_chunk(tuple(corner))[1]
    return 0 if file.read(offset, size) == stored else user_block


class ChunkedShard(Shard):
    """Rows in chunks with no filters but gzip, shuffle and fletcher32.

    A *band* is all the chunks that hold the same rows, and a *cell* is one chunk's part of a sample.
    """

    source: ByteSource

    def __init__(
        self,
        dataset: Dataset,
        stored_array: StoredArray,
        codes: Sequence[int],
        axis: int,
        field: Sequence[str] = (),
    ) -> None:
        super().__init__(stored_array.path, *row_layout(stored_array, axis, field))
        assert stored_array.chunks
        self.source = dataset.file
        self._dataset = dataset
        self._label = stored_array.label
        self._codes = tuple(codes)
        self._axis = axis
        self._field = tuple(field)
        self._stored = stored_array.dtype
        self._extent = stored_array.shape
        self._chunk = stored_array.chunks
        self._chunk_bytes = math.prod(self._chunk) * self._stored.itemsize
        self._grid = chunk_grid(self._extent, self._chunk)
        self._band_rows = self._chunk[axis]
        self._cell_shape = self._without_axis(self._chunk)
        self._cell_grid = self._without_axis(self._grid)
        self._cell_bytes = self._chunk_bytes // self._band_rows
        self._whole_samples = self._cell_shape == self._without_axis(self._extent)
        self._rows_by_position = not codes and axis == 0
        cheap = self._rows_by_position and (
            math.prod(self._cell_grid) == 1 or self._cell_bytes >= _WORTH_A_READ
        )
        self.block_rows = 1 if cheap else max(1, min(self._band_rows, len(self)))
        self._table: ChunkTable | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_table": None}

    def _without_axis(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes[: self._axis] + sizes[self._axis + 1 :]

    @property
    def table(self) -> ChunkTable:
        if self._table is None:
            with turn():
                self._table = self._table or ChunkTable(self.source, self._dataset.name, self._label)
        return self._table

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        row = start
        while row < stop:
            band, skip = divmod(row, self._band_rows)
            count = min(self._band_rows - skip, stop - row)
            bands = (stop - row) // count if count == self._band_rows else 1
            target = out[row - start : row - start + bands * count].reshape(bands, count, *out.shape[1:])
            self._fill(np.arange(band, band + bands), np.full(bands, skip), target)
            row += bands * count

    def _read_rows(self, rows: np.ndarray, out: np.ndarray, slots: np.ndarray) -> None:
        if not len(rows):
            return
        first = int(slots.min())
        if int(slots.max()) - first + 1 == len(slots):
            rows = rows[np.argsort(slots)]
            self._fill(*np.divmod(rows, self._band_rows), out[first : first + len(rows), None])
            return
        step = max(1, _STEP_BYTES // max(1, self.row_bytes))
        for at in range(0, len(rows), step):
            some = rows[at : at + step]
            values = np.empty((len(some), *out.shape[1:]), out.dtype)
            self._fill(*np.divmod(some, self._band_rows), values[:, None])
            out[slots[at : at + step]] = values

    def read_box(self, box: Box, out: np.ndarray, cache: BlockCache) -> None:
        """Only the chunks that the box touches are read. Decoded ones are cached, each by its number."""
        # Where a chunk is a block of whole rows, the row cache has it already, and many are read in one call.
        if self._field or (self._whole_samples and (self._codes or self._chunk_bytes <= _SMALL_CHUNK_BYTES)):
            super().read_box(box, out, cache)
            return
        box, out = in_stored_order(box, self._axis), np.moveaxis(out, 0, self._axis)
        for parts in product(*map(_cut_by_chunks, box, self._chunk)):
            corner, inside, places = zip(*parts, strict=True)
            number = int(np.ravel_multi_index(corner, self._grid))
            place = self.table.places(np.array([number]))[0]
            if self._codes or not self.table.sizes[place]:
                out[places] = cache.get((self, number), partial(self._read_chunk, number))[as_slices(inside)]
            else:
                offset, strides = int(self.table.offsets[place]), c_strides(self._chunk, self._stored)
                read_strided(self.source, offset, strides, self._stored, inside, out[places])

    def _read_chunk(self, number: int) -> np.ndarray:
        raw = np.empty((1, self._chunk_bytes), np.uint8)
        self._load(np.array([number]), np.zeros(1, np.int64), raw)
        return raw.view(self._stored).reshape(self._chunk)

    def _fill(self, bands: np.ndarray, skips: np.ndarray, out: np.ndarray) -> None:
        """Set `out[i]` to the `out.shape[1]` rows of band `bands[i]` that follow its first `skips[i]`."""
        count, cells = out.shape[1], math.prod(self._cell_grid)
        read_bytes = count * self._cell_bytes if self._rows_by_position else self._chunk_bytes
        step = max(1, _STEP_BYTES // read_bytes)
        band_step = max(1, step // max(1, cells))
        in_place = (
            self._whole_samples
            and self._axis == 0
            and read_bytes == count * self._cell_bytes
            and out.dtype == self._stored
            and out.flags.c_contiguous
            and not self._field
        )
        after = math.prod(self._grid[self._axis + 1 :])
        for at in range(0, len(bands), band_step):
            some, skip, target = (part[at : at + band_step] for part in (bands, skips, out))
            if in_place:
                self._load(some, skip, target.reshape(len(some), -1).view(np.uint8))
                continue
            for first in range(0, cells, step):
                chosen = np.arange(first, min(first + step, cells))
                numbers = (chosen // after * self._grid[self._axis] + some[:, None]) * after + chosen % after
                raw = np.empty((numbers.size, read_bytes), np.uint8)
                self._load(numbers.ravel(), np.repeat(skip, len(chosen)), raw)
                self._scatter(raw, chosen, int(skip[0]), target)

    def _scatter(self, raw: np.ndarray, cells: np.ndarray, skip: int, out: np.ndarray) -> None:
        """Copy the decoded `cells` of each band to their place in its samples."""
        bands, count = out.shape[:2]
        if self._rows_by_position:
            values = raw.view(self._stored).reshape(bands, len(cells), count, *self._cell_shape)
        else:
            values = raw.view(self._stored).reshape(bands, len(cells), *self._chunk)
            values = np.moveaxis(values, 2 + self._axis, 2)[:, :, skip : skip + count]
        for name in self._field:
            values = values[name]
        corners = np.unravel_index(cells, self._cell_grid) if self._cell_grid else ()
        starts = [(corner * size).tolist() for corner, size in zip(corners, self._cell_shape, strict=True)]
        for cell in range(len(cells)):
            box = (
                slice(at[cell], at[cell] + size) for at, size in zip(starts, self._cell_shape, strict=True)
            )
            target = out[(slice(None), slice(None), *box)]
            _copy(values[:, cell][tuple(map(slice, target.shape))], target)

    def _load(self, numbers: np.ndarray, skips: np.ndarray, out: np.ndarray) -> None:
        """Set the bytes `out[i]` to chunk `numbers[i]`, or where it is not compressed to some of its rows."""
        table = self.table
        places = table.places(numbers)
        offsets, sizes, skipped = (
            table.offsets[places],
            table.sizes[places].astype(np.int64),
            table.skipped[places],
        )
        starts = skips * self._cell_bytes if self._rows_by_position else np.zeros_like(skips)
        left = self._left_to_h5py(numbers, sizes)
        if left.any():
            for at in np.flatnonzero(left).tolist():
                out[at] = self._through_h5py(int(numbers[at]))[starts[at] :][: out.shape[1]]
            if not left.all():
                rest = np.empty((len(out) - left.sum(), out.shape[1]), np.uint8)
                self._load(numbers[~left], skips[~left], rest)
                out[~left] = rest
        elif not self._codes:
            self.source.read_ranges(offsets + starts, out.shape[1], out)
        else:
            stored = np.empty(int(sizes.sum()), np.uint8)
            self.source.read_ranges(offsets, sizes, stored)
            self._unfilter(stored.data, sizes, skipped, numbers, out)

    def _unfilter(
        self, stored: memoryview, sizes: np.ndarray, skipped: np.ndarray, numbers: np.ndarray, out: np.ndarray
    ) -> None:
        codes, size, itemsize = self._codes, self._chunk_bytes, self._stored.itemsize
        usual = not skipped.any()
        # Undone for all these chunks at once, which for small ones is far cheaper than each alone.
        shuffled = usual and codes[0] == filters.SHUFFLE
        if shuffled:
            codes = codes[1:]
        plain = np.empty_like(out) if shuffled and itemsize > 1 else out
        target = plain.reshape(-1).data
        if not (usual and codes == (filters.GZIP,) and inflate_chunks(stored, sizes, target)):
            begin = at = 0
            try:
                for end, mask in zip(np.cumsum(sizes).tolist(), skipped.tolist(), strict=True):
                    target[at : at + size] = filters.undo(stored[begin:end], codes, mask, size, itemsize)
                    begin, at = end, at + size
            except filters.BadChunk as error:
                raise self._damaged(int(numbers[at // size]), str(error)) from None
        if plain is not out:
            filters.unshuffle(plain, out, itemsize)

    def _left_to_h5py(self, numbers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Chunks never written, and those at an edge that the writer may have stored without its filters."""
        left = sizes == 0
        if self._codes and (full := sizes == self._chunk_bytes).any():
            corners = np.stack(np.unravel_index(numbers, self._grid), axis=1)
            left |= full & ((corners + 1) * self._chunk > self._extent).any(axis=1)
        return left

    def _through_h5py(self, number: int) -> np.ndarray:
        corner = np.unravel_index(number, self._grid)
        values = self._dataset[
            tuple(slice(at * size, (at + 1) * size) for at, size in zip(corner, self._chunk, strict=True))
        ]
        chunk = np.zeros(self._chunk, self._stored)
        chunk[tuple(map(slice, values.shape))] = values
        return chunk.reshape(-1).view(np.uint8)

    def _damaged(self, number: int, cause: str) -> DataError:
        first = int(np.unravel_index(number, self._grid)[self._axis]) * self._band_rows
        last = min(first + self._band_rows, len(self)) - 1
        rows = f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"
        return DataError(
            f"{self._label} is damaged: a chunk of {rows} {cause}. Copy or write the file again, or leave "
            "those rows out."
        )


def _cut_by_chunks(indices: range, size: int) -> list[tuple[int, range, slice]]:
    """For each chunk of `size` that `indices` touch: its number, those in it, and their places in `indices`."""
    parts, done = [], 0
    while done < len(indices):
        number, first = divmod(indices[done], size)
        inside = range(first, size, indices.step)[: len(indices) - done]
        parts.append((number, inside, slice(done, done + len(inside))))
        done += len(inside)
    return parts


def _copy(values: np.ndarray, out: np.ndarray) -> None:
    if (
        values.dtype == out.dtype
        and values.ndim > 2
        and values.strides[-1] == out.strides[-1] == out.itemsize
    ):
        # A cell's last axis is often only a few values long. As one item it costs one move, not one loop.
        run = np.dtype((np.void, out.shape[-1] * out.itemsize))
        values, out = values.view(run), out.view(run)
    out[...] = values
