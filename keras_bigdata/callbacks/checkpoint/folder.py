"""The directory of a run: finding the newest whole checkpoint, and adding one."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from keras_bigdata.base.atomic import draft_of, sync
from keras_bigdata.base.errors import DataError
from keras_bigdata.callbacks.checkpoint import archive
from keras_bigdata.callbacks.checkpoint.lock import hold_directory
from keras_bigdata.training.call import Call

_NAME = re.compile(r"checkpoint-(\d{6,})\.kbd")
_DRAFT = re.compile(r"\.(checkpoint-\d{6,}\.kbd)\.[0-9a-f]{8}\.partial")


class Folder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self._keep = keep
        self._renames = True
        # Each checkpoint lists those that its run wrote before it. No other file is ever deleted.
        self._written: list[str] = []

    def _numbered(self) -> list[tuple[int, Path]]:
        paths = self.path.iterdir() if self.path.is_dir() else ()
        return sorted((int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name)))

    def _drafts(self) -> list[tuple[Path, Path]]:
        """Each draft, and the checkpoint that it stands for."""
        paths = self.path.iterdir() if self.path.is_dir() else ()
        return [(path, self.path / match[1]) for path in paths if (match := _DRAFT.fullmatch(path.name))]

    def _unfinished(self) -> set[Path]:
        """The checkpoints that were cut short while being written under their own names."""
        return {path for _, path in self._drafts() if path.exists() and not archive.is_sealed(path)}

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole, or None if the run is new."""
        faults: list[str] = []
        unfinished = self._unfinished()
        for _, path in reversed(self._numbered()):
            if path in unfinished:
                continue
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

    def claim(self, call: Call) -> None:
        """Keep other runs out until `call` ends, and delete what a kill during a write left behind."""
        with self._must_write():
            self.path.mkdir(parents=True, exist_ok=True)
            hold_directory(self.path, call)
        if _delete(*self._unfinished()):
            _delete(*(draft for draft, _ in self._drafts()))

    def prove_writable(self, size: int) -> None:
        """Fail now, and not at the first save, if `size` bytes cannot be written. Learn if files can be renamed."""
        first, second, large = (draft_of(self.path / "checkpoint-000000.kbd") for _ in range(3))
        with self._must_write():
            try:
                archive.write(first, {})
                try:
                    os.replace(first, second)
                except OSError:
                    self._renames = False
                if _delete(first, second):
                    archive.write(large, {"room": np.zeros(size, np.uint8)})
                else:
                    warnings.warn(
                        f"Files in {self.path} cannot be deleted, so every checkpoint will stay there. "
                        "If it is a mounted bucket, allow deleting (Mountpoint: --allow-delete).",
                        stacklevel=2,
                    )
            finally:
                _delete(first, large)

    @contextmanager
    def _must_write(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"No checkpoint can be written to {self.path}: {error.strerror or error}. "
                "Make room there, allow writing, or give Checkpoint another directory.",
            ) from error

    def _store(self, path: Path, content: dict[str, Any]) -> None:
        draft = draft_of(path)
        try:
            if self._renames:
                archive.write(draft, content)
                os.replace(draft, path)
            else:
                # An empty draft tells the next start that `path` may be unfinished, and not damaged.
                draft.write_bytes(b"")
                archive.write(path, content)
        except BaseException:
            _delete(*(() if self._renames else (path,)), draft)
            raise
        _delete(draft)
        sync(self.path)

    def add(self, content: dict[str, Any]) -> bool:
        """Whether a checkpoint was written. A failure is a warning: the run is worth more going on than stopped."""
        earlier = self._written
        try:
            earlier = [name for name in earlier if (self.path / name).exists()]
            number = max((number for number, _ in self._numbered()), default=0) + 1
            name = f"checkpoint-{number:06}.kbd"
            self._store(self.path / name, {**content, "earlier": earlier})
        except OSError as error:
            kept = f"{earlier[-1]} is kept" if earlier else "there is no earlier one"
            warnings.warn(
                f"Could not write the checkpoint of step {content['progress']['total']:,} to {self.path}: "
                f"{error.strerror or error}; {kept}. Make room or mend the disk: the next save tries again.",
                stacklevel=2,
            )
            return False
        self._written = [*earlier, name]
        for old in self._written[: -self._keep]:
            # What cannot be deleted now stays on the list.
            with suppress(OSError):
                if archive.is_sealed(self.path / old):
                    (self.path / old).unlink()
        return True


def _delete(*paths: Path) -> bool:
    """Whether all are gone. It stops at the first that stays."""
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
