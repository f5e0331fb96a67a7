"""The arrays behind a loader and its views, and the memory that they share."""

import weakref
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.lengths import for_padding
from keras_bigdata.arrays.opening import as_array
from keras_bigdata.arrays.pairing import align
from keras_bigdata.loading.row_cache import Held
from keras_bigdata.base.nests import leaves, name_leaves
from keras_bigdata.order.window_shuffle import block_edges, checkpoint_step, grown, target_rows
from keras_bigdata.storage.buffers import BufferPool
from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.base.forks import Lock

_SMALLEST_LOT_BYTES = 64 << 10
_WINDOW_LOT_BYTES = 4 << 20
_FEWEST_CACHED = 4

Holdings = dict[str, Held]


def open_store(x: Any, y: Any, sample_weight: Any, memory: int, padded: bool) -> "Store":
    if x is None:
        raise ValueError("x is None. Give an array, a path, or a tuple or dict of those.")
    if y is None and sample_weight is not None:
        raise ValueError("sample_weight needs labels, and y is None.")
    sources: dict[str, Any] = {}
    parts = {"x": x, "y": y, "sample_weight": sample_weight}
    nest = tuple(name_leaves(part, name, sources) for name, part in parts.items() if part is not None)
    return Store(nest, align({name: as_array(source) for name, source in sources.items()}), memory, padded)


class Store:
    """A quarter of `memory` is for queued batches. If the arrays fit in the rest, they are held there.

    Otherwise the small ones (labels, mostly) get up to an eighth, two windows get a quarter each, and
    decoded blocks get what is left.
    """

    def __init__(
        self, nest: tuple[Any, ...], opened: dict[str, DiskArray], memory: int, padded: bool
    ) -> None:
        self.nest, self._opened, self.memory, self.padded = nest, opened, memory, padded
        self.arrays = for_padding(opened) if padded else opened
        self.lead = next(iter(self.arrays.values()))
        self.y_names: list[str] = leaves(nest[1]) if len(nest) > 1 else []
        self.y = [self.arrays[name] for name in self.y_names]
        self.rows = len(self.lead)
        self.row_bytes = sum(array._row_bytes for array in self.arrays.values())
        self.cached_row_bytes = sum(array._cached_row_bytes for array in self.arrays.values())

        sizes = {
            name: self.rows * array._row_bytes for name, array in self.arrays.items() if _holdable(array)
        }
        self._room = memory * 3 // 4
        cached = [array for name, array in self.arrays.items() if name not in sizes and array._block_bytes]
        total = sum(sizes.values()) + sum(self.rows * array._cached_row_bytes for array in cached)
        allowed = self._room if total <= self._room else memory // 8
        self._fitting = []
        for name in sorted(sizes, key=sizes.__getitem__):
            if sizes[name] <= allowed:
                self._fitting.append(name)
                allowed -= sizes[name]
                self._room -= sizes[name]
        self._windowed = [name for name in sizes if name not in self._fitting]
        # With nothing to decode, the queue may have the cache's room until a window needs it.
        spare = 0 if self.block_rows else self._room
        self.batches = BufferPool(memory // 4 + spare)
        self.cache = BlockCache(self._room - spare)
        self._window_pool = BufferPool(0)
        self._windows: dict[Hashable, Holdings] = {}
        self._feeds: list[weakref.ref[Any]] = []
        self._lock = Lock()
        #: What a state records of the data; found on first use.
        self.description: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.nest, self._opened, self.memory, self.padded)

    def like(self, memory: int, padded: bool) -> "Store":
        """This store, or one with a budget of its own where the options differ."""
        same = (memory, padded) == (self.memory, self.padded)
        return self if same else Store(self.nest, self._opened, memory, padded)

    @cached_property
    def block_rows(self) -> int:
        """The rows of the largest block that must be decoded to serve a row; 0 if none must."""
        unheld = [array for name, array in self.arrays.items() if name not in self._fitting]
        return max((a._block_bytes // max(a._cached_row_bytes, 1) for a in unheld), default=0)

    @cached_property
    def checkpoint_step(self) -> int:
        """Every how many of its blocks a deflated stream can be entered, with all of this data in use."""
        pieces = [p for array in self.arrays.values() for p in array._pieces if p.checkpointed and len(p)]
        return checkpoint_step(np.array([-(-len(piece) // piece.block_rows) for piece in pieces], np.int64))

    def grains(self, array: DiskArray, window: int) -> np.ndarray:
        """The rows that each piece is best decoded in, under a window of that many bytes."""
        step, size = self.checkpoint_step, self.cached_row_bytes
        rows = [grown(p.block_rows, step if p.checkpointed else 1, size, window) for p in array._pieces]
        return np.array(rows, np.int64)

    @cached_property
    def _resident(self) -> Holdings:
        target, held = target_rows(self.rows, self.cached_row_bytes, self.memory // 4), {}
        for name in self._fitting:
            array = self.arrays[name]
            # A heavy array loads in the shuffle's own blocks, so that a rank reads no more than its share.
            light = array._row_bytes * 8 < self.row_bytes
            rows = max(target, _SMALLEST_LOT_BYTES // max(array._row_bytes, 1)) if light else target
            edges = block_edges(array._starts, self.grains(array, self.memory // 4), rows)
            held[name] = Held(array, edges[:-1], edges[1:], 1, BufferPool(0))
        return held

    def resident(self) -> Holdings:
        """The arrays that are held whole."""
        with self._lock:
            return self._resident

    def reserve_windows(self, rows: int) -> int:
        """Set memory aside for windows of up to `rows` rows. Returns how many fit at once: 0, 1 or 2."""
        size = rows * sum(self.arrays[name]._row_bytes for name in self._windowed)
        allowed = min(self._room // size, 2) if size else 0
        if allowed:
            pool = self._window_pool
            pool.capacity = max(pool.capacity, size * allowed)
            self.cache.resize(self._room - pool.capacity)
            self.batches.capacity = self.memory // 4
        return allowed

    def other_feeds(self, feed: Any) -> list[Any]:
        """Count `feed` among those that draw on the windows' room, for as long as it lives; return the others."""
        with self._lock:
            others = [other for known in self._feeds if (other := known()) is not None and other is not feed]
            self._feeds = [weakref.ref(each) for each in (*others, feed)]
            return others

    def has_idle_windows(self) -> bool:
        """Whether room is set aside for windows that no loop is using."""
        return self._window_pool.capacity > 0 and all(known() is None for known in self._feeds)

    def reserve_cache(self) -> None:
        """Take back the room of idle windows, if they have left the cache too little for a few blocks."""
        needed = _FEWEST_CACHED * sum(self.arrays[name]._block_bytes for name in self._windowed)
        with self._lock:
            if self.cache.capacity < needed and self.has_idle_windows():
                self._windows.clear()
                self._window_pool.clear()
                self._window_pool.capacity = 0
                self.cache.resize(self._room)

    def window(self, key: Hashable, starts: np.ndarray, stops: np.ndarray, allowed: int) -> Holdings:
        """The ranges of a window, for the arrays that are not held whole. The latest are kept for a restart."""
        with self._lock:
            if key not in self._windows:
                while len(self._windows) >= allowed:
                    del self._windows[next(iter(self._windows))]
                rows = int((stops - starts).sum())
                sizes = {name: rows * self.arrays[name]._row_bytes for name in self._windowed}
                lots = {name: max(size // _WINDOW_LOT_BYTES, 8) for name, size in sizes.items()}
                self._windows[key] = {
                    name: Held(
                        self.arrays[name], starts, stops, max(len(starts) // count, 1), self._window_pool
                    )
                    for name, count in lots.items()
                }
            return self._windows[key]

    def take(self, array: DiskArray, rows: np.ndarray) -> np.ndarray:
        """`array[rows]`, with its blocks kept in this budget and not in the array's own cache."""
        out = np.empty((len(rows), *array.shape[1:]), array.dtype)
        array._reader.take(rows.astype(np.int64), out, self.cache)
        return out

    def check(self) -> None:
        """Raise DataError if a file has changed. Rows that are held would otherwise never show it."""
        for array in self.arrays.values():
            array._check()
        for held in self.resident().values():
            held.try_again()

    def close(self) -> None:
        with self._lock:
            self.__dict__.pop("_resident", None)
            self._windows.clear()
        for part in (self.cache, self.batches, self._window_pool):
            part.clear()
        for array in {*self.arrays.values(), *self._opened.values()}:
            array.close()


def _holdable(array: DiskArray) -> bool:
    """Objects have no known size, and overlapping windows of a series are cached as the series."""
    plain = not array.dtype.hasobject and array._cached_row_bytes == array._row_bytes
    return plain and all(piece.cacheable for piece in array._pieces)
