"""The time from calling fit to the end of its first step, resuming at step 10 and at step 1,000,000.

python benchmarks/resume.py
"""

import contextlib
import io
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from keras_bigdata.loading.cursor import cursor_of

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

import keras_bigdata as kbd

BATCH, WIDTH, STEPS = 32, 16, 2_000_000


class OneStep(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.ended, self.batch = time.perf_counter(), batch
        self.model.stop_training = True


def sequence(path):
    x = kbd.open_array(path, dtype="float32", shape=(-1, WIDTH))
    return kbd.ArraySequence(x, x, batch_size=BATCH)


def one_step(model, data, directory):
    timer, began = OneStep(), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(data, callbacks=[timer, kbd.callbacks.Checkpoint(directory, data)], verbose=0)
    return timer.ended - began, timer.batch


def main():
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH)])
    model.compile("adam", "mse")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "sparse.dat")
        with path.open("wb") as file:
            file.truncate(STEPS * BATCH * WIDTH * 4)
        times = {10: [], 1_000_000: []}
        for step in times:
            # Training that far would take minutes, so the sequence is put there and one step is saved.
            with sequence(path) as data:
                data.load_state_dict(cursor_of(data).state(step - 1))
                one_step(model, data, Path(scratch, str(step)))
        for repeat in range(15):
            for step, seconds in times.items():
                directory = shutil.copytree(Path(scratch, str(step)), Path(scratch, f"{step}-{repeat}"))
                with sequence(path) as data:
                    elapsed, batch = one_step(model, data, directory)
                if batch != step:
                    raise SystemExit(f"Resumed at step {batch}, not {step}.")
                seconds.append(elapsed)
    near, far = map(statistics.median, times.values())
    print(f"step 10: {near * 1e3:.1f} ms   step 1,000,000: {far * 1e3:.1f} ms   ratio {far / near:.2f}")


if __name__ == "__main__":
    main()
