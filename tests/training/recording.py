"""A model that notes which rows it was given, from inside the compiled step."""

import keras
import numpy as np
from keras import ops

ROWS = 44
BATCH = 8
STEPS = 6


class Recorder(keras.layers.Layer):
    """Logs the id in column 0: as it is in training, and as -1 - id otherwise. Gives the id modulo 3."""

    def build(self, shape):
        self.log = self.add_weight((4096,), "zeros", trainable=False)
        self.count = self.add_weight((), "zeros", dtype="int32", trainable=False)
        self.idle = self.add_weight((), "zeros")

    def compute_output_shape(self, shape):
        return (shape[0], 1)

    def call(self, x, training=False):
        ids = ops.reshape(x, (ops.shape(x)[0], -1))[:, 0]
        places = self.count + ops.cast(ops.cumsum(ops.ones_like(ids)), "int32") - 1
        self.log.assign(ops.scatter_update(self.log * 1, places[:, None], ids if training else -1 - ids))
        self.count.assign(places[-1] + 1)
        return ops.mod(ids, 3)[:, None] + 0 * self.idle


class Recording:
    """The loss is 0 only if each row comes beside its own label."""

    def __init__(self, shape=(2,), **compile_options):
        self._recorder = Recorder()
        self.model = keras.Sequential([keras.Input(shape), self._recorder])
        self.model.compile("sgd", "mae", **compile_options)

    def take(self):
        """The rows trained on, and the rows measured, since the last call."""
        log = self._recorder.log.numpy()[: int(self._recorder.count.numpy())].astype(int)
        self._recorder.count.assign(0)
        return log[log >= 0].tolist(), (-1 - log[log < 0]).tolist()

    def fit(self, sequence, **options):
        """The rows trained on."""
        self.take()
        history = self.model.fit(sequence, verbose=0, **options)
        assert not any(history.history.get("loss", []))
        trained, self.measured = self.take()
        return trained


def numbered(rows=ROWS):
    """x holds its row number, and y that number modulo 3."""
    ids = np.arange(rows, dtype="float32")
    return np.stack([ids, -ids], axis=1), (ids % 3)[:, None]


def looped(loader, epochs):
    """The rows that plain `for` loops give."""
    return [int(row) for _ in range(epochs) for batch in loader for row in batch[0][:, 0]]


class Steps(keras.callbacks.Callback):
    """Notes the number of steps in each epoch, and can stop at an (epoch, step)."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.counts = []
        self.stop_at = stop_at

    def on_epoch_begin(self, epoch, logs=None):
        self.counts.append(0)

    def on_train_batch_end(self, batch, logs=None):
        self.counts[-1] = batch + 1
        if (len(self.counts) - 1, batch) == self.stop_at:
            self.model.stop_training = True
