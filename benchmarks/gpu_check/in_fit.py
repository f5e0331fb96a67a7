"""The checks that one process can make inside `fit`. Each returns whether it passed, and what it saw.

python -m benchmarks.gpu_check.in_fit NAME   prints what that function returns, as JSON.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import keras_bigdata as kbd
from benchmarks.accumulation_check import gpu_peak, peak_resident

# A prime, so that the last batch is short. Every byte of a row holds the row's number.
ROWS, ROW = 251, (224, 224, 3)
# Less than the files hold, so that rows come from the disk and buffers are used again.
MEMORY = "8MB"
MOST_WAIT, LEAST_WAIT_STARVED = 0.2, 0.4
MOST_COPIES = 2


class Extremes(layers.Layer):
    """Each row's least and greatest value, as the device sees them."""

    def build(self, shape):
        self.zero = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        x = ops.cast(x, "float32")
        return ops.stack([ops.min(x, (1, 2, 3)), ops.max(x, (1, 2, 3))], axis=1) + self.zero


class RightRows(keras.metrics.Metric):
    """Counts, on the device, the rows that came exactly once, whole, and beside their own label."""

    def __init__(self):
        super().__init__(name="right_rows")
        self.seen = self.add_variable((ROWS,), "zeros")
        self.whole = self.add_variable((ROWS,), "zeros")

    def update_state(self, labels, extremes, sample_weight=None):
        labels = ops.reshape(ops.cast(labels, "float32"), (-1, 1))
        which = ops.cast(ops.equal(labels, ops.arange(ROWS, dtype="float32")), "float32")
        whole = ops.cast(ops.all(ops.equal(extremes, labels), axis=1, keepdims=True), "float32")
        self.seen.assign_add(ops.sum(which, axis=0))
        self.whole.assign_add(ops.sum(which * whole, axis=0))

    def result(self):
        return ops.sum(
            ops.cast(ops.logical_and(ops.equal(self.seen, 1), ops.equal(self.whole, 1)), "float32")
        )


def rows(folder):
    numbers = np.arange(ROWS, dtype="uint8")
    np.save(folder / "rows.npy", np.broadcast_to(numbers[:, None, None, None], (ROWS, *ROW)))
    model = keras.Sequential([keras.Input(ROW, dtype="uint8"), Extremes()])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[RightRows()])
    labels = numbers[:, None].astype("float32")
    with kbd.ArraySequence(folder / "rows.npy", labels, batch_size=8, memory=MEMORY) as data:
        fit = model.fit(data, epochs=3, verbose=0).history["right_rows"]
        evaluate = model.evaluate(data, verbose=0, return_dict=True)["right_rows"]
        predict = (model.predict(data, verbose=0) == labels).all(axis=1).sum()
    counts = [int(count) for count in (*fit, evaluate, predict)]
    seen = f"right of {ROWS}: {counts[:-2]} in the epochs of fit, {counts[-2]} in evaluate, {counts[-1]} in predict"
    return counts == [ROWS] * 5, seen


def peak():
    gpu = gpu_peak()
    return gpu[1] if gpu else peak_resident()


def later_epochs(folder):
    """A model that is nearly all weights, and epochs that end with an open group."""
    width, steps, peaks = 2048, 6, []
    model = keras.Sequential([keras.Input((width,)), *(layers.Dense(width) for _ in range(4))])
    model.compile(kbd.GradientAccumulation("adam", 4), "mse")
    x = np.zeros((2 * steps, width), "float32")
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: peaks.append(peak()))
    with kbd.ArraySequence(x, x, batch_size=2) as data:
        model.fit(data, epochs=3, callbacks=[kbd.callbacks.ExactAccumulation(), watch], verbose=0)
    copies = (peak() - peaks[steps - 1]) / (4 * model.count_params())
    seen = f"the peak grew by {copies:.1f} copies of the weights after epoch 1 (limit {MOST_COPIES})"
    return copies < MOST_COPIES, seen


def input_wait(folder):
    """The model must not wait for a plain file. Starved on purpose, it must, or the figure means nothing."""
    count, batch_size, shape, rng = 2048, 8, (64, 64, 3), np.random.default_rng(0)
    np.save(folder / "images.npy", rng.integers(0, 256, (count, *shape), "uint8"))
    labels = rng.integers(0, 4, count, "int32")
    stack = [keras.Input(shape), layers.Rescaling(1 / 255), *(layers.Conv2D(16, 3) for _ in range(3))]
    model = keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(4, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")

    def measure(steps, **options):
        options.update(batch_size=batch_size, steps_per_epoch=steps, memory=MEMORY)
        with kbd.ArraySequence(folder / "images.npy", labels, **options) as data:
            history = model.fit(data, callbacks=[kbd.callbacks.InputMonitor(data)], verbose=0).history
        return history["input_wait"][0], history["samples_per_s"][0]

    def slow(x, y):
        time.sleep(16 * batch_size / rate)
        return x, y

    # About two seconds of steps, however fast the device is.
    steps = max(16, int(2 * measure(8)[1] / batch_size))
    wait, rate = measure(steps)
    starved, _ = measure(max(6, steps // 8), transform=slow, workers=1)
    seen = (
        f"{wait:.0%} at {rate:,.0f} images a second (limit {MOST_WAIT:.0%}), "
        f"{starved:.0%} when starved on purpose (at least {LEAST_WAIT_STARVED:.0%})"
    )
    return wait <= MOST_WAIT and starved >= LEAST_WAIT_STARVED, seen


def device(folder):
    """Not a check: the GPU's name or None, and the version of Keras."""
    gpu = gpu_peak()
    return gpu and gpu[0], keras.__version__


if __name__ == "__main__":
    check = {check.__name__: check for check in (device, rows, later_epochs, input_wait)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(check(Path(scratch))))
