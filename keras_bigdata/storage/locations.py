"""From a path, a glob, a folder or a list of them to files in order."""

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from keras_bigdata.formats.container import listed
from keras_bigdata.formats.csv import SUFFIXES as TABLE_SUFFIXES
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import retrying

DATA_SUFFIXES = (
    ".npy",
    ".npz",
    ".h5",
    ".hdf5",
    ".nc",
    ".mat",
    ".pkl",
    ".dat",
    ".bin",
    ".raw",
    *TABLE_SUFFIXES,
)

_DIGITS = re.compile(r"([0-9]+)")
_LITTER = ("thumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "_success")
_NOTES = (
    ".md",
    ".rst",
    ".txt",
    ".json",
    ".yaml",
    ".yml",
    ".toml",
    ".log",
    ".py",
    ".ipynb",
    ".pdf",
    ".md5",
    ".sha256",
)


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts part_2 before part_10, the same on every system."""
    parts: list[Any] = _DIGITS.split(name.casefold().replace(os.sep, "\0").replace("/", "\0"))
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def expand(source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[str]:
    """The files that `source` names. A folder or a glob is sorted naturally; a list keeps its order."""
    items: Any = [source] if is_path(source) else source
    files = [path for item in items for path in _expand(os.path.expanduser(os.fsdecode(item)))]
    if not files:
        raise DataError("The list of files is empty. Check the pattern or the folder that it came from.")
    return files


def _expand(path: str) -> list[str]:
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _in_folder(path)
    if re.match(r"\w\w+://", path):
        raise DataError(f"{path} is a URL. Download the data or mount its drive, and give that path.")
    if not is_pattern(path):
        try:
            retrying(path, lambda: os.stat(path))
        except DataError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            raise DataError(f"{path} does not exist. Check the path. {_nearby(path)}") from None
        return _in_folder(path) if os.path.isdir(path) else [path]
    matches = sorted(_matches(path), key=natural_key)
    if not matches:
        raise DataError(f"No file matches {path}. Check the pattern. {_nearby(path)}")
    files = [match for match in matches if not os.path.isdir(match)]
    if files and os.path.basename(path) in ("*", "**", "*.*"):
        files = _without_notes(files) or files
    return files or [file for folder in matches for file in _in_folder(folder)]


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


def _in_folder(folder: str) -> list[str]:
    """The data files directly in `folder`: not the system's litter, nor notes or tables beside arrays."""

    def scan() -> list[tuple[str, bool]]:
        with os.scandir(folder) as items:
            return [(item.name, item.is_dir()) for item in items if not _is_litter(item.name)]

    items = retrying(folder, scan)
    names = _without_notes([name for name, is_folder in items if not is_folder])
    if not names:
        inner = os.path.join(folder, "*", "*")
        hint = (
            f"For those in its folders, give {inner}" if any(flag for _, flag in items) else "Check the path."
        )
        raise DataError(f"The folder {folder} has no data files. {hint}")
    prefix = os.path.join(folder, "")
    return [prefix + name for name in sorted(names, key=natural_key)]


def _without_notes(paths: list[str]) -> list[str]:
    paths = [path for path in paths if not _is_note(os.path.basename(path).lower())]
    return [path for path in paths if not path.lower().endswith(TABLE_SUFFIXES)] or paths


def _is_note(name: str) -> bool:
    return name.endswith(_NOTES) or name in ("readme", "license", "licence", "md5sums", "sha256sums")


def _nearby(path: str) -> str:
    folder = _existing_folder(path) or os.curdir
    try:
        names = sorted((name for name in os.listdir(folder) if not _is_litter(name)), key=natural_key)
    except OSError:
        return ""
    return f"{os.path.abspath(folder)} holds {listed(names) or 'nothing'}."
