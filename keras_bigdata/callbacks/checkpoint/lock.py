"""One run at a time in a directory. The system drops the lock of a killed process, so none goes stale."""

import errno
import os
import sys
import warnings
from pathlib import Path

from keras_bigdata.training.call import Call
from keras_bigdata.training.keras_link import is_running

# Record locks keep out other processes only. Unlike flock, they do not live on in forked workers.
_holders: dict[tuple[int, Path], Call] = {}


def hold(directory: Path, call: Call) -> None:
    """Keep other runs out of `directory` until the call ends."""
    directory.mkdir(parents=True, exist_ok=True)
    key = (os.getpid(), directory.resolve())
    refusal = RuntimeError(
        f"Another run is using the checkpoint directory {directory}. "
        "Wait for it to end, or give this run a directory of its own."
    )
    if (holder := _holders.get(key)) is not None:
        if holder is call or is_running(holder):
            raise refusal
        holder.exit()
    descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _lock(descriptor)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            os.close(descriptor)
            raise refusal from None
        warnings.warn(
            f"{directory} cannot be locked ({error.strerror}), so a second run there would go unnoticed.",
            stacklevel=2,
        )

    def release() -> None:
        del _holders[key]
        os.close(descriptor)

    _holders[key] = call
    call.at_exit.append(release)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
