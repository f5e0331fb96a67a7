"""Train on part_1.h5 to part_40.h5 in epochs of 30 steps, each going on where the last one stopped."""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import h5py
import keras
import numpy as np

import keras_bigdata as kbd


def make_data(folder):
    rng = np.random.default_rng(0)
    for number in range(1, 41):
        labels = rng.integers(0, 4, 100)
        features = rng.normal(size=(100, 16)) + 5 * np.eye(16)[labels] + rng.normal(0, 50, (100, 1))
        with h5py.File(folder / f"part_{number}.h5", "w") as file:
            file.create_dataset(
                "features", data=features.astype("float32"), chunks=(10, 16), compression="gzip"
            )
            file["labels"] = labels


def centre(features, label):
    return features - features.mean(), label


def run(folder):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4, "softmax")])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])

    parts = kbd.HDF5Sequence(
        folder / "part_*.h5",
        "features",
        "labels",
        steps_per_epoch=30,
        mix_files=4,
        transform=kbd.per_sample(centre),
        workers=4,
        use_multiprocessing=True,
    )
    train, test = parts.split([0.9, 0.1], groups="file")

    def report(epoch, logs):
        done = [Path(path).name for path, (served, rows) in train.files_read().items() if served == rows]
        print(f"{train.position.samples} samples so far; finished: {', '.join(done)}")

    with train, test:
        model.fit(train, epochs=3, verbose=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)])
        print(f"test accuracy {model.evaluate(test, verbose=0, return_dict=True)['accuracy']:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        make_data(Path(name))
        run(Path(name))
