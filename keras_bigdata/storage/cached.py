"""A slow file, read through its entry in the disk cache.

An entry is a header, a table with a line for each page of the file, and then pages in the order that they were
fetched. A line gives where its page lies and a checksum of its bytes, its number and the file's version. A page
counts only if that matches, so readers need no lock, and nothing that befalls an entry can give wrong bytes.
"""

import errno
import hashlib
import os
import time
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import deflate
import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.base.rows import runs_of
from keras_bigdata.storage.disk_cache import MAGIC, Counter, DiskCache
from keras_bigdata.storage.local import LocalFile
from keras_bigdata.storage.source import ByteSource, bytes_of

PAGE_BYTES = 32 << 10
_LINE = np.dtype([("place", "<i8"), ("checksum", "<u4")])
#: The most pages that a read holds at a time, besides the bytes that were asked for.
_PAGES_AT_ONCE = 128
#: A file's time moves in steps, so a change can go unseen this soon after the one before.
_SETTLED_NS, _COARSELY_SETTLED_NS = 50 * 10**6, 2 * 10**9


def with_cache(source: ByteSource, cache: DiskCache) -> ByteSource:
    if source.identity is None:
        warnings.warn(
            f"{source.path} will not be cached: its server gives no ETag and no time, so a later run could not "
            "tell whether it has changed.",
            stacklevel=2,
        )
        return source
    return CachedFile(source, cache)


def lacks_cache(source: ByteSource | None) -> bool:
    """Whether this is a file that could be read through a cache, and is not."""
    return source is not None and source.identity is not None and not isinstance(source, CachedFile)


class CachedFile(ByteSource):
    """It says all that `source` says of itself, so the order of the rows is the same with and without it."""

    def __init__(self, source: ByteSource, cache: DiskCache) -> None:
        assert source.identity is not None
        self._source, self._cache = source, cache
        self.path, self.location, self.size = source.path, source.location, source.size
        self.read_size, self.concurrency, self.modified_ns = (
            source.read_size,
            source.concurrency,
            source.modified_ns,
        )
        name, version = source.identity
        # An unwatched file may give a later version's bytes, which a run that does watch must not be served.
        self._entry = _Entry(
            cache, f"{name} unwatched" if source.version is None else name, version, source.size
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedFile, (self._source, self._cache)

    @property
    def version(self) -> Hashable | None:
        return self._source.version

    @property
    def identity(self) -> tuple[str, str] | None:
        return self._source.identity

    def check(self) -> None:
        self._source.check()

    def close(self) -> None:
        self._source.close()
        self._entry.close()

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray | int, out: Any) -> None:
        starts, lengths = self._checked(offsets, sizes)
        pages, skips, counts = _cut_by_pages(starts, lengths)
        if not len(pages) or self._entry.read_checked(pages, skips, counts, out):
            return
        target, places = np.asarray(bytes_of(out)), np.cumsum(counts) - counts
        distinct, ranks = np.unique(pages, return_inverse=True)
        absent = np.zeros(len(pages), bool)
        buffer = np.empty((min(len(distinct), _PAGES_AT_ONCE), PAGE_BYTES), np.uint8)
        for first in range(0, len(distinct), _PAGES_AT_ONCE):
            parts = np.flatnonzero((ranks >= first) & (ranks < first + _PAGES_AT_ONCE))
            held = self._fill(distinct[first : first + _PAGES_AT_ONCE], buffer[: len(distinct) - first])
            absent[parts] = ~held[ranks[parts] - first]
            parts = parts[~absent[parts]]
            _copy(
                buffer.reshape(-1),
                (ranks[parts] - first) * PAGE_BYTES + skips[parts],
                counts[parts],
                target,
                places[parts],
            )
        # With no room for a page, only what is wanted of it is fetched.
        if absent.all():
            self._source.read_ranges(starts, lengths, out)
        elif absent.any():
            counts, rest = counts[absent], np.empty(counts[absent].sum(), np.uint8)
            self._source.read_ranges((pages * PAGE_BYTES + skips)[absent], counts, rest)
            _copy(rest, np.cumsum(counts) - counts, counts, target, places[absent])

    def _fill(self, pages: np.ndarray, buffer: np.ndarray) -> np.ndarray:
        """Put those of the ascending `pages` that are kept, or now can be, in their rows of `buffer`; say which."""
        held = self._entry.load(pages, buffer)
        if not held.all() and self._cache.has_room(2 * PAGE_BYTES):
            missing = pages[~held]
            with _rows_to_fill(buffer, ~held) as fetched:
                self._source.read_ranges(missing * PAGE_BYTES, self._entry.sizes_of(missing), fetched)
                self._entry.store(missing, fetched)
            held[:] = True
        return held


class _Entry:
    """The cache's file for one version of one source file. No fault of the cache's disk gets out of here."""

    def __init__(self, cache: DiskCache, name: str, version: str, size: int) -> None:
        self._cache, self._size, self._path = cache, size, cache.entry_path(name)
        digest = hashlib.sha256(f"{name} {version}".encode(errors="surrogateescape")).digest()
        self._header, self._seed = MAGIC + digest, int.from_bytes(digest[:4], "little")
        self._pages = -(-size // PAGE_BYTES)
        self._first_place = len(self._header) + self._pages * _LINE.itemsize
        #: The entry as it was at some time, and the place of each page that has been checked in that state.
        self._checked: tuple[LocalFile, np.ndarray] | None = None

    def close(self) -> None:
        self._checked = None

    def sizes_of(self, pages: np.ndarray) -> np.ndarray:
        return np.minimum(self._size - pages * PAGE_BYTES, PAGE_BYTES)

    def _checksums(self, pages: np.ndarray, buffer: np.ndarray) -> np.ndarray:
        each = zip(pages.tolist(), buffer, self.sizes_of(pages).tolist(), strict=True)
        return np.array(
            [deflate.crc32(data[:size], (self._seed + page) % 2**32) for page, data, size in each], "u4"
        )

    def read_checked(self, pages: np.ndarray, skips: np.ndarray, counts: np.ndarray, out: Any) -> bool:
        """Read parts of pages straight into `out`, if all have been checked and the entry has not changed since."""
        if (checked := self._checked) is None or not (places := checked[1][pages]).all():
            return False
        try:
            checked[0].read_ranges(*_joined(places + skips, counts), out)
        except DataError:
            self._checked = None
            return False
        return True

    def load(self, pages: np.ndarray, buffer: np.ndarray) -> np.ndarray:
        """Put those of the ascending `pages` that are here and whole in their rows of `buffer`; say which."""
        try:
            # Other readers may add to the entry meanwhile. The checksums say whether that mattered.
            file = LocalFile(self._path, watch=False)
            lines, sizes = np.empty(len(pages), _LINE), self.sizes_of(pages)
            file.read_ranges(*_joined(self._line_at(pages), np.full(len(pages), _LINE.itemsize)), lines)
            places = lines["place"]
            held = (places >= self._first_place) & (places <= file.size - sizes)
            with _rows_to_fill(buffer, held) as found:
                file.read_ranges(*_joined(places[held], sizes[held]), found)
        except DataError:
            return np.zeros(len(pages), bool)
        held[held] = lines["checksum"][held] == _placed(self._checksums(pages[held], found), places[held])
        self._note_checked(file, pages[held], places[held])
        return held

    def _note_checked(self, file: LocalFile, pages: np.ndarray, places: np.ndarray) -> None:
        file.watch = True
        settled = _SETTLED_NS if file.modified_ns % 10**9 else _COARSELY_SETTLED_NS
        if time.time_ns() - file.modified_ns > settled:
            checked = self._checked
            if checked is None or checked[0].version != file.version:
                checked = self._checked = file, np.zeros(self._pages, np.int64)
            checked[1][pages] = places

    def _line_at(self, pages: Any) -> Any:
        return len(self._header) + pages * _LINE.itemsize

    def store(self, pages: np.ndarray, buffer: np.ndarray) -> None:
        """Keep as many of the ascending `pages` as there is room for."""
        checksums, sizes = self._checksums(pages, buffer), self.sizes_of(pages)
        with (
            self._cache.ignoring_faults(),
            self._cache.locked() as counter,
            self._opened(counter, int(sizes[0])) as file,
        ):
            new = self._not_yet_stored(file, pages, checksums, buffer)
            if not new.all():
                pages, checksums, sizes, buffer = pages[new], checksums[new], sizes[new], buffer[new]
            ends = np.cumsum(sizes)
            count = int(ends.searchsorted(self._cache.make_room(counter, int(sizes.sum())), "right"))
            if count:
                # Counted first: after a kill, the count may be too high but never too low.
                counter.set(counter.bytes + int(ends[count - 1]))
                lines = np.empty(len(pages), _LINE)
                lines["place"] = file.seek(0, os.SEEK_END) + ends - sizes
                lines["checksum"] = _placed(checksums, lines["place"])
                file.write(buffer.reshape(-1)[: ends[count - 1]].data)
                for first, end in runs_of(pages[:count] - np.arange(count)):
                    file.seek(self._line_at(int(pages[first])))
                    file.write(lines[first:end].tobytes())

    def _not_yet_stored(
        self, file: BinaryIO, pages: np.ndarray, checksums: np.ndarray, buffer: np.ndarray
    ) -> np.ndarray:
        """Which pages have no place. One that has was damaged, or stored by another reader: it is written over."""
        new, end = np.ones(len(pages), bool), file.seek(0, os.SEEK_END)
        for first, stop in runs_of(pages - np.arange(len(pages))):
            file.seek(self._line_at(int(pages[first])))
            known = np.frombuffer(file.read((stop - first) * _LINE.itemsize), _LINE)
            for at in np.flatnonzero(
                known["checksum"] == _placed(checksums[first:stop], known["place"])
            ).tolist():
                place, data = int(known["place"][at]), buffer[first + at, : self.sizes_of(pages[first + at])]
                if self._first_place <= place <= end - len(data):
                    file.seek(place)
                    file.write(data.data)
                    new[first + at] = False
        return new

    def _opened(self, counter: Counter, wanted: int) -> BinaryIO:
        """The entry, open for writing. One that is of another version or has lost its start is made anew."""
        with suppress(FileNotFoundError):
            with open(self._path, "rb") as file:
                header, size = file.read(len(self._header)), file.seek(0, os.SEEK_END)
            if header == self._header and size >= self._first_place:
                return open(self._path, "r+b")
            os.unlink(self._path)
            counter.set(counter.bytes - size)
        if self._cache.make_room(counter, self._first_place + wanted) < self._first_place + wanted:
            raise OSError(errno.ENOSPC, "The cache is full")
        counter.set(counter.bytes + self._first_place)
        with open(self._path, "xb") as file:
            file.write(self._header)
            file.truncate(self._first_place)
        return open(self._path, "r+b")


@contextmanager
def _rows_to_fill(buffer: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The `chosen` rows of `buffer` side by side: in place if they are neighbours, or else to be copied there."""
    first, count = int(chosen.argmax()), int(chosen.sum())
    if chosen[first : first + count].all():
        yield buffer[first : first + count]
    else:
        yield (rows := np.empty((count, PAGE_BYTES), np.uint8))
        buffer[chosen] = rows


def _placed(checksums: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Checksums that cover the places too, so that a page is never mended at a place that is itself damaged."""
    return checksums ^ (places % (2**32 - 1)).astype(np.uint32)


def _cut_by_pages(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ranges as parts of one page each: its number, the bytes of it that come first, and the part's size."""
    firsts, skips = np.divmod(starts, PAGE_BYTES)
    counts = np.where(sizes > 0, (skips + sizes - 1) // PAGE_BYTES + 1, 0)
    owners = np.repeat(np.arange(len(starts)), counts)
    pages = np.arange(len(owners)) + (firsts - np.cumsum(counts) + counts)[owners]
    skips = np.maximum(starts[owners] - pages * PAGE_BYTES, 0)
    return pages, skips, np.minimum((starts + sizes)[owners] - pages * PAGE_BYTES, PAGE_BYTES) - skips


def _firsts_of_runs(*sides: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Given (starts, sizes) on one or more sides, the ranges that on some side do not follow the one before."""
    breaks = np.ones(len(sides[0][0]), bool)
    breaks[1:] = np.any([starts[1:] != (starts + sizes)[:-1] for starts, sizes in sides], axis=0)
    return np.flatnonzero(breaks)


def _joined(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    firsts = _firsts_of_runs((starts, sizes))
    return starts[firsts], np.add.reduceat(sizes, firsts)


def _copy(
    source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    firsts = _firsts_of_runs((starts, sizes), (places, sizes))
    runs = starts[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist(), places[firsts].tolist()
    for start, size, place in zip(*runs, strict=True):
        target[place : place + size] = source[start : start + size]
