"""The promises about workers, through Loader and with real processes."""

import gc
import os
import random
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest

import keras_bigdata as kbd
from tests.loading import leaks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

THREADS = {"workers": 2}
PROCESSES = {"workers": 2, "use_multiprocessing": True}
both_kinds = pytest.mark.parametrize("kind", [THREADS, PROCESSES], ids=["threads", "processes"])
ROWS = 22


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Rows large enough for shared memory, each full of its own number."""
    path = tmp_path_factory.mktemp("workers") / "x.npy"
    np.save(path, np.arange(ROWS, dtype="float32").repeat(2**14).reshape(ROWS, -1))
    return path


def loader_of(path, **options):
    return kbd.Loader(path, np.arange(ROWS), **{"batch_size": 4, **options})


def test_batches_are_byte_identical_for_any_number_and_kind_of_workers(path):
    def augment(x, y, *, rng):
        x += rng.random(x.shape, "float32")
        return x[:, ::-1], y

    def two_epochs(**workers):
        with loader_of(path, augment=augment, transform=lambda x, y: ((x, x * 2), y), **workers) as loader:
            kept = [(*x, y) for _ in range(2) for x, y in loader]
        assert all(part.flags.c_contiguous and part.flags.writeable for batch in kept for part in batch)
        assert all((np.floor(x.min(axis=1)) == y).all() for x, _, y in kept)
        return [(part.dtype, part.shape, part.tobytes()) for batch in kept for part in batch]

    expected = two_epochs()
    for count in (1, 3):
        assert two_epochs(workers=count) == expected
        assert two_epochs(workers=count, use_multiprocessing=True) == expected


def test_processes_start_once_and_draw_apart_from_the_global_generators(path):
    def draw(x, y):
        return x, np.array([os.getpid(), np.random.rand(), random.random()])

    np.random.seed(0)
    random.seed(0)
    with loader_of(path, transform=draw) as loader:
        loader.workers, loader.use_multiprocessing = 2, True
        draws = np.array([y for _ in range(3) for _, y in loader])
    assert len(set(draws[:, 0]) - {os.getpid()}) == 2
    assert len(set(draws[:, 1])) == len(set(draws[:, 2])) == 18


@both_kinds
def test_an_exception_comes_in_its_turn_with_its_traceback_and_rows(path, kind):
    def refuse_row_13(x, y):
        return x, y + 1 // (13 not in y)

    seen = []
    with loader_of(path, transform=refuse_row_13, shuffle=False, **kind) as loader:
        with pytest.raises(ZeroDivisionError) as caught:
            seen.extend(y[0] - 1 for _, y in loader)
        assert loader[0][1].tolist() == [1, 2, 3, 4]
    text = "".join(traceback.format_exception(caught.value))
    assert seen == [0, 4, 8]
    assert "in refuse_row_13" in text
    assert "1 // (13 not in y)" in text
    assert "12" in " ".join(caught.value.__notes__)


def test_a_killed_workers_batch_is_made_again_from_fresh_rows(path, tmp_path):
    def die_once(x, y):
        x += 1
        if 9 in y and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x, y

    with loader_of(path, transform=die_once, **PROCESSES) as loader:
        batches = list(loader)
    assert (tmp_path / "died").exists()
    assert sorted(np.concatenate([y for _, y in batches])) == list(range(ROWS))
    assert all((x == y[:, None] + 1).all() for x, y in batches)


def test_a_worker_that_is_killed_again_and_again_is_a_clear_error(path):
    def die(x, y):
        return os.kill(os.getpid(), signal.SIGKILL) if 0 in y else (x, y)

    with loader_of(path, transform=die, **PROCESSES) as loader, pytest.raises(RuntimeError, match="SIGKILL"):
        list(loader)


@both_kinds
@pytest.mark.parametrize("ending", ["close", "collect", "collect with its iterator"])
def test_an_early_stop_leaves_nothing_behind(path, kind, ending):
    gc.collect()
    before = leaks.holdings()
    loader = loader_of(path, transform=lambda x, y: (x * 2, y), **kind)
    batches = iter(loader)
    next(batches)
    assert ("segments" in leaks.gained(before)) == (kind is PROCESSES)
    if ending == "close":
        loader.close()
    elif ending == "collect":
        del batches, loader
    else:
        loader.cycle = batches
        del batches, loader
        gc.collect()
    assert leaks.eventually(lambda: not leaks.gained(before), 10), leaks.gained(before)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_goes_on_after_an_interrupt_in_its_function(path, tmp_path, workers):
    main = os.getpid()

    def interrupt_once(x, y):
        if not (tmp_path / "sent").exists():
            (tmp_path / "sent").touch()
            os.kill(main, signal.SIGUSR1)
            time.sleep(600)
        return x, y

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with loader_of(path, transform=interrupt_once, workers=workers, use_multiprocessing=True) as loader:
            with pytest.raises(KeyboardInterrupt):
                loader[0]
            assert sorted(np.concatenate([y for _, y in loader])) == list(range(ROWS))
    finally:
        signal.signal(signal.SIGUSR1, before)


SCRIPT = """
import os, sys, time
import keras_bigdata as kbd

print("started", flush=True)
stuck = lambda x: (x,) if x[0, 0] == 0 else (os.write(1, b"stuck\\n"), time.sleep(600))
for batch in kbd.Loader(sys.argv[1], batch_size=4, shuffle=False, transform=stuck, workers=2,
                        use_multiprocessing=True):
    pass
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_busy_workers_of_a_script_with_no_main_guard_end_with_it(path, tmp_path, number):
    script = tmp_path / "script.py"
    # A test runner that was started in the background hands down a SIGINT that is ignored.
    script.write_text("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(kbd.__file__).parents[1])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, script, path], env=environment, process_group=0, **pipes
    ) as parent:
        try:
            assert [parent.stdout.readline() for _ in range(3)] == ["started\n", "stuck\n", "stuck\n"]
            workers = psutil.Process(parent.pid).children(recursive=True)
            mapped = {each.path for worker in workers for each in worker.memory_maps()}
            os.killpg(parent.pid, number)
            output, errors = parent.communicate(timeout=30)
        finally:
            parent.kill()
    assert len(workers) == 2
    assert leaks.eventually(lambda: all(leaks.ended(worker.pid) for worker in workers))
    # Memory with no name cannot outlive the processes that map it.
    assert any("memfd:keras_bigdata" in name for name in mapped)
    assert not any(name.startswith("/dev/shm") for name in mapped)
    assert "started" not in output
    assert errors.count("Traceback") == (number == signal.SIGINT)


@pytest.mark.keras
def test_fit_with_processes_set_as_attributes_trains_as_without(path):
    import keras

    def weights(**attributes):
        model = keras.Sequential([keras.Input((2**14,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(1e-5), "mae")
        labels = np.arange(ROWS, dtype="int32")
        with kbd.ArraySequence(path, labels, batch_size=11, augment=jitter) as sequence:
            for name, value in attributes.items():
                setattr(sequence, name, value)
            before = leaks.children()
            model.fit(sequence, epochs=2, verbose=0)
            assert len(leaks.children() - before) == attributes.get("workers", 0)
        return model.get_weights()[0]

    def jitter(x, y, *, rng):
        return x + rng.random(x.shape, "float32"), y

    np.testing.assert_array_equal(weights(**PROCESSES), weights())


@pytest.mark.parametrize("form", ["method", "lambda"])
def test_processes_run_a_function_that_refers_to_its_own_loader(form):
    class Shifted(kbd.Loader):
        def __init__(self, shift):
            transform = self.move if form == "method" else lambda x: self.move(x)
            super().__init__(
                np.arange(4), shuffle=False, transform=transform, workers=1, use_multiprocessing=True
            )
            self.shift = shift

        def move(self, x):
            return x + self.shift

    with Shifted(10) as loader:
        assert [x.tolist() for (x,) in loader] == [[10, 11, 12, 13]]
