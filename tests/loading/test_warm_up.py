"""The sweep that fills the page cache under a full shuffle of small rows."""

import os
import threading

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.loading import warm_up
from keras_bigdata.storage.local import LocalFile
from tests.loading.samples import ids, write_shards

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the sweep rests on posix_fadvise")
ROWS, ROW_BYTES = 12_000, 800


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("warm_up"), [ROWS // 3] * 3, ROW_BYTES // 4)


@pytest.fixture
def cold(monkeypatch):
    monkeypatch.setattr(LocalFile, "is_warm", lambda self, offset: False)


@pytest.fixture
def swept(monkeypatch):
    """Serves a pass, and gives its rows and the large ranges that the system was asked to read."""
    ranges, advise, sweep, done = [], os.posix_fadvise, warm_up.WarmUp._sweep, threading.Event()

    def noting(descriptor, offset, size, advice):
        if threading.current_thread() is sweeping.thread:
            ranges.append((os.readlink(f"/proc/self/fd/{descriptor}")[-5:], offset, size))
        advise(descriptor, offset, size, advice)

    def sweeping(self):
        sweeping.thread = threading.current_thread()
        sweep(self)
        done.set()

    def serve(loader):
        with loader:
            rows = ids(loader) + ids(loader)
            assert sweeping.thread is None or done.wait(60)
        return rows, ranges

    sweeping.thread = None
    monkeypatch.setattr(os, "posix_fadvise", noting)
    monkeypatch.setattr(warm_up.WarmUp, "_sweep", sweeping)
    return serve


def test_the_files_are_swept_once_in_order_and_the_batches_stay(sources, cold, swept):
    unswept = kbd.Loader(*sources, batch_size=500, memory="2MB", workers=0)
    rows, ranges = swept(unswept.with_options(workers=None))
    assert rows == ids(unswept) + ids(unswept)
    assert ranges == sorted(set(ranges)) and sum(size for *_, size in ranges) == ROWS * ROW_BYTES


@pytest.mark.parametrize(
    "view",
    [
        lambda loader: loader.with_options(workers=0),
        lambda loader: loader.with_options(shuffle="window"),
        lambda loader: loader.with_options(memory="1GB"),
        lambda loader: loader.subset(np.arange(0, ROWS, 100)),
    ],
    ids=["no threads", "window shuffle", "held in RAM", "few rows"],
)
def test_no_sweep_where_it_would_gain_nothing(sources, cold, swept, view):
    assert swept(view(kbd.Loader(*sources, batch_size=500, memory="2MB")))[1] == []


def test_no_sweep_of_data_that_the_page_cache_could_not_keep(sources, cold, swept, monkeypatch):
    monkeypatch.setattr(warm_up, "free_memory", lambda: ROWS * ROW_BYTES)
    assert swept(kbd.Loader(*sources, batch_size=500, memory="2MB"))[1] == []


def test_no_sweep_of_files_that_are_cached_already(sources, swept):
    if not LocalFile(kbd.open_array(sources[0]).files[0]).is_warm(0):
        pytest.skip("this file system cannot tell what is cached")
    assert swept(kbd.Loader(*sources, batch_size=500, memory="2MB"))[1] == []
