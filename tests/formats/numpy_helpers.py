"""Opening numpy's formats without the layers above, and comparing with numpy."""

import numpy as np

from keras_bigdata.formats import npy, npz, pickled
from keras_bigdata.formats.container import pick
from keras_bigdata.storage.local import File

READERS = {".npy": npy, ".npz": npz, ".pkl": pickled}
RECORD = np.dtype([("id", ">i4"), ("at", "<f2", (2, 3)), ("inner", [("name", "S3"), ("ok", "?")])])
DTYPES = ["u1", ">i2", "<i8", "f2", ">f4", "f8", ">c8", "?", "S3", ">U2", "M8[ms]", RECORD]


def entries_of(path):
    return READERS[path.suffix].entries(File(path))


def piece_of(path, key=None, sample_axis=0):
    entry, field = pick(entries_of(path), key, str(path))
    return entry.piece(sample_axis, field)


def rows_of(piece, start=0, stop=None):
    stop = len(piece) if stop is None else stop
    out = np.empty((stop - start, *piece.shape[1:]), piece.dtype)
    piece.read_into(start, stop, out)
    return out


def read(path, key=None, sample_axis=0):
    return rows_of(piece_of(path, key, sample_axis))


def sample(shape, dtype, seed=0):
    """Values that differ from place to place, so that a misplaced one shows."""
    dtype = np.dtype(dtype)
    if dtype.names:
        array = np.zeros(shape, dtype)
        for number, name in enumerate(dtype.names):
            array[name] = sample(array[name].shape, dtype[name].base, seed + number)
        return array
    return np.asarray(np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 99, shape)).astype(
        dtype
    )


def assert_same(found, expected):
    assert (found.shape, found.dtype.newbyteorder("=")) == (expected.shape, expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(found, expected)


def npy_bytes(header, body=b"", version=1):
    text = header.encode() + b"\n"
    return (
        b"\x93NUMPY"
        + bytes([version, 0])
        + len(text).to_bytes(2 if version == 1 else 4, "little")
        + text
        + body
    )
