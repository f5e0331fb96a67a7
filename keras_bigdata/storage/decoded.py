"""Reading by position from bytes that can only be decoded from their start.

The decoder's state is saved at checkpoints while it passes, and later reads resume from the nearest.
"""

import codecs
import copy
import weakref
import zlib
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import deflate
import numpy as np

from keras_bigdata.storage import forks
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import File, bytes_of

#: Over all files of the process. A zlib state takes about 40 kB. order/blocks.py counts on this many.
MAX_CHECKPOINTS = 1500
_SPACING = 1 << 20


@dataclass(slots=True)
class _Cursor:
    state: Any
    consumed: int = 0
    produced: int = 0
    crc: int = 0

    def copy(self) -> "_Cursor":
        return replace(self, state=copy.copy(self.state))


class _Checkpoints:
    """One stream's saved cursors, by their number on its grid. Only every `step`-th is kept."""

    _all: ClassVar["weakref.WeakSet[_Checkpoints]"] = weakref.WeakSet()
    _lock = forks.Lock()
    _count = 0

    def __init__(self) -> None:
        self.cursors: dict[int, _Cursor] = {}
        self.step = 1

    def before(self, number: int) -> _Cursor | None:
        with self._lock:
            found = self.cursors.get(number - number % self.step)
            return found or self.cursors.get(max((n for n in self.cursors if n <= number), default=-1))

    def wants(self, number: int) -> bool:
        return number > 0 and number % self.step == 0 and number not in self.cursors

    def add(self, number: int, cursor: _Cursor) -> None:
        with self._lock:
            self.cursors[number] = cursor
            self._all.add(self)
            _Checkpoints._count += 1
            if _Checkpoints._count > MAX_CHECKPOINTS:
                self._thin()

    @staticmethod
    def _thin() -> None:
        """Halve the densest streams' checkpoints until there is room again."""
        holders = [holder for holder in _Checkpoints._all if holder.cursors]
        count = sum(len(holder.cursors) for holder in holders)
        while count > MAX_CHECKPOINTS * 0.9:
            densest = min(holders, key=lambda holder: (not holder.cursors, holder.step))
            densest.step *= 2
            count -= len(densest.cursors)
            densest.cursors = {n: cursor for n, cursor in densest.cursors.items() if n % densest.step == 0}
            count += len(densest.cursors)
        _Checkpoints._count = count


# Where the latest reads stopped, so that reading in order never goes back to a checkpoint.
_recent: "deque[tuple[weakref.ref[_Checkpoints], _Cursor]]" = deque(maxlen=32)


class Decoded:
    """`size` bytes, encoded in `length` bytes at `offset` of `source`. It reads like a File."""

    def __init__(self, source: "Source", offset: int, length: int, size: int, label: str) -> None:
        self.source = source
        self.file: File = file_of(source)
        self.path: str = source.path
        self.offset = offset
        self.length = length
        self.size = size
        self.label = label
        self._origin = 0
        self._spacing = _SPACING
        self._forget()

    def _forget(self) -> None:
        self._checkpoints = _Checkpoints()
        self._scanning = forks.Lock()
        self._reached = 0
        self._damage: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_checkpoints"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def aligned(self, origin: int, spacing: int) -> Self:
        """The same bytes, with checkpoints where blocks of `spacing` bytes from `origin` start."""
        other = copy.copy(self)
        other._origin, other._spacing = origin, spacing
        return other

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, data)
        return data

    def gather(self, offsets: np.ndarray, size: int, out: np.ndarray) -> None:
        for offset, part in zip(offsets.tolist(), np.asarray(bytes_of(out)).reshape(-1, size), strict=True):
            self.read_into(offset, part)

    def read_into(self, offset: int, out: np.ndarray | bytearray) -> None:
        target = np.asarray(bytes_of(out))
        end = offset + len(target)
        if end > self.size:
            raise self._damaged("it is shorter than its contents claim")
        if end > self._reached:
            # Threads that all went ahead into new bytes would each decode the whole way there.
            with self._scanning:
                if end > self._reached:
                    self._read(offset, target)
                    self._reached = end
                    return
        self._read(offset, target)

    def _read(self, offset: int, target: np.ndarray) -> None:
        if self._damage:
            raise DataError(self._damage)
        cursor = self._resume(offset)
        self._advance(cursor, offset)
        self._advance(cursor, offset + len(target), target)
        _recent.append((weakref.ref(self._checkpoints), cursor))
        if self.size - cursor.produced < 4096:
            last = cursor.copy()
            self._advance(last, self.size)
            self._finish(last)

    def _resume(self, offset: int) -> _Cursor:
        known = [c for owner, c in _recent.copy() if owner() is self._checkpoints and c.produced <= offset]
        if saved := self._checkpoints.before((offset - self._origin) // self._spacing):
            known.append(saved)
        return max(known, key=lambda c: c.produced).copy() if known else _Cursor(self._start())

    def _advance(self, cursor: _Cursor, end: int, target: np.ndarray | None = None) -> None:
        """Decode up to `end`. `target`, if given, ends there too."""
        pending = memoryview(b"")
        while cursor.produced < end:
            number = (cursor.produced - self._origin) // self._spacing + 1
            boundary = self._origin + number * self._spacing
            wanted = min(end, boundary) - cursor.produced
            if len(pending) < 2:
                pending = self._fetch(cursor, min(end - cursor.produced, _SPACING) * self.length // self.size)
            # zlib's state keeps the input that was left over, so a stop's last byte gets only a little.
            given = pending[:64] if wanted == 1 else pending
            data, used = self._decode(cursor.state, given, min(max(wanted - 1, 1), _SPACING))
            if not data and not used:
                raise self._damaged("it ends before its stated size")
            if target is not None:
                first = len(target) - (end - cursor.produced)
                target[first : first + len(data)] = np.frombuffer(data, np.uint8)
            pending = pending[used:]
            cursor.consumed += used
            cursor.produced += len(data)
            cursor.crc = deflate.crc32(data, cursor.crc) if data else cursor.crc
            if cursor.produced == boundary < self.size and self._checkpoints.wants(number):
                self._checkpoints.add(number, cursor.copy())

    def _fetch(self, cursor: _Cursor, expected: int) -> memoryview:
        size = min(expected + 4096, self.length - cursor.consumed)
        return memoryview(self.source.read(self.offset + cursor.consumed, size) if size else b"")

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self.label} is damaged: {cause}. Copy or write the file again.")

    def _condemn(self, cause: str) -> DataError:
        """For a fault that puts every byte in doubt: no later read succeeds."""
        self._damage = str(self._damaged(cause))
        return DataError(self._damage)

    def _start(self) -> Any:
        return None

    def _decode(self, state: Any, data: memoryview, limit: int) -> tuple[bytes, int]:
        """At most `limit` decoded bytes, and how much of `data` they took."""
        raise NotImplementedError

    def _finish(self, cursor: _Cursor) -> None:
        """Check a cursor that has produced every byte."""
        raise NotImplementedError


class Inflated(Decoded):
    """A deflated member of a zip file."""

    def __init__(self, source: File, offset: int, length: int, size: int, label: str, crc: int) -> None:
        super().__init__(source, offset, length, size, label)
        self.crc = crc

    def _start(self) -> Any:
        return zlib.decompressobj(-zlib.MAX_WBITS)

    def _decode(self, state: Any, data: memoryview, limit: int) -> tuple[bytes, int]:
        if state.eof:
            return b"", 0
        try:
            return state.decompress(data, limit), len(data) - len(state.unconsumed_tail)
        except zlib.error as error:
            raise self._damaged(f"it does not inflate ({error})") from error

    def _finish(self, cursor: _Cursor) -> None:
        if self._decode(cursor.state, self._fetch(cursor, 0), 1)[0]:
            raise self._condemn(f"it inflates past its stated size of {self.size:,} bytes")
        if cursor.crc != self.crc:
            raise self._condemn("its CRC checksum does not match")


class Latin1(Decoded):
    """Bytes as pickle protocol 2 holds them: one character each, in UTF-8."""

    def _decode(self, state: Any, data: memoryview, limit: int) -> tuple[bytes, int]:
        try:
            text, used = codecs.utf_8_decode(data[: 2 * limit], "strict", False)
            if len(text) > limit:
                used -= len(text[limit:].encode())
            return text[:limit].encode("latin-1"), used
        except UnicodeError as error:
            raise self._damaged("an array's bytes are not validly encoded") from error

    def _finish(self, cursor: _Cursor) -> None:
        if cursor.consumed != self.length:
            raise self._condemn("an array holds more bytes than its shape allows")


Source = File | Decoded


def file_of(source: Source) -> File:
    return source.file if isinstance(source, Decoded) else source
