"""Finding picture files."""

import os
import warnings
from collections.abc import Sequence
from typing import Any


def validate_filename(filename: str, white_list_formats: str | tuple[str, ...]) -> bool:
    """Whether `filename` is a file that ends in one of the formats.

    >>> validate_filename("cat.JPG", ("jpg", "png"))
    True
    """
    if not filename.lower().endswith(white_list_formats):
        return False
    return os.path.isfile(filename)


def list_pictures(
    directory: Any, ext: str | Sequence[str] = ("jpg", "jpeg", "bmp", "png", "ppm", "tif", "tiff")
) -> list[str]:
    """The paths of all files under `directory` that have one of the extensions, sorted.

    >>> list_pictures("photos", ext="png")
    ['photos/cats/1.png', 'photos/dogs/1.png']
    """
    endings = tuple(f".{name.lower()}" for name in ([ext] if isinstance(ext, str) else ext))
    return _walk(os.fspath(directory), endings, False)


def _walk(folder: str, endings: tuple[str, ...], follow_links: bool) -> list[str]:
    folders = {parent: names for parent, _, names in os.walk(folder, followlinks=follow_links)}
    return [
        os.path.join(parent, name)
        for parent in sorted(folders)
        for name in sorted(folders[parent])
        if name.lower().endswith(endings)
    ]


def class_files(directory: Any, name: str, endings: Sequence[str], follow_links: bool) -> list[str]:
    """The pictures of one class, relative to `directory`, in the order on which `validation_split` rests."""
    folder = os.path.join(directory, name)
    paths = _walk(folder, tuple(endings), follow_links)
    if any(path.lower().endswith(".tiff") for path in paths):
        warnings.warn(
            f'{folder} holds ".tiff" files. Pillow distorts those with many bands, so look at the result.',
            stacklevel=4,
        )
    return [os.path.join(name, path[len(folder) :].lstrip(os.sep)) for path in paths]
