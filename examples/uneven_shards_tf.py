"""Train an LSTM through tf.data on many .npy files of uneven length, mixing five files at a time.

    python examples/uneven_shards_tf.py [FOLDER]

FOLDER holds x_train/ with arrays of (n, 99, 2), and y_train/ with labels of 0 or 1 under the same names.
Without it, small ones are made in a temporary folder.
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import keras
import numpy as np

import keras_bigdata as kbd


def make_data(folder):
    rng = np.random.default_rng(0)
    (folder / "x_train").mkdir()
    (folder / "y_train").mkdir()
    for day in range(20):
        y = rng.integers(0, 2, rng.integers(10, 90))
        x = rng.normal(size=(len(y), 99, 2)) + y[:, None, None] - 0.5
        np.save(folder / "x_train" / f"day_{day}.npy", x.astype("float32"))
        np.save(folder / "y_train" / f"day_{day}.npy", y)


def train(folder, epochs):
    with kbd.Loader(
        folder / "x_train", folder / "y_train", batch_size=64, mix_files=5, drop_remainder=True
    ) as loader:
        dataset = loader.to_tf()
        print(f"{len(dataset)} batches of {dataset.element_spec[0].shape}")
        keras.utils.set_random_seed(0)
        inputs = keras.Input(dataset.element_spec[0].shape[1:])
        model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(keras.layers.LSTM(8)(inputs)))
        model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
        history = model.fit(dataset, epochs=epochs, shuffle=False, verbose=2)
        print(f"training accuracy {history.history['accuracy'][-1]:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            make_data(Path(scratch))
        train(arguments.folder or Path(scratch), arguments.epochs)


if __name__ == "__main__":
    main()
