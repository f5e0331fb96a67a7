"""Where data lies: the one place that lists folders, expands globs and opens files."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_bigdata.base.errors import DataError, listed
from keras_bigdata.storage.local import LocalFile
from keras_bigdata.storage.retries import retrying
from keras_bigdata.storage.source import ByteSource

_DIGITS = re.compile(r"([0-9]+)")
_LITTER = ("thumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "_success")
_NOTES = (
    *(".md", ".rst", ".txt", ".json", ".yaml", ".yml", ".toml"),
    *(".log", ".py", ".ipynb", ".pdf", ".md5", ".sha256"),
)


_watching = ContextVar("watching", default=True)


@contextmanager
def watching(watch: bool) -> Iterator[None]:
    """With False, no file that the block opens is checked for changes, those that other files link to included."""
    token = _watching.set(bool(watch) and watched())
    try:
        yield
    finally:
        _watching.reset(token)


def watched() -> bool:
    """Whether a file that is opened now is checked for changes."""
    return _watching.get()


def open_source(path: str | os.PathLike[str], *, watch: bool = True) -> ByteSource:
    """The bytes at `path`. `watch=False` is for a file that its owner may go on writing."""
    return LocalFile(path, watch=watch and watched())


def is_file(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))


def is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))


def stored_bytes(path: str) -> int:
    """The size of a file, or of all the files below a folder."""
    if not os.path.isdir(path):
        return open_source(path).size
    return sum(open_source(os.path.join(top, name)).size for top, _, names in os.walk(path) for name in names)


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts part_2 before part_10, the same on every system."""
    parts: list[Any] = _DIGITS.split(name.casefold().replace(os.sep, "\0").replace("/", "\0"))
    parts[1::2] = map(int, parts[1::2])
    return parts, name


class Lister(NamedTuple):
    """Finds data files. What it must know of formats comes from their registry."""

    #: The suffixes of files, such as tables of labels, that lie beside a folder's data without being part of it.
    sidecars: tuple[str, ...]
    #: Whether a folder is one item of data, to be listed as a file is and not entered.
    is_container: Callable[[str], bool]

    def expand(self, source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[str]:
        """The files that `source` names. A folder or a glob is sorted naturally; a list keeps its order."""
        items: Any = [source] if is_path(source) else source
        files = [path for item in items for path in self._expand(os.path.expanduser(os.fsdecode(item)))]
        if not files:
            raise DataError("The list of files is empty. Check the pattern or the folder that it came from.")
        return files

    def sidecars_in(self, path: str) -> list[str]:
        """The sidecar files of a folder, which `expand` leaves out where there are others."""
        folder = os.path.expanduser(path)
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) and not self.is_container(folder) else []
        return [
            os.path.join(folder, n) for n in names if n.lower().endswith(self.sidecars) and n[0] not in ".~"
        ]

    def folders_below(self, top: str, unlistable: Callable[[str], object]) -> Iterator[str]:
        """`top` and the folders below it, each once, without hidden ones and containers."""
        seen = set()
        for folder, inner, _ in os.walk(top, onerror=lambda e: unlistable(e.filename), followlinks=True):
            if (real := os.path.realpath(folder)) in seen or self.is_container(folder):
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted((name for name in inner if not name.startswith((".", "__"))), key=natural_key)
            yield folder

    def _expand(self, path: str) -> list[str]:
        if os.path.isfile(path):
            return [path]
        if os.path.isdir(path):
            return self._in_folder(path)
        if re.match(r"\w\w+://", path):
            raise DataError(f"{path} is a URL. Download the data or mount its drive, and give that path.")
        if not is_pattern(path):
            try:
                retrying(path, lambda: os.stat(path))
            except DataError as error:
                if not isinstance(error.__cause__, FileNotFoundError):
                    raise
                raise DataError(f"{path} does not exist. Check the path. {_nearby(path)}") from None
            return self._in_folder(path) if os.path.isdir(path) else [path]
        matches = sorted(_matches(path), key=natural_key)
        if not matches:
            raise DataError(f"No file matches {path}. Check the pattern. {_nearby(path)}")
        files = [match for match in matches if not os.path.isdir(match) or self.is_container(match)]
        if files and os.path.basename(path) in ("*", "**", "*.*"):
            files = self._without_notes(files) or files
        return files or [file for folder in matches for file in self._in_folder(folder)]

    def _in_folder(self, folder: str) -> list[str]:
        """The data files directly in `folder`: not the system's litter, nor notes or sidecars."""
        if self.is_container(folder):
            return [folder]

        def scan() -> list[tuple[str, bool]]:
            with os.scandir(folder) as items:
                return [(item.name, item.is_dir()) for item in items if not _is_litter(item.name)]

        items, prefix = retrying(folder, scan), os.path.join(folder, "")
        names = [name for name, inner in items if not inner or self.is_container(prefix + name)]
        if not (names := self._without_notes(names)):
            deeper = f"For those in its folders, give {os.path.join(folder, '*', '*')}"
            hint = deeper if any(inner for _, inner in items) else "Check the path."
            raise DataError(f"The folder {folder} has no data files. {hint}")
        return [prefix + name for name in sorted(names, key=natural_key)]

    def _without_notes(self, paths: list[str]) -> list[str]:
        paths = [path for path in paths if not _is_note(os.path.basename(path).lower())]
        return [path for path in paths if not path.lower().endswith(self.sidecars)] or paths


def _matches(pattern: str) -> list[str]:
    """Brackets are taken as part of a name wherever that finds something, and otherwise as a range."""
    root = _existing_folder(pattern)
    rest = pattern[len(root) :].lstrip("/" + os.sep)
    # "*.npy" must not leave out DAY_3.NPY.
    stem, suffix = os.path.splitext(rest)
    if suffix[1:].isalnum() and suffix.isascii():
        suffix = "".join(f"[{sign.lower()}{sign.upper()}]" if sign.isalpha() else sign for sign in suffix)
    for form in dict.fromkeys([stem.replace("[", "[[]"), stem]):
        found = glob.glob(form + suffix, root_dir=root or None, recursive=True)
        if found := [name for name in found if not _is_litter(name)]:
            return [os.path.join(root, name) for name in found]
    return []


def _existing_folder(path: str) -> str:
    folder = os.path.dirname(path)
    while folder and folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder


def _is_litter(path: str) -> bool:
    name = os.path.basename(path).lower()
    hidden = name.startswith((".", "~$")) or name.endswith("zone.identifier")
    return hidden or name in _LITTER or "__MACOSX" in path


def _is_note(name: str) -> bool:
    return name.endswith(_NOTES) or name in ("readme", "license", "licence", "md5sums", "sha256sums")


def _nearby(path: str) -> str:
    folder = _existing_folder(path) or os.curdir
    try:
        names = sorted((name for name in os.listdir(folder) if not _is_litter(name)), key=natural_key)
    except OSError:
        return ""
    return f"{os.path.abspath(folder)} holds {listed(names) or 'nothing'}."
