"""Keeping a second run out of a checkpoint directory."""

import errno
import os
import sys
import warnings
from pathlib import Path

from keras_bigdata.training.call import Call
from keras_bigdata.training.keras_link import is_running

# Record locks keep out other processes only. Unlike flock, they do not live on in forked workers.
_holders: dict[tuple[int, Path], Call] = {}


def hold_directory(directory: Path, call: Call) -> None:
    """Keep other runs out of `directory` until the call ends. The system drops a killed process's lock."""
    key = (os.getpid(), directory.resolve())
    refusal = RuntimeError(
        f"Another run is using the checkpoint directory {directory}. "
        "Wait for it to end, or give this run a directory of its own."
    )
    if (holder := _holders.get(key)) is not None:
        if holder is call or is_running(holder):
            raise refusal
        holder.exit()
    try:
        descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        if not (directory / ".lock").exists():
            raise
        # A mounted bucket may refuse to open an existing file for writing.
        _warn_unlocked(directory, error)
        return
    try:
        _lock(descriptor)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            os.close(descriptor)
            raise refusal from None
        _warn_unlocked(directory, error)

    def release() -> None:
        del _holders[key]
        os.close(descriptor)

    _holders[key] = call
    call.at_exit.append(release)


def _warn_unlocked(directory: Path, error: OSError) -> None:
    warnings.warn(
        f"{directory} cannot be locked ({error.strerror}), so a second run there would go unnoticed.",
        stacklevel=2,
    )


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
