"""Files that users take for data, but that we do not read."""

import re

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.container import Candidate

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


def refuse_web_page(file: Candidate) -> None:
    if _WEB_PAGE.match(file.head):
        raise DataError(
            f"{file.source.path} is a web page (HTML), not data: the download gave a login, warning or error "
            "page. Download it again from a direct link."
        )


def refuse_lfs_pointer(file: Candidate) -> None:
    if file.head.startswith(b"version https://git-lfs"):
        raise DataError(
            f"{file.source.path} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`, or "
            "download the file itself."
        )


def refuse_impostor(file: Candidate) -> None:
    """Raise if the file is something well known that we do not read."""
    refuse_lfs_pointer(file)
    refuse_web_page(file)
    for magic, what, remedy in _OTHER_FORMATS:
        if file.head.startswith(magic):
            raise DataError(f"{file.source.path} is {what}. {remedy}")
