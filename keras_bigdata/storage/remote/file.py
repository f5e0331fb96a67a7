"""A remote file, read in ranges."""

import io
import time
from collections.abc import Hashable
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.concurrency import concurrently
from keras_bigdata.storage.remote.connections import CONNECTIONS
from keras_bigdata.storage.remote.redaction import unsigned
from keras_bigdata.storage.remote.urls import Url
from keras_bigdata.storage.source import ByteSource, bytes_of
from keras_bigdata.storage.stats import io_stats

#: Ranges are joined up to this size. One that is larger by itself is fetched in parts, side by side.
_REQUEST_BYTES = 4 << 20
#: The gaps that are read across: always, and in a read of so many ranges that requests cost more than bytes.
_GAP_BYTES, _WIDE_GAP_BYTES, _MANY_RANGES = 4 << 10, 64 << 10, 512
#: A file up to this size that is opened `briefly` gives its header and its values in one request.
_SMALL_BYTES = 256 << 10


class RemoteFile(ByteSource):
    """Each read is checked against the size and version that the file had when it was listed or opened."""

    # Which shuffle `shuffle=True` picks rests on this.
    read_size = 512 << 10
    concurrency = CONNECTIONS // 2

    def __init__(self, url: Url, *, watch: bool = True, briefly: bool = False) -> None:
        self.path = self.location = self._url = url
        status = url.status()
        if status is None:
            raise DataError(f"{url} does not exist. Check the URL.")
        if status.is_folder:
            raise DataError(
                f"{url} is a folder or a web page, not a data file. Give the URL of the file itself."
            )
        self.size, self._status, self._watch = status.size, status, watch
        self._fetches_whole = briefly and self.size <= _SMALL_BYTES
        self._whole: np.ndarray | None = None

    @property
    def version(self) -> Hashable | None:
        return self._status if self._watch else None

    @property
    def identity(self) -> tuple[str, str] | None:
        version = self._status.version
        return None if version is None else (unsigned(self._url.whole), f"{self.size} {version[1]}")

    def check(self) -> None:
        if self._watch:
            self._url.store.check(self._url.whole, self._status)

    def stream(self, buffer_size: int = 32 << 10) -> io.BufferedReader:
        return super().stream(buffer_size)

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray | int, out: Any) -> None:
        starts, lengths = self._checked(offsets, sizes)
        if not self._fetches_whole:
            self._fetch_all(_requests(starts, lengths), bytes_of(out))
        elif lengths.any():
            if self._whole is None:
                whole = np.empty(self.size, np.uint8)
                self._fetch_all([np.array([[0, self.size, 0]])], whole.data)
                self._whole = whole
            view, places = bytes_of(out), np.cumsum(lengths) - lengths
            _pick(self._whole.data, 0, np.stack([starts, lengths, places], axis=1), view)

    def _fetch_all(self, requests: list[np.ndarray], view: memoryview) -> None:
        totals, began = io_stats(), time.perf_counter()
        read_s = totals.read_s
        concurrently(lambda ranges: self._fetch(ranges, view), requests, CONNECTIONS)
        if requests and self._watch:
            self._url.store.confirm(self._url.whole, self._status)
        totals.read_s = read_s + time.perf_counter() - began

    def _fetch(self, ranges: np.ndarray, view: memoryview) -> None:
        """One request. Each row of `ranges` is an offset, a size and a place in `view`."""
        starts, sizes, places = ranges.T
        first, place, size = int(starts[0]), int(places[0]), int((starts + sizes).max() - starts[0])
        in_place = size == sizes.sum() and bool((starts - first == places - place).all())
        target = view[place : place + size] if in_place else np.empty(size, np.uint8).data
        self._url.store.read(self._url.whole, first, target, self._status if self._watch else None)
        io_stats().bytes_read += size
        if not in_place:
            _pick(target, first, ranges, view)


def _pick(fetched: memoryview, first: int, ranges: np.ndarray, view: memoryview) -> None:
    """Put `ranges` in their places, out of the bytes that were `fetched` from the offset `first` on."""
    for start, count, place in ranges.tolist():
        view[place : place + count] = fetched[start - first : start - first + count]


def _requests(starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Ranges that are read back to back, as the ranges of each request."""
    if len(starts) == 1 and 0 < sizes[0] <= 2 * _REQUEST_BYTES:
        return [np.array([[starts[0], sizes[0], 0]])]
    parts = -(-sizes // (2 * _REQUEST_BYTES))
    if not parts.any():
        return []
    ranges = np.repeat(np.stack([starts, sizes, np.cumsum(sizes) - sizes], axis=1), parts, axis=0)
    skipped = (np.arange(len(ranges)) - np.repeat(np.cumsum(parts) - parts, parts)) * 2 * _REQUEST_BYTES
    ranges += skipped[:, None] * [1, -1, 1]
    np.minimum(ranges[:, 1], 2 * _REQUEST_BYTES, out=ranges[:, 1])
    ranges = ranges[np.argsort(ranges[:, 0], kind="stable")]
    starts = ranges[:, 0]
    gaps = starts[1:] - np.maximum.accumulate(starts + ranges[:, 1])[:-1]
    apart = gaps > (_WIDE_GAP_BYTES if np.count_nonzero(gaps > _GAP_BYTES) > _MANY_RANGES else _GAP_BYTES)
    run_starts = np.maximum.accumulate(np.where(np.append(True, apart), starts, 0))
    apart |= np.diff((starts - run_starts) // _REQUEST_BYTES) != 0
    return np.split(ranges, np.flatnonzero(apart) + 1)
