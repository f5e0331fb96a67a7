"""Opening numpy's formats without the layers above, and comparing with numpy."""

import numpy as np

from keras_bigdata.formats.container import Candidate, RawLayout, pick
from keras_bigdata.formats.registry import FORMATS
from keras_bigdata.storage.locations import open_source

READERS = {suffix: each for each in FORMATS for suffix in each.suffixes}
RECORD = np.dtype([("id", ">i4"), ("at", "<f2", (2, 3)), ("inner", [("name", "S3"), ("ok", "?")])])
DTYPES = ["u1", ">i2", "<i8", "f2", ">f4", "f8", ">c8", "?", "S3", ">U2", "M8[ms]", RECORD]


def container_of(path):
    source = open_source(path)
    head = bytes(source.read(0, min(source.size, 1024)))
    return READERS[path.suffix].open(Candidate(source, head, RawLayout()))


def shard_of(path, key=None, sample_axis=0):
    stored_array, field = pick(container_of(path), key, str(path))
    return stored_array.shard(sample_axis, field)


def rows_of(shard, start=0, stop=None):
    stop = len(shard) if stop is None else stop
    out = np.empty((stop - start, *shard.shape[1:]), shard.dtype)
    shard.read_into(start, stop, out)
    return out


def read(path, key=None, sample_axis=0):
    return rows_of(shard_of(path, key, sample_axis))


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
