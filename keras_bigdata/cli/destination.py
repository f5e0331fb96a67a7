"""Where `repack` writes: never on a source, never over anything unasked, and whole or not at all."""

import glob
import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_bigdata.base.arguments import format_bytes
from keras_bigdata.base.atomic import replacing, sync
from keras_bigdata.base.errors import DataError
from keras_bigdata.cli.writers import SHARD_NAMES
from keras_bigdata.storage.locations import place_to_write


class Destination:
    """An HDF5 file, or a folder with a folder of shards for each array."""

    def __init__(self, name: str, overwrite: bool) -> None:
        self.name, self._overwrite = name, overwrite
        self.path = place_to_write(name).resolve()
        self.is_hdf5 = Path(name).suffix.lower() in (".h5", ".hdf5")
        if Path(name).suffix.lower() in (".npy", ".npz"):
            raise DataError(f"--out {name} would be a folder of shards. Leave out the suffix, or use .h5.")

    def keep_clear_of(self, sources: Iterable[str]) -> None:
        """Refuse a place that is, holds or lies within one of these files and folders."""
        for source in (Path(each).expanduser().resolve() for each in sources):
            same = self.path.exists() and source.exists() and source.samefile(self.path)
            if same or source.is_relative_to(self.path) or self.path.is_relative_to(source):
                raise DataError(f"--out {self.name} overlaps the source {source}. Write somewhere else.")

    def require_vacant(self) -> None:
        if not self.path.exists() or (not self.is_hdf5 and self.path.is_dir() and not os.listdir(self.path)):
            return
        if not self._overwrite:
            raise DataError(f"{self.name} exists. Choose another --out, or pass --overwrite to replace it.")
        if self.path.is_dir() == self.is_hdf5:
            raise DataError(
                f"{self.name} is {'a folder' if self.is_hdf5 else 'a file'}. Choose another --out."
            )
        for found in () if self.is_hdf5 else self.path.rglob("*"):
            depth = len(found.relative_to(self.path).parts)
            if not (found.is_dir() if depth == 1 else found.match(SHARD_NAMES) and depth == 2):
                raise DataError(
                    f"{self.name} holds {found.name}, which repack did not write, so it is not replaced. "
                    "Choose another --out, or empty that folder yourself."
                )

    def require_room(self, needed: int) -> None:
        folder = next(parent for parent in self.path.parents if parent.exists())
        if needed > (free := shutil.disk_usage(folder).free):
            raise DataError(
                f"Writing {self.name} may take {format_bytes(needed)}, and {folder} has {format_bytes(free)} "
                f"free. Make room, choose another drive, or pick fewer arrays with --key. {self.leftovers()}".strip()
            )

    def leftovers(self) -> str:
        """A sentence on the drafts of other runs, or "". One may still be running, on any machine, so they stay."""
        pattern = f".{glob.escape(self.path.name)}.{'[0-9a-f]' * 8}"
        found = sorted(
            str(each) for end in ("partial", "old") for each in self.path.parent.glob(f"{pattern}.{end}")
        )
        if not found:
            return ""
        return f"Another repack left {', '.join(found)}. Unless it is still running, delete that to free its room."

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A hidden file or folder, which takes the destination's place if the block ends without an error."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with _sigterm_as_exit(), self._draft_file() if self.is_hdf5 else self._draft_folder() as draft:
            yield draft

    @contextmanager
    def _draft_file(self) -> Iterator[Path]:
        with replacing(self.path) as file:
            yield file
            self.require_vacant()

    @contextmanager
    def _draft_folder(self) -> Iterator[Path]:
        folder = self.path.with_name(f".{self.path.name}.{secrets.token_hex(4)}.partial")
        folder.mkdir()
        try:
            yield folder
            for written in (*folder.rglob("*"), folder):
                sync(written)
            self.require_vacant()
            self._swap(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _swap(self, folder: Path) -> None:
        old = folder.with_suffix(".old")
        if self.path.exists():
            self.path.rename(old)
        try:
            folder.rename(self.path)
        except BaseException:
            if old.exists():
                old.rename(self.path)
            raise
        sync(self.path.parent)
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """Left to itself, SIGTERM ends Python without running the code that removes a draft."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
