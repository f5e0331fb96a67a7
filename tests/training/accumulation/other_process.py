"""What needs a fresh process: loading a saved model, and two devices. Prints what it measured as JSON."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)

from keras_bigdata import GradientAccumulation
from keras_bigdata.callbacks import ExactAccumulation
from tests.training.accumulation.helpers import BACKEND, BIG, MICRO, batches, data, sgd, train, weights
from tests.training.accumulation.sequences import Trimmed, crossentropy, masking, tagger, tokens


def go_on(folder):
    model = keras.saving.load_model(folder / "mid_window.keras")
    assert isinstance(model.optimizer, GradientAccumulation)
    for x, y in batches(MICRO)[6:]:
        model.train_on_batch(x, y)
    return weights(model).tolist()


def inner():
    return sgd(global_clipnorm=0.3, weight_decay=0.1, use_ema=True, ema_momentum=0.5)


def accumulated(xy, batch_size=MICRO):
    optimizer = GradientAccumulation(inner(), 4, loss_scale=True)
    return train(optimizer, batch_size, xy=xy, callbacks=[ExactAccumulation()])


def tagged(size, rows=slice(None), steps=1):
    """A masked model, and one with weighted steps. Some replicas get no step at all, or shorter ones."""
    arrays = [array[rows] for array in tokens((2, 1, 0, 0, 5, 3, 1, 1, 0, 0, 0, 0, 2, 2, 4, 1))]
    found = []
    for first in (masking(), None):
        optimizer = GradientAccumulation(sgd(), steps, loss_scale=True) if steps > 1 else sgd()
        callbacks = [ExactAccumulation()] if steps > 1 else []
        options = {"compile": {"loss": crossentropy()}, "callbacks": callbacks, "epochs": 1}
        found.append(
            weights(train(optimizer, None, model=tagger(first), xy=(Trimmed(arrays, size),), **options))
        )
    return np.concatenate(found)


def on_jax(folder):
    with keras.distribution.DataParallel().scope():
        model, masked = accumulated(data(42)), tagged(4, steps=3)
    assert len(model.optimizer.variables[-1].value.devices()) == 2
    return data(42), [weights(model)], masked


def on_tensorflow(folder):
    # The last batch has 3 rows, which two replicas split unevenly.
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model, masked = accumulated(data(43)), tagged(4, steps=3)
    copies = zip(*(variable.value.values for variable in model.weights), strict=True)
    return data(43), [np.concatenate([np.ravel(value) for value in copy]) for copy in copies], masked


def on_torch(folder):
    import torch.distributed as dist

    # Each rank takes two rows of a batch of four, so the last batch is split two to one.
    x, y = data(43)
    child = os.fork()
    rank = int(child == 0)
    rows = np.arange(43) // 2 % 2 == rank
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    copies = [None, None]
    dist.all_gather_object(copies, weights(accumulated((x[rows], y[rows]), MICRO // 2)))
    masked = tagged(2, np.arange(16) // 2 % 2 == rank, steps=3)
    dist.destroy_process_group()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return (x, y), copies, masked


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    xy, copies, masked = globals()[f"on_{BACKEND}"](folder)
    big = weights(train(inner(), BIG, xy=xy))
    result = {
        "went_on": go_on(folder),
        "distances": [np.abs(copy - big).max() for copy in copies],
        "masked_distance": np.abs(masked - tagged(12)).max(),
        "plain_distance": np.abs(weights(train(inner(), MICRO, xy=xy)) - big).max(),
    }
    print(json.dumps(result))
