"""A run's directory in an object store, where a file appears only once all of it has been uploaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.callbacks.checkpoint import archive
from keras_bigdata.callbacks.checkpoint.folder import Folder
from keras_bigdata.storage.remote.file import RemoteFile
from keras_bigdata.storage.remote.urls import Url
from keras_bigdata.training.call import Call

_TRIAL = ".checkpoint-000000.kbd.partial"


class RemoteFolder(Folder):
    """Each checkpoint passes through a temporary file, so that an upload can be tried again from its start."""

    path: Url

    def claim(self, call: Call) -> None:
        """A store has no lock that a killed process would give up."""

    def prove_writable(self, size: int) -> None:
        with self._must_write():
            with _temporary() as file:
                archive.write(file, {"room": np.zeros(size, np.uint8)})
            self._store(_TRIAL, {})
        try:
            self._delete_if_ours(_TRIAL)
        except DataError:
            self._warn_undeletable()

    def _names(self) -> list[str]:
        return list(self.path.entries())

    def _path_of(self, name: str) -> Url:
        return self.path.child(name)

    def _read(self, name: str) -> dict[str, Any]:
        url = self._path_of(name)
        with _temporary() as file:
            # A DataError ends the run: a store that is down is no reason to go back to an older checkpoint.
            url.store.download(url.whole, str(file))
            return archive.read(file, url)

    def _store(self, name: str, content: dict[str, Any]) -> None:
        url = self._path_of(name)
        with _temporary() as file:
            archive.write(file, content)
            url.store.upload(str(file), url.whole)

    def _delete_if_ours(self, name: str) -> None:
        url = self._path_of(name)
        if archive.ends_with_seal(RemoteFile(url).stream()):
            url.store.delete(url.whole)


@contextmanager
def _temporary() -> Iterator[Path]:
    with TemporaryDirectory(prefix="keras_bigdata-") as folder:
        yield Path(folder, "checkpoint.kbd")
