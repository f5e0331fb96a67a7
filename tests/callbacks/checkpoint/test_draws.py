"""Random draws outside the model, against a run with no Checkpoint."""

import random
from contextlib import suppress
from itertools import chain, pairwise
from unittest import mock

import keras
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.callbacks.checkpoint.helpers import Crash, Watch, X, Y, assert_same, crash, new_model, run

IMAGES = np.tile(X[:, None, None], (1, 2, 2, 1))


class Noisy(kbd.ArraySequence):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.float32(np.random.rand() + random.random()), y

    def on_epoch_begin(self):
        np.random.rand()


def flow(seed):
    return kbd.image.ImageDataGenerator(channel_shift_range=0.5).flow(IMAGES, Y, batch_size=12, seed=seed)


def image_model():
    return new_model(shape=(2, 2, 3), loss=lambda y, guess: keras.ops.mean(guess**2))


@pytest.mark.keras
@pytest.mark.parametrize("at", [(0, 2), (1, 0)])
def test_a_subclass_and_a_callback_share_the_global_generators(tmp_path, at):
    def script():
        drawing = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: np.random.rand())
        return {"data": Noisy(X, Y, batch_size=6), "callbacks": [drawing], "every": 1, "epochs": 2}

    crash(tmp_path, at, **script())
    assert_same(run(tmp_path, **script()), run(None, **script()))


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="only there does Keras fetch ahead")
def test_a_batch_that_keras_had_fetched_ahead_is_made_with_the_same_draws(tmp_path, monkeypatch):
    from keras.src.backend.jax.trainer import JAXEpochIterator

    # As Keras does on an accelerator.
    def one_ahead(self, plain=JAXEpochIterator._get_iterator):
        return (batch for batch, _ in pairwise(chain(plain(self), [None])))

    monkeypatch.setattr(JAXEpochIterator, "_get_iterator", one_ahead)
    for at in [(0, 1), (0, 2)]:
        crash(tmp_path, at, None, Noisy(X, Y, batch_size=6), every=1)
    resumed, whole = (run(folder, None, Noisy(X, Y, batch_size=6), epochs=1) for folder in (tmp_path, None))
    assert_same(resumed, whole)


@pytest.mark.parametrize("seed", [3, None])
def test_a_random_validation_flow_is_the_same_after_a_finished_fit_and_inside_one(tmp_path, seed):
    def script(directory, *ending):
        model, data, validation = image_model(), Noisy(IMAGES, Y, batch_size=12), flow(seed)

        def score(epoch, logs):
            logs["again"] = float(model.predict(validation, verbose=0).sum())

        for phase, more in enumerate([(), ending]):
            callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=score), *more]
            folder = directory and directory / str(phase)
            run(folder, model, data, callbacks=callbacks, epochs=1 + phase, validation_data=validation)
        return model

    for at in [(0, 0), (1, 0)]:
        with pytest.raises(Crash):
            script(tmp_path, Watch(at))
    assert_same(script(tmp_path), script(None))


@pytest.mark.keras
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="the others keep their seeds in variables")
@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_the_generator_of_a_device_goes_on(tmp_path, kind):
    """A CPU generator stands in for the device's."""
    import torch

    def script(directory, *callbacks):
        model, generator, draws = new_model(), torch.Generator().manual_seed(7), []
        functions = {"set_rng_state": lambda state, device=0: generator.set_state(state)}
        if kind == "mps":
            functions["get_rng_state"] = generator.get_state
            present = mock.patch.object(torch.backends.mps, "is_available", lambda: True)
        else:
            functions |= {"get_rng_state_all": lambda: [generator.get_state()], "device_count": lambda: 1}
            functions |= {"current_device": lambda: 0, "set_device": lambda device: None}
            present = mock.patch.object(getattr(torch, kind), "is_initialized", lambda: True)
        drawing = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: draws.append(float(torch.rand((), generator=generator)))
        )
        with present, mock.patch.multiple(getattr(torch, kind), **functions), suppress(Crash):
            run(directory, model, callbacks=[drawing, *callbacks], every=1, epochs=1)
        return draws

    script(tmp_path, Watch((0, 2)))
    assert script(tmp_path) == script(None)[2:]
