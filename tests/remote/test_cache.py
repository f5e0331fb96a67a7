"""The disk cache saves requests, and nothing that befalls it changes a batch."""

import builtins
import errno
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.storage import cached
from keras_bigdata.storage.disk_cache import DiskCache
from keras_bigdata.storage.local import LocalFile
from keras_bigdata.storage.source import ByteSource
from tests.remote.data import one_pass, rows_of, save_hdf5, save_npy

X = rows_of(2048, 1024)
SMALL = {"batch_size": 64}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache):
    return sorted(cache.rglob("*.kbdcache"))


def used(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def fetched_by_a_new_run(server, url, **options):
    server.counts.clear()
    with kbd.Loader(url, **SMALL, **options) as loader:
        assert sorted(one_pass(loader, X)) == list(range(len(X)))
    return server.counts["bytes"]


def test_a_second_run_fetches_neither_data_nor_chunk_tables(s3, server, cache, monkeypatch):
    save_hdf5(s3.folder, X, chunk=1)

    def order(**options):
        monkeypatch.setattr("keras_bigdata.formats.hdf5.metadata._pages.capacity", 0)
        x, y = (kbd.open_array(f"{s3.url}/*.h5", key, **s3.options, **options) for key in "xy")
        return one_pass(kbd.Loader(x, y, **SMALL), X)

    first = order(cache=cache)
    server.counts.clear()
    assert order(cache=cache) == first
    assert not server.counts["GET"]
    monkeypatch.undo()
    x = kbd.open_array(f"{s3.url}/*.h5", "x", **s3.options)
    assert one_pass(kbd.Loader(x, **SMALL), X) == first


def test_a_cache_of_half_the_data_saves_half_the_bytes(web, server, cache):
    save_npy(web.folder, X)
    fetched = [
        fetched_by_a_new_run(server, web.url, cache=cache, cache_size=X.nbytes // 2, seed=seed)
        for seed in range(3)
    ]
    assert used(cache) <= X.nbytes // 2
    assert max(fetched[1:]) < 0.52 * X.nbytes


def test_a_smaller_bound_than_the_last_runs_is_kept(web, server, cache):
    save_npy(web.folder, X)
    fetched_by_a_new_run(server, web.url, cache=cache)
    fetched_by_a_new_run(server, web.url, cache=cache, cache_size="3MB")
    assert 2.9e6 < used(cache) <= 3e6


def test_by_default_a_tenth_of_the_disk_stays_free(web, server, cache, monkeypatch):
    save_npy(web.folder, X)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=50e6, free=7_000_000 - used(cache))
    )
    fetched_by_a_new_run(server, web.url, cache=cache)
    assert 1.9e6 < used(cache) <= 2e6 + 8


def test_a_new_dataset_takes_the_room_of_an_old_one_and_of_nothing_else(web, server, cache):
    for name in ("old", "new"):
        save_npy(web.folder / name, X)
    program = f"import keras_bigdata as kbd; kbd.open_array('{web.url}/old', cache={str(cache)!r})[:]"
    subprocess.run([sys.executable, "-c", program], check=True)
    foreign = [cache / "notes.txt", entries(cache)[0].with_name(f"{'0' * 8}-{'0' * 32}.kbdcache")]
    for path in foreign:
        path.write_text("mine")
        os.utime(path, (0, 0))
    options = {"cache": cache, "cache_size": int(1.1 * X.nbytes)}
    fetched_by_a_new_run(server, f"{web.url}/new", **options)
    assert fetched_by_a_new_run(server, f"{web.url}/new", **options) == 0
    assert used(cache) <= options["cache_size"]
    assert [path.read_text() for path in foreign] == ["mine", "mine"]


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "header": lambda path: flip(path, 3),
    "place": lambda path: flip(path, 56),
    "checksum": lambda path: flip(path, 63),
    "page": lambda path: flip(path, 100_000),
    "cut short": lambda path: os.truncate(path, 700_000),
    "emptied": lambda path: path.write_bytes(b""),
    "noise": lambda path: path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
    "all deleted": lambda path: shutil.rmtree(path.parents[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_only_a_fetch_even_after_the_entry_was_checked(web, server, cache, damage):
    save_npy(web.folder, X[:512], files=1)
    array = kbd.open_array(web.url, cache=cache)
    array[:]
    os.utime(entries(cache)[0], ns=(1, time.time_ns() - 10**10))
    array[:]
    DAMAGE[damage](entries(cache)[0])
    np.testing.assert_array_equal(array[:], X[:512])
    kbd.open_array(web.url, cache=cache)[:]
    server.counts.clear()
    np.testing.assert_array_equal(kbd.open_array(web.url, cache=cache)[:], X[:512])
    assert not server.counts["bytes"]


def test_a_replaced_object_is_not_served_from_the_cache(web, cache):
    for x in (X, X + 1):
        np.save(web.folder / "x.npy", x)
        np.testing.assert_array_equal(kbd.open_array(f"{web.url}/x.npy", cache=cache)[:], x)
    assert used(cache) < 1.01 * X.nbytes


def test_a_query_that_says_which_file_is_meant_is_part_of_the_key(web, cache):
    for number in (1, 2):
        np.save(web.folder / "x.npy", X[:9] + number)
        os.utime(web.folder / "x.npy", (0, 0))
        np.testing.assert_array_equal(
            kbd.open_array(f"{web.url}/x.npy?id={number}", cache=cache)[:], X[:9] + number
        )


def test_a_file_without_a_version_is_not_cached(web, server, cache):
    np.save(web.folder / "x.npy", X[:9])
    server.gives_versions = False
    with pytest.warns(UserWarning, match="will not be cached"):
        kbd.open_array(f"{web.url}/x.npy", cache=cache)[:]
    assert not entries(cache)


def test_a_full_disk_costs_only_fetches(web, server, cache, monkeypatch):
    def full(path, mode):
        if mode == "r+b" and used(cache) > 1e6:
            raise OSError(errno.ENOSPC, "No space left on device")
        return builtins.open(path, mode)

    save_npy(web.folder, X)
    monkeypatch.setattr(cached, "open", full, raising=False)
    assert fetched_by_a_new_run(server, web.url, cache=cache) >= X.nbytes
    assert 1e6 < used(cache) < 2e6


def test_processes_share_a_cache_and_its_bound_though_one_is_killed(web, server, cache):
    save_npy(web.folder, X)
    program = (
        "import sys, numpy as np, keras_bigdata as kbd\n"
        f"loader = kbd.Loader('{web.url}', cache={str(cache)!r}, cache_size='6MB', seed=int(sys.argv[1]))\n"
        f"x = kbd.open_array({str(web.folder)!r})[:]\n"
        "for (batch,) in loader:\n"
        "    assert (batch == x[batch[:, 0]]).all()\n"
        "    print(flush=True)\n"
    )
    runs = [subprocess.Popen([sys.executable, "-c", program, seed], stdout=subprocess.PIPE) for seed in "012"]
    runs[0].stdout.readline()
    runs[0].kill()
    for run in runs:
        run.communicate(timeout=120)
    assert [run.returncode for run in runs[1:]] == [0, 0]
    assert used(cache) <= 6e6
    assert fetched_by_a_new_run(server, web.url, cache=cache, cache_size="6MB") < X.nbytes - 5e6


@pytest.mark.parametrize("stack", [False, True])
def test_a_slow_mount_is_read_once_and_in_the_same_order(tmp_path, cache, monkeypatch, stack):
    x = X[:64] if stack else X
    for number, part in enumerate(x if stack else np.split(x, 4)):
        np.save(tmp_path / f"{number}.npy", part)

    def order(**options):
        return one_pass(
            kbd.Loader(kbd.open_array(tmp_path / "*.npy", stack=stack, **options), memory="4MB"), X
        )

    expected, visit = order(), LocalFile.visit
    assert order(cache=cache) == expected

    def only_the_cache(file, *arguments):
        assert file.path.endswith(".kbdcache")
        visit(file, *arguments)

    monkeypatch.setattr(LocalFile, "visit", only_the_cache)
    assert order(cache=cache) == expected


def test_a_cache_that_cannot_be_used_is_refused_at_once(tmp_path):
    (tmp_path / "file").write_text("")
    for options, message in [
        ({"cache": tmp_path / "file"}, "cannot be used"),
        ({"cache": "s3://bucket/cache"}, "local folder"),
        ({"cache": True}, "local folder"),
        ({"cache_size": "1GB"}, "Give that folder"),
        ({"cache": tmp_path, "cache_size": "much"}, "cache_size='much'"),
    ]:
        with pytest.raises(ValueError, match=message):
            kbd.Loader(X, **options)


def test_an_entry_of_format_1_still_serves_its_file(tmp_path):
    data = bytes(range(251)) * 132

    class Unreachable(ByteSource):
        path = location = "s3://bucket/a"
        size, version, identity = len(data), "etag-1", (path, "etag-1")

        def read_ranges(self, offsets, sizes, out):
            raise AssertionError("The cache should have had these bytes.")

    shutil.copytree(Path(__file__).with_name("cache_version_1"), tmp_path / "cache")
    assert cached.with_cache(Unreachable(), DiskCache.at(tmp_path / "cache", None)).read(0, len(data)) == data


def test_a_large_read_holds_one_buffer_of_pages(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((3, 9 << 20), "uint8"))
    array = kbd.open_array(tmp_path / "x.npy", cache=tmp_path / "cache", cache_size="1GB")
    array[[0, 2]]
    tracemalloc.start()
    try:
        array[1]
        assert tracemalloc.get_traced_memory()[1] < (9 + 5) << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stack", [False, True])
def test_a_cache_that_comes_too_late_is_warned_of(web, tmp_path, stack):
    save_npy(web.folder, rows_of(8))
    with pytest.warns(UserWarning, match="cache= does nothing"):
        kbd.Loader(kbd.open_array(web.url, stack=stack), cache=tmp_path / "cache")
    with warnings.catch_warnings(action="error"):
        kbd.Loader(kbd.open_array(web.url, stack=stack, cache=tmp_path / "cache"), cache=tmp_path / "cache")


def test_an_unwatched_run_leaves_no_other_versions_bytes_for_a_watched_one(web, tmp_path):
    path, options = web.folder / "x.npy", {"cache": tmp_path / "cache", "cache_size": "1GB"}
    np.save(path, X[:64])
    unwatched = kbd.open_array(f"{web.url}/x.npy", watch=False, **options)
    first = path.rename(tmp_path / "first.npy")
    np.save(path, X[:64] + 1)
    unwatched[:]
    first.replace(path)
    np.testing.assert_array_equal(kbd.open_array(f"{web.url}/x.npy", **options)[:], X[:64])
