"""The directory of a run: finding the newest whole checkpoint, adding one, and dropping old ones."""

import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from keras_bigdata.base.errors import DataError
from keras_bigdata.callbacks.checkpoint import archive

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
