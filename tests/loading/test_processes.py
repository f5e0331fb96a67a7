import errno
import gc
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from keras_bigdata.workers import shared_memory
from keras_bigdata.workers.processes import Processes, WorkerDied
from tests.loading import leaks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

BIG = (256, 256)


def runner(count=1):
    """A pool that runs whatever it is sent, so that one start serves many checks."""
    return closing(Processes(lambda function, *args: function(*args), count))


@pytest.fixture(scope="module")
def pool():
    with runner() as pool:
        yield pool


def address(array):
    return array.__array_interface__["data"][0]


def filled(pool, value=None):
    array = pool.empty(BIG, "float32")
    array[...] = np.arange(array.size).reshape(BIG) if value is None else value
    return array


def test_shared_arrays_and_their_views_travel_by_reference(pool):
    array = filled(pool)
    expected = (array + 1)[::-1, 10:].T
    result = pool.call(lambda x: np.add(x, 1, out=x)[::-1, 10:].T, array)
    np.testing.assert_array_equal(result, expected)
    assert np.shares_memory(result, array)


def test_any_value_comes_back_as_it_was_made(pool):
    big = np.arange(2**16).reshape(BIG)
    arrays = [
        big,
        big.T,
        big[::2].astype(">f4"),
        big.astype("datetime64[s]"),
        big.astype("U5"),
        big.astype([("a", "i2"), ("b", "f8")]),
        big[:32].astype(object),
        np.ma.masked_less(big, 5),
        big[:0],
        np.array(3.0),
    ]
    result = pool.call(lambda arrays: {"same": arrays, "new": [a.copy() for a in arrays], "n": None}, arrays)
    assert result["n"] is None
    for got, expected in zip(result["same"] + result["new"], arrays * 2, strict=True):
        assert (type(got), got.dtype, got.flags.writeable) == (type(expected), expected.dtype, True)
        np.testing.assert_array_equal(got, expected)


def test_a_segment_is_recycled_only_when_no_array_refers_to_it():
    with runner() as pool:
        array = filled(pool, 7)
        where, corner = address(array), array[:2, :2].T
        del array
        others = [filled(pool, 0) for _ in range(4)]
        assert where not in map(address, others)
        assert (corner == 7).all()
        del corner
        assert address(filled(pool)) == where


def test_an_input_that_the_function_keeps_is_not_recycled():
    kept = []

    def previous(x):
        kept.append(x)
        return kept.pop(0) if len(kept) > 2 else x

    with closing(Processes(previous, 1)) as pool:
        assert [pool.call(filled(pool, i))[0, 0] for i in range(6)] == [0, 1, 0, 1, 2, 3]


def test_shared_memory_stays_bounded_as_sizes_change_and_after_hoarding(monkeypatch):
    monkeypatch.setattr(shared_memory, "MAX_SEGMENTS", 30)
    before = sum(leaks.segments())
    with runner() as pool:
        hoard = [pool.call(np.full, 2**18, i, "uint8") for i in range(50)]
        assert [array[-1] for array in hoard] == list(range(50))
        assert sum(leaks.segments()) - before == 30 * 2**18
        del hoard
        for size in range(2**15, 2**20, 2**13):
            pool.call(np.ones, size, "uint8")
        assert sum(leaks.segments()) - before <= 6 * 2**20
        assert os.fstat(pool._pool.arena.descriptor).st_blocks * 512 <= 6 * 2**20


@pytest.mark.parametrize("lack", ["memfd", "room", "linux"])
def test_results_are_the_same_where_shared_memory_is_small_or_missing(monkeypatch, lack):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with runner() as pool:
        with monkeypatch.context() as patch:
            if lack == "memfd":
                patch.delattr(os, "memfd_create")
            elif lack == "linux":
                patch.setattr(sys, "platform", "darwin")
            pool.empty(BIG, "float32")
        if lack == "room":
            monkeypatch.setattr(os, "posix_fallocate", full)
        array = filled(pool)
        result = pool.call(np.tile, array, 3)
    np.testing.assert_array_equal(result, np.tile(array, 3))
    assert result.flags.writeable
    assert (shared_memory.lease_of(result) is not None) == (lack == "memfd")


def test_an_array_of_another_pool_is_copied(pool):
    with runner() as other:
        filled(pool, 1)
        assert pool.call(np.max, filled(other, 5)) == 5


def test_workers_import_no_framework_and_print_to_our_output(capfd):
    with runner() as pool:
        modules = pool.call(lambda: print("from a worker") or set(sys.modules))
    assert not modules & {"keras", "jax", "tensorflow", "torch", "h5py"}
    assert capfd.readouterr().out == "from a worker\n"


def test_global_generators_differ_between_workers_however_they_are_reached(tmp_path, monkeypatch):
    from random import random

    from numpy.random import rand

    (tmp_path / "seeds_on_import.py").write_text("import random, numpy\nrandom.seed(0)\nnumpy.random.seed(0)")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("seeds_on_import")
    with closing(Processes(lambda: (os.getpid(), random(), rand(), module.random.random()), 2)) as pool:
        first, second = pool.call(), pool.call()
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_a_function_from_a_file_that_was_run_by_path(tmp_path, monkeypatch):
    (tmp_path / "config.py").write_text("FACTOR = 3\ndef scale(x):\n    return x * FACTOR")
    spec = importlib.util.spec_from_file_location("not_on_the_path", tmp_path / "config.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    with closing(Processes(module.scale, 1)) as pool:
        assert pool.call(2) == 6


def test_an_exception_keeps_its_type_message_and_traceback(pool):
    class Picky(Exception):
        def __init__(self, row, why):
            super().__init__(f"{why} in row {row}")
            self.row = row

    def fail(make):
        raise make()

    def locked():
        error = KeyError("held")
        error.lock = threading.Lock()
        return error

    for make in (
        lambda: FileNotFoundError(2, "gone", "a.npy"),
        lambda: Picky(3, "NaN"),
        lambda: SystemExit(4),
    ):
        with pytest.raises(type(make())) as caught:
            pool.call(fail, make)
        assert (str(caught.value), vars(caught.value)) == (str(make()), vars(make()))
        assert "in fail" in str(caught.value.__cause__)
    with pytest.raises(KeyError, match="held"):
        pool.call(fail, locked)


def test_what_cannot_be_pickled_or_loaded_is_a_clear_error(pool):
    class Unloadable:
        def __reduce__(self):
            return importlib.import_module, ("a_module_that_is_not_there",)

    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be pickled.*lock.*use_multiprocessing=False"):
        Processes(lambda: lock, 1)
    with pytest.raises(TypeError, match="cannot pickle"):
        pool.call(lambda: threading.Lock())
    with closing(Processes(Unloadable(), 1)) as other, pytest.raises(RuntimeError, match="could not load"):
        other.call()
    assert pool.call(abs, -1) == 1


def test_a_worker_that_dies_in_a_call_or_between_calls_is_replaced():
    with runner() as pool:
        with pytest.raises(WorkerDied, match="exited with code 3"):
            pool.call(os._exit, 3)
        with pytest.raises(WorkerDied, match="SIGKILL"):
            pool.call(signal.raise_signal, signal.SIGKILL)
        pid = pool.call(os.getpid)
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert pool.call(os.getpid) != pid


def test_many_threads_share_few_workers():
    with runner(2) as pool, ThreadPoolExecutor(5) as threads:
        calls = threads.map(lambda i: pool.call(lambda x: (os.getpid(), x * 2), filled(pool, i)), range(100))
        pids, results = zip(*calls, strict=True)
    assert len(set(pids)) == 2
    assert all((result == 2 * i).all() for i, result in enumerate(results))


def test_closing_ends_calls_under_way_and_leaves_results_valid(tmp_path):
    gc.collect()
    before, begun = leaks.holdings(), tmp_path / "begun"
    with ThreadPoolExecutor(2) as threads, runner() as pool:
        result = pool.call(np.ones, BIG)
        calls = [threads.submit(pool.call, lambda: begun.touch() or signal.pause()) for _ in range(2)]
        assert leaks.eventually(begun.exists)
    assert all("closed" in str(call.exception()) for call in calls)
    assert set(leaks.gained(before)) == {"segments"}
    assert result.all()
    del result
    assert not leaks.gained(before)


def test_garbage_collection_closes_the_pool():
    gc.collect()
    before = leaks.holdings()
    pool = Processes(np.ones, 2)
    assert not leaks.gained(before)
    pool.call(BIG)
    assert leaks.gained(before)["processes"] == 2
    del pool
    assert not leaks.gained(before)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_daemonic_fork_and_a_pickle_get_workers_of_their_own(pool):
    def in_child():
        held.clear()
        assert pool.call(lambda x: (os.getppid(), x.max()), filled(pool, 2)) == (os.getpid(), 2)
        pool.close()

    pid, held = pool.call(os.getpid), [filled(pool, 9)]
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (held[0] == 9).all()
    assert pool.call(os.getpid) == pid
    with closing(pickle.loads(pickle.dumps(pool))) as copy:
        assert copy.call(os.getpid) != pid
