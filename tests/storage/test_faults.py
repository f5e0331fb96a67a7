"""Disks that fail, and files that change."""

import errno
import os
from itertools import islice

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.storage import native, retries
from tests.loading.samples import flat, ids, table, write_gzip, write_shards

needs_preadv = pytest.mark.skipif(not hasattr(os, "preadv"), reason="faults are injected into preadv")


@pytest.fixture
def disk(monkeypatch):
    """Calls `disk.fault(descriptor, offset, size)` before each read; it may raise, or return a shorter size."""
    real = os.preadv

    def preadv(descriptor, views, offset, flags=0):
        size = preadv.fault(descriptor, offset, views[0].nbytes)
        return real(descriptor, [views[0][:size]], offset, flags)

    preadv.fault = lambda *_: None
    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(native, "module", None)
    monkeypatch.setattr(retries, "PAUSES_S", (0, 0, 0.001, 0.001, 0.001, 0.001))
    return preadv


@needs_preadv
@pytest.mark.parametrize("memory", ["1GB", "20kB"])
@pytest.mark.parametrize("fault", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT, "short", "empty"])
@pytest.mark.parametrize("kind", ["npy", "gzip"])
def test_passing_faults_leave_the_batches_as_they_are(tmp_path, disk, kind, fault, memory):
    if kind == "npy":
        sources = write_shards(tmp_path, [200, 300], 16)
    else:
        sources = [kbd.open_array(write_gzip(tmp_path / "a.h5", 500, 16, 4), "x"), np.arange(500) * 10]
    expected, loader = ids(kbd.Loader(*sources, memory=memory)), kbd.Loader(*sources, memory=memory)
    hit = set()

    def once_at_some_places(descriptor, offset, size):
        if len(hit) < 3 or (offset % 7 == 0 and offset not in hit and size > 500):
            hit.add(offset if len(hit) >= 3 else -len(hit) - 1)
            if isinstance(fault, int):
                raise OSError(fault, os.strerror(fault))
            return size // 2 if fault == "short" else 0

    disk.fault = once_at_some_places
    assert ids(loader) == expected and len(hit) >= 3


@needs_preadv
def test_a_stale_descriptor_is_replaced(tmp_path, disk):
    np.save(tmp_path / "x.npy", table(10))
    array = kbd.open_array(tmp_path / "x.npy")
    stale = array.layout.shards[0].source.descriptor()

    def fault(descriptor, *_):
        if descriptor == stale.number:
            raise OSError(errno.ESTALE, "Stale file handle")

    disk.fault = fault
    assert np.array_equal(array[:], table(10))


@needs_preadv
@pytest.mark.parametrize("same_loop", [True, False])
@pytest.mark.parametrize("options", [{}, {"memory": "9kB"}, {"transform": lambda x, y: (x, y), "workers": 2}])
def test_a_lasting_fault_names_file_and_row_and_the_loader_goes_on(tmp_path, disk, options, same_loop):
    np.save(tmp_path / "x.npy", table(600, 16))
    loader = kbd.Loader(tmp_path / "x.npy", np.arange(600) * 10, batch_size=10, **options)
    expected = [loader.indices(i).tolist() for i in range(60)]
    row = expected[21][4]

    def bad_sector(descriptor, offset, size):
        if offset <= 128 + row * 64 < offset + size:
            raise OSError(errno.EIO, "Input/output error")

    disk.fault, loop = bad_sector, iter(loader)
    served = ids(islice(loop, 21))
    with pytest.raises(kbd.DataError, match=rf"x\.npy, row {row} .*Input/output error.*same batch"):
        next(loop)
    disk.fault = lambda *_: None
    assert served + ids(loop if same_loop else loader) == expected


@needs_preadv
def test_a_dead_drive_is_reported_after_few_pauses_and_held_rows_return_with_it(tmp_path, disk, monkeypatch):
    np.save(tmp_path / "x.npy", table(5000, 16))
    loader = kbd.Loader(tmp_path / "x.npy", np.arange(5000) * 10, batch_size=250, workers=0)
    pauses = []
    monkeypatch.setattr(retries.time, "sleep", pauses.append)

    def dead(*_):
        raise OSError(errno.EIO, "Input/output error")

    disk.fault = dead
    with pytest.raises(kbd.DataError, match=r"x\.npy, row \d+"):
        list(loader)
    assert len(pauses) <= 2 * len(retries.PAUSES_S)
    disk.fault = lambda *_: None
    assert sorted(flat(loader)) == list(range(5000))
    disk.fault = dead
    assert sorted(flat(loader)) == list(range(5000))


@needs_preadv
def test_a_state_can_be_saved_while_the_drive_is_down(tmp_path, disk):
    sources = write_shards(tmp_path, [50, 50])
    loader, resumed = (kbd.Loader(*sources, batch_size=10) for _ in range(2))
    loop = iter(loader)
    next(loop)

    def dead(*_):
        raise OSError(errno.EIO, "Input/output error")

    disk.fault = dead
    state = loader.state_dict()
    disk.fault = lambda *_: None
    resumed.load_state_dict(state)
    assert ids(resumed) == [loader.indices(i).tolist() for i in range(1, 10)]


def truncate(path):
    os.truncate(path, 200)


def rewrite(path):
    np.save(path, -np.load(path))
    os.utime(path, (1, 1))


def replace(path):
    np.save(path.with_name("new.npy"), -np.load(path))
    os.utime(path.with_name("new.npy"), (1, 1))
    os.replace(path.with_name("new.npy"), path)


@pytest.mark.parametrize("change", [truncate, rewrite, replace, os.remove])
@pytest.mark.parametrize("memory", ["1GB", "9kB"])
@pytest.mark.parametrize("in_python", [False, True])
def test_a_file_that_changes_is_an_error_and_never_mixed_data(
    tmp_path, monkeypatch, change, memory, in_python
):
    if in_python:
        monkeypatch.setattr(native, "module", None)
    x, y = write_shards(tmp_path, [300, 300], 16)
    loader = kbd.Loader(x, y, batch_size=10, memory=memory)
    loop = iter(loader)
    next(loop)
    change(x / "part_1.npy")
    with pytest.raises(kbd.DataError, match=r"part_1\.npy (changed|cannot be read)"):
        flat(loop)
        assert memory == "1GB"
        flat(loader)
