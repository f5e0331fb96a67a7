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
from keras_bigdata.image import ImageDataGenerator


def jitter(x, y, rng):
    return x + rng.normal(0, 0.1, x.shape).astype("float32"), y


class Noisy(ArraySequence):
    def __getitem__(self, index):
        return jitter(*super().__getitem__(index), np.random)


def build_data(kind, x, y, **options):
    """For training and for validation."""
    if kind in ("flow", "unseeded flow"):
        generator = ImageDataGenerator(horizontal_flip=True, channel_shift_range=0.2)
        seed = 1 if kind == "flow" else None
        return (generator.flow(x[rows], y[rows], 8, seed=seed, workers=2) for rows in np.s_[:44, 44:])
    training = Noisy if kind == "subclass" else ArraySequence
    return (
        training(x[:44], y[:44], batch_size=8, augment=jitter, workers=2, **options),
        ArraySequence(x[44:], y[44:], batch_size=8),
    )


def build_model(x, normalize):
    layers = keras.layers
    stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
    if normalize:
        stack.insert(0, layers.Normalization())
        stack[0].adapt(x.reshape(len(x), -1))
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.Flatten(), *stack])
    model.compile(GradientAccumulation(keras.optimizers.Adam(0.02), steps=4), "mse", metrics=["mae"])
    return model


class Log:
    """Lists the steps of one start, and reports the chosen moment."""

    def __init__(self, path, moment, reached):
        self.path, self.moment, self.reached, self.count = path, moment, reached, 0

    def passes(self, *moment):
        if list(moment) == self.moment:
            self.reached()

    def step(self, epoch, batch):
        with self.path.open("a") as file:
            print(epoch, batch, time.monotonic(), file=file)
        self.count += 1
        self.passes("count", self.count)
        self.passes("step", epoch, batch)


class Witness:
    """Tells `self.log` what fit is doing. A mixin, so that a bare Checkpoint can be one too."""

    def on_epoch_begin(self, epoch, logs=None):
        super().on_epoch_begin(epoch, logs)
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        super().on_train_batch_begin(batch, logs)
        self.log.step(self.epoch, batch)

    def on_test_begin(self, logs=None):
        super().on_test_begin(logs)
        self.log.passes("trained", self.epoch)

    def on_test_batch_begin(self, batch, logs=None):
        super().on_test_batch_begin(batch, logs)
        self.log.passes("validation", self.epoch, batch)


class Bystander(Witness, keras.callbacks.Callback):
    pass


class BareCheckpoint(Witness, Checkpoint):
    pass


def build_callbacks(directory, every, bare):
    """What fit is given, and the witness in it."""
    if bare:
        witness = BareCheckpoint(directory, every=every) if every else Bystander()
        return witness, witness
    callbacks = [
        *([Checkpoint(directory, every=every)] if every else []),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=100),
        keras.callbacks.EarlyStopping(patience=100, min_delta=0.5, restore_best_weights=True),
        ExactAccumulation(),
        Bystander(),
    ]
    return callbacks, callbacks[-1]


def train(
    reached,
    folder,
    every=None,
    steps_to=None,
    bare=False,
    epochs=4,
    moment=None,
    data="sequence",
    fits=1,
    normalize=False,
):
    """With every=None there is no Checkpoint: that is the run to compare with. The fits share the epochs."""
    folder, log = Path(folder), Log(Path(folder, "steps.log"), moment, reached)
    keras.utils.set_random_seed(1)
    x = np.random.default_rng(0).normal(size=(60, 1, 5, 1)).astype("float32")
    y = x[:, 0, 0] - 2 * x[:, 0, 1]
    steps = {"steps_per_epoch": 5}
    ours, theirs = (steps if steps_to == who else {} for who in ("sequence", "fit"))
    training, validation = build_data(data, x, y, **ours)
    writes = []

    def fsync(descriptor, fsync=os.fsync):
        # A draft is synced before it gets its name, and the directory after. The test write comes before any step.
        if log.count:
            writes.append(descriptor)
            log.passes("fsync", len(writes))
        fsync(descriptor)

    os.fsync = fsync
    log.passes("start")
    model, histories = build_model(x, normalize), []
    for number in range(fits):
        callbacks, witness = build_callbacks(folder / f"run{number or ''}", every, bare)
        witness.log = log
        history = model.fit(
            training,
            validation_data=validation,
            epochs=epochs // fits,
            callbacks=callbacks,
            verbose=0,
            **theirs,
        )
        histories.append(history.history)
    variables = [*model.variables, *model.optimizer.variables]
    result = {"variables": [v.numpy().tobytes().hex() for v in variables], "histories": histories}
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
