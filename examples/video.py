"""Train on a raw video memmap that is sorted by class, two clips at a time, as if the batch were 32.

    python examples/video.py [FOLDER --clip 60 224 224 3] [--checkpoints run/]

FOLDER holds video.dat (uint8) and labels.dat (int32). Without it, small ones are made in a temporary folder.
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from keras import layers

import keras_bigdata as kbd


def make_data(folder, clip):
    """Three classes of noise, each with a tint of its own."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(3, dtype="int32"), 40)
    labels.tofile(folder / "labels.dat")
    with open(folder / "video.dat", "wb") as file:
        for label in labels:
            frames = rng.integers(0, 160, clip, dtype="uint8")
            frames[..., label % clip[-1]] += 90
            frames.tofile(file)


def classifier(clip, classes):
    return keras.Sequential(
        [
            # Clips stay uint8 until they are on the device: a quarter of the bytes to move.
            keras.Input(clip, dtype="uint8"),
            layers.Rescaling(1 / 127.5, offset=-1),
            layers.Conv3D(8, 3, strides=2),
            # BatchNormalization would take its statistics from two clips.
            layers.GroupNormalization(groups=2),
            layers.ReLU(),
            layers.GlobalAveragePooling3D(),
            layers.Dense(classes, activation="softmax"),
        ]
    )


def run(folder, clip, epochs, checkpoints):
    with kbd.MemmapSequence(
        folder / "video.dat",
        folder / "labels.dat",
        dtype="uint8",
        shape=(-1, *clip),
        y_dtype="int32",
        batch_size=2,
    ) as video:
        train, val, test = video.split([0.8, 0.1, 0.1], stratify=True)

        keras.utils.set_random_seed(0)
        model = classifier(clip, classes=max(video.class_weights()) + 1)
        optimizer = kbd.GradientAccumulation(keras.optimizers.Adam(0.02), steps=16)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        callbacks = [kbd.callbacks.ExactAccumulation(), kbd.callbacks.Checkpoint(checkpoints)]
        model.fit(train, validation_data=val, epochs=epochs, callbacks=callbacks, verbose=2)

        print(f"{int(optimizer.iterations.value)} updates from {epochs} epochs of {len(train)} batches")
        print(f"test accuracy {model.evaluate(test, verbose=0, return_dict=True)['accuracy']:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument(
        "--clip", type=int, nargs=4, default=[6, 16, 16, 3], help="frames height width channels"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoints", type=Path, help="a folder from which a killed run goes on")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, clip = Path(name), tuple(arguments.clip)
        if arguments.folder is None:
            make_data(scratch, clip)
        run(arguments.folder or scratch, clip, arguments.epochs, arguments.checkpoints or scratch / "run")


if __name__ == "__main__":
    main()
