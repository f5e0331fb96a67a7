"""Which format a file is, from its content."""

import re
from collections.abc import Mapping

from keras_bigdata.formats import hdf5, npy, npz, pickled, table
from keras_bigdata.formats.container import Entry
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.local import File

_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<!--.*?-->\s*|<\?xml[^>]*>\s*)*<(!doctype html|html|head|body|error)[\s>]",
    re.I | re.S,
)
_UNPACK = "Unpack it first."
_TO_NPY = "Load it with its own library and save it as .npy or HDF5."
_OTHER_FORMATS = (
    (b"\x1f\x8b\x08", "a gzip archive", _UNPACK),
    (b"BZh91AY", "a bzip2 archive", _UNPACK),
    (b"\xfd7zXZ\0", "an xz archive", _UNPACK),
    (b"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (b"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    (b"Rar!\x1a\x07", "a rar archive", _UNPACK),
    (b"MATLAB 5.0", "a MATLAB file older than v7.3", "Save it in MATLAB with save(..., '-v7.3')."),
    (b"MATLAB 7.3", "a truncated MATLAB file", "Download or copy it again."),
    ((b"CDF\x01", b"CDF\x02", b"CDF\x05"), "a netCDF3 file", "Convert it with `nccopy -k nc4`."),
    (b"\x0e\x03\x13\x01", "an HDF4 file", "Convert it with h4toh5."),
    (b"PAR1", "a Parquet file", _TO_NPY),
    (b"ARROW1", "an Arrow file", _TO_NPY),
    (
        (b"\x89PNG\r\n", b"\xff\xd8\xff"),
        "an image",
        "Read images with keras_bigdata.image.ImageDataGenerator.",
    ),
    (b"/annex/objects/", "a git-annex pointer, not the data", "Fetch the data with `git annex get`."),
)
_HEADER_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nc", ".mat", ".npz")


def identify(file: File, *, raw: bool = False) -> tuple[str, Mapping[str, Entry]]:
    """A file's format ("npy", "npz", "hdf5", "pickle", "table" or "raw") and its arrays by key.

    A raw file has no entries. A file that is plainly not data, such as a web page, is a DataError.
    With `raw`, only a valid header overrides raw: raw bytes can start like anything.
    """
    head = _head(file)
    if head.startswith(npy.MAGIC) and (not raw or npy.is_valid(file)):
        return "npy", npy.entries(file)
    if head.startswith(npz.MAGICS) and (not raw or npz.is_valid(file)):
        return "npz", npz.entries(file)
    if head.startswith(_LFS_POINTER):
        raise DataError(
            f"{file.path} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`, or "
            "download the file itself."
        )
    is_table = file.path.lower().endswith(table.SUFFIXES)
    is_pickle = not raw and not is_table and pickled.looks_like(head)
    # A pickle can hold the bytes of an HDF5 file anywhere; a user block never starts like a pickle.
    if not is_pickle and hdf5.is_valid(file):
        return "hdf5", hdf5.Listing(file)
    if is_pickle:
        return "pickle", pickled.entries(file)
    if is_table or not raw:
        refuse_impostor(file)
    if is_table:
        return "table", table.entries(file.path)
    if not raw:
        _refuse_remnant(file, head)
    return "raw", {}


def refuse_impostor(file: File, *, web_page_only: bool = False) -> None:
    """Raise if the file is something well known that we do not read."""
    head = _head(file)
    if _WEB_PAGE.match(head):
        raise DataError(
            f"{file.path} is a web page (HTML), not data: the download gave a login, warning or error page. "
            "Download it again from a direct link."
        )
    for magic, what, remedy in () if web_page_only else _OTHER_FORMATS:
        if head.startswith(magic):
            raise DataError(f"{file.path} is {what}. {remedy}")


def _refuse_remnant(file: File, head: bytes) -> None:
    if not head:
        raise DataError(f"{file.path} is empty (0 bytes). Download or write it again, or remove it.")
    if any(magic.startswith(head) for magic in (npy.MAGIC, hdf5.MAGIC, *npz.MAGICS)):
        raise DataError(
            f"{file.path} is truncated: it has only {file.size} bytes. Download or copy it again."
        )
    if file.path.lower().endswith(_HEADER_SUFFIXES):
        raise DataError(
            f"{file.path} is not HDF5 or .npz, whatever its name says: it starts with {head[:16]!r}. "
            "Download or copy it again; if it is raw data, give dtype and shape."
        )


def _head(file: File) -> bytes:
    return bytes(file.read(0, min(file.size, 1024)))
