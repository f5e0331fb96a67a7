"""A two-input model on raw float32 files that are only named .npy, with labels in a pickle.

At full size the files are (2198, 3860, 74) and (2198, 1158, 711). Here small ones are made. If they lie on
a network drive, its passing faults are retried, and `cache=` has it read only once.
"""

import os
import pickle
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

import keras_bigdata as kbd

SHAPES = {"audio": (38, 7), "video": (11, 71)}


def make_data(folder):
    """Each modality holds one bit of the label, so the model needs both."""
    rng = np.random.default_rng(0)
    labels = np.arange(400) // 100
    for bit, (name, shape) in enumerate(SHAPES.items()):
        values = rng.normal(size=(400, *shape)) + 2 * (labels >> bit & 1)[:, None, None] - 1
        values.astype("float32").tofile(folder / f"{name}_data.npy")
    (folder / "labels.pkl").write_bytes(pickle.dumps(labels.tolist()))


def run(folder, cache):
    x = {
        name: kbd.open_array(folder / f"{name}_data.npy", dtype="float32", shape=(-1, *shape), cache=cache)
        for name, shape in SHAPES.items()
    }
    inputs = {name: keras.Input(shape, name=name) for name, shape in SHAPES.items()}
    joined = keras.layers.concatenate(
        [keras.layers.GlobalAveragePooling1D()(part) for part in inputs.values()]
    )
    model = keras.Model(inputs, keras.layers.Dense(4, activation="softmax")(joined))
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])

    with kbd.ArraySequence(x, kbd.open_array(folder / "labels.pkl"), batch_size=16) as everything:
        train, test = everything.split([0.8, 0.2], stratify=True)
        model.fit(train, epochs=4, verbose=2)
        print(f"test accuracy {model.evaluate(test, verbose=0, return_dict=True)['accuracy']:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as local_disk:
        make_data(Path(name))
        run(Path(name), cache=local_disk)
