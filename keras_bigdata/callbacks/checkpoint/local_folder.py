"""A run's directory on a local or mounted drive."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from keras_bigdata.base.atomic import draft_of, sync
from keras_bigdata.callbacks.checkpoint import archive
from keras_bigdata.callbacks.checkpoint.folder import Folder
from keras_bigdata.callbacks.checkpoint.lock import hold_directory
from keras_bigdata.training.call import Call

_DRAFT = re.compile(r"\.(checkpoint-\d{6,}\.kbd)\.[0-9a-f]{8}\.partial")


class LocalFolder(Folder):
    path: Path
    _renames = True

    def _names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()] if self.path.is_dir() else []

    def _path_of(self, name: str) -> Path:
        return self.path / name

    def _read(self, name: str) -> dict[str, Any]:
        return archive.read(self.path / name)

    def _drafts(self) -> list[tuple[Path, Path]]:
        """Each draft, and the checkpoint that it stands for."""
        matches = filter(None, map(_DRAFT.fullmatch, self._names()))
        return [(self.path / match[0], self.path / match[1]) for match in matches]

    def _unfinished(self) -> set[str]:
        return {path.name for _, path in self._drafts() if path.exists() and not archive.is_sealed(path)}

    def claim(self, call: Call) -> None:
        """Keep other runs out until `call` ends, and delete what a kill during a write left behind."""
        with self._must_write():
            self.path.mkdir(parents=True, exist_ok=True)
            hold_directory(self.path, call)
        if _delete(*map(self._path_of, self._unfinished())):
            _delete(*(draft for draft, _ in self._drafts()))

    def prove_writable(self, size: int) -> None:
        """This also learns whether files can be renamed."""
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
                    self._warn_undeletable()
            finally:
                _delete(first, large)

    def _store(self, name: str, content: dict[str, Any]) -> None:
        path = self.path / name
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

    def _delete_if_ours(self, name: str) -> None:
        if archive.is_sealed(self.path / name):
            (self.path / name).unlink()


def _delete(*paths: Path) -> bool:
    """Whether all are gone. It stops at the first that stays."""
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
