"""Riding out the faults of network drives and servers."""

import errno
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from keras_bigdata.base.errors import DataError

T = TypeVar("T")

PAUSES_S = (0.0, 0.02, 0.1, 0.3, 1.0, 2.0)
_PASSING = {
    getattr(errno, name)
    for name in (
        *("EIO", "ESTALE", "ETIMEDOUT", "EAGAIN", "EINTR", "EBUSY", "EREMOTEIO", "ENOTCONN"),
        *("ECONNRESET", "ECONNABORTED", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    )
    if hasattr(errno, name)
}
_REMEDIES = {
    errno.ENOENT: "Check the path, and that the file has not been moved or deleted.",
    errno.EACCES: "Give this user permission to read it.",
    errno.EMFILE: "Close other files, or raise the limit with ulimit -n.",
}


class ReadFault(DataError):
    """The system could not deliver a file's bytes, which says nothing of what is in them."""


_pausing = ContextVar("pausing", default=True)


@contextmanager
def without_pauses() -> Iterator[None]:
    """Retry at once on this thread: for finding the row behind a fault that has been waited out already."""
    token = _pausing.set(False)
    try:
        yield
    finally:
        _pausing.reset(token)


def _code(error: OSError) -> int | None:
    if isinstance(error, TimeoutError):
        return errno.ETIMEDOUT
    # HDF5 gives the system's error number only in its text.
    quoted = re.search(r"errno = (\d+)", str(error))
    return error.errno or (int(quoted[1]) if quoted else None)


def retrying(
    path: str,
    action: Callable[[], T],
    reset: Callable[[], object] | None = None,
    *,
    pauses: Iterable[float] | None = None,
    verb: str = "read",
) -> T:
    """Run `action`; after a fault that may pass, call `reset`, pause and run it again."""
    left, tries, began = iter(PAUSES_S if pauses is None else pauses), 0, time.monotonic()
    while True:
        try:
            return action()
        except OSError as error:
            code, cause, tries = _code(error), error.strerror or str(error), tries + 1
            if code not in _PASSING:
                remedy = _REMEDIES.get(code or 0, "Check the file and its drive, or fetch it again.")
                raise DataError(f"{path} cannot be read: {cause}. {remedy}") from error
            if reset is not None:
                reset()
            pause = next(left, None)
            if pause is None:
                often = f", {tries} times in {time.monotonic() - began:.0f} s" if tries > 1 else ""
                raise ReadFault(
                    f"{path} cannot be {verb}: {cause}{often}. Check the drive or the connection"
                    + ("; a loader then goes on from the same batch." if verb == "read" else ".")
                ) from error
        if _pausing.get():
            time.sleep(pause)
