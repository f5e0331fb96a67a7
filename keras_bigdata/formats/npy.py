"""NumPy's .npy format, versions 1 to 3."""

import ast
import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats import pickle
from keras_bigdata.formats.container import Candidate, Container, Format
from keras_bigdata.formats.dtypes import is_shape, is_sound
from keras_bigdata.formats.strided import PlainArray
from keras_bigdata.storage.source import ByteSource

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 18

_FIRST_READ = 256
_USUAL = re.compile(r"\{'descr': '([^'\\]+)', 'fortran_order': (True|False), 'shape': \(([\d, ]*)\), \}\s*")
_TOKEN = re.compile(
    r"""(u?'(?:[^'\\\n]|\\[\\'"nrtxuU])*+'|u?"(?:[^"\\\n]|\\[\\'"nrtxuU])*+"|True\b|False\b|[][(){}:,\s])"""
    r"|(-?\d+)L?\b"
)
_TYPE_CODE = re.compile(r"[<>|=]?(?:[biufcSUV]\d{1,9}|O[48]?|[Mm]8(?:\[(?:[1-9]\d{0,8})?[a-zA-Z]{1,2}\])?)")


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    #: Where the data starts.
    offset: int


class NpyFormat(Format):
    """One array, or the arrays of the dict that was saved in the file."""

    name = "npy"
    suffixes = (".npy",)

    def claims(self, file: Candidate) -> bool:
        return file.head.startswith(MAGIC) and (not file.may_be_raw or is_valid(file.source))

    def open(self, file: Candidate) -> Container:
        return container_at(file.source, 0, file.source.size, "")


def create_npy(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Write a header and leave room for the values. Returns the offset at which they belong."""
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with path.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        offset = stream.tell()
        stream.truncate(offset + math.prod(shape) * dtype.itemsize)
    return offset


def is_valid(file: ByteSource) -> bool:
    """Whether the file starts with a whole .npy header, which raw bytes do not do by chance."""
    try:
        read_header(file, 0, file.size, file.path)
    except _NotHeader:
        return False
    return True


def container_at(source: ByteSource, start: int, end: int, key: str) -> Container:
    """The arrays of an .npy that is a part of `source`. Every key starts with `key`."""
    label = f"{key!r} in {source.path}" if key else source.path
    shape, dtype, fortran, offset = read_header(source, start, end, label)
    if dtype.hasobject:
        return pickle.container_at(source, offset, end, key)
    needed, held = math.prod(shape) * dtype.itemsize, end - offset
    claim = f"its header describes {shape} {dtype}, which is {needed:,} bytes, and {held:,} follow"
    if needed > held:
        raise DataError(f"{label} is truncated: {claim}. Copy or download it again.")
    if held - needed >= len(MAGIC) and source.read(offset + needed, len(MAGIC)) == MAGIC:
        raise DataError(
            f"{label} holds several arrays, saved one after another, and all but the first would be lost. "
            "Save each in a file of its own, or all of them with np.savez."
        )
    # Padding is harmless, but room for a whole row may be samples that the header does not count.
    if held - needed >= max(math.prod(shape[1:]) * dtype.itemsize, 1):
        raise DataError(
            f"{label} is longer than it should be: {claim}. If the header is right, load the array with "
            "numpy and save it again."
        )
    return Container({key: PlainArray(source, key, shape, dtype, offset, fortran)})


class _NotHeader(DataError):
    """Tells a bad header from a disk that failed while it was read."""


def read_header(source: ByteSource, start: int, end: int, label: str) -> Header:
    def refuse(cause: str) -> DataError:
        return _NotHeader(f"{label} is not a valid .npy file: {cause}. Copy or write it again.")

    head = source.read(start, min(_FIRST_READ, end - start))
    if not head.startswith(MAGIC):
        raise refuse("it does not start like one")
    if len(head) < 12:
        raise refuse("it is truncated within its header")
    if head[6] not in (1, 2, 3) or head[7]:
        raise refuse(f"its version, {head[6]}.{head[7]}, is not one of 1.0, 2.0 and 3.0")
    first = 10 if head[6] == 1 else 12
    length = int.from_bytes(head[8:first], "little")
    if length > MAX_HEADER_BYTES:
        raise refuse(f"it claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if start + first + length > end:
        raise refuse("it is truncated within its header")
    text = head[first : first + length] if first + length <= len(head) else source.read(start + first, length)
    try:
        shape, dtype, fortran = _parse(text.decode("utf-8" if head[6] == 3 else "latin-1"))
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        OverflowError,
        RecursionError,
        MemoryError,
    ) as error:
        raise refuse(f"its header cannot be understood ({str(error)[:100]})") from error
    return Header(shape, dtype, fortran, start + first + length)


@lru_cache(maxsize=16)
def _parse(text: str) -> tuple[tuple[int, ...], np.dtype, bool]:
    descr: Any
    if usual := _USUAL.fullmatch(text):
        descr, fortran = usual[1], usual[2] == "True"
        shape = tuple(int(size) for size in usual[3].rstrip(", ").split(",")) if usual[3] else ()
    else:
        fields = _literal(text)
        descr, fortran, shape = fields["descr"], fields["fortran_order"], fields["shape"]
    if not is_shape(shape) or not isinstance(fortran, bool):
        raise ValueError(f"no array has shape {shape} and fortran_order {fortran}")
    _check_codes(descr)
    dtype = descr_to_dtype(descr)
    if dtype.shape or not dtype.itemsize or not is_sound(dtype):
        raise ValueError(f"no array has type {dtype}")
    return tuple(shape), dtype, fortran


def _literal(text: str) -> Any:
    """A header's dict. Only plain tokens reach Python's parser, without the L of Python 2's integers."""
    tokens, at = [], 0
    text = text.rstrip("\0")
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise ValueError(f"it has {text[at : at + 12]!r} at character {at}")
        tokens.append(token[1] or f"{token[2]} ")
        at = token.end()
    return ast.literal_eval("".join(tokens).strip())


def _check_codes(descr: Any) -> None:
    """Let through only the codes that numpy writes: its parser takes far more, some with warnings."""
    if isinstance(descr, list):
        for field in descr:
            _check_codes(field[1])
            if len(field) > 2 and not is_shape(field[2]):
                raise ValueError(f"no field has shape {field[2]}")
    elif isinstance(descr, tuple) and len(descr) == 2 and is_shape(descr[1]):
        _check_codes(descr[0])
    elif not isinstance(descr, str) or not _TYPE_CODE.fullmatch(descr):
        raise ValueError(f"{descr!r} is not a type")
