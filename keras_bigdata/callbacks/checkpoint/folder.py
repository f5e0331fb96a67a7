"""The directory of a run: keeping other runs out, finding the newest whole checkpoint, and adding one."""

import errno
import os
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from keras_bigdata.base.errors import DataError
from keras_bigdata.callbacks.checkpoint import archive
from keras_bigdata.training.call import Call
from keras_bigdata.training.keras_link import is_running

_NAME = re.compile(r"checkpoint-(\d{6,})\.kbd")
_DRAFT = re.compile(r"\.checkpoint-\d{6,}\.kbd\.[0-9a-f]{8}\.partial")


class Folder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self._keep = keep
        # Each checkpoint lists those that its run wrote before it. No other file is ever deleted.
        self._written: list[str] = []

    def _numbered(self) -> list[tuple[int, Path]]:
        paths = self.path.iterdir() if self.path.is_dir() else ()
        return sorted((int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name)))

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole, or None if the run is new."""
        faults: list[str] = []
        for _, path in reversed(self._numbered()):
            try:
                content = archive.read(path)
            except archive.Damaged as error:
                faults.append(str(error))
            except OSError as error:
                faults.append(f"{path} cannot be read: {error.strerror or error}")
            else:
                if faults:
                    warnings.warn(f"{'; '.join(faults)}. Falling back to {path.name}.", stacklevel=2)
                self._written = [*filter(_NAME.fullmatch, content["earlier"]), path.name]
                return path, content
        if faults:
            raise DataError(
                f"{'; '.join(faults)}. No whole checkpoint is left. Restore one from a backup, "
                "or use another directory to start over."
            )
        return None

    def drop_drafts(self) -> None:
        """Delete what a kill during a write left behind. Only the holder of the lock may."""
        for path in self.path.iterdir():
            if _DRAFT.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def add(self, content: dict[str, Any]) -> None:
        """Write a checkpoint. A failure is a warning: the run is worth more going on than stopped."""
        earlier = [name for name in self._written if (self.path / name).exists()]
        try:
            number = max((number for number, _ in self._numbered()), default=0) + 1
            name = f"checkpoint-{number:06}.kbd"
            archive.write(self.path / name, {**content, "earlier": earlier})
        except OSError as error:
            kept = f"{earlier[-1]} is kept" if earlier else "there is no earlier one"
            warnings.warn(
                f"Could not write the checkpoint of step {content['progress']['total']:,} to {self.path}: "
                f"{error.strerror or error}; {kept}. Make room or mend the disk: the next save tries again.",
                stacklevel=2,
            )
            return
        self._written = [*earlier, name]
        for old in self._written[: -self._keep]:
            # What cannot be deleted now stays on the list.
            with suppress(OSError):
                if archive.is_sealed(self.path / old):
                    (self.path / old).unlink()


# Record locks keep out other processes only. Unlike flock, they do not live on in forked workers.
_holders: dict[tuple[int, Path], Call] = {}


def hold_directory(directory: Path, call: Call) -> None:
    """Keep other runs out of `directory` until the call ends. The system drops a killed process's lock."""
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
