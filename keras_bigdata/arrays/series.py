"""Sliding windows over a time series, as lazy arrays."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.opening import as_array
from keras_bigdata.arrays.pairing import align
from keras_bigdata.arrays.layout import Reader
from keras_bigdata.formats.shard import Extent, Piece
from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.base.errors import DataError


def windows(
    series: Any, length: int, *, stride: int = 1, horizon: int = 1, targets: Any = None
) -> tuple[DiskArray, DiskArray]:
    """Cut a series into windows of `length` rows, and pair each with the row `horizon` rows after its last.

    A window starts every `stride` rows and never crosses from one file to the next. `targets` has a row
    for each row of the series, and is where y comes from if given. Both can be anything that a Loader
    takes as x. Nothing is read or copied until a batch needs it.

    >>> x, y = kbd.windows(kbd.open_array("station_*.npy"), 48, horizon=6)
    >>> train, val = kbd.Loader(x, y).split([0.8, 0.2], shuffle=False)
    """
    length, stride = _whole("length", length, least=1), _whole("stride", stride, least=1)
    horizon = _whole("horizon", horizon, least=0)
    source = answers = as_array(series)
    if targets is not None:
        source, answers = align({"series": source, "targets": as_array(targets)}).values()
    span, sizes = length + horizon, np.diff(source._starts)
    counts = np.maximum((sizes - span) // stride + 1, 0)
    if not counts.any():
        raise DataError(
            f"The longest series in {source._where()} has {sizes.max():,} rows, but one window of "
            f"length={length} with horizon={horizon} needs {span:,}. Shorten them, or check that time is "
            "the first axis (sample_axis= moves it)."
        )
    same_files = np.array_equal(source._starts, answers._starts)
    x, y = [], []
    for number, count in enumerate(counts.tolist()):
        # A file that is too short keeps an empty piece, so that x and y list every file.
        first, piece = int(source._starts[number]), source._pieces[number]
        x.append(_Stretch(source, piece, first, (count, length), stride, span))
        piece = answers._pieces[number] if same_files else piece
        y.append(_Stretch(answers, piece, first, (count,), stride, span))
    return _Windows(x), _Windows(y)


def overlap(array: DiskArray) -> int:
    """How many of the following rows in its piece share data with a row. Only windows have any."""
    return max(piece.overlap if isinstance(piece, _Stretch) else 0 for piece in array._pieces)


def _whole(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name}={value!r} is not a number of rows. Give a whole number from {least} up.")
    return int(value)


class _Stretch(Piece):
    """The windows, or their targets, of one file: `like`. The file starts at row `origin` of `series`.

    `axes` is (count, length) for windows and (count,) for targets. A window and its target cover `span` rows.
    """

    def __init__(
        self, series: DiskArray, like: Piece, origin: int, axes: tuple[int, ...], stride: int, span: int
    ) -> None:
        super().__init__(next(iter(like.paths), None), (*axes, *series.shape[1:]), series.dtype)
        self.series, self.stride, self.span, self.file = series, stride, span, like.file
        self.origin, self.skip = origin, 0 if len(axes) > 1 else span - 1
        self.first = origin + self.skip
        self.length = math.prod(axes[1:])
        self.overlap = (span - 1) // stride
        # A copy of all windows in RAM would hold each row `length` times.
        self.cacheable = like.cacheable and self.length <= stride
        if like.block_rows > 1:
            # Long enough that a block of windows reaches no further than the one after it.
            self.block_rows = math.ceil(math.ceil(span / like.block_rows) * like.block_rows / stride)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        stored = out if out.dtype == self.dtype else np.empty(out.shape, self.dtype)
        self.gather(self.first + np.arange(start, stop) * self.stride, stored, self.series._cache)
        if stored is not out:
            out[...] = stored

    def gather(self, firsts: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        """Fill `out` with the windows that start at these rows of the series."""
        rows = (firsts[:, None] + np.arange(self.length)).reshape(-1)
        self.series._reader.take(rows, out.reshape(len(rows), *self.series.shape[1:]), cache)

    def block(self, number: int, cache: BlockCache) -> np.ndarray:
        """The rows of the series under one block of windows. Their targets share the entry in the cache."""
        count = min(self.block_rows, len(self) - number * self.block_rows)
        start = self.origin + number * self.block_rows * self.stride
        stop = start + (count - 1) * self.stride + self.span

        def decode() -> np.ndarray:
            values = np.empty((stop - start, *self.series.shape[1:]), self.dtype)
            self.series._reader.read(start, stop, values)
            return values

        return cache.get((self.series, start, stop), decode)[self.skip :]


class _WindowReader(Reader):
    """Reads a batch of windows in one call, and caches blocks of the series rather than of windows."""

    def __init__(self, stretches: Sequence[_Stretch]) -> None:
        super().__init__(stretches, stretches[0].dtype)
        self._stretches = stretches
        self._like = like = stretches[0]
        self._firsts = np.array([stretch.first for stretch in stretches]) - self.starts[:-1] * like.stride
        sizes = [stretch.block_rows for stretch in stretches if len(stretch)]
        self._in_blocks = bool(like.series._block_bytes) and min(sizes) > 1
        self._largest_bytes = (max(sizes) * like.stride + like.span) * like.series._row_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _WindowReader, (self.pieces,)

    @cached_property
    def _ranges(self) -> Reader | None:
        """Where the series is plain bytes, so is each window: a long row that overlaps the next."""
        series = self._like.series
        if self._like.length == 1 or series._reader._table is None:
            return None
        extents = []
        for piece, stretch in zip(series._pieces, self.pieces, strict=True):
            if len(stretch):
                if not isinstance(piece, Extent) or piece.stride != piece.row_bytes:
                    return None
                step = self._like.stride * piece.stride
                extents.append(Extent(piece.file, stretch.shape, piece.dtype, piece.offset, step))
        return Reader(extents, self.dtype)

    def take(self, rows: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        if self._ranges is not None:
            self._ranges.take(rows, out, cache)
        elif self._in_blocks and self._largest_bytes < cache.capacity:
            self._take_from_blocks(rows, out, cache)
        else:
            firsts = self._firsts[np.searchsorted(self.starts, rows, "right") - 1]
            self._like.gather(firsts + rows * self._like.stride, out, cache)

    def _take_from_blocks(self, rows: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        """A shuffled batch has about one window in each block, so a plain loop beats any grouping."""
        length, stride, slots = self._like.length, self._like.stride, np.argsort(rows)
        numbers = np.searchsorted(self.starts, rows[slots], "right") - 1
        places = rows[slots] - self.starts[numbers]
        out = out.reshape(len(rows), length, *self._like.series.shape[1:])
        held, values = None, out
        for slot, number, place in zip(slots.tolist(), numbers.tolist(), places.tolist(), strict=True):
            stretch = self._stretches[number]
            block, within = divmod(place, stretch.block_rows)
            if held != (number, block):
                held, values = (number, block), stretch.block(block, cache)
            out[slot] = values[within * stride : within * stride + length]

    def close(self) -> None:
        self.__dict__.pop("_ranges", None)
        self._like.series.close()


class _Windows(DiskArray):
    def __init__(self, stretches: Sequence[_Stretch]) -> None:
        self._series, self._stride = stretches[0].series, stretches[0].stride
        super().__init__(stretches)
        self._reader = _WindowReader(stretches)

    @cached_property
    def _cached_row_bytes(self) -> int:
        """An overlapping window adds `stride` rows to the cache, and a block's last windows as many again."""
        if self._row_bytes <= self._stride * self._series._row_bytes and not self._block_bytes:
            return self._row_bytes
        return 2 * self._stride * self._series._row_bytes

    @cached_property
    def _block_bytes(self) -> int:
        return self._series._block_bytes

    def _check(self) -> None:
        self._series._check()
