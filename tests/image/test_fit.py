"""The flows in real calls of fit, evaluate and predict."""

import time

import keras
import numpy as np
import pandas as pd
import pytest

import keras_bigdata as kbd
from keras_bigdata.image import ImageDataGenerator, Iterator, NumpyArrayIterator, list_pictures
from tests.image.helpers import BUSY, assert_same, noise, take
from tests.training.recording import Recording, Steps

pytestmark = [pytest.mark.keras, pytest.mark.fit]

ROWS = np.arange(20)
X = np.broadcast_to(ROWS[:, None, None, None], (20, 2, 2, 1)).astype("uint8")
Y = (ROWS % 3).astype("float32")[:, None]


@pytest.fixture(scope="module")
def recording():
    return Recording(shape=(2, 2, 1))


def numbered(kind=NumpyArrayIterator, **options):
    return kind(X, Y, ImageDataGenerator(horizontal_flip=True), 8, True, **{"seed": 3} | options)


def rows_of(batches):
    return [int(row) for x, _ in batches for row in x[:, 0, 0, 0]]


@pytest.mark.parametrize("workers", [None, 0, 3])
def test_fit_trains_on_what_next_would_give(recording, workers):
    flow, twin = numbered(workers=workers), numbered()
    assert recording.fit(flow, epochs=2, validation_data=flow) == rows_of(take(twin, 6))
    assert recording.measured == 2 * ROWS.tolist()
    assert (flow.total_batches_seen, flow.batch_index) == (6, 0)
    assert rows_of(take(flow, 3)) == rows_of(take(twin, 3))


def test_an_old_scripts_steps_per_epoch_gives_full_epochs(recording):
    flow, steps = numbered(), Steps()
    trained = recording.fit(flow, steps_per_epoch=flow.n // flow.batch_size, epochs=4, callbacks=[steps])
    assert steps.counts == [2, 2, 2, 2]
    assert trained == rows_of(take(numbered(), 8))
    assert sorted(recording.fit(flow)) == ROWS.tolist()


def test_an_old_scripts_fractional_steps_are_rounded_up(recording):
    flow, steps = numbered(), Steps()
    old = {"steps_per_epoch": flow.n / flow.batch_size, "validation_steps": np.ceil(flow.n / flow.batch_size)}
    recording.fit(flow, validation_data=numbered(), callbacks=[steps], **old)
    assert steps.counts == [3] and sorted(recording.measured) == ROWS.tolist()


def test_a_few_validation_steps_take_a_fair_sample_of_a_shuffled_flow(recording):
    recording.fit(numbered(), epochs=2, validation_data=numbered(), validation_steps=1)
    assert recording.measured == 2 * rows_of(take(numbered(), 1))


def test_a_peek_costs_fit_nothing_and_no_seed_means_set_random_seed(recording):
    def trained(seed):
        keras.utils.set_random_seed(seed)
        flow = numbered(seed=None)
        next(flow)
        return recording.fit(flow)

    assert sorted(trained(1)) == ROWS.tolist()
    assert trained(1) == trained(1) != trained(2)


def test_a_subclass_has_its_say_in_fit(recording):
    class Backwards(NumpyArrayIterator):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            assert self.index_array[8 * index :][:8].tolist() == rows_of([(x, y)])
            return x, y

        def on_epoch_end(self):
            self.index_array = ROWS[::-1]

    class Own(Iterator):
        def _get_batches_of_transformed_samples(self, rows):
            return X[rows].astype("float32"), Y[rows]

    flow = numbered(Backwards)
    assert (
        recording.fit(flow, epochs=2, validation_data=flow)
        == rows_of(take(numbered(), 3)) + ROWS[::-1].tolist()
    )
    assert recording.fit(Own(20, 8, True, 3), epochs=2) == rows_of(take(numbered(), 6))


def test_predict_on_a_shuffled_flow_lines_up_with_classes_and_draws_anew(photos):
    model = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Identity()])
    flow = ImageDataGenerator().flow_from_directory(photos, (4, 4), batch_size=6, seed=1)
    in_order = next(ImageDataGenerator().flow_from_directory(photos, (4, 4), shuffle=False))
    next(flow)
    assert_same((model.predict(flow, verbose=0), np.eye(3, dtype="float32")[flow.classes]), in_order)
    assert (flow.batch_index, flow.total_batches_seen) == (1, 1)

    augmented = ImageDataGenerator(**BUSY).flow(noise(6, 4, 4, 3), shuffle=False, seed=1)
    first, second = (model.predict(augmented, verbose=0) for _ in range(2))
    assert augmented.index_array.tolist() == list(range(6))
    assert_same(first, next(augmented))
    assert not np.allclose(first, second)


def test_several_inputs_and_outputs(photos):
    pictures, numbers = keras.Input((2, 2, 1)), keras.Input((1,))
    model = keras.Model(
        [pictures, numbers], keras.layers.Dense(1)(keras.layers.Flatten()(pictures)) * 0 + numbers
    )
    model.compile("sgd", "mae")
    assert model.fit(ImageDataGenerator().flow((X, [Y]), Y, 10), verbose=0).history["loss"] == [0]
    assert_same(model.predict(ImageDataGenerator().flow((X, Y), batch_size=10), verbose=0), Y)

    flat = keras.layers.Flatten()(pictures)
    model = keras.Model(pictures, [keras.layers.Dense(1, kernel_initializer="zeros")(flat) for _ in "ab"])
    model.compile(keras.optimizers.SGD(0.0), ["mae", "mae"])
    table = pd.DataFrame({"filename": list_pictures(photos)[:4], "a": 1.0, "b": 2.0})
    options = {"target_size": (2, 2), "color_mode": "grayscale", "class_mode": "multi_output"}
    flow = ImageDataGenerator().flow_from_dataframe(table, y_col=["a", "b"], **options)
    assert model.fit(flow, verbose=0).history["loss"] == [3]


class Crash(keras.callbacks.Callback):
    def __init__(self, at):
        super().__init__()
        self.left = at

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt


def test_checkpoint_resumes_an_unseeded_augmented_flow_to_the_same_weights(photos, tmp_path):
    def run(folder, *callbacks):
        keras.utils.set_random_seed(0)
        generator = ImageDataGenerator(**BUSY, rescale=1 / 255, validation_split=0.25)
        options = {"target_size": (4, 4), "batch_size": 5, "color_mode": "grayscale", "workers": 2}
        train, val = (
            generator.flow_from_directory(photos, subset=s, **options) for s in ("training", "validation")
        )
        model = keras.Sequential(
            [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
        )
        model.compile("sgd", "categorical_crossentropy", jit_compile=False)
        callbacks = [*callbacks, kbd.callbacks.Checkpoint(tmp_path / folder, train, every=1)]
        history = model.fit(
            train, validation_data=val, steps_per_epoch=2, epochs=4, callbacks=callbacks, verbose=0
        )
        return model.get_weights(), history.history, train.total_batches_seen

    with pytest.raises(KeyboardInterrupt):
        run("cut", Crash(at=5))
    np.testing.assert_equal(run("cut", Crash(at=3)), run("whole"))


def test_input_monitor_blames_a_slow_function(recording, capsys):
    def slow(x):
        time.sleep(0.01)
        return x

    flow = ImageDataGenerator(preprocessing_function=slow).flow(X, Y, 8)
    recording.fit(numbered())
    logs = recording.model.fit(flow, verbose=0, callbacks=[kbd.callbacks.InputMonitor(flow)]).history
    assert logs["samples_per_s"][0] > 0 and logs["input_wait"][0] > 0.2
    assert "because of the transform" in capsys.readouterr().out
