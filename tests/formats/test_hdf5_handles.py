"""Our HDF5 handles beside the user's, across threads and forks, and on drives that fail."""

import errno
import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.formats.hdf5 import handles
from keras_bigdata.storage import retries
from keras_bigdata.storage.local import Descriptor

VALUES = np.arange(120.0).reshape(40, 3)


def write(path, compression="lzf", values=VALUES, **options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("x", data=values, chunks=(1, 3), compression=compression)
    return path


def run(script, *arguments):
    root = os.path.dirname(os.path.dirname(kbd.__file__))
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=root)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_the_user_can_open_the_file_before_and_after_we_do(tmp_path, mode):
    path = write(tmp_path / "a.h5", libver="latest")
    with h5py.File(path, mode) as file:
        array = kbd.open_array(path, "x")
        assert (array[:] == VALUES).all()
        array.close()
        assert (file["x"][:] == VALUES).all()
    assert (array[:] == VALUES).all()
    with h5py.File(path, mode) as file:
        assert (file["x"][:] == VALUES).all()


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("libver", [None, "latest"])
def test_a_dataset_being_written_gives_its_latest_values_also_once_closed(tmp_path, by_path, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("x", data=VALUES, chunks=(8, 3), compression="gzip")
        array = kbd.open_array(tmp_path / "a.h5") if by_path else kbd.open_array(dataset)
        assert (array[3] == VALUES[3]).all()
        dataset[3] = -1
        assert (array[3] == -1).all()
        copy = pickle.dumps(array)
    assert (array[3] == -1).all()
    assert (pickle.loads(copy)[4:] == VALUES[4:]).all()


def test_a_read_only_dataset_outlives_its_file_object(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", "gzip")
    monkeypatch.chdir(tmp_path)
    with h5py.File("a.h5") as file:
        dataset = file["x"]
        array = kbd.open_array(dataset)
    monkeypatch.chdir(tmp_path.parent)
    assert (array[:] == VALUES).all()
    with pytest.raises(kbd.DataError, match="closed"):
        kbd.open_array(dataset)


def test_a_dataset_whose_file_was_replaced_gives_what_it_would_itself(tmp_path):
    with h5py.File(write(tmp_path / "a.h5")) as file:
        os.replace(write(tmp_path / "b.h5", values=-VALUES), tmp_path / "a.h5")
        assert (kbd.open_array(file["x"])[:] == VALUES).all()


def test_a_file_that_another_program_has_locked_is_read(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    with open(write(tmp_path / "a.h5")) as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert (kbd.open_array(tmp_path / "a.h5")[:] == VALUES).all()


def test_threads_share_a_bounded_number_of_handles(tmp_path, monkeypatch):
    monkeypatch.setattr(handles, "MAX_HANDLES", 3)
    for number in range(8):
        write(tmp_path / f"{number}.h5", ["lzf", "gzip"][number % 2], VALUES + 1000 * number)
    expected = np.concatenate([VALUES + 1000 * number for number in range(8)])
    array = kbd.open_array(tmp_path)
    batches = np.random.default_rng(0).integers(0, len(array), (24, 16))
    with ThreadPoolExecutor(4) as threads:
        assert (np.array(list(threads.map(array.__getitem__, batches))) == expected[batches]).all()
    assert len(handles._handles) == 3


def test_a_passing_fault_under_h5py_is_retried_and_a_lasting_one_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_S", (0, 0))
    path = write(tmp_path / "a.h5", values=np.tile(VALUES, (30, 1)))
    real, calls, lasting = Descriptor.read, [], []

    def read(self, *arguments):
        calls.append(self)
        if lasting or len(calls) % 2:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(self, *arguments)

    monkeypatch.setattr(Descriptor, "read", read)
    array = kbd.open_array(path)
    assert (array[:40] == VALUES).all()
    lasting.append(True)
    with pytest.raises(kbd.DataError, match=r"a\.h5.*Stale file handle.*Check the drive"):
        array[-40:]
    lasting.clear()
    assert (array[-40:] == VALUES).all()


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_file_rewritten_in_use_is_an_error(tmp_path, compression):
    values = np.tile(VALUES, (30, 1))
    array = kbd.open_array(write(tmp_path / "a.h5", compression, values))
    array[0]
    write(tmp_path / "a.h5", compression, -values[:-1])
    with pytest.raises(kbd.DataError, match=r"a\.h5 changed"):
        array[:]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forks_beside_a_reading_thread_few_descriptors_and_a_clean_exit(tmp_path):
    for number in range(80):
        write(tmp_path / f"{number}.h5", values=VALUES[:2] + number)
    script = """
        import os, resource, sys, threading
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        import keras_bigdata as kbd
        array = kbd.open_array(sys.argv[1])
        total = array[:].sum()
        def read():
            while True:
                array[::7]
        threading.Thread(target=read, daemon=True).start()
        for _ in range(3):
            if not (child := os.fork()):
                os._exit(int(array[:].sum() != total))
            assert os.waitpid(child, 0)[1] == 0
        print(total)
    """
    assert float(run(script, tmp_path)) == sum((VALUES[:2] + number).sum() for number in range(80))


def test_hdf5plugin_is_named_when_missing_and_loaded_when_there(tmp_path):
    import hdf5plugin

    path = write(tmp_path / "a.h5", hdf5plugin.Zstd(), np.ones((40, 3)))
    script = """
        import sys
        import keras_bigdata as kbd
        sys.modules["hdf5plugin"] = None
        try:
            kbd.open_array(sys.argv[1])
        except kbd.DataError as error:
            print(error)
        del sys.modules["hdf5plugin"]
        print(kbd.open_array(sys.argv[1])[:].sum())
    """
    message, total = run(script, path).splitlines()
    assert "zstd" in message
    assert "pip install hdf5plugin" in message
    assert float(total) == 120
