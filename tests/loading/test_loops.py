"""Loops that are left early, shared between threads, or interrupted."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.loading.iteration import OnePass


def rows(batches, limit=None):
    return [row for (x,) in islice(batches, limit) for row in np.asarray(x).tolist()]


def hundred(**options):
    return kbd.Loader(np.arange(100), batch_size=10, **options)


@pytest.mark.parametrize("batches_of", [lambda loader: loader, kbd.Loader.to_tf], ids=["loader", "to_tf"])
def test_loops_that_keep_restarting_one_order_get_one_warning(batches_of):
    first = rows(hundred(), 3)
    with hundred() as loader:
        batches = batches_of(loader)
        assert rows(batches, 3) == rows(batches, 3) == first
        with pytest.warns(UserWarning, match="same first rows.*steps_per_epoch") as said:
            assert [rows(batches, 3) for _ in range(3)] == [first] * 3
    assert len(said) == 1


def test_both_remedies_of_that_warning_give_new_rows():
    short, ended, seen = hundred(steps_per_epoch=3), hundred(), set()
    assert len({row for _ in range(3) for row in rows(short)}) == 90
    for _ in range(5):
        seen.add(tuple(rows(ended, 3)))
        ended.on_epoch_end()
    assert len(seen) == 5


def test_peeks_trial_runs_and_file_order_get_no_warning():
    loader, in_order = hundred(), hundred(shuffle=False)
    for _ in range(4):
        assert rows(loader, 1) == rows(loader, 1) == rows(loader, 1) == rows(loader, 3)[:10]
        assert rows(in_order, 3) == list(range(30))
        for _ in loader:
            rows(loader, 1)


def test_training_on_one_peeked_batch_after_another_gets_a_warning():
    loader = hundred()
    with pytest.warns(UserWarning, match="same first rows"):
        assert len({tuple(rows(loader, 1)) for _ in range(30)}) == 1


@pytest.mark.parametrize("workers", [None, 0, 3])
def test_threads_that_share_a_loop_get_each_batch_once(workers):
    loader = hundred(transform=lambda x: time.sleep(0.002) or x, workers=workers)
    with ThreadPoolExecutor(4) as threads:
        parts = list(threads.map(rows, [iter(loader)] * 4))
    assert sorted(row for part in parts for row in part) == list(range(100))
    assert loader.position[:3] == (0, 10, 100)


@pytest.fixture
def ctrl_c():
    """Sends this process a signal that acts as Ctrl-C does."""
    before, main = signal.signal(signal.SIGUSR1, signal.default_int_handler), os.getpid()
    yield lambda: os.kill(main, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def stuck_once(folder, ctrl_c):
    def function(x):
        if (folder / "armed").exists():
            (folder / "armed").unlink()
            time.sleep(0.2)
            ctrl_c()
            while not (folder / "over").exists():
                time.sleep(0.05)
        return x

    return function


@pytest.mark.timeout(60)
@pytest.mark.parametrize("options", [{}, {"workers": 1, "use_multiprocessing": True}])
def test_after_ctrl_c_a_stuck_call_holds_nothing_up(tmp_path, ctrl_c, options):
    with hundred(transform=stuck_once(tmp_path, ctrl_c), **options) as loader:
        (tmp_path / "armed").touch()
        with pytest.raises(KeyboardInterrupt):
            rows(loader)
        assert loader[0][0].tolist() == rows(hundred(), 1)
        assert rows(loader) == rows(hundred())
    (tmp_path / "over").touch()


def test_a_call_that_ctrl_c_left_running_may_end_before_the_next_starts(ctrl_c):
    running, overlaps = threading.Lock(), []

    def with_state(x):
        overlaps.append(running.locked())
        with running:
            if len(overlaps) == 1:
                time.sleep(0.2)
                ctrl_c()
                time.sleep(0.2)
        return x

    with hundred(transform=with_state) as loader:
        with pytest.raises(KeyboardInterrupt):
            rows(loader)
        assert rows(loader) == rows(hundred())
    assert not any(overlaps)


@pytest.mark.timeout(60)
def test_after_ctrl_c_a_stuck_call_does_not_hold_up_an_image_flow(tmp_path, ctrl_c):
    generator = kbd.image.ImageDataGenerator(preprocessing_function=stuck_once(tmp_path, ctrl_c))
    images = np.arange(20, dtype="float32").repeat(3).reshape(20, 1, 1, 3)
    with generator.flow(images, batch_size=2, shuffle=False) as flow:
        one_pass = OnePass(flow)
        # Only once the function is known to draw nothing does it run on a worker.
        one_pass.x(0)
        (tmp_path / "armed").touch()
        with pytest.raises(KeyboardInterrupt):
            [one_pass.x(index) for index in range(1, 10)]
        np.testing.assert_array_equal(np.concatenate([one_pass.x(index) for index in range(10)]), images)
    (tmp_path / "over").touch()
