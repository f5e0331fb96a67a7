"""What the backend is given, against what Keras makes of the same numpy batches by itself."""

import threading

import keras
import ml_dtypes
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.bridges import handover
from keras_bigdata.image import ImageDataGenerator
from tests.training.recording import Recording, looped

pytestmark = [pytest.mark.keras, pytest.mark.fit]

BACKEND = keras.backend.backend()
ROWS, BATCH, WIDTH = 24, 4, 1 << 14
only_torch = pytest.mark.skipif(BACKEND != "torch", reason="torch's in-place operations")
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="TensorFlow's own paths")


def wide(dtype="float32"):
    """Every value of x is its row's number, and y is that number modulo 3."""
    ids = np.arange(ROWS, dtype="float32")[:, None]
    return ids.repeat(WIDTH, axis=1).astype(dtype), ids % 3


def address(tensor):
    if isinstance(tensor, np.ndarray):
        # In Keras 3.12, an eager predict_on_batch on JAX.
        return tensor.ctypes.data
    if BACKEND == "torch":
        return tensor.data_ptr()
    return tensor.unsafe_buffer_pointer() if BACKEND == "jax" else np.from_dlpack(tensor).ctypes.data


def watching(note, shape=(WIDTH,), dtype="float32", **options):
    """An eager model that calls `note` with each batch of x, exactly as the trainer has it."""

    class Watching(keras.Sequential):
        def train_step(self, *given):
            note(given[-1][0])
            return super().train_step(*given)

        def test_step(self, *given):
            note(given[-1][0])
            return super().test_step(*given)

        def predict_step(self, *given):
            note(keras.tree.flatten(given[-1])[0])
            return super().predict_step(*given)

    first = keras.layers.Lambda(lambda x: keras.ops.cast(x[:, :1], "float32"), output_shape=(1, *shape[1:]))
    model = Watching([keras.Input(shape, dtype=dtype), first, keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae", run_eagerly=True, **options)
    return model


@pytest.fixture
def copies(monkeypatch):
    """The threads on which a batch was copied."""
    threads, copy = [], handover.HandOver._copy
    monkeypatch.setattr(
        handover.HandOver, "_copy", lambda *given: threads.append(threading.current_thread()) or copy(*given)
    )
    return threads


class Noting(kbd.ArraySequence):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        assert type(x) is type(y) is np.ndarray
        self.addresses.append(x.ctypes.data)
        return x, y


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict", "predict_to"])
@pytest.mark.parametrize("transform", [None, lambda x, y: (x, y + 1)])
def test_the_model_gets_the_memory_that_getitem_saw(tmp_path, call, transform):
    sequence, seen = Noting(*wide(), batch_size=BATCH, transform=transform), []
    sequence.addresses = []
    model = watching(seen.append)
    if call == "predict_to":
        kbd.predict_to(model, sequence, tmp_path / "out.npy", verbose=False)
    else:
        getattr(model, call)(sequence, verbose=0)
    # The first batch is also used to build the model, or to lay out the file.
    assert [address(x) for x in seen[-5:]] == sequence.addresses[-5:]
    assert sorted(int(row) for x in seen[-6:] for row in np.asarray(x)[:, -1]) == list(range(ROWS))


@only_tensorflow
@pytest.mark.parametrize("way", ["steps_per_execution", "strategy"])
def test_tf_data_passes_the_memory_on(way):
    import tensorflow as tf

    made, seen = [], []
    sequence = kbd.ArraySequence(*wide(), batch_size=BATCH, transform=lambda x, y: made.append(x) or (x, y))
    if way == "strategy":
        with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
            model = watching(seen.append)
    else:
        model = watching(seen.append, steps_per_execution=2)
    model.evaluate(sequence, verbose=0)
    assert len(seen) == 6 and {address(x) for x in seen} <= {x.ctypes.data for x in made}


def test_an_image_flow_is_not_copied(copies):
    images = np.arange(ROWS, dtype="float32").repeat(64 * 64 * 3).reshape(ROWS, 64, 64, 3)
    seen = []
    with ImageDataGenerator(horizontal_flip=True).flow(images, np.zeros(ROWS), BATCH, seed=1) as flow:
        watching(seen.append, (64, 64, 3)).fit(flow, verbose=0)
    assert not copies and all(address(x) % 4096 == 0 for x in seen)
    assert sorted(int(row) for x in seen for row in np.asarray(x)[:, 0, 0, 0]) == list(range(ROWS))


def test_inputs_in_a_dict_and_a_tuple_are_not_copied(copies):
    x, _ = wide()

    class Adding(keras.Model):
        def call(self, inputs):
            return inputs["a"][:, :1] + 2 * inputs["b"][0][:, :1] + 4 * inputs["b"][1][:, :1]

    sequence = kbd.ArraySequence({"b": (x + 1, x + 2), "a": x}, batch_size=BATCH)
    np.testing.assert_array_equal(Adding().predict(sequence, verbose=0), 7 * x[:, :1] + 10)
    assert not copies


def misaligned(x, y):
    spare = np.empty(x.nbytes + 128, np.uint8)
    moved = spare[-spare.ctypes.data % 64 + 4 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved, y


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_copy_that_is_needed_is_made_off_the_training_thread(copies, steps_per_execution):
    if BACKEND == "torch" and steps_per_execution > 1 and keras.__version__.startswith("3.12"):
        pytest.skip("this Keras has no steps_per_execution on torch")
    sequence = kbd.ArraySequence(*wide(), batch_size=BATCH, transform=misaligned)
    trained = Recording((WIDTH,), steps_per_execution=steps_per_execution).fit(sequence, epochs=2)
    assert trained == looped(kbd.Loader(*wide(), batch_size=BATCH), 2)
    assert copies and threading.current_thread() not in copies


def test_an_error_comes_when_its_batch_is_due_though_it_was_fetched_early():
    def fail(x, y):
        if x[0, 0] == 3 * BATCH:
            raise KeyError("mine")
        return misaligned(x, y)

    recording = Recording((WIDTH,))
    sequence = kbd.ArraySequence(*wide(), batch_size=BATCH, shuffle=False, transform=fail)
    with pytest.raises(KeyError, match="mine"):
        recording.fit(sequence)
    assert recording.take()[0] == list(range(sequence.position.samples))
    # Keras 3.12 fetches ahead for JAX.
    assert sequence.position.batch == 3 or keras.__version__.startswith("3.12")


def test_a_subclass_is_not_asked_early_even_if_its_batches_need_a_copy():
    events = []

    class Mine(kbd.ArraySequence):
        def __getitem__(self, index):
            events.append(index)
            return misaligned(*super().__getitem__(index))

    if BACKEND == "jax" and keras.__version__.startswith("3.12"):
        pytest.skip("this Keras fetches ahead for JAX")
    watching(lambda _: events.append("step")).fit(Mine(*wide(), batch_size=BATCH), verbose=0)
    assert events[-12:] == [event for index in range(6) for event in (index, "step")]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "uint32", "int64", "float16", "float64", ml_dtypes.bfloat16]
)
@pytest.mark.parametrize("width", [6, 4 * WIDTH])
def test_dtypes_and_values_are_those_of_a_plain_sequence(dtype, width):
    values = np.random.default_rng(0).random((BATCH, width)) * 200 * (np.arange(width) % 2)
    x, y = values.astype(dtype), np.zeros(BATCH, "float32")

    class Plain(keras.utils.Sequence):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return x, y

    seen = []
    model = watching(seen.append, x.shape[1:])
    model.predict(Plain(), verbose=0)
    model.predict(kbd.ArraySequence(y, y, transform=lambda *_: (x.copy(), y)), verbose=0)
    theirs, ours = seen
    assert ours.dtype == theirs.dtype
    assert keras.ops.convert_to_numpy(ours).tobytes() == keras.ops.convert_to_numpy(theirs).tobytes()


@only_tensorflow
def test_text_beside_a_large_array_still_arrives():
    seen = []
    names = np.array([f"é{row}" for row in range(ROWS)], object)

    class Named(keras.Model):
        def call(self, inputs):
            seen.extend(name.decode() for name in inputs["name"].numpy())
            return inputs["x"][:, :1]

    model = Named()
    model.compile(run_eagerly=True)
    model.predict(kbd.ArraySequence({"x": wide()[0], "name": names}, batch_size=BATCH), verbose=0)
    assert seen[-ROWS:] == list(names)


class Overwriting(keras.layers.Layer):
    """In place on torch. TensorFlow writes these results over their input wherever it may."""

    def compute_output_shape(self, shape):
        return (shape[0], 1)

    def call(self, x):
        x = x.neg_() if BACKEND == "torch" else -x
        return keras.ops.mean(keras.ops.relu(x), axis=1, keepdims=True) + x[:, :1]


def overwriting(**options):
    model = keras.Sequential([keras.Input((WIDTH,)), Overwriting(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae", jit_compile=BACKEND == "jax", **options)
    return model


@pytest.mark.parametrize("keeper", ["transform", "subclass", "subclass, a view"])
def test_a_batch_that_the_user_keeps_never_changes(keeper):
    kept = []

    def keep(x, y):
        part = x[:, :2] if "view" in keeper else x
        kept.append((part, part.copy()))
        return x, y

    class Keeping(kbd.ArraySequence):
        def __getitem__(self, index):
            return keep(*super().__getitem__(index))

    kind, transform = (kbd.ArraySequence, keep) if keeper == "transform" else (Keeping, None)
    model = overwriting(steps_per_execution=2 if BACKEND == "tensorflow" and transform else 1)
    model.fit(kind(*wide(), batch_size=BATCH, transform=transform), epochs=3, verbose=0)
    assert len(kept) >= 18 and all(np.array_equal(*pair) for pair in kept)


@pytest.mark.skipif(BACKEND == "jax", reason="JAX has always shared what it is given")
def test_a_subclass_may_fill_one_array_again_and_again():
    array = handover.BufferPool(0).empty((BATCH, WIDTH), "float32")

    class Refilling(kbd.ArraySequence):
        def __getitem__(self, index):
            array[...], y = super().__getitem__(index)
            return array, y

    seen = []
    watching(seen.append).evaluate(Refilling(*wide(), batch_size=BATCH), verbose=0)
    np.testing.assert_array_equal(np.concatenate(seen), wide()[0])


@only_torch
def test_a_model_that_writes_to_x_leaves_the_same_array_as_y_alone():
    model = keras.Sequential([keras.Input((WIDTH,)), Overwriting()])
    model.compile(loss="mae")
    sequence = kbd.ArraySequence(wide()[0], batch_size=BATCH, transform=lambda x: (x, x))
    assert model.evaluate(sequence, verbose=0) == pytest.approx(2 * np.arange(ROWS).mean())


@only_torch
def test_predict_to_resumes_a_model_that_writes_to_its_input(tmp_path):
    model, seen, broken = overwriting(), [], [True]

    def flaky(x):
        seen.append(int(x[0, 0]) // BATCH)
        if seen[-1] == 4 and broken:
            raise OSError(broken.pop())
        return x

    loader = kbd.Loader(wide()[0], batch_size=BATCH, transform=flaky, workers=0)
    with pytest.raises(OSError):
        kbd.predict_to(model, loader, tmp_path / "out.npy", verbose=False)
    seen.clear()
    written = kbd.predict_to(model, loader, tmp_path / "out.npy", verbose=False)
    assert not {1, 2} & set(seen)
    np.testing.assert_allclose(written[:], model.predict(wide()[0], verbose=0), rtol=1e-5)


@only_tensorflow
def test_the_copy_to_a_tensorflow_gpu_is_made_ahead_on_another_thread(monkeypatch):
    import tensorflow as tf

    recording, places, device = Recording((WIDTH,)), [], tf.device

    def stand_in(name):
        if name == "/device:GPU:1":
            places.append(threading.current_thread())
            name = "/device:CPU:0"
        return device(name)

    monkeypatch.setattr(handover, "_keras_device", lambda: "/device:GPU:1")
    monkeypatch.setattr(tf, "device", stand_in)
    trained = recording.fit(kbd.ArraySequence(*wide(), batch_size=BATCH))
    assert trained == looped(kbd.Loader(*wide(), batch_size=BATCH), 1)
    assert len(places) >= 6 and threading.current_thread() not in places
