"""Sliding windows over a time series, as lazy arrays."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.layout import Layout
from keras_bigdata.arrays.opening import as_array
from keras_bigdata.arrays.pairing import align
from keras_bigdata.base.arguments import whole
from keras_bigdata.base.errors import DataError
from keras_bigdata.base.rows import Rows
from keras_bigdata.formats.shard import Box, Shard, as_slices, better_read_whole
from keras_bigdata.formats.strided import ContiguousShard
from keras_bigdata.storage.cache import NO_CACHE, BlockCache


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
    length, stride = whole("length", length, 1), whole("stride", stride, 1)
    horizon = whole("horizon", horizon, 0)
    source = answers = as_array(series)
    if targets is not None:
        source, answers = align({"series": source, "targets": as_array(targets)}).values()
    span, sizes = length + horizon, np.diff(source.layout.starts)
    counts = np.maximum((sizes - span) // stride + 1, 0)
    if not counts.any():
        raise DataError(
            f"The longest series in {source.layout.where()} has {sizes.max():,} rows, but one window of "
            f"length={length} with horizon={horizon} needs {span:,}. Shorten them, or check that time is "
            "the first axis (sample_axis= moves it)."
        )
    same_files = np.array_equal(source.layout.starts, answers.layout.starts)
    x, y = [], []
    for number, count in enumerate(counts.tolist()):
        # A file that is too short keeps an empty shard, so that x and y list every file.
        first, shard = int(source.layout.starts[number]), source.layout.shards[number]
        x.append(_WindowShard(source.layout, shard, first, (count, length), stride, span))
        shard = answers.layout.shards[number] if same_files else shard
        y.append(_WindowShard(answers.layout, shard, first, (count,), stride, span))
    return DiskArray(_WindowLayout(x)), DiskArray(_WindowLayout(y))


def overlap(array: DiskArray) -> int:
    """How many of the following rows in its shard share data with a row. Only windows have any."""
    return max(shard.overlap if isinstance(shard, _WindowShard) else 0 for shard in array.layout.shards)


class _WindowShard(Shard):
    """The windows, or their targets, of one file: `like`. The file starts at row `origin` of `series`.

    `axes` is (count, length) for windows and (count,) for targets. A window and its target cover `span` rows.
    """

    def __init__(
        self, series: Layout, like: Shard, origin: int, axes: tuple[int, ...], stride: int, span: int
    ) -> None:
        super().__init__(next(iter(like.paths), None), (*axes, *series.shape[1:]), series.dtype)
        self.series, self.stride, self.span, self.source = series, stride, span, like.source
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
        self.gather(self.first + np.arange(start, stop) * self.stride, stored, NO_CACHE)
        if stored is not out:
            out[...] = stored

    def read_box(self, box: Box, out: np.ndarray, cache: BlockCache) -> None:
        firsts = range(self.first, self.first + len(self) * self.stride, self.stride)[as_slices(box)[0]]
        if len(box) == len(self.series.shape):
            self.series.read_box((firsts, *box[1:]), out, cache)
            return
        if better_read_whole(len(firsts), self.row_bytes):
            super().read_box(box, out, cache)
            return
        for first, window in zip(firsts, out, strict=True):
            times = range(first, first + self.length)[as_slices(box)[1]]
            self.series.read_box((times, *box[2:]), window, cache)

    def as_stored(self) -> Shard:
        if self.series.stored is self.series:
            return self
        other = copy.copy(self)
        other.series, other.dtype = self.series.stored, self.series.stored.dtype
        return other

    def gather(self, firsts: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        """Fill `out` with the windows that start at these rows of the series."""
        rows = (firsts[:, None] + np.arange(self.length)).reshape(-1)
        self.series.take_into(rows, out.reshape(len(rows), *self.series.shape[1:]), cache)

    def block(self, number: int, cache: BlockCache) -> np.ndarray:
        """The rows of the series under one block of windows. Their targets share the entry in the cache."""
        count = min(self.block_rows, len(self) - number * self.block_rows)
        start = self.origin + number * self.block_rows * self.stride
        stop = start + (count - 1) * self.stride + self.span

        def decode() -> np.ndarray:
            values = np.empty((stop - start, *self.series.shape[1:]), self.dtype)
            self.series.read_into(start, stop, values)
            return values

        return cache.get((self.series, start, stop), decode)[self.skip :]


class _WindowLayout(Layout):
    """Reads a batch of windows in one call, and caches blocks of the series rather than of windows."""

    def __init__(self, shards: Sequence[_WindowShard], dtype: Any = None) -> None:
        super().__init__(shards, dtype)
        self._windows = shards
        self._like = like = shards[0]
        self._firsts = np.array([shard.first for shard in shards]) - self.starts[:-1] * like.stride
        sizes = [shard.block_rows for shard in shards if len(shard)]
        self._in_blocks = bool(like.series.block_bytes) and min(sizes) > 1
        self._largest_bytes = (max(sizes) * like.stride + like.span) * like.series.row_bytes

    @cached_property
    def _ranges(self) -> Layout | None:
        """Where the series is plain bytes, so is each window: a long row that overlaps the next."""
        series = self._like.series
        if self._like.length == 1 or series.row_table is None:
            return None
        contiguous = []
        for shard, windows in zip(series.shards, self.shards, strict=True):
            if len(windows):
                if not isinstance(shard, ContiguousShard) or shard.stride != shard.row_bytes:
                    return None
                step = self._like.stride * shard.stride
                contiguous.append(
                    ContiguousShard(shard.source, windows.shape, shard.dtype, shard.offset, step)
                )
        return Layout(contiguous, self.dtype)

    def take_into(self, rows: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        if self._ranges is not None:
            self._ranges.take_into(rows, out, cache)
        elif self._in_blocks and self._largest_bytes < cache.capacity:
            self._take_from_blocks(rows, out, cache)
        else:
            firsts = self._firsts[np.searchsorted(self.starts, rows, "right") - 1]
            self._like.gather(firsts + rows * self._like.stride, out, cache)

    def read_box(self, box: Box, out: np.ndarray, cache: BlockCache) -> None:
        if self._ranges is None:
            super().read_box(box, out, cache)
        else:
            self._ranges.read_box(box, out, cache)

    def _take_from_blocks(self, rows: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        """A shuffled batch has about one window in each block, so a plain loop beats any grouping."""
        length, stride, slots = self._like.length, self._like.stride, np.argsort(rows)
        numbers = np.searchsorted(self.starts, rows[slots], "right") - 1
        places = rows[slots] - self.starts[numbers]
        out = out.reshape(len(rows), length, *self._like.series.shape[1:])
        held, values = None, out
        for slot, number, place in zip(slots.tolist(), numbers.tolist(), places.tolist(), strict=True):
            shard = self._windows[number]
            block, within = divmod(place, shard.block_rows)
            if held != (number, block):
                held, values = (number, block), shard.block(block, cache)
            out[slot] = values[within * stride : within * stride + length]

    @cached_property
    def cached_row_bytes(self) -> int:
        """An overlapping window adds `stride` rows to the cache, and a block's last windows as many again."""
        added, whole = self._like.stride * self._like.series.stored.row_bytes, self.stored.row_bytes
        return whole if whole <= added and not self.block_bytes else 2 * added

    @cached_property
    def block_bytes(self) -> int:
        return self._like.series.block_bytes

    def check(self, rows: Rows | None = None) -> None:
        series = self._like.series
        if rows is None or len(series.shards) != len(self.shards):
            series.check()
        else:
            series.check(
                np.array([each.first for each in self.shards_with(rows) if isinstance(each, _WindowShard)])
            )

    def close(self) -> None:
        self.__dict__.pop("_ranges", None)
        self._own_cache.clear()
        self._like.series.close()
