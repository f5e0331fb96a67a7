import subprocess
import sys

import keras
import numpy as np
import psutil
import pytest

import keras_bigdata as kbd
from keras_bigdata.base.memory_limits import Family, Machine, containers

MB = 1_000_000
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def used():
    return Family(1).usage(exact=True).used


def make_model():
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((2,)), dense])
    model.compile("sgd", "mse")
    return model


def make_data():
    x = np.random.default_rng(0).random((120, 2), np.float32)
    return kbd.ArraySequence(x, x[:, :1], batch_size=2)


class Leak(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.kept = []

    def on_train_batch_end(self, batch, logs=None):
        self.kept.append(np.ones(8 * MB, np.uint8))


@pytest.mark.keras
def test_a_leak_is_stopped_below_the_limit_and_the_run_goes_on_from_the_checkpoint(tmp_path):
    whole, train = make_model(), make_data()
    # This run also pays for whatever a first fit and a first checkpoint import.
    whole.fit(
        train,
        callbacks=[kbd.callbacks.MemoryGuard(), kbd.callbacks.Checkpoint(tmp_path / "whole", train)],
        verbose=0,
    )
    model, train, leak, run = make_model(), make_data(), Leak(), tmp_path / "run"
    limit = used() / 0.95 + 150 * MB
    callbacks = [kbd.callbacks.Checkpoint(run, train), leak, kbd.callbacks.MemoryGuard(limit)]
    with pytest.raises(MemoryError, match="checkpoint is saved"):
        model.fit(train, callbacks=callbacks, verbose=0)
    assert used() < limit and len(leak.kept) > 4
    leak.kept.clear()
    model, train = make_model(), make_data()
    model.fit(train, callbacks=[kbd.callbacks.Checkpoint(run, train)], verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], whole.get_weights()[0])


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_without_a_checkpoint_it_raises_and_the_model_keeps_its_weights(method):
    model = make_model()
    with pytest.raises(MemoryError, match=r"of 1MB are in use by this process and its workers\. Lower"):
        getattr(model, method)(make_data(), callbacks=[kbd.callbacks.MemoryGuard("1MB")], verbose=0)
    assert model.get_weights()[0].tolist() == [[1], [1]]


def test_a_stop_in_mid_epoch_leaves_the_trained_weights_in_the_model():
    model = make_model()
    model.fit(make_data().subset(range(2)), verbose=0)
    before, guard = model.get_weights()[0], kbd.callbacks.MemoryGuard(used() / 0.95 + 100 * MB)
    with pytest.raises(MemoryError):
        model.fit(make_data(), callbacks=[Leak(), guard], verbose=0)
    assert np.all(model.get_weights()[0] < before)


@pytest.mark.parametrize("limit", [0, 0.9, "lots"])
def test_a_limit_must_be_a_size(limit):
    with pytest.raises(ValueError, match="limit="):
        kbd.callbacks.MemoryGuard(limit)


def test_workers_count():
    before = used()
    code = "held = b'x' * 100_000_000; print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as worker:
        worker.stdout.readline()
        grown = used() - before
        worker.communicate(b"\n")
    assert 90 * MB < grown < 140 * MB


@linux
def test_mapped_files_do_not_count(tmp_path):
    with open(tmp_path / "data", "wb") as stream:
        stream.truncate(100 * MB)
    if any(
        str(tmp_path).startswith(p.mountpoint + "/")
        for p in psutil.disk_partitions(True)
        if p.fstype == "tmpfs"
    ):
        pytest.skip("files in tmpfs are memory")
    before, resident = used(), psutil.Process().memory_info().rss
    mapped = np.memmap(tmp_path / "data", mode="r")
    assert not mapped.any()
    assert psutil.Process().memory_info().rss - resident > 80 * MB
    assert used() - before < 20 * MB


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.current": "990\n",
            "sys/fs/cgroup/job/memory.stat": "anon 300\nshmem 90\nactive_file 200\ninactive_file 400\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "990\n",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 200\ntotal_inactive_file 400\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_container_is_measured_without_its_page_cache(tmp_path, files):
    assert list(containers(tmp_path)) == []
    write(tmp_path, files)
    assert [(found.usage().used, found.limit) for found in containers(tmp_path)] == [(390, 1000)]


def test_the_default_limit_is_the_lowest_of_container_and_machine():
    limits = [psutil.virtual_memory().total, *(found.limit for found in containers())]
    assert kbd.callbacks.MemoryGuard().limit == min(limits)
    assert 0 < Machine().usage().used < limits[0]
