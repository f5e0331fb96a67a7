"""Learn handwritten digits from a raw memmap, from uneven .npy shards and from gzip HDF5 parts.

The digits are scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" data, by
E. Alpaydin and C. Kaynak. They are written sorted by class, the worst case for a weak shuffle.
"""

import os
import resource
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import h5py
import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_bigdata as kbd

EPOCHS = 20


def write_files(folder):
    digits = load_digits()
    order = np.argsort(digits.target, kind="stable")
    x, y = digits.images[order].astype("uint8"), digits.target[order].astype("int32")
    x.tofile(folder / "digits.dat")
    y.tofile(folder / "labels.dat")
    (folder / "x").mkdir()
    (folder / "y").mkdir()
    for number, (start, stop) in enumerate(pairwise([0, 90, 400, 415, 900, 1250, 1600, len(x)])):
        np.save(folder / f"x/part_{number}.npy", x[start:stop])
        np.save(folder / f"y/part_{number}.npy", y[start:stop])
        with h5py.File(folder / f"part_{number}.h5", "w") as file:
            file.create_dataset("images", data=x[start:stop], chunks=(8, 8, 8), compression="gzip")
            file["labels"] = y[start:stop]


def train_on(sequence):
    train, test = sequence.split([0.8, 0.2], stratify=True)
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8), dtype="uint8"),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Flatten(),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    began = time.perf_counter()
    model.fit(train, epochs=EPOCHS, verbose=0)
    speed = train.position.samples / (time.perf_counter() - began)
    return model.evaluate(test, verbose=0, return_dict=True)["accuracy"], speed


def peak_mb():
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder)
        sequences = {
            "raw memmap": kbd.MemmapSequence(
                folder / "digits.dat", folder / "labels.dat", dtype="uint8", shape=(-1, 8, 8), y_dtype="int32"
            ),
            ".npy shards": kbd.NpySequence(folder / "x", folder / "y"),
            "gzip HDF5 parts": kbd.HDF5Sequence(folder / "part_*.h5", "images", "labels"),
        }
        print(f"Training for {EPOCHS} epochs on each, with Keras on {keras.backend.backend()}.")
        for title, sequence in sequences.items():
            with sequence:
                accuracy, speed = train_on(sequence)
            print(
                f"{title:16} held-out accuracy {accuracy:.3f}, {speed:7,.0f} samples/s, "
                f"peak memory {peak_mb():,.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
