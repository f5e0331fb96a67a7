"""From a path, a glob, a folder or a list to the files that it means."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from keras_bigdata.storage.errors import DataError
from keras_bigdata.storage.retries import retrying

_NUMBER = re.compile(r"(\d+)")
_LITTER = {"thumbs.db", "desktop.ini", "icon\r"}
_NOTES = (".md", ".txt", ".rst", ".json", ".yaml", ".yml", ".log", ".py", ".ipynb", ".md5", ".sha256")
_TABLES = (".csv", ".tsv")


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts part_2 before part_10."""
    parts: list[Any] = _NUMBER.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def expand(source: Any | Sequence[Any]) -> list[str]:
    """The files of `source`. Globs and folders come in natural order; a list keeps its own."""
    if not is_path(source):
        if not len(source):
            raise DataError("The list of files is empty. Check the pattern that made it.")
        return [path for part in source for path in expand(part)]
    path = os.path.expanduser(os.fsdecode(source))
    if os.path.isdir(path):
        return _in_folder(path)
    if os.path.lexists(path):
        return [path]
    if not glob.has_magic(path):
        raise DataError(f"{path} does not exist. Check the path{_from_here(path)}.")
    matches = glob.glob(_pattern(path), recursive=True)
    found = [
        match for match in matches if not _is_litter(os.path.basename(match)) and not os.path.isdir(match)
    ]
    if not found:
        raise DataError(f"No file matches {path}. Check the pattern{_from_here(path)}.")
    return sorted(found, key=natural)


def _from_here(path: str) -> str:
    return "" if os.path.isabs(path) else f", which starts from {os.getcwd()}"


def _pattern(path: str) -> str:
    """Folders that exist are taken as they are spelt, and the suffix in any letter case."""
    parts = PurePath(path).parts
    literal = max(n for n in range(len(parts)) if not n or os.path.isdir(os.path.join(*parts[:n])))
    stem, suffix = os.path.splitext(os.path.join(*parts[literal:]))
    if suffix[1:].isalnum():
        suffix = "".join(f"[{sign.lower()}{sign.upper()}]" if sign.isalpha() else sign for sign in suffix)
    return os.path.join(*map(glob.escape, parts[:literal]), stem + suffix)


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def _in_folder(folder: str) -> list[str]:
    def listing() -> list[str]:
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if not _is_litter(entry.name) and not entry.is_dir()]

    names = retrying(folder, listing)
    for beside in (_NOTES, _TABLES):
        names = [name for name in names if not name.lower().endswith(beside)] or names
    if not names:
        raise DataError(
            f"The folder {folder} holds no files. If they are in its subfolders, give a pattern such as "
            f"{os.path.join(folder, '**', '*.npy')}."
        )
    return [os.path.join(folder, name) for name in sorted(names, key=natural)]
