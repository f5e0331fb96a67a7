"""How true InputMonitor's waiting share is, what the callbacks cost, and whether predict_to's memory is flat.

KERAS_BACKEND=jax python benchmarks/monitor.py [wait] [cost] [predict]
"""

import contextlib
import io
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
import psutil

import keras_bigdata as kbd

STEP_S, STEPS = 0.010, 80


class Slow(keras.layers.Layer):
    """Sleeps inside the compiled step, as a device would work while the host is free, and times itself."""

    def __init__(self):
        super().__init__()
        self.clock = Clock()

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if keras.backend.backend() == "jax":
            import jax

            return jax.pure_callback(self.clock.work, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            return tf.reshape(tf.numpy_function(self.clock.work, [x], x.dtype), tf.shape(x))
        return self.clock.work(x)


class Clock:
    def __init__(self):
        self.starts = []

    def work(self, x):
        self.starts.append(time.perf_counter())
        time.sleep(STEP_S)
        return x


def slow_model():
    slow = Slow()
    model = keras.Sequential([keras.Input((8,)), slow, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=keras.backend.backend() == "jax")
    model.fit(sequence(0).subset(range(64)), verbose=0)
    return model, slow.clock


def sequence(sleep_s, **options):
    def transform(x, y):
        time.sleep(sleep_s)
        return x, y

    x = np.zeros((STEPS * 8, 8), np.float32)
    return kbd.ArraySequence(x, x[:, :1], batch_size=8, transform=transform if sleep_s else None, **options)


def step_times(model, clock, data, callbacks=()):
    """The times from each step to the next, by the model's own clock, and the epoch's logs."""
    clock.starts.clear()
    with contextlib.redirect_stdout(io.StringIO()):
        history = model.fit(data, callbacks=list(callbacks), verbose=0).history
    return np.diff(clock.starts), history


def wait():
    """The truth is the share of a step that goes away when the transform does."""
    model, clock = slow_model()
    for sleep_ms, workers in [(5, None), (20, None), (40, None), (40, 2), (5, 0)]:
        data = sequence(sleep_ms / 1000, workers=workers)
        bare = np.median(step_times(model, clock, sequence(0).subset(range(320)))[0])
        steps, history = step_times(model, clock, data, [kbd.callbacks.InputMonitor(data)])
        truth, said = max(1 - bare / steps.mean(), 0), history["input_wait"][0]
        print(
            f"transform {sleep_ms:2} ms, workers={workers!s:4}: true share {truth:4.0%}, monitor {said:4.0%}"
        )


def cost():
    model, clock = slow_model()
    data = sequence(0).subset(range(240))
    callbacks = {
        "no callback": [],
        "InputMonitor": [kbd.callbacks.InputMonitor(data)],
        "MemoryGuard": [kbd.callbacks.MemoryGuard()],
    }
    rounds = [[step_times(model, clock, data, some)[0] for some in callbacks.values()] for _ in range(8)]
    times = [statistics.median(steps.mean() for steps in column) for column in zip(*rounds, strict=True)]
    for name, seconds in zip(callbacks, times, strict=True):
        print(f"{name:13} {seconds * 1000:6.2f} ms a step {seconds / times[0] - 1:+6.1%}")


def growth(action):
    """The peak of resident memory over its level before, in MB, and the seconds taken."""
    process, done = psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            levels.append(process.memory_info().rss)

    watcher, began = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    action()
    done.set()
    watcher.join()
    return (max(levels) - levels[0]) / 1e6, time.perf_counter() - began


def predict():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4096)])
    with tempfile.TemporaryDirectory() as folder:
        ways = {
            "predict_to": lambda data: kbd.predict_to(model, data, Path(folder) / "out.npy", verbose=False),
            "model.predict": lambda data: model.predict(data, verbose=0),
        }
        for name, way in ways.items():
            way(kbd.ArraySequence(np.ones((512, 8), np.float32), batch_size=256))
            for rows in (6_400, 64_000):
                data = kbd.ArraySequence(np.ones((rows, 8), np.float32), batch_size=256)
                grown, seconds = growth(lambda way=way, data=data: way(data))
                print(f"{name:13} {rows * 4096 * 4 / 1e6:5.0f} MB: RSS +{grown:.0f} MB, {seconds:.1f} s")


if __name__ == "__main__":
    print(f"Keras {keras.__version__} on {keras.backend.backend()}")
    for part in (wait, cost, predict):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
