"""The C module, the Python path and the path for systems without Linux's calls all read the same bytes."""

import os

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.base.arguments import parse_bytes
from keras_bigdata.storage import local, native
from keras_bigdata.storage.buffers import BufferPool
from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.storage.locations import open_source

MISSING = {
    "native": (),
    "python": (),
    "macos": ("RWF_NOWAIT", "O_DIRECT", "posix_fadvise", "sched_getaffinity"),
    "windows": ("RWF_NOWAIT", "O_DIRECT", "posix_fadvise", "sched_getaffinity", "preadv", "pread", "sysconf"),
}


@pytest.fixture(params=MISSING)
def system(request, monkeypatch):
    if request.param != "native":
        monkeypatch.setattr(native, "module", None)
    for name in MISSING[request.param]:
        monkeypatch.delattr(os, name, raising=False)


def save_cold(path, values, header):
    with open(path, "wb") as file:
        np.save(file, values) if header else file.write(values.tobytes())
        file.flush()
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("kept", [0, 8192])
@pytest.mark.parametrize(("width", "header"), [(792, True), (1 << 20, False), ((5 << 19) + 13, True)])
def test_cold_and_warm_rows_equal_numpy(tmp_path, monkeypatch, system, width, header, kept):
    monkeypatch.setattr(local, "_MOST_KEPT", kept)
    count = 300 if width < 1000 else 6
    values = np.frombuffer(np.random.default_rng(0).bytes(count * width), np.uint8).reshape(count, width)
    for number, part in enumerate(np.split(values, 3)):
        save_cold(tmp_path / f"{number}.bin", part, header)
    with kbd.Loader(
        kbd.open_array(tmp_path, dtype="uint8", shape=(-1, width)), batch_size=4, memory=9
    ) as loader:
        for _ in range(2):
            for index, (x,) in enumerate(loader):
                assert np.array_equal(x, values[loader.indices(index)])


def test_ranges_of_many_sizes_are_gathered_back_to_back(tmp_path, system):
    data = np.random.default_rng(0).bytes(5000)
    (tmp_path / "bytes").write_bytes(data)
    file, out = open_source(tmp_path / "bytes"), bytearray(1010)
    file.read_ranges(np.array([4000, 7, 7]), np.array([1000, 0, 10]), out)
    assert out == data[4000:] + data[7:17]
    with pytest.raises(kbd.DataError, match="truncated"):
        file.read_ranges(np.array([4999]), 2, out)


def test_a_buffer_is_reused_only_when_nobody_holds_it():
    pool = BufferPool(1 << 24)
    view = pool.empty((512, 512), np.float32)[5:].T
    other = pool.empty((512, 512), np.float32)
    assert not np.shares_memory(view, other)
    address = other.ctypes.data
    del other
    assert pool.empty((512, 512), np.float32).ctypes.data == address


def test_the_cache_drops_what_was_used_longest_ago():
    cache, loads = BlockCache(25_000), []
    for key in "abacab":
        cache.get(key, lambda key=key: loads.append(key) or np.zeros(10_000, np.uint8))
    assert loads == list("abcb")


def test_sizes_as_people_write_them():
    given = [7, 2e9, "512MB", "2GiB", " 1.5 gb ", "64k", "100"]
    assert [parse_bytes(size) for size in given] == [
        7,
        2 * 10**9,
        512 * 10**6,
        2**31,
        15 * 10**8,
        64_000,
        100,
    ]
