import keras
import numpy as np
import pytest

import keras_bigdata as kbd

X = np.random.RandomState(0).normal(size=(24, 3)).astype("float32")
Y = X[:, :1] * 2


class Crash(Exception):
    pass


class Watch(keras.callbacks.Callback):
    """Lists the (epoch, batch) trained, and acts after a chosen one: by default it raises Crash."""

    def __init__(self, at=None, action=None):
        super().__init__()
        self.at, self.action, self.steps = at, action, []

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append((self.epoch, batch))
        if self.steps[-1] == self.at:
            if self.action is None:
                raise Crash
            self.action(self.model)


def stop(model):
    model.stop_training = True


def new_data(x=X, y=Y, **options):
    return kbd.ArraySequence(x, y, **{"batch_size": 6, **options})


def new_model(optimizer=None, loss="mse", units=4, rate=0.25, seed=1, shape=(3,), **options):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(units, name="hidden"), keras.layers.Dropout(rate), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(shape), *layers] if shape else layers)
    # These few steps take less time than compiling them would.
    options.setdefault("run_eagerly", True)
    model.compile(optimizer or keras.optimizers.SGD(0.0625, momentum=0.5), loss, **options)
    return model


def run(directory, model=None, data=None, *, callbacks=(), every="epoch", keep=2, epochs=3, **options):
    """One start of a script; with directory=None it has no Checkpoint. Gives the model."""
    model, data = model or new_model(), new_data() if data is None else data
    first = [kbd.callbacks.Checkpoint(directory, data, every=every, keep=keep)] if directory else []
    model.fit(data, epochs=epochs, callbacks=[*first, *callbacks], verbose=0, **options)
    return model


def crash(directory, at, *arguments, callbacks=(), **options):
    with pytest.raises(Crash):
        run(directory, *arguments, callbacks=[*callbacks, Watch(at)], **options)


def assert_same(model, other):
    assert model.history.history == other.history.history
    assert model.history.epoch == other.history.epoch
    np.testing.assert_equal(model.get_weights(), other.get_weights())


def names(directory):
    return sorted(path.name for path in directory.iterdir() if path.name != ".lock")
