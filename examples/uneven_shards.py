"""Train on many .npy files of uneven length, five files at a time, with labels under the same names."""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

import keras_bigdata as kbd


def make_data(folder):
    """Tracks of 99 points that drift up or down."""
    rng = np.random.default_rng(0)
    (folder / "x_train").mkdir()
    (folder / "y_train").mkdir()
    for day in range(20):
        labels = rng.integers(0, 2, rng.integers(20, 120))
        tracks = rng.normal(labels[:, None, None] - 0.5, size=(len(labels), 99, 2)).cumsum(axis=1) / 50
        np.save(folder / f"x_train/day_{day}.npy", tracks.astype("float32"))
        np.save(folder / f"y_train/day_{day}.npy", labels)


def run(folder):
    model = keras.Sequential([keras.Input((99, 2)), keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])

    days = kbd.NpySequence(
        folder / "x_train", folder / "y_train", batch_size=64, mix_files=5, drop_remainder=True
    )
    with days:
        train, test = days.split([0.8, 0.2], groups="file")
        print(train)
        model.fit(train, epochs=3, verbose=2)
        print(f"test accuracy {model.evaluate(test, verbose=0, return_dict=True)['accuracy']:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        make_data(Path(name))
        run(Path(name))
