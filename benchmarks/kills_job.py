"""The training script that kills.py kills, served from a process that has only imported Keras.

Each line on stdin describes one start of the script. It runs in a fork, so that a start costs no import,
and its exit status goes to stdout. Given such a line as its argument, it is that one start itself, since a
GPU's driver does not survive a fork.
"""

import json
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_bigdata as kbd
from keras_bigdata import ArraySequence, GradientAccumulation
from keras_bigdata.callbacks import Checkpoint, ExactAccumulation


def jitter(x, y, rng):
    return x + rng.normal(0, 0.1, x.shape).astype("float32"), y


def build_model():
    keras.utils.set_random_seed(1)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((5,)),
            layers.Dense(8),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
    )
    model.compile(GradientAccumulation(keras.optimizers.Adam(0.02), steps=4), "mse", metrics=["mae"])
    return model


class Witness:
    """Logs each step and reports the chosen moment. A mixin, so that a bare Checkpoint can be one too."""

    def watch(self, folder, moment, reached):
        self.log, self.moment, self.reached = folder / "steps.log", moment, reached
        self.count = 0
        return self

    def passes(self, *moment):
        if list(moment) == self.moment:
            self.reached()

    def on_epoch_begin(self, epoch, logs=None):
        super().on_epoch_begin(epoch, logs)
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        super().on_train_batch_begin(batch, logs)
        with self.log.open("a") as log:
            print(self.epoch, batch, time.monotonic(), file=log)
        self.count += 1
        self.passes("count", self.count)
        self.passes("step", self.epoch, batch)

    def on_test_begin(self, logs=None):
        super().on_test_begin(logs)
        self.passes("trained", self.epoch)

    def on_test_batch_begin(self, batch, logs=None):
        super().on_test_batch_begin(batch, logs)
        self.passes("validation", self.epoch, batch)


class Bystander(Witness, keras.callbacks.Callback):
    pass


class BareCheckpoint(Witness, Checkpoint):
    pass


def train(reached, folder, every=None, steps_to=None, bare=False, epochs=4, moment=None):
    """With every=None there is no Checkpoint: that is the run to compare with."""
    folder = Path(folder)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 5)).astype("float32")
    y = x[:, :1] - 2 * x[:, 1:2]
    steps = {"steps_per_epoch": 5}
    ours, theirs = (steps if steps_to == who else {} for who in ("sequence", "fit"))
    data = ArraySequence(x[:44], y[:44], batch_size=8, augment=jitter, workers=2, **ours)
    validation = ArraySequence(x[44:], y[44:], batch_size=8)

    if bare:
        callbacks = witness = BareCheckpoint(folder / "run", data, every=every) if every else Bystander()
    else:
        witness = Bystander()
        callbacks = [
            *([Checkpoint(folder / "run", data, every=every)] if every else []),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=100),
            keras.callbacks.EarlyStopping(patience=100, min_delta=0.5, restore_best_weights=True),
            ExactAccumulation(),
            witness,
        ]
    witness.watch(folder, moment, reached)
    writes = []

    def fsync(descriptor, fsync=os.fsync):
        # A draft is synced before it gets its name, and the directory after.
        writes.append(descriptor)
        witness.passes("fsync", len(writes))
        fsync(descriptor)

    os.fsync = fsync
    witness.passes("start")
    model = build_model()
    history = model.fit(
        data, validation_data=validation, epochs=epochs, callbacks=callbacks, verbose=0, **theirs
    )
    variables = [*model.variables, *model.optimizer.variables]
    result = {"variables": [v.numpy().tobytes().hex() for v in variables], "history": history.history}
    (folder / "result.json").write_text(json.dumps({**result, "epochs": history.epoch}))


def start(signal_name="SIGKILL", delay=None, **job):
    """With a delay, the signal comes from outside, that long after the moment; without, at the moment."""
    number = getattr(signal, signal_name)
    listen, tell = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.dup2(os.open(Path(job["folder"], "output.txt"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            train(lambda: os.kill(os.getpid(), number) if delay is None else os.write(tell, b"!"), **job)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)
    os.close(tell)
    if os.read(listen, 1):
        time.sleep(delay)
        os.kill(child, number)
    os.close(listen)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    if keras.backend.backend() != "tensorflow":
        # Or set_random_seed would spend seconds on importing it, in every fork.
        sys.modules.setdefault("tensorflow", None)
    warnings.filterwarnings("ignore", "BatchNormalization sees")
    if len(sys.argv) > 1:
        train(lambda: os.kill(os.getpid(), signal.SIGKILL), **json.loads(sys.argv[1]))
        sys.exit()
    print(f"keras_bigdata {kbd.__version__}, Keras {keras.__version__}", flush=True)
    for line in sys.stdin:
        print(start(**json.loads(line)), flush=True)
