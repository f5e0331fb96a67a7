"""Open files, and the bound on how many stay open."""

import io
import os
import sys

from keras_bigdata.base.forks import Lock

_MOST_KEPT = 8192
_HINT_BYTES = 512 * 1024
_kept: set[int] = set()
_seeking = Lock()


def _allowance() -> int:
    if sys.platform == "win32":
        return 256
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_KEPT if soft < 0 else min(soft // 3, _MOST_KEPT)


def room() -> int:
    """How many more descriptors may stay open. Files past that are opened for each visit.

    A shuffle visits all files equally often, so evicting one descriptor for another would gain nothing.
    """
    return _allowance() - len(_kept)


class Descriptor:
    """A read-only descriptor that closes when the last reader lets go of it, never under one."""

    number = -1

    def __init__(self, path: str, flags: int = 0) -> None:
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0) | flags)

    def keep(self) -> bool:
        """Ask to count among those that stay open."""
        if room() > 0:
            _kept.add(self.number)
        return self.number in _kept

    def read(self, offset: int, view: memoryview) -> int:
        """One positional read, which may come up short."""
        view = view[: 1 << 30]
        if hasattr(os, "preadv"):
            return os.preadv(self.number, [view], offset)
        with _seeking, io.FileIO(self.number, closefd=False) as file:
            file.seek(offset)
            return file.readinto(view) or 0

    def read_cached(self, offset: int, view: memoryview) -> int:
        """Read what needs no wait for the disk; 0 where the system cannot tell."""
        try:
            return os.preadv(self.number, [view], offset, os.RWF_NOWAIT)
        except (AttributeError, NotImplementedError, OSError):
            return 0

    def hint(self, offset: int, size: int) -> None:
        """Have the disk start on a range. The kernel cuts a long hint short, so it goes in pieces."""
        if hasattr(os, "posix_fadvise"):
            for start in range(offset, offset + size, _HINT_BYTES):
                length = min(_HINT_BYTES, offset + size - start)
                os.posix_fadvise(self.number, start, length, os.POSIX_FADV_WILLNEED)

    # The defaults outlive the module's globals when the interpreter shuts down.
    def __del__(self, close: object = os.close, kept: set[int] = _kept) -> None:
        if self.number >= 0 and callable(close):
            kept.discard(self.number)
            try:  # noqa: SIM105
                close(self.number)
            except OSError:
                pass
