"""The folder that `cache=` names: which entries it holds, and how much room is left.

Every pass reads all the data, so the least recently used bytes are the ones needed soonest. A full cache therefore
keeps what it has, and makes room only at the cost of other datasets.
"""

import errno
import hashlib
import os
import re
import shutil
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from keras_bigdata.base.forks import Lock

#: The folder's name and the start of each entry carry the version of the format.
_FOLDER = "keras_bigdata-1"
MAGIC = b"keras_bigdata cache 1\n"
_ENTRY = re.compile(r"[0-9a-f]{8}-[0-9a-f]{32}\.kbdcache")
_FREE_SHARE = 0.1
_COUNTER_BYTES = 8
_RETRY_S = 10.0
# A record lock keeps out other processes only.
_lock = Lock()
_caches: "weakref.WeakValueDictionary[tuple[str, int | None], DiskCache]" = weakref.WeakValueDictionary()


class DiskCache:
    """The entries take at most `size` bytes in all. Without one, they leave a tenth of the disk free.

    A small file counts their bytes for all processes. Its lock is held while an entry is made or grows.
    """

    def __init__(self, folder: str, size: int | None) -> None:
        self.folder, self.size = folder, size
        self._entries = os.path.join(folder, _FOLDER)
        #: The source folders that this process reads from, by the start of their entries' names.
        self._in_use: set[str] = set()
        #: The entries of other folders, the oldest last. They are looked for when the cache is first found full.
        self._others: list[str] | None = None
        self._is_full, self._asked_at = False, -_RETRY_S

    @classmethod
    def at(cls, folder: Any, size: int | None) -> "DiskCache":
        if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
            raise ValueError("cache= must be the path of a local folder, such as cache='/scratch/kbd'.")
        path = os.path.abspath(os.path.expanduser(folder))
        cache = _caches.setdefault((path, size), cls(path, size))
        cache.prepare()
        return cache

    def prepare(self) -> None:
        """Make the folder, and bring it within a size that is smaller than an earlier run's."""
        try:
            with self.locked() as counter:
                if self.size is not None and counter.bytes > self.size - _COUNTER_BYTES:
                    self._evict(counter, self._recount(counter), self.size - _COUNTER_BYTES, spare_own=False)
        except OSError as error:
            # A full disk costs only fetches, and a cache that cannot be written can still be read.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) and not os.path.isdir(self._entries):
                raise ValueError(
                    f"cache={self.folder!r} cannot be used: {error.strerror}. Give a folder that you may write in."
                ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache.at, (self.folder, self.size)

    def entry_path(self, name: str) -> str:
        """Where the bytes of the file `name` are kept. Nothing of the name can be read from it."""
        folder = _digest(os.path.dirname(name.partition("&")[0]))[:8]
        if folder not in self._in_use:
            self._in_use.add(folder)
            self._asked_at = -_RETRY_S
        return os.path.join(self._entries, f"{folder}-{_digest(name)[:32]}.kbdcache")

    @contextmanager
    def locked(self) -> Iterator["Counter"]:
        """The count of bytes, which nobody else changes during the block."""
        with _lock:
            os.makedirs(self._entries, exist_ok=True)
            with open(os.path.join(self._entries, "bytes"), "r+b", buffering=0, opener=_creating) as file:
                _wait_for_lock(file)
                counter = Counter(file)
                if counter.is_lost:
                    self._recount(counter)
                yield counter

    def has_room(self, wanted: int) -> bool:
        """Whether it is worth fetching more than a read needs. The folder is asked only now and then."""
        with _lock:
            if time.monotonic() > self._asked_at + _RETRY_S:
                self._asked_at = time.monotonic()
                with self.ignoring_faults(), self.locked() as counter:
                    self._is_full = self.make_room(counter, wanted) < wanted
        return not self._is_full

    @contextmanager
    def ignoring_faults(self) -> Iterator[None]:
        """A write that fails, as on a full disk, costs only a later fetch."""
        try:
            yield
        except OSError:
            self._is_full = True

    def make_room(self, counter: "Counter", wanted: int) -> int:
        """The bytes that may be added, once other datasets have given up what is `wanted`."""
        if (room := self._room(counter)) < wanted:
            if self._others is None:
                self._others = self._recount(counter)
            self._evict(counter, self._others, counter.bytes + self._room(counter) - wanted, spare_own=True)
            room = self._room(counter)
            self._is_full = room < wanted
        return room

    def _room(self, counter: "Counter") -> int:
        if self.size is not None:
            return self.size - _COUNTER_BYTES - counter.bytes
        disk = shutil.disk_usage(self._entries)
        return disk.free - int(disk.total * _FREE_SHARE)

    def _recount(self, counter: "Counter") -> list[str]:
        """Mend the count, which a kill or a deleted entry leaves too high. Returns the entries, the oldest last."""
        with os.scandir(self._entries) as items:
            found = [(item.stat(), item.path) for item in items if _ENTRY.fullmatch(item.name)]
        counter.set(sum(status.st_size for status, _ in found))
        return [path for _, path in sorted(found, key=lambda each: -each[0].st_mtime)]

    def _evict(self, counter: "Counter", paths: list[str], most: int, *, spare_own: bool) -> None:
        while paths and counter.bytes > most:
            if os.path.basename(path := paths.pop())[:8] in self._in_use and spare_own:
                continue
            with suppress(OSError):
                with open(path, "rb") as file:
                    is_ours, size = file.read(len(MAGIC)) == MAGIC, file.seek(0, os.SEEK_END)
                if is_ours:
                    os.unlink(path)
                    counter.set(counter.bytes - size)


class Counter:
    """The bytes of all entries."""

    def __init__(self, file: Any) -> None:
        self._file = file
        file.seek(0)
        stored = file.read(_COUNTER_BYTES + 1)
        self.is_lost = len(stored) != _COUNTER_BYTES
        self.bytes = int.from_bytes(stored[:_COUNTER_BYTES], "little")

    def set(self, count: int) -> None:
        self.bytes = max(count, 0)
        if self.is_lost:
            self._file.truncate(0)
        self._file.seek(0)
        self._file.write(self.bytes.to_bytes(_COUNTER_BYTES, "little"))


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _wait_for_lock(file: Any) -> None:
    """The system drops the lock when the file is closed, or its process killed."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX)
