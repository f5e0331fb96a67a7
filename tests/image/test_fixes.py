"""Where the flows do better than the original."""

import copy
import functools
import gc
import os
import pickle
import signal
import threading
import time
import tracemalloc

import h5py
import keras
import numpy as np
import psutil
import pytest

import keras_bigdata as kbd
from keras_bigdata.image import ImageDataGenerator, Iterator, NumpyArrayIterator
from tests.image.helpers import BUSY, TOLERANCE, assert_same, noise, original, quietly, take

X, Y = noise(22, 8, 8, 3), np.arange(22)
POOLS = [{"workers": 3}, {"workers": 2, "use_multiprocessing": True}]


def jitter():
    """Made here so that it travels to a worker by value, and the worker need not import this module."""
    return lambda x: np.roll(x, np.random.randint(8), axis=0)


def test_a_seed_leaves_np_random_as_it_was():
    np.random.seed(3)
    np.random.normal()
    before = np.random.get_state()
    generator = ImageDataGenerator(**BUSY, featurewise_center=True, preprocessing_function=jitter())
    generator.fit(X, augment=True, seed=1)
    generator.random_transform(X[0], seed=1)
    for flow in (generator.flow(X, seed=1), generator.flow(X, seed=1, workers=2)):
        take(flow, 2), flow[0], flow.on_epoch_end()
    np.testing.assert_equal(np.random.get_state(), before)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("function", [None, jitter()])
def test_workers_change_no_byte_and_keep_an_image_with_its_mask(pool, function):
    generator = ImageDataGenerator(**BUSY, preprocessing_function=function)

    def story(flow):
        batches = [*take(flow, 8), flow[0], flow[1], flow[4]]
        flow.on_epoch_end()
        return [*batches, flow[0], flow[1]]

    with generator.flow(X, batch_size=4, seed=5, **pool) as images:
        pairs = list(zip(story(images), story(generator.flow(X[..., :1], batch_size=4, seed=5)), strict=True))
    for pictures, masks in pairs:
        assert_same(pictures[..., :1], masks, 1e-3)
    assert_same([pictures for pictures, _ in pairs], story(generator.flow(X, batch_size=4, seed=5)))


@pytest.mark.parametrize("pool", [{}, *POOLS])
def test_without_a_seed_set_random_seed_decides_and_nothing_repeats(pool):
    generator = ImageDataGenerator(preprocessing_function=lambda x: x + np.random.random())

    def draws(seed):
        keras.utils.set_random_seed(seed)
        with generator.flow(np.zeros((4, 1, 1, 1)), batch_size=2, **pool) as flow:
            return np.ravel(take(flow, 6)).tolist()

    first = draws(1)
    assert first == draws(1)
    assert len({*first, *draws(2)}) == 24


def test_threads_run_a_function_in_parallel_once_it_is_seen_not_to_draw():
    meeting, calls = threading.Barrier(2, timeout=20), []

    def function(x):
        calls.append(threading.current_thread())
        if len(calls) in (2, 3):
            meeting.wait()
        return x

    with ImageDataGenerator(preprocessing_function=function).flow(X, batch_size=1, workers=2) as flow:
        take(flow, 3)
    assert calls[0] is threading.current_thread() and calls[1] is not calls[2]


def test_a_killed_worker_is_replaced_and_a_dropped_flow_leaves_no_process(tmp_path):
    flag, before = str(tmp_path / "died"), set(psutil.Process().children())

    def die_once(x):
        if not os.path.exists(flag):
            open(flag, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    generator = ImageDataGenerator(preprocessing_function=die_once)
    flow = generator.flow(X, Y, 4, shuffle=False, workers=1, use_multiprocessing=True)
    gc.disable()
    try:
        assert_same(next(flow), (X[:4].astype("float32"), Y[:4]))
        del flow
        deadline = time.monotonic() + 10
        while set(psutil.Process().children()) - before and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        gc.enable()
    assert not set(psutil.Process().children()) - before


def test_a_changed_setting_reaches_the_batches_already_made_ahead():
    generator = ImageDataGenerator()
    flow = generator.flow(X, batch_size=2, shuffle=False, workers=2)
    next(flow)
    generator.rescale = 2.0
    assert_same(next(flow), X[2:4] * np.float32(2))


@pytest.mark.parametrize("clone", [lambda flow: pickle.loads(pickle.dumps(flow)), copy.deepcopy])
def test_a_copy_goes_on_where_the_flow_stood(photos, clone):
    generator = ImageDataGenerator(**BUSY)
    for flow in (
        generator.flow(X, Y, 4, seed=1, workers=2),
        generator.flow_from_directory(photos, (8, 8), batch_size=4, seed=1),
    ):
        take(flow, 2)
        twin = clone(flow)
        twin.on_epoch_end(), flow.on_epoch_end()
        assert_same(take(twin, 7), take(flow, 7))


def test_sample_weights_follow_their_subset():
    generator = ImageDataGenerator(validation_split=0.25)
    _, y, weights = next(
        generator.flow(X, Y, sample_weight=Y / 2, subset="training", ignore_class_split=True)
    )
    assert sorted(y) == list(range(5, 22))
    assert_same(weights, y / 2)


@pytest.mark.parametrize("method", ["get_random_transform", "apply_transform", "standardize"])
@pytest.mark.parametrize("pool", [{}, {"workers": 2}])
def test_an_overridden_generator_method_is_called_with_the_originals_draws(method, pool):
    def batches(base, **pool):
        def override(self, *arguments):
            result = getattr(base, method)(self, *arguments)
            amount = np.random.uniform(1, 9)
            return result | {"tx": amount} if isinstance(result, dict) else result + amount

        return take(type("Mine", (base,), {method: override})(**BUSY).flow(X, Y, 8, seed=1, **pool), 5)

    with quietly():
        for pair in zip(
            batches(ImageDataGenerator, **pool), batches(original().ImageDataGenerator), strict=True
        ):
            assert_same(*pair, TOLERANCE)


def test_a_method_that_is_wrapped_or_borrowed_is_called_too():
    generator, other = ImageDataGenerator(), ImageDataGenerator(rescale=2.0)
    generator.standardize = other.standardize
    generator.apply_transform = functools.wraps(other.apply_transform)(lambda x, parameters: x + 1)
    assert_same(next(generator.flow(X, shuffle=False)), (X + np.float32(1)) * 2)


def _own_batches(base):
    class Mine(base):
        def _get_batches_of_transformed_samples(self, index_array):
            x, y = super()._get_batches_of_transformed_samples(index_array)
            return x, y + np.random.random()

    return Mine


def _own_order(base):
    class Mine(base):
        def _set_index_array(self):
            self.index_array = np.random.choice(self.n, self.n)

    return Mine


def _own_next(base):
    class Mine(base):
        def next(self):
            with self.lock:
                rows = next(self.index_generator)
            return self._get_batches_of_transformed_samples(rows)[0], np.random.random(len(rows))

    return Mine


@pytest.mark.parametrize("derive", [_own_batches, _own_order, _own_next])
@pytest.mark.parametrize("pool", [{}, {"workers": 2}])
def test_an_overridden_flow_method_is_called_with_the_originals_draws(derive, pool):
    ours = derive(NumpyArrayIterator)(X, Y, ImageDataGenerator(**BUSY), 8, True, seed=1, **pool)
    with quietly():
        theirs = derive(original().NumpyArrayIterator)(
            X, Y, original().ImageDataGenerator(**BUSY), 8, True, seed=1
        )
        for pair in zip([*take(ours, 5), ours[1]], [*take(theirs, 5), theirs[1]], strict=True):
            assert_same(*pair, TOLERANCE)


def test_the_base_iterator_can_be_subclassed_alone():
    def rows(base):
        kind = type("Rows", (base,), {"_get_batches_of_transformed_samples": lambda self, rows: rows})
        return take(kind(10, 4, True, 3), 7)

    assert_same(rows(Iterator), rows(original().Iterator))


def spot(shape, **options):
    """Where a dot at the centre of an image lands, over some draws, as offsets down and across."""
    x = np.zeros((12, *shape, 1), "float32")
    x[:, shape[0] // 2, shape[1] // 2] = 1
    moved = next(ImageDataGenerator(**options).flow(x, seed=0)).reshape(12, -1)
    return np.abs(np.array(np.unravel_index(moved.argmax(axis=1), shape)).T - np.array(shape) // 2).max(
        axis=0
    )


def test_the_geometry_is_the_originals_with_one_warning_unless_corrected():
    with pytest.warns(UserWarning, match="sideways.*correct_geometry") as caught:
        assert spot((21, 21), height_shift_range=[4]).tolist() == [0, 4]
    with pytest.warns(UserWarning, match="not their centre.*correct_geometry") as caught_too:
        assert spot((15, 31), rotation_range=60).max() > 2
    assert len(caught) == len(caught_too) == 1
    assert spot((21, 21), height_shift_range=[4], correct_geometry=True).tolist() == [4, 0]
    assert spot((11, 41), width_shift_range=[10 / 41], correct_geometry=True).tolist() == [0, 10]
    assert spot((15, 31), rotation_range=60, correct_geometry=True).tolist() == [0, 0]


def test_there_is_no_warning_where_the_correction_changes_nothing():
    for x, options in [(X, BUSY), (X[:, :5], {"width_shift_range": 2, "height_shift_range": 2})]:
        generators = ImageDataGenerator(**options), ImageDataGenerator(**options, correct_geometry=True)
        assert_same(*(next(generator.flow(x, seed=1)) for generator in generators), 1e-3)


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}])
def test_brightness_on_0_to_1_images_warns_once(options):
    generator = ImageDataGenerator(brightness_range=(0.9, 1.1), **options)
    take(generator.flow(np.concatenate([X, 0 * X]).astype(float), batch_size=2), 22)
    with pytest.warns(UserWarning, match="black") as caught:
        assert np.max(take(generator.flow(X / 256), 2)) == 0
    assert len(caught) == 1


@pytest.mark.parametrize("kind", ["memmap", "h5py", "DiskArray"])
def test_data_on_disk_gives_the_same_batches_and_is_never_read_whole(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("keras_bigdata.image.fitting._SLAB_VALUES", 1 << 15)
    x, y = noise(3000, 32, 32, 3), np.arange(3000) % 2
    np.save(tmp_path / "x.npy", x)

    def results(x):
        generator = ImageDataGenerator(**BUSY, featurewise_center=True, validation_split=0.5)
        generator.fit(x)
        flow = generator.flow(x, y, 8, seed=1, subset="training", memory="200kB")
        return *take(flow, 2), generator.mean, flow.x[3], next(generator.flow(x, x, 2, seed=1))

    expected = results(x)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = {
            "memmap": lambda: np.load(tmp_path / "x.npy", mmap_mode="r"),
            "h5py": lambda: file.create_dataset("x", data=x, chunks=(4, 32, 32, 3), compression="lzf"),
            "DiskArray": lambda: kbd.open_array(tmp_path / "x.npy"),
        }[kind]()
        kbd.open_array(tmp_path / "x.npy")
        tracemalloc.start()
        try:
            found = results(stored)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert_same(found[:3] + found[4:], expected[:3] + expected[4:])
    assert_same(found[3], x[1503])
    assert peak < x.nbytes / 2
